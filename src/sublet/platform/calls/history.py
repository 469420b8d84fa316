"""The record of calls, read together with the ledger, and kept within its bounds."""

from collections.abc import Collection
from typing import Any, get_args

import msgspec
from sqlalchemy import ColumnElement, Connection, case, func, select

from sublet import limits
from sublet.billing import transfers
from sublet.billing.money import join_halves, sum_halves
from sublet.billing.usage import TOKENS
from sublet.platform.calls.records import Outcome
from sublet.store.database import Database, first_id
from sublet.store.tables.calls import calls
from sublet.store.tables.ledger import holds, usage_records, usage_tags
from sublet.store.tables.tenancy import tenants

SWEEP_EVERY_S = 300.0
ROWS_AT_ONCE = 2000  # that one transaction deletes
# What a hold tells of a call that has no record: it runs, or its record was lost or has expired.
OUTCOME_OF = {"open": "running", "expired": "lost", "posted": "charged", "voided": "not_charged"}

_TENANT = tenants.c.name.label("tenant")
_CHARGE = usage_records.c[(*TOKENS, "cost_picousd")]
_CHARGED = calls.outerjoin(usage_records, usage_records.c.request_id == calls.c.id)
_CALLS = select(calls, _TENANT, *_CHARGE).select_from(
    _CHARGED.outerjoin(tenants, tenants.c.id == calls.c.tenant_id)
)
_HELD = select(
    *holds.c["id", "tenant_id", "key_id", "state", "created_at"],
    *(column for column in usage_records.c if column.name in {*calls.c.keys()} - {*holds.c.keys()}),
    *usage_tags.c["user", "metadata"],
    _TENANT,
    *_CHARGE,
).select_from(
    holds.join(tenants, tenants.c.id == holds.c.tenant_id)
    .outerjoin(usage_records, usage_records.c.request_id == holds.c.id)
    .outerjoin(usage_tags, usage_tags.c.request_id == holds.c.id)
)

Call = dict[str, Any]  # columns of `calls`, its `tenant`'s name, and its charge and refunds


class Selection(msgspec.Struct, frozen=True):
    equal: dict[str, object]  # by column of `calls`
    models: Collection[str] | None = None
    own_key_id: str | None = None  # its calls count beside those of `models`
    since: float | None = None
    until: float | None = None
    min_ttft_ms: float | None = None
    min_total_ms: float | None = None
    failed_over: bool | None = None
    refunded: bool | None = None
    min_cost_picousd: int | None = None


class VersionFigures(msgspec.Struct, kw_only=True):
    version: int
    calls: int
    refused: int
    failed: int
    ttft_p50_ms: float | None
    ttft_p95_ms: float | None
    slo_attainment: float | None
    cost_picousd: int


def find(connection: Connection, tenant_id: str | None, id: str) -> Call | None:
    """Among one tenant's calls, or everyone's."""
    row = connection.execute(_CALLS.where(calls.c.id == id)).first()
    row = row or connection.execute(_HELD.where(holds.c.id == id)).first()
    if row is None or tenant_id not in (None, row.tenant_id):
        return None
    call = row._asdict()
    if state := call.pop("state", None):
        call["outcome"] = OUTCOME_OF[state]
    return _with_refunds(connection, [call])[0]


def page(connection: Connection, selection: Selection, after: str, limit: int) -> list[Call]:
    """Newest first."""
    query = _CALLS.where(*_conditions(selection)).order_by(calls.c.id.desc()).limit(limit)
    rows = connection.execute(query.where(calls.c.id < after) if after else query)
    return _with_refunds(connection, [row._asdict() for row in rows])


