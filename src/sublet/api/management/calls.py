"""The record of calls: a tenant's own, and the operator's whole."""

import asyncio
import time
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response
from msgspec.structs import replace

from sublet.api.common.auth import Authenticated, services_of
from sublet.api.common.bodies import describe, json_response
from sublet.api.management import shapes
from sublet.api.management.keys import LAST_TIME
from sublet.api.management.shapes import AfterId, Limit, Page
from sublet.billing import usage
from sublet.billing.money import format_usd, parse_usd
from sublet.errors import InvalidInput, NotFound
from sublet.functions import releases
from sublet.functions.routing import REFERENCE
from sublet.platform.calls import history, recorder
from sublet.platform.calls.history import Call, Selection
from sublet.platform.calls.records import Outcome
from sublet.platform.services import Services
from sublet.platform.tenants import tenants
from sublet.protocol.slo import Tier

DAY_S = 86_400

router = APIRouter(tags=["calls"])
operator_router = APIRouter(prefix="/admin", tags=["calls"])

Time = Annotated[float | None, Query(ge=0, le=LAST_TIME, description="In Unix seconds")]
Milliseconds = Annotated[float | None, Query(ge=0, le=1e12)]


class CallView(msgspec.Struct, kw_only=True):
    id: str
    created_at: float
    tenant: str | None
    key_id: str | None
    route: str | None = None
    model: str | None
    version: int | None
    tier: str | None
    user: str | None
    metadata: dict[str, str] | None
    outcome: str
    status: int | None = None
    error_code: str | None = None
    finish_reason: str | None = None
    worker: str | None
    failovers: int | None = None
    cold: bool | None
    queue_ms: float | None
    load_ms: float | None
    prefill_ms: float | None
    ttft_ms: float | None
    total_ms: float | None
    slo_met: bool | None
    input_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    cost: str
    refunded: str


class FiguresView(msgspec.Struct, kw_only=True):
    version: int
    traffic_percent: int
    calls: int = 0
    refused: int = 0
    failed: int = 0
    ttft_p50_ms: float | None = None
    ttft_p95_ms: float | None = None
    slo_attainment: float | None = None
    cost: str = "0.00"


async def _selection(
    model: Annotated[str | None, Query(description="A name, or name@version")] = None,
    key: str | None = None,
    user: str | None = None,
    outcome: Outcome | None = None,
    status: Annotated[int | None, Query(ge=100, le=599)] = None,
    error_code: str | None = None,
    finish_reason: str | None = None,
    tier: Tier | None = None,
    worker: str | None = None,
    since: Time = None,
    until: Time = None,
    min_ttft_ms: Milliseconds = None,
    min_total_ms: Milliseconds = None,
    slo_met: bool | None = None,
    failed_over: bool | None = None,
    refunded: bool | None = None,
    min_cost: Annotated[str, Query(description="In USD")] = "0",
) -> Selection:
    equal: dict[str, object] = {"key_id": key, "user": user, "outcome": outcome, "status": status}
    equal |= {"error_code": error_code, "finish_reason": finish_reason, "tier": tier}
    equal |= {"worker": worker, "slo_met": slo_met}
    if model is not None:
        if not (named := REFERENCE.fullmatch(model)):
            raise InvalidInput("model must be a name, or name@version.", param="model")
        equal |= {"model": named[1], "version": int(named[2]) if named[2] else None}
    return Selection(
        equal,
        since=since,
        until=until,
        min_ttft_ms=min_ttft_ms,
        min_total_ms=min_total_ms,
        failed_over=failed_over,
        refunded=refunded,
        min_cost_picousd=parse_usd(min_cost, "min_cost"),
    )


Selected = Annotated[Selection, Depends(_selection)]


