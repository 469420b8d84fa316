"""What several runners agree on through the database: turns, lost attempts and chores."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from sublet.platform.jobs import chores, jobs, lanes, runner
from sublet.platform.jobs.jobs import Job

numbers = itertools.count()


def add(connection, owner, lane, count=1):
    ids = [f"{owner}-{next(numbers)}" for _ in range(count)]
    for id in ids:
        jobs.add(
            connection, Job(id=id, owner=owner, subject=id, lane=lane, created_at=next(numbers))
        )
    return ids


def test_tenants_take_turns_and_each_runner_has_its_own_slots(database):
    with database.writing() as connection:
        flood, [late] = add(connection, "a", "lora", 9), add(connection, "b", "lora")
        slow = add(connection, "a", "delta", 2)
        assert set(lanes.due(connection, "one")) == {flood[0], late, slow[0]}
        first, *_ = [jobs.start(connection, id, "one") for id in (flood[0], late, slow[0])]
        assert lanes.due(connection, "one") == []
        assert set(lanes.due(connection, "two")) == {flood[1], flood[2], slow[1]}
        jobs.succeed(connection, first, {})
        newcomer = add(connection, "c", "lora")
        assert lanes.due(connection, "one") == newcomer


def test_a_batch_that_gives_way_goes_behind_those_that_wait(database):
    with database.writing() as connection:
        ids = add(connection, "a", "batch", 3)
        first, _ = [jobs.start(connection, id, "one") for id in lanes.due(connection, "one")]
        jobs.requeue(connection, first)
        assert lanes.due(connection, "one") == [ids[2]]


def test_only_an_attempt_that_stopped_beating_is_given_to_another(database):
    lapses = runner.Lapses(database)
    with database.writing() as connection:
        living, dead = [jobs.start(connection, id) for id in add(connection, "a", "lora", 2)]
    for now_s in (0, runner.LAPSE_S - 1, runner.LAPSE_S):
        with database.writing() as connection:
            assert jobs.beat(connection, living) and not jobs.startable(connection)
        lapses.interrupt(now_s)
    with database.writing() as connection:
        assert [job.id for job in jobs.startable(connection)] == [dead.id]
        successor = jobs.start(connection, dead.id)
        assert jobs.beat(connection, successor) and not jobs.beat(connection, dead)
        with pytest.raises(jobs.Superseded):
            jobs.succeed(connection, dead, {})


def test_a_batch_is_never_given_up(database):
    with database.writing() as connection:
        [id] = add(connection, "a", "batch")
        for _ in range(2 * jobs.MAX_KILLS):
            jobs.interrupt(connection, jobs.start(connection, id))
        job = jobs.find(connection, id)
        assert job.status == "queued" and job.not_before > job.started_at


def test_a_delay_ends_if_the_clock_is_set_back_during_it(database, monkeypatch):
    with database.writing() as connection:
        [id] = add(connection, "a", "lora")
        monkeypatch.setattr(jobs, "time", SimpleNamespace(time=lambda: 86_400.0))
        jobs.requeue(connection, jobs.start(connection, id), jobs.MAX_DELAY_S)
        assert not jobs.startable(connection)
        jobs.time.time = lambda: 0.0
        assert jobs.startable(connection)


def test_a_chore_happens_once_in_its_period_however_many_try(database):
    done = []
    chore = chores.Chore("count", 3600, lambda _, now: done.append(now))
    with ThreadPoolExecutor(4) as replicas:
        for now in (0.0, 3599.0, 3600.0, 3601.0):
            list(replicas.map(chores.run_if_due, [database] * 4, [chore] * 4, [now] * 4))
    assert done == [0, 3600]


def test_a_chore_that_failed_is_tried_again_sooner(database):
    with pytest.raises(ZeroDivisionError):
        chores.run_if_due(database, chores.Chore("count", 3600, lambda _, now: 1 / now), 0.0)
    done = []
    chore = chores.Chore("count", 3600, lambda _, now: done.append(now))
    for now in (1.0, chores.CLAIM_S):
        chores.run_if_due(database, chore, now)
    assert done == [chores.CLAIM_S]
