"""The rows that a tenant causes count in its quota, and stop at the disk's reserve."""

import time

import pytest

from sublet import limits
from sublet.errors import TooLarge, Unavailable
from sublet.platform.calls import responses
from sublet.platform.tenants import storage, tenants
from testbed.batches import COMPLETIONS
from tests.support.control import plane

__all__ = ["plane"]  # a fixture


def used_bytes(plane):
    storage.measure_active(plane.database, time.time())
    return plane.admin.ok("GET", "tenants/acme")["storage_bytes"]


def code(response):
    return response.json()["error"]["code"]


def test_records_beyond_the_free_ones_fill_the_quota_but_removals_go_on(plane, monkeypatch):
    monkeypatch.setattr(limits, "FREE_RECORD_BYTES", 5000)
    acme, other = plane.tenant(max_storage_bytes=2000), plane.tenant("other", max_storage_bytes=0)
    file = acme.ok("POST", "files", data={"purpose": "batch"}, files={"file": b"{}"})
    batch = {"input_file_id": file["id"], "endpoint": COMPLETIONS, "completion_window": "24h"}
    key = acme.ok("POST", "keys", json={"name": "leaked"})
    assert used_bytes(plane) == 2
    made = acme.ok(
        "POST", "batches", json=batch | {"metadata": dict.fromkeys("abcdefghijklmnop", "v" * 500)}
    )
    assert used_bytes(plane) > 4000
    entries = len(acme.ok("GET", "audit")["data"])
    for path, fields in (("keys", {"name": "more"}), ("batches", batch)):
        assert code(acme.send("POST", path, json=fields)) == "storage_quota_exceeded"
    assert acme.send("DELETE", "functions/none").status_code == 404
    acme.ok("DELETE", f"keys/{key['id']}")
    acme.ok("POST", f"batches/{made['id']}/cancel")
    assert len(acme.ok("GET", "audit")["data"]) == entries + 1
    other.ok("POST", "keys", json={"name": "needs no quota"})
    monkeypatch.setattr(limits, "FREE_RECORD_BYTES", 1 << 20)  # as if they had expired
    storage.measure_large(plane.database, time.time())
    acme.ok("POST", "keys", json={"name": "more"})


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_response_is_stored_only_within_the_quota_and_above_the_reserve(plane, monkeypatch):
    acme = plane.tenant(max_storage_bytes=25)
    id = plane.read(tenants.get, "acme").id
    for name in "ab":
        plane.write(responses.save, id, name, b"reply", b"items")
    with pytest.raises(TooLarge, match="5 bytes left"):
        plane.write(responses.save, id, "c", b"reply", b"items")
    acme.ok("DELETE", "responses/a")
    assert used_bytes(plane) == 10
    monkeypatch.setattr(limits, "DISK_RESERVE_BYTES", 1 << 60)
    with pytest.raises(Unavailable, match="nearly full"):
        plane.write(responses.save, id, "c", b"reply", b"items")
