"""The jobs table, which is the truth about every build and batch. A queue says when to look.

    queued -> building -> ready or failed, or back to queued if its process was killed

Each start counts an attempt, and only the latest attempt may write, so a job ends exactly once.
"""

import contextlib
import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import msgspec
from sqlalchemy import Connection, Update, func, select

from sublet.errors import Conflict, NotFound, SubletError
from sublet.platform.tenants import audit
from sublet.settings import Settings
from sublet.store.database import Database, upsert
from sublet.store.tables.jobs import jobs

OPERATOR = "operator"  # the owner of backbones' jobs
MAX_KILLS = 3  # of a build. A batch is tried until it ends, ever more slowly
MAX_DELAY_S = 60.0
RETENTION_S = 7 * 24 * 3600  # of a finished job, and so of its idempotency key
UNFINISHED = jobs.c.finished_at.is_(None)
_BUILDS = select(jobs).where(jobs.c.lane != "batch")

# Each lane has its own processes, so that a slow job never holds up a quick one.
# A tenant's hub id starts in "download", and moves on if it turns out to be a whole model.
Lane = Literal["lora", "download", "backbone", "model", "delta", "batch"]


class Job(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    owner: str
    subject: str
    lane: Lane
    spec: str = ""
    upload_bytes: int = 0
    idempotency_key: str | None = None
    fingerprint: str = ""  # of the whole request, to tell a repeat from a reuse of its key
    status: Literal["queued", "building", "ready", "failed"] = "queued"
    attempts: int = 0
    kills: int = 0
    runner: str | None = None
    beats: int = 0
    token_pad: bytes | None = None
    stage: str | None = None
    progress: float = 0.0
    result: dict[str, Any] | None = None
    error: dict[str, str | None] | None = None
    created_at: float
    not_before: float = 0.0
    started_at: float | None = None
    finished_at: float | None = None


class Startable(NamedTuple):
    id: str
    owner: str
    lane: Lane
    started_at: float | None


class Superseded(Exception):
    """The job was cancelled, or another attempt has it now."""


class Queue(Protocol):
    def announce(self, job_id: str) -> None:
        """Say that a job is queued. A lost or repeated announcement does no harm."""


class LocalQueue:
    """A named pipe that wakes the job process."""

    def __init__(self, settings: Settings) -> None:
        self._pipe = Path(settings.data) / "run" / "jobs.pipe"

    def announce(self, job_id: str) -> None:
        with contextlib.suppress(OSError):  # nobody listens just now
            descriptor = os.open(self._pipe, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(descriptor, b"!")
            finally:
                os.close(descriptor)

    def listen(self) -> int:
        """A descriptor that becomes readable at each announcement."""
        self._pipe.parent.mkdir(mode=0o700, exist_ok=True)
        self._pipe.unlink(missing_ok=True)
        os.mkfifo(self._pipe, 0o600)
        return os.open(self._pipe, os.O_RDWR | os.O_NONBLOCK)


def open_queue(settings: Settings) -> Queue:
    if settings.redis_url is None:
        return LocalQueue(settings)
    from sublet.platform.jobs import broker  # here, so that one machine does without Celery

    return broker.CeleryQueue(settings.redis_url)


def add(connection: Connection, job: Job) -> Job:
    """`job`, or the earlier one that the same request made under the same idempotency key."""
    connection.execute(upsert(jobs).on_conflict_do_nothing(), msgspec.structs.asdict(job))
    stored = by_key(connection, job.owner, job.idempotency_key) or job
    if stored.fingerprint != job.fingerprint:
        raise Conflict(
            "This Idempotency-Key was used for a request with other fields or files.",
            code="idempotency_key_reused",
        )
    return stored


def by_key(connection: Connection, owner: str, idempotency_key: str | None) -> Job | None:
    if idempotency_key is None:
        return None
    query = select(jobs).filter_by(owner=owner, idempotency_key=idempotency_key)
    row = connection.execute(query).first()
    return None if row is None else _job(row)


def get(connection: Connection, owner: str, subject: str, id: str) -> Job:
    row = connection.execute(_BUILDS.filter_by(id=id, owner=owner, subject=subject)).first()
    if row is None:
        raise NotFound(f"{subject!r} has no build {id!r}.")
    return _job(row)


def builds(
    connection: Connection, owner: str, after: str, limit: int, among: Collection[str] | None = None
) -> list[Job]:
    """Newest first."""
    query = _BUILDS.filter_by(owner=owner).order_by(jobs.c.id.desc()).limit(limit)
    if after:
        query = query.where(jobs.c.id < after)
    if among is not None:
        query = query.where(jobs.c.subject.in_(among))
    return [_job(row) for row in connection.execute(query)]


def find(connection: Connection, id: str) -> Job | None:
    row = connection.execute(select(jobs).filter_by(id=id)).first()
    return None if row is None else _job(row)


def backlog(connection: Connection, owner: str) -> tuple[int, int]:
    """The owner's unfinished builds: how many, and the bytes uploaded for them."""
    query = select(func.count(), func.sum(jobs.c.upload_bytes)).filter_by(owner=owner)
    count, upload_bytes = connection.execute(query.where(UNFINISHED, jobs.c.lane != "batch")).one()
    return count, int(upload_bytes or 0)


def unfinished(connection: Connection) -> dict[str, str]:
    """The status of each, by id."""
    rows = connection.execute(select(jobs.c.id, jobs.c.status).where(UNFINISHED))
    return {row.id: row.status for row in rows}


def startable(connection: Connection) -> list[Startable]:
    """Oldest first. The deploys of one name wait for each other, so the last one sent wins."""
    now = time.time()
    # A time too far ahead was written before the clock was set back.
    is_delayed = jobs.c.not_before.between(now, now + 2 * MAX_DELAY_S)
    is_ready = (jobs.c.status == "queued") & ~is_delayed
    query = select(*jobs.c[Startable._fields], jobs.c.subject, is_ready.label("is_ready"))
    query = query.where(UNFINISHED).order_by(jobs.c.status == "queued", jobs.c.created_at)
    firsts: dict[tuple[str, str], Any] = {}
    for row in connection.execute(query):
        firsts.setdefault((row.owner, row.subject), row)
    return [Startable(*row[:-2]) for row in firsts.values() if row.is_ready]


def start(connection: Connection, id: str, runner: str | None = None) -> Job | None:
    """None if somebody else started or cancelled it first."""
    change = jobs.update().filter_by(id=id, status="queued").values(status="building")
    change = change.values(
        attempts=jobs.c.attempts + 1, runner=runner, started_at=time.time(), progress=0.0
    )
    row = connection.execute(change.returning(jobs)).first()
    return None if row is None else _job(row)


def building(connection: Connection, **conditions: str) -> list[Job]:
    query = select(jobs).filter_by(status="building", **conditions)
    return [_job(row) for row in connection.execute(query)]


def beat(connection: Connection, job: Job) -> bool:
    """Show that the attempt lives. Gives whether the job is still its own."""
    return bool(connection.execute(_attempt(job).values(beats=jobs.c.beats + 1)).rowcount)


def report(connection: Connection, job: Job, stage: str, progress: float) -> None:
    _change(connection, job, stage=stage, progress=progress)


def requeue(connection: Connection, job: Job, /, delay_s: float = 0.0, **changes: Any) -> None:
    """End this attempt, unless something else has, and leave the job to another."""
    queued = {"status": "queued", "stage": None, "not_before": delay_s and time.time() + delay_s}
    connection.execute(_attempt(job).values(queued | changes))


def succeed(connection: Connection, job: Job, result: dict[str, Any]) -> None:
    _change(connection, job, **_ending("ready"), result=result, progress=1.0)


def fail(connection: Connection, job: Job, error: SubletError) -> bool:
    """Whether the job was still this attempt's."""
    return bool(connection.execute(_attempt(job).values(_failure(error))).rowcount)


def interrupt(connection: Connection, job: Job) -> None:
    """The attempt's process was killed. Unless it had ended the job, try again or give up."""
    kills = job.kills + 1
    if kills < MAX_KILLS or job.lane == "batch":
        requeue(connection, job, min(max(0, kills - MAX_KILLS), MAX_DELAY_S), kills=kills)
        return
    message = (
        f"The build was killed {MAX_KILLS} times, perhaps for lack of memory. Deploy "
        "again, and tell the operator if it keeps happening."
    )
    fail(connection, job, SubletError(message, code="build_killed"))
    audit.settle(connection)


def cancel(connection: Connection, owner: str, subject: str) -> int:
    """End the unfinished builds of a name that is being deleted. Gives how many there were."""
    error = Conflict(f"{subject!r} was deleted before this build finished.", code="cancelled")
    change = jobs.update().filter_by(owner=owner, subject=subject).where(UNFINISHED)
    return connection.execute(change.values(_failure(error))).rowcount


def cancel_one(connection: Connection, id: str) -> None:
    error = Conflict("The build was cancelled.", code="cancelled")
    connection.execute(jobs.update().filter_by(id=id).where(UNFINISHED).values(_failure(error)))


def delete_owner(connection: Connection, owner: str) -> None:
    """Forget its finished jobs, and end the rest, whose rows tell the sweeps what may go."""
    connection.execute(jobs.delete().filter_by(owner=owner).where(~UNFINISHED))
    error = Conflict("The tenant was deleted.", code="cancelled")
    connection.execute(jobs.update().filter_by(owner=owner).values(_failure(error)))


def forget_old(database: Database, now: float) -> None:
    with database.writing() as connection:
        connection.execute(jobs.delete().where(jobs.c.finished_at < now - RETENTION_S))


def _attempt(job: Job) -> Update:
    return jobs.update().filter_by(id=job.id, status="building", attempts=job.attempts)


def _change(connection: Connection, job: Job, **values: Any) -> None:
    if not connection.execute(_attempt(job).values(values)).rowcount:
        raise Superseded


def _ending(status: str) -> dict[str, Any]:
    return {"status": status, "stage": None, "token_pad": None, "finished_at": time.time()}


def _failure(error: SubletError) -> dict[str, Any]:
    return _ending("failed") | {"error": error.fields()}


def _job(row: object) -> Job:
    return msgspec.convert(row, Job, from_attributes=True)
