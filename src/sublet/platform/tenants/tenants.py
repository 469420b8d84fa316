"""Tenants, and what the operator allows each of them."""

import time
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from sqlalchemy import Connection, select, union

from sublet import limits
from sublet.billing import accounts, transfers
from sublet.errors import Conflict, NotFound
from sublet.functions import releases
from sublet.protocol import requests
from sublet.protocol.slo import TIERS, Tier
from sublet.store.bucket import split_url
from sublet.store.database import new_id, upsert
from sublet.store.tables.functions import functions
from sublet.store.tables.jobs import jobs
from sublet.store.tables.tenancy import tenants
from sublet_client.names import check_name

Bytes = Annotated[int, Meta(ge=0, le=1 << 60)]
Seconds = Annotated[float, Meta(ge=0, le=limits.MAX_KEEP_ALIVE_S)]
Rate = Annotated[int, Meta(ge=1, le=1 << 40)]
Url = Annotated[str, Meta(max_length=limits.MAX_FIELD_BYTES)]
Status = Literal["active", "suspended", "deleted"]


class Allowance(msgspec.Struct, frozen=True, kw_only=True):
    weight: Annotated[float, Meta(ge=0.001, le=1_000_000)] = 1.0
    max_tier: Tier = "priority"
    max_keep_alive_s: Seconds = 3600.0
    max_isolated: Annotated[int, Meta(ge=0, le=1_000_000)] | None = 16
    max_resident_bytes: Bytes | None = None
    max_storage_bytes: Bytes = 100 * limits.GIB
    max_functions: Annotated[int, Meta(ge=0, le=1_000_000)] = 10_000
    max_concurrency: Annotated[int, Meta(ge=1, le=1_000_000)] = 4096
    max_requests_per_minute: Rate = 600_000
    max_tokens_per_minute: Rate = 1_000_000_000
    s3_prefix: Url | None = None  # within which it may deploy from S3

    def __post_init__(self) -> None:
        if self.s3_prefix is not None:
            split_url(self.s3_prefix)

    def allowance(self) -> dict[str, Any]:
        """These fields alone, without a subclass's."""
        return {name: getattr(self, name) for name in Allowance.__struct_fields__}


class Tenant(Allowance, frozen=True, kw_only=True):
    id: str
    name: str
    created_at: float
    status: Status = "active"

    def tier_for(self, asked: Tier) -> Tier:
        return max(asked, self.max_tier, key=TIERS.index)

    def for_worker(self) -> requests.Tenant:
        return requests.Tenant(
            id=self.id,
            weight=self.weight,
            max_isolated=self.max_isolated,
            max_resident_bytes=self.max_resident_bytes,
        )


def create(connection: Connection, name: str, allowance: Allowance, credit_picousd: int) -> Tenant:
    check_name(name)
    tenant = Tenant(id=new_id("ten"), name=name, created_at=time.time(), **allowance.allowance())
    row = upsert(tenants).values(msgspec.structs.asdict(tenant))
    if not connection.execute(row.on_conflict_do_nothing()).rowcount:
        raise Conflict(f"The tenant {name!r} already exists.", param="name")
    accounts.open_account(connection, tenant.id)
    if credit_picousd:
        transfers.credit(connection, tenant.id, new_id("credit"), credit_picousd)
    return tenant


def get(connection: Connection, name: str) -> Tenant:
    row = connection.execute(select(tenants).filter_by(name=name)).first()
    if row is None:
        raise NotFound(f"There is no tenant {name!r}.")
    return from_row(row)


def get_living(connection: Connection, name: str) -> Tenant:
    tenant = get(connection, name)
    if tenant.status == "deleted":
        raise Conflict(f"The tenant {name!r} was deleted. Only its ledger is left.")
    return tenant


def page(connection: Connection, after: str, limit: int, deleted: bool = False) -> list[Tenant]:
    is_listed = tenants.c.status.in_(["deleted"] if deleted else ["active", "suspended"])
    query = select(tenants).where(tenants.c.name > after, is_listed)
    query = query.order_by(tenants.c.name).limit(limit)
    return [from_row(row) for row in connection.execute(query)]


def names(connection: Connection) -> dict[str, str]:
    """By id."""
    return {row.id: row.name for row in connection.execute(select(tenants.c.id, tenants.c.name))}


def update(connection: Connection, name: str, changes: dict[str, Any]) -> Tenant:
    """Set some fields of the `Allowance`, or the status."""
    get_living(connection, name)
    if changes:
        connection.execute(tenants.update().filter_by(name=name).values(changes))
    return get(connection, name)


def check_function_room(connection: Connection, tenant_id: str, name: str) -> None:
    """A name counts from its first deploy, so builds at once cannot pass the limit together."""
    live = select(functions.c.name).filter_by(tenant_id=tenant_id).where(releases.IS_PRESENT)
    if connection.scalar(live.filter_by(name=name)):
        return
    is_build = jobs.c.finished_at.is_(None) & (jobs.c.lane != "batch")
    building = select(jobs.c.subject).filter_by(owner=tenant_id).where(is_build)
    others = set(connection.scalars(union(live, building))) - {name}
    most = connection.execute(select(tenants.c.max_functions).filter_by(id=tenant_id)).scalar_one()
    if len(others) >= most:
        raise Conflict(
            f"You may have {most:,} functions. Delete one, or ask the operator for more.",
            code="function_limit_exceeded",
        )


def from_row(row: object) -> Tenant:
    return msgspec.convert(row, Tenant, from_attributes=True)
