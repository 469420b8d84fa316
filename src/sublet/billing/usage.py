"""A charge's entry and record, the sums that it adds to, and the feed of records."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import date
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, Row, bindparam, select

from sublet.billing import budgets, transfers
from sublet.billing.accounts import SIDES
from sublet.errors import NotFound
from sublet.store.database import upsert
from sublet.store.prepared import Prepared
from sublet.store.tables.ledger import (
    daily_usage,
    entries,
    holds,
    usage_feed,
    usage_records,
    usage_tags,
)
from sublet.store.tables.tenancy import tenants

GROUP = ("tenant_id", "day", "model", "key_id", "tier")
TOKENS = ("input_tokens", "cached_tokens", "output_tokens")
SUMMED = (*TOKENS, "cost_picousd")
UNCHARGED = {  # by the state of its hold
    "voided": "failed, or was refused or cancelled before any work, and was not charged",
    "expired": "lost its gateway, and has not been charged",
}
# A reply, a batch's line and a response's item each have their request's id within their own.
SEEN_ID = re.compile(r"(?:chatcmpl-|cmpl-|(?:resp|batch|msg|rs|fc)_)(req_[0-9a-f]{32})(?:_\d+)?")
TOOL_CALL_ID = re.compile(r"call_([0-9a-f]{32})[0-9a-f]+")
TAGS = ("user", "metadata")
WITH_TAGS = usage_records.outerjoin(
    usage_tags, usage_tags.c.request_id == usage_records.c.request_id
)

_CHARGE = Prepared(entries.insert())
_RECORD = Prepared(usage_records.insert())
_TAG = Prepared(usage_tags.insert())
_NEW_DAY = upsert(daily_usage)
_ROLL_UP = Prepared(
    _NEW_DAY.on_conflict_do_update(
        index_elements=GROUP,
        set_={
            name: daily_usage.c[name] + _NEW_DAY.excluded[name] for name in ("requests", *SUMMED)
        },
    )
)
_NEW_FEED = upsert(usage_feed).values(id=1, position=bindparam("count"))
_ADVANCE = Prepared(
    _NEW_FEED.on_conflict_do_update(
        index_elements=["id"],
        set_={"position": usage_feed.c.position + _NEW_FEED.excluded.position},
    ).returning(usage_feed.c.position)
)
_RECORDS = select(usage_records, *usage_tags.c[TAGS], tenants.c.name.label("tenant")).join_from(
    WITH_TAGS, tenants, tenants.c.id == usage_records.c.tenant_id
)


class Usage(msgspec.Struct, frozen=True, kw_only=True):
    key_id: str
    user: str | None = None
    metadata: dict[str, str] | None = None
    model: str  # the function's or backbone's name
    version: int | None = None
    worker: str | None = None  # the last one to serve it
    tier: str = "default"
    input_picousd: int = 0  # the prices of a token
    cached_picousd: int = 0
    output_picousd: int = 0
    multiplier_percent: int = 100  # of those prices
    cold: bool | None = None  # None, as are the next four, if no output came
    queue_ms: float | None = None
    load_ms: float | None = None
    prefill_ms: float | None = None
    ttft_ms: float | None = None
    total_ms: float | None = None
    slo_met: bool | None = None  # None for a call that was cut short
    input_tokens: int  # includes the cached ones
    cached_tokens: int
    output_tokens: int
    cost_picousd: int

    def untagged(self) -> "Usage":
        return msgspec.structs.replace(self, user=None, metadata=None)


class Charge(NamedTuple):
    request_id: str
    tenant_id: str
    tenant_position: int
    day: date
    created_at: float
    usage: Usage


class Record(NamedTuple):
    cursor: int  # in the feed that it was read from
    tenant: str
    request_id: str
    day: date
    created_at: float
    usage: Usage
    refunded_picousd: int


def record(connection: Connection, charges: list[Charge]) -> None:
    """The last thing in its transaction, since all gateways wait for the feed's lock."""
    rows = [charge._asdict() | msgspec.structs.asdict(charge.usage) for charge in charges]
    days: dict[tuple[Any, ...], dict[str, Any]] = {}
    months: Counter[budgets.Spender] = Counter()
    for row in rows:
        group = {name: row[name] for name in GROUP}
        day = days.setdefault(tuple(group.values()), group | dict.fromkeys(SUMMED, 0))
        day["requests"] = day.get("requests", 0) + 1
        for name in SUMMED:
            day[name] += row[name]
        months[row["tenant_id"], row["day"].replace(day=1), row["key_id"]] += row["cost_picousd"]
    _CHARGE.run(connection, [_entry(charge) for charge in charges])
    _ROLL_UP.run(connection, list(days.values()))
    budgets.spend(connection, months)
    if tagged := [row for row in rows if row["user"] or row["metadata"]]:
        _TAG.run(connection, [{c.name: row[c.name] for c in usage_tags.c} for row in tagged])
    last = _ADVANCE.first(connection, {"count": len(rows)}).position
    for position, row in enumerate(rows, last - len(rows) + 1):
        row["position"] = position
        del row["usage"], row["user"], row["metadata"]
    _RECORD.run(connection, rows)


def request_id_of(id: str) -> str:
    """From any id that a client is given for a call."""
    if found := TOOL_CALL_ID.fullmatch(id):
        return f"req_{found[1]}"
    return found[1] if (found := SEEN_ID.fullmatch(id)) else id


def find(connection: Connection, tenant_id: str, request_id: str) -> Record:
    own = usage_records.c.tenant_id == tenant_id
    row = connection.execute(_RECORDS.where(own, usage_records.c.request_id == request_id)).first()
    if row is None:
        raise _no_record(connection, tenant_id, request_id)
    return _records(connection, [row], "tenant_position")[0]


def feed(connection: Connection, tenant_id: str | None, after: int, limit: int) -> list[Record]:
    """One tenant's records, or everyone's. None can later appear before one that was given."""
    cursor = usage_records.c["position" if tenant_id is None else "tenant_position"]
    query = _RECORDS.where(cursor > after).order_by(cursor).limit(limit)
    if tenant_id is not None:
        query = query.where(usage_records.c.tenant_id == tenant_id)
    return _records(connection, connection.execute(query).all(), cursor.name)


def _no_record(connection: Connection, tenant_id: str, request_id: str) -> NotFound:
    """A call that was admitted has a hold, which tells what became of it."""
    state = connection.scalar(select(holds.c.state).filter_by(id=request_id, tenant_id=tenant_id))
    if state is None:
        return NotFound(f"No request {request_id!r} was charged.")
    if state == "open":
        return NotFound(f"The request {request_id!r} is not settled yet.", code="not_settled")
    return NotFound(f"The request {request_id!r} {UNCHARGED[state]}.", code="not_charged")


def _records(
    connection: Connection, rows: Sequence[Row[*tuple[Any, ...]]], cursor: str
) -> list[Record]:
    refunds = transfers.refunded(connection, {row.request_id: row.tenant_id for row in rows})
    return [
        Record(
            getattr(row, cursor),
            row.tenant,
            row.request_id,
            row.day,
            row.created_at,
            msgspec.convert(row, Usage, from_attributes=True),
            refunds[row.request_id],
        )
        for row in rows
    ]


def _entry(charge: Charge) -> dict[str, Any]:
    return SIDES["charge"] | {
        "id": charge.request_id,
        "tenant_id": charge.tenant_id,
        "amount_picousd": charge.usage.cost_picousd,
        "day": charge.day,
        "created_at": charge.created_at,
    }
