"""Moves the results that schema 0001 kept in the database to the blob store."""

from pathlib import Path

from sqlalchemy import Connection, exists, func, select, tuple_

from sublet import limits
from sublet.errors import Unavailable
from sublet.platform.batch import files, parts
from sublet.platform.batch.batches import Batch
from sublet.platform.batch.parts import LineEntry
from sublet.settings import Settings
from sublet.store import disk, sqlite_file
from sublet.store.blobs import Blobs
from sublet.store.database import Database
from sublet.store.tables.batches import batches, results

ROWS_AT_ONCE = 1000  # as the ledger waits for every writer


def move(settings: Settings, database: Database, blobs: Blobs, batch: Batch, scratch: Path) -> None:
    """They were charged and counted then. A row goes in the transaction that confirms its part."""
    _check_disk(settings, database, batch)
    while True:
        with database.reading() as connection:
            if not (lines := _some(connection, batch)):
                return
            mine = (results.c.batch_id == batch.id) & (results.c.line <= lines[-1].number)
            query = select(results.c.content).where(mine).order_by(results.c.line)
            content = connection.scalars(query).all()
        part = parts.loose(batch.id, lines)
        disk.make_room(Path(settings.data), part.size_bytes)
        parts.store(database, blobs, part, content, scratch)
        with database.writing() as connection:
            if connection.execute(results.delete().where(mine)).rowcount != len(lines):
                raise parts.Unwanted
            parts.confirm(connection, part)
            files.delete_outputs(connection, batch.tenant_id, batch.id)  # of a finish cut short
        if not settings.database_url:
            sqlite_file.shrink(settings.database_path)


def sweep(database: Database, now: float) -> None:
    """Delete those of the batches that have ended, or went with their tenant."""
    is_needed = exists().where(batches.c.id == results.c.batch_id, batches.c.finished_at.is_(None))
    some = select(results.c.batch_id, results.c.line).where(~is_needed).limit(ROWS_AT_ONCE)
    for _ in range(16):  # the job process has more to do
        with database.reading() as connection:
            if not (keys := [tuple(row) for row in connection.execute(some)]):
                return
        with database.writing(serial=False) as connection:
            connection.execute(results.delete().where(tuple_(*results.primary_key).in_(keys)))


def _check_disk(settings: Settings, database: Database, batch: Batch) -> None:
    """A database that had no room to be rewritten keeps its size until they have all left it."""
    if settings.database_url or settings.s3_url or sqlite_file.can_shrink(settings.database_path):
        return
    query = select(func.sum(func.length(results.c.content))).where(results.c.batch_id == batch.id)
    with database.reading() as connection:
        size_bytes = connection.scalar(query)
    need_bytes = (size_bytes or 0) + limits.DISK_FLOOR_BYTES
    if size_bytes and need_bytes > disk.free_bytes(Path(settings.data)):
        message = f"Its results need {need_bytes:,} free bytes in {settings.data}."
        raise Unavailable(message, code=disk.FULL)


def _some(connection: Connection, batch: Batch) -> list[LineEntry]:
    """The first rows, as many as fit in a part."""
    query = select(results.c.line, results.c.succeeded, func.length(results.c.content))
    query = query.where(results.c.batch_id == batch.id).order_by(results.c.line)
    lines, total_bytes = list[LineEntry](), 0
    for number, succeeded, size_bytes in connection.execute(query.limit(ROWS_AT_ONCE)).all():
        total_bytes += size_bytes
        if lines and total_bytes > parts.MAX_BYTES:
            break
        lines.append(LineEntry(number, "output" if succeeded else "error", size_bytes))
    return lines
