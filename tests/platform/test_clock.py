import time

import pytest

from sublet.platform import clock
from sublet.platform.batch import batches, files
from sublet.platform.jobs import chores
from tests.support.control import Account, plane

__all__ = ["plane"]  # a fixture

YEAR_S = 365 * 86_400


@pytest.mark.parametrize(
    "readings",  # of the uptime and the wall clock, with the time that they give
    [
        [(10, 13, 13), (20, YEAR_S, 20), (30, YEAR_S + 10, 30), (40, 40, 40)],
        [(10, -YEAR_S, -YEAR_S), (20, 20, 20)],
        [(0, 900, 0), (batches.WINDOW_S - 1, 87_299, 86_399), (clock.DOUBT_S, 87_300, 87_300)],
        [(0, 900, 0), (10, 10, 10), (clock.DOUBT_S, YEAR_S, clock.DOUBT_S)],
    ],
    ids=["ahead and back", "behind and back", "put right", "twice"],
)
def test_a_jump_ahead_is_believed_only_after_a_day(readings, monkeypatch):
    uptime_s = wall = 0
    monkeypatch.setattr(clock, "uptime_s", lambda: uptime_s)
    monkeypatch.setattr(time, "time", lambda: wall)
    steady = clock.Clock()
    for reading in readings:
        uptime_s, wall, expected = reading
        assert steady.now() == expected


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_keys_and_files_outlast_a_jump(plane, monkeypatch):
    acme, wall = plane.tenant(), time.time
    key = acme.ok("POST", "keys", json={"expires_at": int(wall()) + 3600})["api_key"]
    id = acme.ok("POST", "files", data={"purpose": "batch"}, files={"file": b"{}"})["id"]
    monkeypatch.setattr(time, "time", lambda: wall() + YEAR_S)
    chores.Chores(chores.of_the_store(plane.settings), plane.database).run_due()
    assert Account(plane, key, "/v1").ok("GET", f"files/{id}/content") == {}
    files.collect(plane.database, plane.services.blobs, time.time())
    assert acme.send("GET", f"files/{id}").status_code == 404
