"""Usage: in all, in groups, and call by call."""

from datetime import date
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response
from sqlalchemy import Connection

from sublet.api.common.auth import services_of
from sublet.api.common.bodies import describe, json_response
from sublet.api.management import shapes
from sublet.api.management.billed import TenantId
from sublet.api.management.shapes import Limit, Page
from sublet.billing import accounts, reports, usage
from sublet.billing.money import format_multiplier, format_price, format_usd
from sublet.errors import InvalidInput
from sublet.protocol.slo import Tier

COLUMNS = {"day": "day", "model": "model", "key": "key_id", "tier": "tier"}

router = APIRouter()
operator_router = APIRouter()

Cursor = Annotated[int, Query(ge=0, lt=1 << 63, description="The last record's cursor")]


class Sums(msgspec.Struct, kw_only=True):
    requests: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    cost: str


class UsageView(Sums, kw_only=True):
    balance: str
    held: str


class GroupView(Sums, kw_only=True, omit_defaults=True):
    day: date | None = None
    model: str | None = None
    key_id: str | None = None
    tier: str | None = None
    cursor: str


class RecordView(msgspec.Struct, kw_only=True):
    request_id: str
    cursor: int
    tenant: str
    created_at: int
    day: date
    key_id: str
    model: str
    version: int | None
    worker: str | None
    tier: str
    cold: bool | None
    queue_ms: float | None
    load_ms: float | None
    prefill_ms: float | None
    ttft_ms: float | None
    total_ms: float | None
    slo_met: bool | None
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    price_input: str
    price_cached: str
    price_output: str
    price_multiplier: str
    cost: str


async def _selection(
    tenant_id: TenantId,
    start: date | None = None,
    end: date | None = None,
    model: str | None = None,
    key: str | None = None,
    tier: Tier | None = None,
) -> reports.Selection:
    if model and "@" in model:
        message = "Usage is summed over all of a function's versions. Leave out the @ and version."
        raise InvalidInput(message, param="model")
    if start and end and end < start:
        raise InvalidInput("end is before start.", param="end")
    return reports.Selection(tenant_id, start, end, model, key, tier)


Selected = Annotated[reports.Selection, Depends(_selection)]


@router.get("/usage", openapi_extra=describe(reply=UsageView))
async def show_usage(request: Request, selection: Selected) -> Response:
    """Totals from the day `start` to the day `end`, in UTC and both included."""

    def read(connection: Connection) -> UsageView:
        sums = _sums(reports.totals(connection, selection))
        balance, held = map(format_usd, accounts.balance(connection, selection.tenant_id))
        return UsageView(**sums, balance=balance, held=held)

    return json_response(await services_of(request).database.read(read))


@router.get("/usage/groups", openapi_extra=describe(reply=Page[GroupView]))
async def list_groups(
    request: Request,
    selection: Selected,
    group_by: Annotated[str, Query(description="Any of day,model,key,tier")] = "day",
    after: Annotated[str, Query(description="The last group's cursor")] = "",
    limit: Limit = shapes.DEFAULT_LIMIT,
) -> Response:
    """The same totals for each group, in the order of `group_by`."""
    names = dict.fromkeys(name.strip() for name in group_by.split(","))
    if not names.keys() <= COLUMNS.keys():
        raise InvalidInput(f"Group by any of {','.join(COLUMNS)}.", param="group_by")
    columns = [COLUMNS[name] for name in names]
    last = _read_cursor(after, columns) if after else []
    database = services_of(request).database
    found = await database.read(reports.groups, selection, columns, last, limit + 1)
    views = [
        GroupView(
            **dict(zip(columns, values, strict=True)),
            **_sums(totals),
            cursor=",".join(map(str, values)),
        )
        for values, totals in found.items()
    ]
    return shapes.page_response(views, limit)


@router.get("/usage/records", openapi_extra=describe(reply=Page[RecordView]))
async def list_records(
    request: Request, tenant_id: TenantId, after: Cursor = 0, limit: Limit = shapes.DEFAULT_LIMIT
) -> Response:
    """Every charged call, in the order of charging. Following the cursor never skips one."""
    return await _feed(request, tenant_id, after, limit)


@operator_router.get("/usage/records", openapi_extra=describe(reply=Page[RecordView]))
async def list_all_records(
    request: Request, after: Cursor = 0, limit: Limit = shapes.DEFAULT_LIMIT
) -> Response:
    """Every tenant's charged calls, in the order of charging. The cursor never skips one."""
    return await _feed(request, None, after, limit)


@router.get("/usage/{request_id}", openapi_extra=describe(reply=RecordView))
async def show_record(request: Request, tenant_id: TenantId, request_id: str) -> Response:
    """One call, by its `x-request-id`, or the `id` of its reply or of its line in a batch."""
    request_id = usage.request_id_of(request_id)
    found = await services_of(request).database.read(usage.find, tenant_id, request_id)
    return json_response(_record(found))


async def _feed(request: Request, tenant_id: str | None, after: int, limit: int) -> Response:
    def read(connection: Connection) -> list[RecordView]:
        return list(map(_record, usage.feed(connection, tenant_id, after, limit + 1)))

    return shapes.page_response(await services_of(request).database.read(read), limit)


def _read_cursor(cursor: str, columns: list[str]) -> list[date | str]:
    try:
        pairs = zip(columns, cursor.split(","), strict=True)
        return [date.fromisoformat(text) if name == "day" else text for name, text in pairs]
    except ValueError:
        raise InvalidInput("after is no cursor of this grouping.", param="after") from None


def _sums(totals: reports.Totals) -> dict[str, Any]:
    fields = msgspec.structs.asdict(totals)
    fields["cost"] = format_usd(fields.pop("cost_picousd"))
    return fields


def _record(record: usage.Record) -> RecordView:
    fields = record._asdict() | msgspec.structs.asdict(record.usage)
    del fields["usage"]
    for kind in ("input", "cached", "output"):
        fields[f"price_{kind}"] = format_price(fields.pop(f"{kind}_picousd"))
    fields["price_multiplier"] = format_multiplier(fields.pop("multiplier_percent"))
    fields["cost"] = format_usd(fields.pop("cost_picousd"))
    fields |= {k: round(ms, 3) for k, ms in fields.items() if k.endswith("_ms") and ms}
    fields["created_at"] = int(record.created_at)
    return RecordView(**fields)
