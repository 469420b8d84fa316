"""How the server is doing: for the operator, and for anybody's health checks."""

import asyncio
import contextlib
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from sublet import limits
from sublet.api.common.auth import services_of
from sublet.api.common.bodies import describe, json_response
from sublet.api.management.shapes import Limit, Page
from sublet.api.management.timeline import TimelineView, named
from sublet.billing.verify import VerifyReport, open_holds, verify
from sublet.errors import Unavailable
from sublet.platform.calls import drains
from sublet.platform.observability import metrics
from sublet.protocol.control import Status
from sublet.worker.rpc.client import if_up

HELD_WAIT_S = 1.0

router = APIRouter(tags=["operations"])
public_router = APIRouter(tags=["health"])

Cursor = Annotated[str, Query(max_length=64, description="The cursor of the previous reply")]


class WorkerView(msgspec.Struct):
    name: str
    up: bool
    status: Status | None


class Workers(Page[WorkerView], kw_only=True):
    held_choices: int | None  # that wait in gateways for a worker; null without the database


@router.get("/admin/workers", openapi_extra=describe(reply=Workers))
async def list_workers(request: Request) -> Response:
    services, held = services_of(request), None
    with contextlib.suppress(Unavailable, TimeoutError):
        async with asyncio.timeout(HELD_WAIT_S):
            held = await services.database.look_up(drains.held_choices)
    statuses = (await services.nodes.statuses()).items()
    views = [WorkerView(name, status is not None, status) for name, status in statuses]
    return json_response(Workers(views, held_choices=held))


@router.get("/admin/workers/{name}", openapi_extra=describe(reply=WorkerView))
async def show_worker(request: Request, name: str) -> Response:
    status = await if_up(services_of(request).nodes.client(name).status())
    return json_response(WorkerView(name, status is not None, status))


@router.get("/admin/workers/{name}/timeline", openapi_extra=describe(reply=TimelineView))
async def show_timeline(
    request: Request, name: str, after: Cursor = "", limit: Limit = limits.MAX_PAGE_ITEMS
) -> Response:
    """Whose tokens ran lately, with preemptions and cold starts. Without `after`, the newest."""
    services = services_of(request)
    events = await services.nodes.client(name).events(after, limit)
    return json_response(await services.database.read(named, events))


@router.post("/admin/workers/{name}/drain", openapi_extra=describe(reply=WorkerView))
async def drain_worker(request: Request, name: str) -> Response:
    """It gets no new calls from any gateway, even after a restart. Its running ones go on."""
    return await _drain(request, name, True)


@router.delete("/admin/workers/{name}/drain", openapi_extra=describe(reply=WorkerView))
async def undrain_worker(request: Request, name: str) -> Response:
    return await _drain(request, name, False)


async def _drain(request: Request, name: str, is_drained: bool) -> Response:
    client = services_of(request).nodes.client(name)
    await client.drain(is_drained)
    await services_of(request).database.write(drains.keep, name, is_drained)
    return await show_worker(request, name)


@router.get("/admin/ledger", openapi_extra=describe(reply=VerifyReport))
async def verify_ledger(request: Request) -> Response:
    """Recompute every balance and roll-up from the entries. Serving goes on meanwhile."""
    return json_response(await services_of(request).database.scan(verify))


@router.get("/metrics", response_class=Response)
async def show_metrics(request: Request) -> Response:
    """This gateway's. Under `sublet serve`, those of /metrics/cluster too."""
    services = services_of(request)
    shared = await metrics.of_cluster(services) if services.settings.worker_addresses else b""
    return Response(metrics.of_gateway(services) + shared, media_type=CONTENT_TYPE_LATEST)


@router.get("/metrics/cluster", response_class=Response)
async def show_cluster_metrics(request: Request) -> Response:
    """The database's and the workers'. Every gateway gives the same."""
    return Response(await metrics.of_cluster(services_of(request)), media_type=CONTENT_TYPE_LATEST)


@public_router.get("/healthz")
@public_router.get("/health", include_in_schema=False)  # where guidellm looks, as vLLM has it
@public_router.get("/t/{tenant}/health", include_in_schema=False)
async def show_health() -> Response:
    """The gateway is running."""
    return json_response({"status": "ok"})


@public_router.get("/readyz")
async def show_readiness(request: Request) -> Response:
    """A call would be taken. A cluster's gateway is ready without a database or a worker."""
    services = services_of(request)
    if services.settings.worker_addresses:
        await services.database.look_up(open_holds)
        if not services.nodes.dispatcher.placement.reports:
            raise Unavailable("No worker is running.")
        services.database.check_writable()
    return json_response({"status": "ready"})
