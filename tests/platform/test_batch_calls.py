"""How results are kept, charged and sorted into files, with the real ledger and made-up replies."""

import asyncio
import contextlib
import json
import random
import time

import msgspec
import pytest

from sublet import limits
from sublet.billing.holds import Hold
from sublet.billing.usage import Usage
from sublet.errors import Unavailable
from sublet.platform.backups.backup import backup
from sublet.platform.batch import (
    batches,
    files,
    inputs,
    line_calls,
    old_results,
    parts,
    results,
)
from sublet.platform.batch.batches import Counts
from sublet.platform.batch.inputs import Line, Survey
from sublet.platform.batch.line_calls import LineCall
from sublet.platform.batch.outputs import Outputs
from sublet.platform.batch.results import Keeper, Result
from sublet.platform.tenants import keys, tenants
from sublet.store import disk
from sublet.store.database import OUTAGE
from sublet.store.tables import batches as tables
from testbed.batches import COMPLETIONS, jsonl, line
from tests.support.control import plane

__all__ = ["plane"]  # a fixture

LINE = msgspec.json.decode(line(0, {"model": "m"}), type=Line)
ONE_DATABASE = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


class Scene:
    """A batch that is in progress."""

    def __init__(self, plane, scratch, total=1):
        self.scratch, self.source = scratch, scratch / "input"
        self.source.write_bytes(jsonl([{"model": "m"}] * total))
        self.plane, self.account = plane, plane.tenant(credit="1")
        form = {"data": {"purpose": "batch"}, "files": {"file": b"{}"}}
        fields = {"endpoint": COMPLETIONS, "completion_window": "24h"}
        fields["input_file_id"] = self.account.ok("POST", "files", **form)["id"]
        self.id = self.account.ok("POST", "batches", json=fields)["id"]
        batch = plane.read(batches.get, plane.read(tenants.get, "acme").id, self.id)
        self.batch = plane.write(batches.begin, batch, Survey(total, "m", []))
        self.caller = plane.read(keys.caller_of, batch.key_id)

    async def answer(self, services, caller, url, body, record):
        id = record.id
        hold = Hold(id=id, tenant_id=caller.tenant.id, target_id="m", amount_picousd=9)
        await services.ledger.hold(hold)
        counts = {"input_tokens": 1, "cached_tokens": 0, "output_tokens": 1, "cost_picousd": 2}
        terms = {"model": "m", "version": None, "tier": "flex", "multiplier_percent": 50}
        await services.ledger.post(id, Usage(key_id=caller.key_id, slo_met=True, **counts, **terms))
        return {}

    def keeper(self):
        keeper = Keeper(self.plane.services, self.batch, self.scratch)
        self.plane.read(keeper.look)
        return keeper

    async def finish(self, answer, keeper):
        call = LineCall(self.plane.services, 1, LINE)
        while not (result := await call.attempt(answer, self.caller)):
            pass
        try:
            await keeper.keep_some([result])
        except parts.Unwanted:
            await keeper.drop([result])

    def keep(self, numbers):
        """Every third line fails."""
        counts = {n: Counts(completed=1) if n % 3 else Counts(failed=1) for n in numbers}
        waiting, keeper = [Result(n, content(n), counts[n], {}) for n in numbers], self.keeper()
        while waiting:
            self.plane.client.portal.call(keeper.keep_some, waiting)

    def outputs(self):
        batch = self.plane.read(batches.get, self.batch.tenant_id, self.id)
        return Outputs(self.plane.services, batch, self.scratch)

    def publish(self):
        """Gives the batch, and the lines of its output and its error file."""
        self.account.ok("POST", f"batches/{self.id}/cancel")
        self.outputs().publish(self.source)
        batch = self.account.ok("GET", f"batches/{self.id}")
        ids = (batch["output_file_id"], batch["error_file_id"])
        texts = [self.account.send("GET", f"files/{id}/content").text if id else "" for id in ids]
        return batch, *([json.loads(each) for each in text.splitlines()] for text in texts)

    def stored_bytes(self):
        return sum(blob.size_bytes for blob in self.plane.services.blobs.list("files"))

    def run(self, *answers):
        """Gives the lines completed and failed, and the requests charged."""

        async def race():
            await asyncio.gather(*map(self.finish, answers, [self.keeper() for _ in answers]))

        self.plane.client.portal.call(race)
        usage = self.account.ok("GET", "usage")
        counts = self.account.ok("GET", f"batches/{self.id}")["request_counts"]
        assert float(usage["held"]) == 0
        return counts["completed"], counts["failed"], usage["requests"]


@pytest.fixture
def scene(plane, monkeypatch, tmp_path):
    monkeypatch.setattr(line_calls, "MAX_PAUSE_S", 0)
    monkeypatch.setattr(results, "RETRY_S", 0)
    return Scene(plane, tmp_path)


@pytest.fixture
def long(plane, monkeypatch, tmp_path):
    """Of 60 lines, in parts of about 8."""
    monkeypatch.setattr(parts, "MAX_BYTES", 8 * len(content(10)))
    return Scene(plane, tmp_path, 60)


def content(number):
    return results.encode("id", str(number - 1), number, response="é" * 500)


def numbers(rows):
    return [row["line"] for row in rows]


