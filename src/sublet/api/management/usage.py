"""Usage: in all, in groups, and call by call."""

import re
from datetime import date
from typing import Annotated, Any
from urllib.parse import quote, unquote

import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response
from msgspec import UNSET, UnsetType
from sqlalchemy import Connection

from sublet import limits
from sublet.api.common.auth import services_of
from sublet.api.common.bodies import describe, json_response
from sublet.api.management import shapes
from sublet.api.management.billed import TenantId
from sublet.api.management.shapes import Limit, Page
from sublet.billing import accounts, reports, usage
from sublet.billing.money import format_multiplier, format_price, format_usd
from sublet.errors import InvalidInput
from sublet.functions.routing import REFERENCE
from sublet.protocol.slo import Tier

GROUPINGS = ("day", "hour", "model", "version", "key", "tier", "user")
METADATA_KEY = re.compile(rf"metadata\.[\w .:/@-]{{1,{limits.MAX_METADATA_KEY_CHARS}}}", re.ASCII)
HOUR_S = 3600

router = APIRouter()
operator_router = APIRouter()

Cursor = Annotated[int, Query(ge=0, lt=1 << 63, description="The last record's cursor")]


class Sums(msgspec.Struct, kw_only=True):
    requests: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    cost: str
    refunded: str  # of that cost


class UsageView(Sums, kw_only=True):
    balance: str
    held: str


class GroupView(Sums, kw_only=True, omit_defaults=True):
    day: date | None = None
    hour: int | None = None  # its first second
    model: str | None = None
    version: int | UnsetType | None = UNSET
    key_id: str | None = None
    tier: str | None = None
    user: str | UnsetType | None = UNSET
    metadata: dict[str, str | None] = {}
    cursor: str


class RecordView(msgspec.Struct, kw_only=True):
    request_id: str
    cursor: int
    tenant: str
    created_at: int
    day: date
    key_id: str
    user: str | None
    metadata: dict[str, str] | None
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
    refunded: str


async def _selection(
    tenant_id: TenantId,
    start: date | None = None,
    end: date | None = None,
    model: str | None = None,
    key: str | None = None,
    tier: Tier | None = None,
    user: str | None = None,
) -> reports.Selection:
    version = None
    if model and "@" in model:
        if not (named := REFERENCE.fullmatch(model)):
            raise InvalidInput("model must be a name, or name@version.", param="model")
        model, version = named[1], int(named[2])
    if start and end and end < start:
        raise InvalidInput("end is before start.", param="end")
    return reports.Selection(tenant_id, start, end, model, key, tier, version, user)


Selected = Annotated[reports.Selection, Depends(_selection)]


@router.get("/usage", openapi_extra=describe(reply=UsageView))
async def show_usage(request: Request, selection: Selected) -> Response:
    """Totals from the day `start` to the day `end`, in UTC and both included."""

    def read(connection: Connection) -> UsageView:
        refunded = reports.refunds(connection, selection)[()]
        sums = _sums(reports.totals(connection, selection), refunded)
        balance, held = map(format_usd, accounts.balance(connection, selection.tenant_id))
        return UsageView(**sums, balance=balance, held=held)

    return json_response(await services_of(request).database.read(read))


@router.get("/usage/groups", openapi_extra=describe(reply=Page[GroupView]))
async def list_groups(
    request: Request,
    selection: Selected,
    group_by: Annotated[
        str,
        Query(
            max_length=limits.MAX_FIELD_BYTES,
            description=f"Any of {','.join(GROUPINGS)},metadata.KEY",
        ),
    ] = "day",
    after: Annotated[str, Query(description="The last group's cursor")] = "",
    limit: Limit = shapes.DEFAULT_LIMIT,
) -> Response:
    """The same totals for each group, in the order of `group_by`."""
    columns = _columns(group_by)
    last = _read_cursor(after, columns) if after else []

    def read(connection: Connection) -> list[GroupView]:
        found = reports.groups(connection, selection, columns, last, limit + 1)
        refunds = reports.refunds(connection, selection, columns)
        return [
            GroupView(
                **_group(dict(zip(columns, values, strict=True))),
                **_sums(totals, refunds.get(values, 0)),
                cursor=",".join(quote(str(value), safe="") or "%" for value in values),
            )
            for values, totals in found.items()
        ]

    return shapes.page_response(await services_of(request).database.read(read), limit)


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


def _columns(group_by: str) -> list[str]:
    columns = []
    for name in map(str.strip, group_by.split(",")):
        if name not in GROUPINGS and not METADATA_KEY.fullmatch(name):
            message = f"Group by any of {','.join(GROUPINGS)} and metadata.KEY."
            raise InvalidInput(message, param="group_by")
        columns += {"key": ["key_id"], "version": ["model", "version"]}.get(name, [name])
    return list(dict.fromkeys(columns))


def _read_cursor(cursor: str, columns: list[str]) -> list[object]:
    """A lone % is the empty text, since an empty cursor is the beginning."""
    readers: dict[str, Any] = {"day": date.fromisoformat, "hour": int, "version": int}
    try:
        texts = ("" if text == "%" else text for text in cursor.split(","))
        return [readers.get(name, unquote)(text) for name, text in zip(columns, texts, strict=True)]
    except ValueError:
        raise InvalidInput("after is no cursor of this grouping.", param="after") from None


def _group(values: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {"metadata": {}}
    for name, value in values.items():
        if name.startswith(reports.METADATA):
            fields["metadata"][name.removeprefix(reports.METADATA)] = value or None
        else:
            fields[name] = value * HOUR_S if name == "hour" else value or None
    return fields


def _sums(totals: reports.Totals, refunded_picousd: int) -> dict[str, Any]:
    fields = msgspec.structs.asdict(totals)
    fields["cost"] = format_usd(fields.pop("cost_picousd"))
    return fields | {"refunded": format_usd(refunded_picousd)}


def _record(record: usage.Record) -> RecordView:
    fields = record._asdict() | msgspec.structs.asdict(record.usage)
    del fields["usage"]
    for kind in ("input", "cached", "output"):
        fields[f"price_{kind}"] = format_price(fields.pop(f"{kind}_picousd"))
    fields["price_multiplier"] = format_multiplier(fields.pop("multiplier_percent"))
    fields["cost"] = format_usd(fields.pop("cost_picousd"))
    fields |= {k: round(ms, 3) for k, ms in fields.items() if k.endswith("_ms") and ms}
    fields["refunded"] = format_usd(fields.pop("refunded_picousd"))
    fields["created_at"] = int(record.created_at)
    return RecordView(**fields)
