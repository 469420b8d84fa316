"""The audit log: who did what to which tenant, and how it ended.

An entry is written before its action, so nothing is done unrecorded. One whose gateway died
meanwhile stays "started". So does one that queued a build, until that ends.
"""

import time
from typing import Any

import msgspec
from sqlalchemy import Connection, select

from sublet import limits
from sublet.errors import InvalidInput
from sublet.platform import clock
from sublet.platform.observability.logs import without_keys
from sublet.store.tables.jobs import jobs
from sublet.store.tables.tenancy import audit_log, tenants

OPERATOR = "operator"
PATH_CHARS = 256


class AuditEntry(msgspec.Struct, frozen=True, kw_only=True):
    id: str  # the request's
    actor: str  # a key's id, or "operator"
    tenant: str | None  # whom it concerns
    action: str
    method: str
    path: str
    details: dict[str, Any]
    outcome: str  # "started", "ok" or an error's code
    created_at: float


def begin(
    connection: Connection,
    id: str,
    actor: str,
    tenant_name: str | None,
    action: str,
    method: str,
    path: str,
) -> None:
    is_old = audit_log.c.created_at < clock.now() - limits.AUDIT_RETENTION_DAYS * 86_400
    connection.execute(audit_log.delete().where(is_old))
    tenant_id = connection.scalar(select(tenants.c.id).where(tenants.c.name == tenant_name))
    row = {"id": id, "actor": actor, "tenant_id": tenant_id, "action": action, "method": method}
    path = without_keys(path)[:PATH_CHARS]  # a secret is easily sent in place of its key's id
    row |= {"path": path, "details": {}, "outcome": "started", "created_at": time.time()}
    connection.execute(audit_log.insert(), row)


def end(connection: Connection, id: str, outcome: str, details: dict[str, Any]) -> None:
    """A field that may be a credential is left out, and so is the value of a long one."""
    kept = {
        name: value if len(msgspec.json.encode(value)) <= limits.MAX_FIELD_BYTES else "(too long)"
        for name, value in details.items()
        if value is not None and not name.endswith(("token", "secret", "password", "api_key"))
    }
    build = kept.get("build_id")
    ending = {"outcome": "started" if build else outcome, "awaited_build": build, "details": kept}
    connection.execute(audit_log.update().filter_by(id=id).values(ending))
    settle(connection)  # its build may have ended already, or it may have cancelled others


def settle(connection: Connection) -> None:
    """Give each entry whose build has ended the outcome of that."""
    query = select(jobs.c.id, jobs.c.error).where(
        jobs.c.id.in_(select(audit_log.c.awaited_build).where(audit_log.c.awaited_build > "")),
        jobs.c.finished_at.is_not(None),
    )
    for build, error in connection.execute(query).all():
        ending = {"outcome": error["code"] if error else "ok", "awaited_build": None}
        connection.execute(audit_log.update().filter_by(awaited_build=build).values(ending))


def attribute(connection: Connection, id: str, tenant_id: str) -> None:
    """For the action that made its tenant."""
    connection.execute(audit_log.update().filter_by(id=id).values(tenant_id=tenant_id))


def page(connection: Connection, tenant_id: str | None, after: str, limit: int) -> list[AuditEntry]:
    """Newest first: those of one tenant, or all."""
    mine = [] if tenant_id is None else [audit_log.c.tenant_id == tenant_id]
    query = select(audit_log, tenants.c.name.label("tenant")).outerjoin(tenants).where(*mine)
    if after:
        last = connection.scalar(select(audit_log.c.sequence).filter_by(id=after).where(*mine))
        if last is None:
            raise InvalidInput("after must be the id of an entry in this log.", param="after")
        query = query.where(audit_log.c.sequence < last)
    rows = connection.execute(query.order_by(audit_log.c.sequence.desc()).limit(limit))
    return msgspec.convert(list(rows), list[AuditEntry], from_attributes=True)