def test_attempts_that_race_for_a_line_charge_for_it_once(scene):
    assert scene.run(scene.answer, scene.answer, scene.answer) == (1, 0, 1)


def test_a_commit_that_happened_unheard_is_not_charged_again(scene, monkeypatch):
    ledger, losses = scene.plane.services.ledger, [Unavailable("Cut off.", code=OUTAGE)]

    async def post_with(*arguments, post_with=ledger.post_with):
        await post_with(*arguments)
        if losses:
            raise losses.pop()

    monkeypatch.setattr(ledger, "post_with", post_with)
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


def test_files_are_in_order_and_need_no_second_copy_however_often_sorting_is_cut_short(
    long, monkeypatch
):
    seeded, blobs, sizes_bytes = random.Random(0), long.plane.services.blobs, []
    ending = sorted(range(1, 56), key=lambda number: number + seeded.uniform(0, 4))
    for first in range(0, len(ending), 3):
        long.keep(ending[first : first + 3])
    before_bytes = long.stored_bytes()

    def put(source, key, put=blobs.put):
        put(source, key)
        sizes_bytes.append(long.stored_bytes())
        if len(sizes_bytes) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(blobs, "put", put)
    with contextlib.suppress(KeyboardInterrupt):
        long.outputs().sort(30)
    long.outputs().sort(30)
    assert all(map(long.keeper().was_kept, ending)) and not long.keeper().was_kept(56)
    _, answers, errors = long.publish()
    assert answers == [json.loads(content(n)) for n in range(1, 56) if n % 3]
    assert numbers(errors) == [n for n in range(1, 61) if not n % 3 or n > 55]
    assert max(sizes_bytes) < before_bytes + 3 * parts.MAX_BYTES < 1.5 * before_bytes
    long.plane.admin.ok("DELETE", "tenants/acme")
    late = parts.loose(long.id, [parts.LineEntry(56, "output", 1)])
    with pytest.raises(parts.Unwanted):
        parts.store(long.plane.database, blobs, late, [b"\n"], long.scratch)
    for collect in (files.collect, parts.collect):
        collect(long.plane.database, blobs, time.time() + parts.KILLING_S)
    assert long.stored_bytes() == 0


def test_results_in_the_database_join_the_others(long):
    old = [n for n in range(1, 41) if n != 7]
    rows = [{"line": n, "succeeded": True, "content": content(n)} for n in old]
    plane, services = long.plane, long.plane.services
    with plane.database.writing() as connection:
        connection.execute(tables.results.insert().values(batch_id=long.id), rows)
        connection.execute(tables.results.insert().values(batch_id="gone"), rows)
        batches.count(connection, long.batch, 0, [Counts(completed=len(old))])
    old_results.sweep(plane.database, 0.0)
    old_results.move(plane.settings, plane.database, services.blobs, long.batch, long.scratch)
    assert plane.read(lambda connection: connection.execute(tables.results.select()).all()) == []
    assert [n for n in range(1, 61) if long.keeper().was_kept(n)] == old
    long.keep([7])
    assert long.publish()[1] == [json.loads(content(n)) for n in range(1, 41)]


def test_a_backup_has_the_results_of_running_and_of_finished_batches(long, tmp_path):
    long.keep([2, 1, 20])
    long.outputs().sort(2)
    for name in ("running", "finished"):
        made = backup(long.plane.settings, tmp_path / name)
        saved = b"".join(path.read_bytes() for path in (tmp_path / name).glob("blobs/files/*"))
        assert made.lost == [] and all(content(n) in saved for n in (1, 2, 20))
        if name == "running":
            long.publish()


@ONE_DATABASE
def test_a_lost_part_and_a_list_with_no_room_do_not_keep_the_rest_back(long, monkeypatch):
    long.keep([1])
    long.keep([2])
    lost, _ = long.plane.read(parts.of, long.id, "loose")
    long.plane.services.blobs.delete(parts.key(lost.id))
    long.plane.admin.ok("PATCH", "tenants/acme", json={"max_storage_bytes": 0})
    monkeypatch.setattr(limits, "BATCH_OVERDRAFT_BYTES", 1000)
    batch, answers, errors = long.publish()
    assert (numbers(answers), [row["error"]["code"] for row in errors]) == ([2], ["result_lost"])
    assert [error["code"] for error in batch["errors"]["data"]] == ["unanswered_not_listed"]


@ONE_DATABASE
def test_a_batch_is_cancelled_with_all_its_lines_on_a_full_disk(long, monkeypatch):
    long.keep([2, 1])
    monkeypatch.setattr(disk, "free_bytes", lambda _: 0)
    assert long.account.send("POST", "batches").json()["error"]["code"] == "disk_full"
    batch, answers, errors = long.publish()
    assert (batch["status"], numbers(answers + errors)) == ("cancelled", list(range(1, 61)))


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"messages": []}, 1),
        ({"prompt": "a", "n": 16}, 16),
        ({"prompt": [1, 2, 3], "n": 2}, 2),
        ({"prompt": [[1], [2], [3]], "n": 2}, 6),
        ({"prompt": ["1", "2"], "n": None}, 2),
        ({"n": "many"}, 1),
    ],
)
def test_a_line_takes_a_place_for_each_choice(fields, count):
    assert inputs.choices(msgspec.json.decode(line(0, fields), type=Line)) == count