def by_version(connection: Connection, selection: Selection) -> list[VersionFigures]:
    ttft_ms, version = calls.c.ttft_ms, calls.c.version
    rank = func.cume_dist().over(partition_by=[version, ttft_ms.is_(None)], order_by=ttft_ms)
    columns = (*calls.c["version", "outcome", "ttft_ms", "slo_met"], usage_records.c.cost_picousd)
    ranked = select(*columns, rank.label("rank")).select_from(_CHARGED)
    each = ranked.where(*_conditions(selection), version.is_not(None)).subquery().c
    query = select(
        each.version,
        func.count(),
        *(func.count().filter(each.outcome == outcome) for outcome in ("refused", "failed")),
        *(func.min(case((each.rank >= share, each.ttft_ms))) for share in (0.5, 0.95)),
        func.count().filter(each.slo_met),
        func.count(each.slo_met),
        *sum_halves(each.cost_picousd),
    )
    rows = connection.execute(query.group_by(each.version).order_by(each.version))
    return [
        VersionFigures(
            version=number,
            calls=count,
            refused=refused,
            failed=failed,
            ttft_p50_ms=p50_ms and round(p50_ms, 3),
            ttft_p95_ms=p95_ms and round(p95_ms, 3),
            slo_attainment=met / judged if judged else None,
            cost_picousd=join_halves(high, low),
        )
        for number, count, refused, failed, p50_ms, p95_ms, met, judged, high, low in rows
    ]


def sweep(database: Database, now: float) -> None:
    """Delete the records that are too old or too many, and the tags that are too old."""
    _delete(
        database, calls.c.id, calls.c.id < first_id("req", now - _days(limits.CALL_RETENTION_DAYS))
    )
    is_old = usage_tags.c.request_id < first_id("req", now - _days(limits.TAG_RETENTION_DAYS))
    _delete(database, usage_tags.c.request_id, is_old)
    is_recent = calls.c.id > first_id("req", now - 3 * SWEEP_EVERY_S)
    with database.reading() as connection:
        active = connection.scalars(select(calls.c.tenant_id).where(is_recent).distinct()).all()
    for tenant_id in active:
        for outcome in get_args(Outcome):
            is_error = outcome != "completed"
            most = limits.MAX_RECORDED_ERRORS if is_error else limits.MAX_RECORDED_CALLS
            own = (calls.c.tenant_id == tenant_id) & (calls.c.outcome == outcome)
            newest = select(calls.c.id).where(own).order_by(calls.c.id.desc())
            with database.reading() as connection:
                last = connection.scalar(newest.offset(most).limit(1))
            if last:
                _delete(database, calls.c.id, own & (calls.c.id <= last))


def delete_some(connection: Connection, tenant_id: str) -> bool:
    """Of a deleted tenant's records and tags. Gives whether there were any."""
    keys = (calls.c.id, usage_tags.c.request_id)
    return any(_delete_some(connection, key, key.table.c.tenant_id == tenant_id) for key in keys)


def _days(count: int) -> int:
    return count * 86_400


def _delete(database: Database, key: Any, which: ColumnElement[bool]) -> None:
    while True:
        with database.writing(serial=False, durable=False) as connection:
            if not _delete_some(connection, key, which):
                return


def _delete_some(connection: Connection, key: Any, which: ColumnElement[bool]) -> bool:
    some = select(key).where(which).limit(ROWS_AT_ONCE)
    return bool(connection.execute(key.table.delete().where(key.in_(some))).rowcount)


def _conditions(chosen: Selection) -> list[ColumnElement[bool]]:
    found = [calls.c[name] == value for name, value in chosen.equal.items() if value is not None]
    if chosen.models is not None:
        found.append(calls.c.model.in_(chosen.models) | (calls.c.key_id == chosen.own_key_id))
    if chosen.since is not None:
        found.append(calls.c.id >= first_id("req", chosen.since))
    if chosen.until is not None:
        found.append(calls.c.id < first_id("req", chosen.until))
    if chosen.min_ttft_ms is not None:
        found.append(calls.c.ttft_ms >= chosen.min_ttft_ms)
    if chosen.min_total_ms is not None:
        found.append(calls.c.total_ms >= chosen.min_total_ms)
    if chosen.failed_over is not None:
        found.append((calls.c.failovers > 0) == chosen.failed_over)
    if chosen.refunded is not None:
        found.append(calls.c.id.in_(transfers.REFUNDED_IDS) == chosen.refunded)
    if chosen.min_cost_picousd:
        found.append(usage_records.c.cost_picousd >= chosen.min_cost_picousd)
    return found


def _with_refunds(connection: Connection, found: list[Call]) -> list[Call]:
    refunds = transfers.refunded(connection, {call["id"]: call["tenant_id"] for call in found})
    return [call | {"refunded_picousd": refunds[call["id"]]} for call in found]
