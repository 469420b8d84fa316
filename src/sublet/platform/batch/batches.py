"""The table of batches.

    validating -> in_progress -> finalizing -> completed, expired or failed
                              -> cancelling -> cancelled

Results are taken only while a batch is in progress, and one for each line.
"""

import time
from typing import Any, Literal

import msgspec
from sqlalchemy import Connection, func, select

from sublet import limits
from sublet.errors import Conflict, InvalidInput, NotFound, Overloaded
from sublet.platform.batch import files, parts
from sublet.platform.batch.inputs import Problem, Survey
from sublet.platform.jobs import jobs
from sublet.platform.tenants import storage
from sublet.store.database import Database
from sublet.store.tables.batches import batches

WINDOW_S = 24 * 3600

Ending = Literal["completed", "expired", "failed", "cancelled"]
Status = Literal["validating", "in_progress", "finalizing", "cancelling", Ending]


class Counts(msgspec.Struct, frozen=True, kw_only=True):
    """What lines add to their batch."""

    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    result_bytes: int = 0


class Batch(Counts, frozen=True, kw_only=True):
    id: str
    tenant_id: str
    key_id: str
    endpoint: str
    input_file_id: str
    metadata: dict[str, str] | None
    output_lifetime_s: int
    status: Status = "validating"
    reached_at: dict[str, float] = {}
    ending: Ending | None = None
    errors: list[Problem] = []
    model: str | None = None
    total: int = 0
    output_file_id: str | None = None
    error_file_id: str | None = None
    created_at: float
    expires_at: float
    finished_at: float | None = None


def create(connection: Connection, batch: Batch) -> None:
    if files.get(connection, batch.tenant_id, batch.input_file_id).purpose != "batch":
        raise InvalidInput("The input file must have the purpose 'batch'.", param="input_file_id")
    if refusal := storage.record_refusal(connection, batch.tenant_id):
        raise refusal
    if count_open(connection, batch.tenant_id) >= limits.MAX_OPEN_BATCHES:
        raise Overloaded(f"{limits.MAX_OPEN_BATCHES} of your batches are unfinished. Try later.")
    connection.execute(batches.insert(), msgspec.to_builtins(batch))
    job = jobs.Job(
        id=batch.id,
        owner=batch.tenant_id,
        subject=_subject(batch),
        lane="batch",
        created_at=batch.created_at,
    )
    jobs.add(connection, job)


def count_open(connection: Connection, tenant_id: str) -> int:
    query = select(func.count()).where(batches.c.tenant_id == tenant_id)
    return connection.execute(query.where(batches.c.finished_at.is_(None))).scalar_one()


def get(connection: Connection, tenant_id: str, id: str) -> Batch:
    row = connection.execute(select(batches).filter_by(id=id, tenant_id=tenant_id)).first()
    if row is None:
        raise NotFound(f"There is no batch {id[: limits.MAX_NAME_CHARS]!r}.")
    return _batch(row)


def page(connection: Connection, tenant_id: str, after: str, limit: int) -> list[Batch]:
    """Newest first."""
    query = select(batches).filter_by(tenant_id=tenant_id).order_by(batches.c.id.desc())
    query = query.where(batches.c.id < after) if after else query
    return [_batch(row) for row in connection.execute(query.limit(limit))]


def cancel(connection: Connection, tenant_id: str, id: str) -> Batch:
    """Nothing is charged after this."""
    batch = get(connection, tenant_id, id)
    if batch.ending not in (None, "cancelled"):
        raise Conflict(f"This batch is {batch.status}, so it cannot be cancelled.")
    if batch.ending:
        return batch
    cancelling = _advance(connection, batch, "cancelling", ending="cancelled")
    if batch.status == "in_progress":
        return cancelling
    jobs.cancel(connection, tenant_id, _subject(batch))
    return finish(connection, cancelling)


def begin(connection: Connection, batch: Batch, survey: Survey) -> Batch:
    if survey.problems:
        errors = msgspec.to_builtins(survey.problems)
        ending = {"ending": "failed", "errors": errors, "finished_at": time.time()}
        return _advance(connection, batch, "failed", **ending, result_bytes=0)
    return _advance(connection, batch, "in_progress", total=survey.total, model=survey.model)


def count(connection: Connection, batch: Batch, lines_so_far: int, more: list[Counts]) -> None:
    """Raises `Unwanted` unless the batch is in progress, and has results for just so many lines."""
    change = batches.update().filter_by(id=batch.id, status="in_progress")
    change = change.where(batches.c.completed + batches.c.failed == lines_so_far)
    sums = {
        name: batches.c[name] + sum(getattr(each, name) for each in more)
        for name in Counts.__struct_fields__
    }
    if not connection.execute(change.values(sums)).rowcount:
        raise parts.Unwanted


def close(connection: Connection, batch: Batch, ending: Ending, *errors: Problem) -> Batch:
    """Take no more results."""
    return _advance(
        connection, batch, "finalizing", ending=ending, errors=msgspec.to_builtins(list(errors))
    )


def finish(connection: Connection, batch: Batch, *problems: Problem, **file_ids: str) -> Batch:
    """A line with no result counts as failed."""
    assert batch.ending
    last = {"failed": batch.total - batch.completed, "result_bytes": 0, "finished_at": time.time()}
    errors = msgspec.to_builtins([*batch.errors, *problems])
    parts.discard_all(connection, [batch.id])  # what its killed attempts left
    return _advance(connection, batch, batch.ending, errors=errors, **last, **file_ids)


def delete_all(connection: Connection, tenant_id: str) -> None:
    """A tenant's batches and files."""
    gone = batches.delete().filter_by(tenant_id=tenant_id)
    rows = connection.execute(gone.returning(batches.c.id, batches.c.finished_at)).all()
    parts.discard_all(connection, [row.id for row in rows if row.finished_at is None])
    files.delete_all(connection, tenant_id)


def forget_old(database: Database, now: float) -> None:
    with database.writing() as connection:
        is_old = batches.c.finished_at < now - limits.MAX_FILE_LIFETIME_S
        connection.execute(batches.delete().where(is_old))


def _advance(connection: Connection, batch: Batch, status: Status, **values: Any) -> Batch:
    """The batch as it is now: unchanged, if something else had moved it on first."""
    change = batches.update().filter_by(id=batch.id, status=batch.status)
    reached_at = batch.reached_at | {status: time.time()}
    connection.execute(change.values(status=status, reached_at=reached_at, **values))
    return get(connection, batch.tenant_id, batch.id)


def _subject(batch: Batch) -> str:
    return f"batches/{batch.id}"  # which no function can be named


def _batch(row: object) -> Batch:
    return msgspec.convert(row, Batch, from_attributes=True)