@router.get("/calls", openapi_extra=describe(reply=Page[CallView]))
async def list_own_calls(
    request: Request,
    caller: Authenticated,
    chosen: Selected,
    after: AfterId = "",
    limit: Limit = shapes.DEFAULT_LIMIT,
) -> Response:
    """Calls that have ended, however they did, newest first."""
    equal = chosen.equal | {"tenant_id": caller.tenant.id}
    chosen = replace(chosen, equal=equal, models=caller.functions, own_key_id=caller.key_id)
    return await _page(request, chosen, after, limit)


@operator_router.get("/calls", openapi_extra=describe(reply=Page[CallView]))
async def list_calls(
    request: Request,
    chosen: Selected,
    tenant: str | None = None,
    after: AfterId = "",
    limit: Limit = shapes.DEFAULT_LIMIT,
) -> Response:
    """Every tenant's calls, and those whose key was nobody's, newest first."""
    if tenant is not None:
        chosen.equal["tenant_id"] = (
            await services_of(request).database.read(tenants.get, tenant)
        ).id
    return await _page(request, chosen, after, limit)


@router.get("/calls/{id}", openapi_extra=describe(reply=CallView))
async def show_own_call(request: Request, caller: Authenticated, id: str) -> Response:
    """By its `x-request-id`, or any id in its reply."""
    call = await _find(services_of(request), caller.tenant.id, id)
    if call["key_id"] != caller.key_id:
        caller.check_use(call["model"] or "")
    return json_response(_view(call))


@operator_router.get("/calls/{id}", openapi_extra=describe(reply=CallView))
async def show_call(request: Request, id: str) -> Response:
    return json_response(_view(await _find(services_of(request), None, id)))


@router.get("/functions/{name}/stats", openapi_extra=describe(reply=Page[FiguresView]))
async def compare_versions(
    request: Request, caller: Authenticated, name: str, since: Time = None
) -> Response:
    """The versions that take traffic or were called, by default in the last 24 hours."""
    caller.check_use(name)
    services, tenant_id = services_of(request), caller.tenant.id
    versions = await services.database.read(releases.history, tenant_id, name)
    shares = {version.number: version.traffic_percent for version in versions}
    views = {
        n: FiguresView(version=n, traffic_percent=share) for n, share in shares.items() if share
    }
    since = time.time() - DAY_S if since is None else since
    chosen = Selection({"tenant_id": tenant_id, "model": name}, since=since)
    await services.recorder.flush()
    for figures in await services.database.read(history.by_version, chosen):
        if (share := shares.get(figures.version)) is not None:
            fields = msgspec.structs.asdict(figures)
            cost = format_usd(fields.pop("cost_picousd"))
            views[figures.version] = FiguresView(**fields, traffic_percent=share, cost=cost)
    return json_response(Page([views[number] for number in sorted(views)]))


async def _page(request: Request, chosen: Selection, after: str, limit: int) -> Response:
    services = services_of(request)
    await services.recorder.flush()
    found = await services.database.read(history.page, chosen, after, limit + 1)
    return shapes.page_response(list(map(_view, found)), limit)


async def _find(services: Services, tenant_id: str | None, seen_id: str) -> Call:
    id = usage.request_id_of(seen_id)
    await services.recorder.flush()
    call = await services.database.read(history.find, tenant_id, id)
    if services.settings.database_url and not (call and "status" in call):
        await asyncio.sleep(
            1.5 * recorder.WRITE_EVERY_S
        )  # another gateway may be about to write it
        call = await services.database.read(history.find, tenant_id, id)
    if call is None:
        raise NotFound(f"There is no record of a call {seen_id[:100]!r}.")
    return call


def _view(call: Call) -> CallView:
    fields: dict[str, Any] = {
        k: round(v, 3) if isinstance(v, float) else v for k, v in call.items()
    }
    cost, refunded = (
        format_usd(fields.pop(f"{name}_picousd") or 0) for name in ("cost", "refunded")
    )
    del fields["tenant_id"]
    return CallView(**fields, cost=cost, refunded=refunded)
