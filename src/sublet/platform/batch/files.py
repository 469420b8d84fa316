"""Tenants' files: a row for each, and its content in the blob store.

An upload's content is one blob, and that of a batch's output is a list of parts.
The row comes before the content and goes after it, so no crash leaves content without a row.
"""

from pathlib import Path

import msgspec
from sqlalchemy import Connection, Select, exists, func, select

from sublet import limits
from sublet.errors import Conflict, NotFound
from sublet.functions import releases
from sublet.platform import clock
from sublet.platform.batch import parts
from sublet.platform.tenants import storage
from sublet.store.blobs import Blobs
from sublet.store.database import Database
from sublet.store.tables.batches import batches, files

COLLECTED_AT_ONCE = 256


class File(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    tenant_id: str
    name: str
    purpose: str
    size_bytes: int
    created_at: float
    expires_at: float


def key(id: str) -> str:
    return f"files/{id}"


def keys(connection: Connection, tenant_id: str, id: str) -> tuple[File, list[str]]:
    """The file, and the blobs that are its content, in order."""
    file, found = get(connection, tenant_id, id), parts.of(connection, id, "output", "error")
    return file, [parts.key(part.id) for part in found] or [key(id)]


def output_name(batch_id: str, target: parts.Target) -> str:
    return f"{batch_id}_{target}.jsonl"


def add(connection: Connection, file: File, is_stored: bool = False) -> None:
    """It counts in the quota from now, and is seen once `store` has its content."""
    connection.execute(files.insert(), msgspec.structs.asdict(file) | {"is_stored": is_stored})


def admit(connection: Connection, file: File) -> None:
    releases.check_room(file.size_bytes, storage.room_bytes(connection, file.tenant_id))
    count = select(func.count()).select_from(_visible(file.tenant_id).subquery())
    if connection.execute(count).scalar_one() >= limits.MAX_FILES:
        raise Conflict(f"A tenant can have {limits.MAX_FILES:,} files. Delete some first.")
    add(connection, file)


def store(database: Database, blobs: Blobs, file: File, source: Path) -> None:
    """Take `source` away, as the content of a file that was added."""
    blobs.put(source, key(file.id))
    with database.writing() as connection:
        connection.execute(files.update().filter_by(id=file.id).values(is_stored=True))


def abandon(connection: Connection, file: File) -> None:
    """Give back the room of a file that could not be stored."""
    connection.execute(files.update().filter_by(id=file.id).values(is_stored=True, expires_at=0.0))


def get(connection: Connection, tenant_id: str, id: str) -> File:
    row = connection.execute(_visible(tenant_id).filter_by(id=id)).first()
    if row is None:
        raise NotFound(f"There is no file {id[: limits.MAX_NAME_CHARS]!r}.")
    return _file(row)


def page(
    connection: Connection, tenant_id: str, purpose: str, order: str, after: str, limit: int
) -> list[File]:
    """In order of creation, "asc" or "desc"."""
    query = _visible(tenant_id).order_by(files.c.id if order == "asc" else files.c.id.desc())
    if purpose:
        query = query.filter_by(purpose=purpose)
    if after:
        query = query.where(files.c.id > after if order == "asc" else files.c.id < after)
    return [_file(row) for row in connection.execute(query.limit(limit))]


def delete(connection: Connection, tenant_id: str, id: str) -> None:
    get(connection, tenant_id, id)
    connection.execute(files.update().filter_by(id=id).values(expires_at=0.0))


def delete_all(connection: Connection, tenant_id: str) -> None:
    connection.execute(files.update().filter_by(tenant_id=tenant_id).values(expires_at=0.0))


def delete_outputs(connection: Connection, tenant_id: str, batch_id: str) -> None:
    names = [output_name(batch_id, "output"), output_name(batch_id, "error")]
    change = files.update().filter_by(tenant_id=tenant_id, purpose="batch_output")
    connection.execute(change.where(files.c.name.in_(names)).values(is_stored=True, expires_at=0.0))


def collect(database: Database, blobs: Blobs, now: float, **conditions: str) -> None:
    """Remove what has expired or was deleted, unless an unfinished batch reads it."""
    is_read = exists().where(batches.c.input_file_id == files.c.id, batches.c.finished_at.is_(None))
    is_spent = files.c.is_stored & (files.c.expires_at <= now) & ~is_read
    is_abandoned = ~files.c.is_stored & (files.c.created_at < now - parts.STORING_S)
    query = select(files.c.id).filter_by(**conditions).where(is_spent | is_abandoned)
    with database.reading() as connection:
        ids = connection.scalars(query.limit(COLLECTED_AT_ONCE)).all()
    for id in ids:
        blobs.delete(key(id))
    if ids:
        with database.writing() as connection:
            connection.execute(files.delete().where(files.c.id.in_(ids)))
            parts.discard_all(connection, ids)
        parts.collect(database, blobs, now, *ids)


def _visible(tenant_id: str) -> Select[*tuple[object, ...]]:
    query = select(files).filter_by(tenant_id=tenant_id, is_stored=True)
    return query.where(files.c.expires_at > clock.now())


def _file(row: object) -> File:
    return msgspec.convert(row, File, from_attributes=True)
