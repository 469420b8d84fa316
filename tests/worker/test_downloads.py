import queue
import threading
from types import SimpleNamespace

import pytest

from sublet import limits
from sublet.allocator.request import Prompt
from sublet.engine.request_state import Arrival, Session
from sublet.protocol.requests import Generate, Offer, Target, Tenant
from sublet.worker.downloads import Downloads

TARGET = Target(id="t", model="m", tokenizer="k", keep_alive_s=1)


@pytest.mark.parametrize("limit", ["MAX_QUEUED_PER_TENANT", "MAX_QUEUED_BYTES_PER_TENANT"])
def test_a_flood_that_waits_for_a_download_is_refused_at_once_and_alone(limit, monkeypatch):
    monkeypatch.setattr(limits, limit, 3)
    has_come, posted, admitted, refused = threading.Event(), queue.Queue(), [], {}
    downloads = Downloads(
        SimpleNamespace(has=lambda _: False, path=lambda _: has_come.wait(60)),
        posted.put,
        lambda arrival: admitted.append(arrival.offer.id),
        lambda arrival, error: refused.update({arrival.offer.id: error.status}),
    )
    for id in ("a1", "a2", "a3", "a4", "b1"):
        input = Generate(tenant=Tenant(id=id[0]), target=TARGET, prompt=b"", max_tokens=1)
        assert downloads.hold(Arrival(Session(), input, Prompt([], 1), Offer(id)))
    assert refused == {"a4": 429}
    has_come.set()
    posted.get(timeout=60)()
    assert admitted == ["a1", "a2", "a3", "b1"]
