"""Whose turn it is. It follows from the jobs table alone, so every runner finds the same."""

from sqlalchemy import Connection, func, select

from sublet.functions import compression
from sublet.platform.jobs import jobs
from sublet.platform.jobs.jobs import Lane, Startable
from sublet.store.tables.jobs import jobs as table

# On each runner.
SLOTS: dict[Lane, int] = {
    "lora": 2,
    "download": 4,
    "backbone": 1,
    "model": 2,
    "delta": compression.MAX_AT_ONCE,
    "batch": 4,
}
OWNER_SLOTS = SLOTS | {
    "download": 2,
    "model": 1,
    "delta": 1,
    "batch": 2,
}  # of those, for one tenant


def due(connection: Connection, runner: str) -> list[str]:
    """The jobs that the runner should start now.

    Owners take turns, so one tenant's thousand deploys do not hold up another's.
    """
    waiting = jobs.startable(connection)
    if not waiting:
        return []
    taken = [(job.lane, job.owner) for job in jobs.building(connection, runner=runner)]
    started_at = _last_starts(connection)

    def has_slot(job: Startable) -> bool:
        owners = [owner for lane, owner in taken if lane == job.lane]
        return len(owners) < SLOTS[job.lane] and owners.count(job.owner) < OWNER_SLOTS[job.lane]

    def turn(job: Startable) -> tuple[float, float]:
        return started_at.get((job.lane, job.owner), 0.0), job.started_at or 0.0

    chosen: list[str] = []
    while waiting := [job for job in waiting if has_slot(job) and job.id not in chosen]:
        job = min(waiting, key=turn)
        chosen.append(job.id)
        taken.append((job.lane, job.owner))
        started_at[job.lane, job.owner] = max(started_at.values(), default=0.0) + 1
    return chosen


def _last_starts(connection: Connection) -> dict[tuple[str, str], float]:
    """By lane and owner."""
    query = select(table.c.lane, table.c.owner, func.max(table.c.started_at))
    query = query.where(table.c.owner.in_(select(table.c.owner).filter_by(status="queued")))
    rows = connection.execute(query.group_by(table.c.lane, table.c.owner))
    return {(lane, owner): started_at or 0.0 for lane, owner, started_at in rows}
