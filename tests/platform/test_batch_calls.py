"""The moment between a line's charge and its result, with the real ledger and a made-up reply."""

import asyncio

import msgspec
import pytest

from sublet.billing.holds import Hold
from sublet.billing.usage import Usage
from sublet.errors import Unavailable
from sublet.platform.batch import batches, line_calls
from sublet.platform.batch.inputs import Line, Survey
from sublet.platform.batch.line_calls import LineCall
from sublet.platform.tenants import keys, tenants
from sublet.store.database import OUTAGE
from testbed.batches import COMPLETIONS, line
from tests.support.control import plane

__all__ = ["plane"]  # a fixture

LINE = msgspec.json.decode(line(0, {"model": "m"}), type=Line)
ONE_DATABASE = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


class Scene:
    """A batch of one line that is in progress."""

    def __init__(self, plane):
        self.plane, self.account = plane, plane.tenant(credit="1")
        form = {"data": {"purpose": "batch"}, "files": {"file": b"{}"}}
        fields = {"endpoint": COMPLETIONS, "completion_window": "24h"}
        fields["input_file_id"] = self.account.ok("POST", "files", **form)["id"]
        self.id = self.account.ok("POST", "batches", json=fields)["id"]
        batch = plane.read(batches.get, plane.read(tenants.get, "acme").id, self.id)
        self.batch = plane.write(batches.begin, batch, Survey(1, "m", []))
        self.caller = plane.read(keys.caller_of, batch.key_id)

    async def answer(self, services, caller, url, body, id):
        hold = Hold(id=id, tenant_id=caller.tenant.id, target_id="m", amount_picousd=9)
        await services.ledger.hold(hold)
        counts = {"input_tokens": 1, "cached_tokens": 0, "output_tokens": 1, "cost_picousd": 2}
        terms = {"model": "m", "version": None, "tier": "flex", "multiplier_percent": 50}
        await services.ledger.post(id, Usage(key_id=caller.key_id, slo_met=True, **counts, **terms))
        return {}

    async def finish(self, answer):
        call = LineCall(self.plane.services, self.batch, 1, LINE)
        while not await call.attempt(answer, self.caller):
            pass

    def run(self, *answers):
        """Gives the lines completed and failed, and the requests charged."""

        async def race():
            await asyncio.gather(*map(self.finish, answers))

        self.plane.client.portal.call(race)
        usage = self.account.ok("GET", "usage")
        counts = self.account.ok("GET", f"batches/{self.id}")["request_counts"]
        assert float(usage["held"]) == 0
        return counts["completed"], counts["failed"], usage["requests"]


@pytest.fixture
def scene(plane, monkeypatch):
    monkeypatch.setattr(line_calls, "MAX_PAUSE_S", 0)
    return Scene(plane)


def test_attempts_that_race_for_a_line_charge_for_it_once(scene):
    assert scene.run(scene.answer, scene.answer, scene.answer) == (1, 0, 1)


def test_a_commit_that_happened_unheard_is_not_charged_again(scene, monkeypatch):
    ledger, losses = scene.plane.services.ledger, [Unavailable("Cut off.", code=OUTAGE)]

    async def post(*arguments, post=ledger.post, **options):
        await post(*arguments, **options)
        if options and losses:
            raise losses.pop()

    monkeypatch.setattr(ledger, "post", post)
    assert (scene.run(scene.answer), losses) == ((1, 0, 1), [])


def test_an_answer_that_comes_after_a_cancel_is_free(scene):
    scene.account.ok("POST", f"batches/{scene.id}/cancel")
    assert scene.run(scene.answer) == (0, 0, 0)


@ONE_DATABASE
def test_a_line_whose_reply_is_lost_after_its_work_fails_for_free(scene):
    async def answer(*arguments):
        await scene.answer(*arguments)
        raise Unavailable("The reply could not be made.")

    assert scene.run(answer) == (0, 1, 0)


@ONE_DATABASE
def test_a_line_waits_for_a_worker_however_often_it_must(scene):
    refusals = [Unavailable("No worker.", code="no_worker")] * 3 * line_calls.MAX_FAULTS

    async def answer(*arguments):
        if refusals:
            raise refusals.pop()
        return await scene.answer(*arguments)

    assert scene.run(answer) == (1, 0, 1)
