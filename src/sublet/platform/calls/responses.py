"""Stored responses. Each holds its whole conversation, so none depends on an earlier one."""

import time
from typing import Literal

from sqlalchemy import ColumnElement, Connection, func, select

from sublet import limits
from sublet.errors import Conflict, NotFound
from sublet.platform import clock
from sublet.store.database import Database
from sublet.store.tables.responses import responses

FORMAT_VERSION = 1
SWEPT_AT_ONCE = 500  # so that charges do not wait long for the database


def save(connection: Connection, tenant_id: str, id: str, reply: bytes, items: bytes) -> None:
    """A running total finds the oldest to drop without adding up every row's size."""
    own = responses.c.tenant_id == tenant_id
    before_bytes = connection.scalar(select(func.max(responses.c.end_bytes)).where(own)) or 0
    end_bytes = before_bytes + len(reply) + len(items)
    row = {"format": FORMAT_VERSION, "created_at": time.time(), "end_bytes": end_bytes}
    content = {"id": id, "tenant_id": tenant_id, "reply": reply, "items": items}
    connection.execute(responses.insert(), row | content)
    is_old = responses.c.end_bytes <= end_bytes - limits.MAX_STORED_RESPONSES_BYTES
    connection.execute(responses.delete().where(own, is_old))


def load(connection: Connection, tenant_id: str, id: str, part: Literal["reply", "items"]) -> bytes:
    query = select(responses.c.format, responses.c[part]).where(*_live(tenant_id, id))
    if (row := connection.execute(query).first()) is None:
        raise _missing(id)
    if row.format > FORMAT_VERSION:
        raise Conflict(f"The response {id!r} was stored by a newer release of Sublet.")
    return bytes(row[1])


def delete(connection: Connection, tenant_id: str, id: str) -> None:
    if not connection.execute(responses.delete().where(*_live(tenant_id, id))).rowcount:
        raise _missing(id)


def delete_all(connection: Connection, tenant_id: str) -> None:
    connection.execute(responses.delete().where(responses.c.tenant_id == tenant_id))


def sweep(database: Database, now: float) -> None:
    """Delete the expired ones, which nobody can read any more."""
    is_expired = responses.c.created_at <= now - limits.RESPONSE_RETENTION_S
    some = select(responses.c.id).where(is_expired).limit(SWEPT_AT_ONCE)
    while True:
        with database.writing() as connection:
            if not connection.execute(responses.delete().where(responses.c.id.in_(some))).rowcount:
                return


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
