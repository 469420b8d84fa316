"""Stored responses. Each holds its whole conversation, so none depends on an earlier one."""

import time
from collections import Counter
from typing import Literal

import msgspec
from sqlalchemy import ColumnElement, Connection, func, select

from sublet import limits
from sublet.errors import Conflict, NotFound
from sublet.platform import clock
from sublet.platform.tenants import storage
from sublet.platform.tenants.keys import Caller
from sublet.store.database import Database
from sublet.store.tables.responses import responses

FORMAT_VERSION = 1
SWEPT_AT_ONCE = 500  # so that charges do not wait long, and a full disk has room for the log


class _Reply(msgspec.Struct):
    model: str


def save(connection: Connection, tenant_id: str, id: str, reply: bytes, items: bytes) -> None:
    """Raises TooLarge or Unavailable if the quota or the disk has no room for it."""
    size_bytes = len(reply) + len(items)
    # A running total finds the oldest to drop without adding up every row's size.
    own = responses.c.tenant_id == tenant_id
    before_bytes = connection.scalar(select(func.max(responses.c.end_bytes)).where(own)) or 0
    end_bytes = before_bytes + size_bytes
    _delete(connection, own, responses.c.end_bytes <= end_bytes - limits.MAX_STORED_RESPONSES_BYTES)
    storage.check_room(connection, tenant_id, size_bytes)
    row = {"format": FORMAT_VERSION, "created_at": time.time(), "end_bytes": end_bytes}
    content = {"id": id, "tenant_id": tenant_id, "reply": reply, "items": items}
    connection.execute(responses.insert(), row | content)
    storage.count(connection, tenant_id, "responses", size_bytes)


def load(connection: Connection, tenant_id: str, id: str, part: Literal["reply", "items"]) -> bytes:
    query = select(responses.c.format, responses.c[part]).where(*_live(tenant_id, id))
    if (row := connection.execute(query).first()) is None:
        raise _missing(id)
    if row.format > FORMAT_VERSION:
        raise Conflict(f"The response {id!r} was stored by a newer release of Sublet.")
    return bytes(row[1])


def check_use(connection: Connection, caller: Caller, id: str) -> None:
    """A key for some functions reaches only their responses."""
    if caller.functions:
        reply = load(connection, caller.tenant.id, id, "reply")
        caller.check_use(msgspec.json.decode(reply, type=_Reply).model)


def load_for(
    connection: Connection, caller: Caller, id: str, part: Literal["reply", "items"]
) -> bytes:
    check_use(connection, caller, id)
    return load(connection, caller.tenant.id, id, part)


def delete(connection: Connection, tenant_id: str, id: str) -> None:
    if not _delete(connection, *_live(tenant_id, id)):
        raise _missing(id)


def delete_some(connection: Connection, tenant_id: str) -> bool:
    """Gives whether there were any."""
    return _delete_some(connection, responses.c.tenant_id == tenant_id)


def sweep(database: Database, now: float) -> None:
    """Delete the expired ones, which nobody can read any more."""
    is_expired = responses.c.created_at <= now - limits.RESPONSE_RETENTION_S
    while True:
        with database.writing() as connection:
            if not _delete_some(connection, is_expired):
                return


def _delete_some(connection: Connection, which: ColumnElement[bool]) -> bool:
    some = select(responses.c.id).where(which).limit(SWEPT_AT_ONCE)
    return _delete(connection, responses.c.id.in_(some))


def _delete(connection: Connection, *which: ColumnElement[bool]) -> bool:
    size_bytes = func.length(responses.c.reply) + func.length(responses.c["items"])
    gone = responses.delete().where(*which).returning(responses.c.tenant_id, size_bytes)
    freed_bytes = Counter[str]()
    for tenant_id, row_bytes in connection.execute(gone).all():
        freed_bytes[tenant_id] += row_bytes
    for tenant_id, total_bytes in freed_bytes.items():
        storage.count(connection, tenant_id, "responses", -total_bytes)
    return bool(freed_bytes)


def _live(tenant_id: str, id: str) -> list[ColumnElement[bool]]:
    if not id.isascii() or not id.isprintable():  # PostgreSQL refuses some text outright
        raise _missing(id)
    is_kept = responses.c.created_at > clock.now() - limits.RESPONSE_RETENTION_S
    return [responses.c.id == id, responses.c.tenant_id == tenant_id, is_kept]


def _missing(id: str) -> NotFound:
    return NotFound(
        f"There is no stored response {id[: limits.MAX_NAME_CHARS]!r}. It was not stored, was "
        "deleted or has expired.",
        code="response_not_found",
    )
