"""What a tenant takes of its storage quota, and of the database's disk.

Stored responses are counted as they come and go. Records, which are the rows of its audit log,
jobs, batches and keys, are many and small, so a chore measures them.
"""

import math
from collections.abc import Iterable
from typing import Literal

from sqlalchemy import ColumnElement, Connection, Text, cast, func, literal, select, union

from sublet import limits
from sublet.errors import SubletError, TooLarge
from sublet.functions import releases
from sublet.platform.jobs.jobs import backlog
from sublet.store import disk
from sublet.store.database import Database, disk_room_bytes, upsert
from sublet.store.tables.batches import batches
from sublet.store.tables.jobs import jobs
from sublet.store.tables.row_sizes import row_sizes
from sublet.store.tables.tenancy import audit_log, keys, tenants

ROW_BYTES = 400  # of a record's fixed columns and indexes
MEASURE_EVERY_S = 60.0

Kind = Literal["responses", "records"]

# Each table's column of the tenant, and those whose size a tenant has a say in.
_RECORDS = (
    (audit_log.c.tenant_id, audit_log.c["path", "details"]),
    (jobs.c.owner, jobs.c["spec", "idempotency_key", "result", "error"]),
    (batches.c.tenant_id, batches.c["metadata", "errors", "model"]),
    (keys.c.tenant_id, keys.c["name", "scopes"]),
)


def room_bytes(connection: Connection, tenant_id: str) -> int:
    """What is left of the quota, beside the uploads that wait for their builds."""
    return releases.room_bytes(connection, tenant_id) - backlog(connection, tenant_id)[1]


def others_bytes(connection: Connection, tenant_id: str) -> int:
    """The room above the reserve that it must leave, since quotas may promise more than the disk.

    This stays the same as the tenant writes, and shrinks as others do.
    """
    if math.isinf(free_bytes := disk_room_bytes(connection)):
        return 0
    own_bytes = releases.stored_bytes(connection, tenant_id) + backlog(connection, tenant_id)[1]
    return max(0, int(free_bytes) + own_bytes) * limits.DISK_LEFT_PERCENT // 100


def disk_share_bytes(connection: Connection, tenant_id: str) -> float:
    """What it may yet store on the database's disk."""
    return disk_room_bytes(connection) - others_bytes(connection, tenant_id)


def check_room(connection: Connection, tenant_id: str, size_bytes: int) -> None:
    """For what is about to be stored in the database."""
    releases.check_room(size_bytes, room_bytes(connection, tenant_id))
    disk.check_room(size_bytes, disk_share_bytes(connection, tenant_id))


def count(connection: Connection, tenant_id: str, kind: Kind, more_bytes: int) -> None:
    row = upsert(row_sizes).values(tenant_id=tenant_id, kind=kind, size_bytes=more_bytes)
    more = {"size_bytes": row_sizes.c.size_bytes + more_bytes}
    connection.execute(row.on_conflict_do_update(["tenant_id", "kind"], set_=more))


def record_refusal(connection: Connection, tenant_id: str) -> SubletError | None:
    """Why the tenant may add no record, if it may not."""
    if size_bytes := _counted_records(connection, tenant_id):
        try:
            check_room(connection, tenant_id, ROW_BYTES)
        except TooLarge as error:
            cause = f"The records of your changes, builds and batches take {size_bytes:,} bytes"
            return TooLarge(f"{cause} until they expire. {error.message}", code=error.code)
        except SubletError as error:
            return error
    return None


def forget_request(connection: Connection, id: str) -> None:
    """The audit entry of a removal that was refused, for a tenant that has no room for it."""
    connection.execute(audit_log.delete().filter_by(id=id))


def measure_active(database: Database, now: float) -> None:
    since = now - 3 * MEASURE_EVERY_S
    changing = select(audit_log.c.tenant_id).where(audit_log.c.created_at > since)
    working = select(jobs.c.owner).where(
        jobs.c.finished_at.is_(None) | (jobs.c.finished_at > since)
    )
    with database.reading() as connection:
        query = select(tenants.c.id).where(tenants.c.id.in_(union(changing, working)))
        ids = connection.scalars(query).all()
    _measure(database, ids)


def measure_large(database: Database, now: float) -> None:
    """As their records expire."""
    query = select(row_sizes.c.tenant_id).filter_by(kind="records")
    with database.reading() as connection:
        ids = connection.scalars(query.where(row_sizes.c.size_bytes > 0)).all()
    _measure(database, ids)


def _measure(database: Database, tenant_ids: Iterable[str]) -> None:
    for id in tenant_ids:
        with database.reading() as connection:
            total_bytes = sum(_sum(connection, owner == id, texts) for owner, texts in _RECORDS)
            size_bytes = max(0, total_bytes - limits.FREE_RECORD_BYTES)
            if size_bytes == _counted_records(connection, id):
                continue
        with database.writing() as connection:
            count(connection, id, "records", size_bytes - _counted_records(connection, id))


def _sum(
    connection: Connection, which: ColumnElement[bool], texts: Iterable[ColumnElement[str]]
) -> int:
    lengths = (func.coalesce(func.length(cast(text, Text)), 0) for text in texts)
    return connection.scalar(select(func.sum(sum(lengths, literal(ROW_BYTES)))).where(which)) or 0


def _counted_records(connection: Connection, tenant_id: str) -> int:
    query = select(row_sizes.c.size_bytes).filter_by(tenant_id=tenant_id, kind="records")
    return connection.scalar(query) or 0
