"""The blobs that hold batches' results: a row for each, and its content in the blob store.

Lines are stored as they end, in `loose` parts. Those are then sorted, a few at a time, into the
parts of the `output` and the `error` file. As with files, the row comes before the content and
goes after it.
"""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, case, func, select

from sublet import limits
from sublet.store.blobs import Blobs
from sublet.store.database import Database, new_id, upsert
from sublet.store.tables.batches import batches, parts

MAX_BYTES = 4 * limits.MIB  # unless one line has more
STORING_S = 3600.0  # content that has not arrived by then never will
KILLING_S = 5.0  # by when an attempt at a batch that is gone has been stopped
COLLECTED_AT_ONCE = 256
IS_IN_USE = parts.c.discard_at.is_(None)

Target = Literal["output", "error"]


class LineEntry(NamedTuple):
    """A line of a loose part."""

    number: int
    target: Target
    size_bytes: int


class Part(msgspec.Struct, frozen=True, kw_only=True):
    id: str = msgspec.field(default_factory=lambda: new_id("part"))
    owner_id: str
    kind: Literal["loose", Target]
    last_line: int
    size_bytes: int
    lines: list[LineEntry] = []


class Unwanted(Exception):
    """Its batch takes no more, or another attempt at it came first. This undoes a transaction."""


def key(id: str) -> str:
    return f"files/{id}"


def loose(batch_id: str, lines: list[LineEntry]) -> Part:
    last_line, size_bytes = max(e.number for e in lines), sum(e.size_bytes for e in lines)
    return Part(
        owner_id=batch_id, kind="loose", last_line=last_line, size_bytes=size_bytes, lines=lines
    )


def store(
    database: Database, blobs: Blobs, part: Part, content: Iterable[bytes], scratch: Path
) -> None:
    """It will be removed again, unless `confirm` follows."""
    row = msgspec.structs.asdict(part) | {"discard_at": time.time() + STORING_S}
    with database.writing(durable=False) as connection:
        owner = select(batches.c.id).filter_by(id=part.owner_id, finished_at=None)
        if not connection.scalar(owner):  # its parts were discarded, and this one would stay
            raise Unwanted
        connection.execute(upsert(parts).on_conflict_do_update(["id"], set_=row), row)
    with (scratch / part.id).open("wb") as file:
        file.writelines(content)
    blobs.put(scratch / part.id, key(part.id))


def confirm(connection: Connection, part: Part) -> None:
    change = parts.update().filter_by(id=part.id).where(parts.c.discard_at > time.time())
    if not connection.execute(change.values(discard_at=None)).rowcount:
        raise Unwanted


def is_confirmed(connection: Connection, part: Part) -> bool:
    return bool(connection.scalar(select(parts.c.id).filter_by(id=part.id).where(IS_IN_USE)))


def of(connection: Connection, owner_id: str, *kinds: str) -> list[Part]:
    """In the order of their lines."""
    query = select(parts).filter_by(owner_id=owner_id).where(IS_IN_USE, parts.c.kind.in_(kinds))
    rows = connection.execute(query.order_by(parts.c.last_line)).all()
    return msgspec.convert(rows, list[Part], from_attributes=True)


def last_sorted_line(connection: Connection, batch_id: str) -> int:
    """Every line up to this one is in a part of one of the two files."""
    query = select(func.max(parts.c.last_line)).where(parts.c.owner_id == batch_id)
    return connection.scalar(query.where(IS_IN_USE, parts.c.kind != "loose")) or 0


def hand_over(connection: Connection, batch_id: str, target: Target, file_id: str) -> None:
    change = parts.update().filter_by(owner_id=batch_id, kind=target).where(IS_IN_USE)
    connection.execute(change.values(owner_id=file_id))


def discard_sorted(connection: Connection, batch_id: str, last_line: int) -> None:
    is_sorted = (parts.c.kind == "loose") & (parts.c.last_line <= last_line) & IS_IN_USE
    _discard(connection, (parts.c.owner_id == batch_id) & is_sorted)


def discard_all(connection: Connection, owner_ids: Iterable[str]) -> None:
    for id in owner_ids:
        _discard(connection, parts.c.owner_id == id)


def collect(database: Database, blobs: Blobs, now: float, *owner_ids: str) -> None:
    """Remove some of those that were discarded: these owners', or anybody's."""
    query = select(parts.c.id).where(parts.c.discard_at <= now).limit(COLLECTED_AT_ONCE)
    query = query.where(parts.c.owner_id.in_(owner_ids)) if owner_ids else query
    with database.reading() as connection:
        ids = connection.scalars(query).all()
    for id in ids:
        blobs.delete(key(id))
    if ids:
        with database.writing(serial=False, durable=False) as connection:
            connection.execute(parts.delete().where(parts.c.id.in_(ids)))


def _discard(connection: Connection, which: ColumnElement[bool]) -> None:
    """One that is not confirmed may still be on its way."""
    at = case((IS_IN_USE, 0.0), else_=time.time() + KILLING_S)
    connection.execute(parts.update().where(which).values(discard_at=at))
