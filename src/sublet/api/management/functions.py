"""A tenant's functions: deploy, list, show, roll back and delete."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Path, Request, Response
from msgspec import Meta

from sublet import limits
from sublet.api.common import uploads
from sublet.api.common.auth import Authenticated, services_of
from sublet.api.common.bodies import describe, json_response, read_json
from sublet.api.common.slo import SloFields
from sublet.api.management import shapes
from sublet.api.management.shapes import After, BuildView, Deleted, Fields, Limit, Page
from sublet.deltas.presets import CompressionReport
from sublet.errors import Forbidden
from sublet.functions import releases
from sublet.functions.releases import Version
from sublet.functions.specs import Compression, FunctionSpec, Kind
from sublet.loader.files import Pooling
from sublet.platform.building import deploys
from sublet.platform.jobs import jobs
from sublet.platform.services import Services
from sublet.platform.tenants.tenants import Seconds, Tenant
from sublet.protocol.messages import State
from sublet.protocol.slo import Slo

MAX_VERSION = (1 << 31) - 1

router = APIRouter(prefix="/functions", tags=["functions"])


class Deploy(Fields, frozen=True, kw_only=True):
    name: str
    source: str | None = None
    hf_token: Annotated[str, Meta(max_length=limits.MAX_FIELD_BYTES)] | None = None
    backbone: Annotated[str, Meta(max_length=limits.MAX_NAME_CHARS)] | None = None
    isolated: bool = False
    keep_alive_s: Seconds = limits.DEFAULT_KEEP_ALIVE_S
    slo: SloFields | None = None
    compression: Compression | None = None
    max_kl: Annotated[float, Meta(gt=0, le=limits.MAX_KL)] | None = None
    pooling: Pooling | None = None
    normalize: bool | None = None


class Rollback(Fields, frozen=True):
    version: Annotated[int, Meta(ge=1, le=MAX_VERSION)] | None = None


class VersionView(msgspec.Struct, kw_only=True):
    name: str
    version: int
    kind: Kind
    status: str = "ready"
    state: State
    live: bool
    backbone: str | None
    source: str | None
    size_bytes: int
    isolated: bool
    keep_alive_s: float
    context_tokens: int
    slo: Slo
    report: CompressionReport | None
    created_at: int


class FunctionView(VersionView, kw_only=True):
    """The live version, and all of them."""

    versions: list[VersionView]


@router.post(
    "", status_code=202, openapi_extra=uploads.describe(Deploy, BuildView, calibration=True)
)
async def deploy(request: Request, caller: Authenticated) -> Response:
    """Build the next version of a function. Poll `status_url` until it is ready or has failed."""
    services, tenant = services_of(request), caller.tenant
    key = uploads.idempotency_key(request)
    room_bytes = await services.database.read(deploys.upload_room_bytes, tenant.id, key)
    with services.uploads.metered(tenant.id, room_bytes) as grow:
        async with uploads.receive(request, Deploy, grow) as (fields, arrival):
            if fields.isolated and tenant.max_isolated == 0:
                raise Forbidden("The operator allows you no isolated instances.", param="isolated")
            spec = FunctionSpec(
                tenant_id=tenant.id,
                name=fields.name,
                source=fields.source,
                backbone=fields.backbone,
                isolated=fields.isolated,
                keep_alive_s=fields.keep_alive_s,
                slo=Slo(**fields.slo.chosen()) if fields.slo else Slo(),
                compression=fields.compression,
                max_kl=fields.max_kl,
                calibration=arrival.has_calibration,
                pooling=fields.pooling,
                normalize=fields.normalize,
            )
            job = await deploys.submit(services, spec, arrival, fields.hf_token)
    return shapes.build_response(job, _path(tenant), 202)


@router.get("/{name}/builds/{id}", openapi_extra=describe(reply=BuildView))
async def show_build(request: Request, caller: Authenticated, name: str, id: str) -> Response:
    job = await services_of(request).database.read(jobs.get, caller.tenant.id, name, id)
    return shapes.build_response(job, _path(caller.tenant))


@router.get("", openapi_extra=describe(reply=Page[VersionView]))
async def list_functions(
    request: Request, caller: Authenticated, after: After = "", limit: Limit = shapes.DEFAULT_LIMIT
) -> Response:
    services = services_of(request)
    versions = await services.database.read(releases.page, caller.tenant.id, after, limit + 1)
    return shapes.page_response(await _views(services, caller.tenant, versions), limit)


@router.get("/{name}", openapi_extra=describe(reply=FunctionView))
async def show_function(request: Request, caller: Authenticated, name: str) -> Response:
    services = services_of(request)
    versions = await services.database.read(releases.history, caller.tenant.id, name)
    views = await _views(services, caller.tenant, versions)
    live = next(view for view in views if view.live)
    return json_response(FunctionView(**msgspec.structs.asdict(live), versions=views))


@router.post("/{name}/rollback", openapi_extra=describe(Rollback, FunctionView))
async def roll_back(request: Request, caller: Authenticated, name: str) -> Response:
    """Make `version` the live one; by default, the one that the live one replaced."""
    number = (await read_json(request, Rollback)).version
    await services_of(request).database.write(releases.roll_back, caller.tenant.id, name, number)
    return await show_function(request, caller, name)


@router.delete("/{name}", openapi_extra=describe(reply=Deleted))
async def delete_function(request: Request, caller: Authenticated, name: str) -> Response:
    """Delete every version, and cancel its builds. Running calls finish."""
    await deploys.delete_function(services_of(request), caller.tenant.id, name)
    return json_response(Deleted(name))


@router.delete("/{name}/versions/{version}", openapi_extra=describe(reply=Deleted))
async def delete_version(
    request: Request,
    caller: Authenticated,
    name: str,
    version: Annotated[int, Path(ge=1, le=MAX_VERSION)],
) -> Response:
    services = services_of(request)
    id = await services.database.write(releases.delete_version, caller.tenant.id, name, version)
    await services.nodes.release([id])
    return json_response(Deleted(f"{name}@{version}"))


async def _views(services: Services, tenant: Tenant, versions: list[Version]) -> list[VersionView]:
    states = await services.nodes.states([version.id for version in versions])
    return [
        VersionView(
            name=version.name,
            version=version.number,
            kind=version.kind,
            state=states.get(version.id, "cold"),
            live=version.live,
            backbone=version.backbone,
            source=version.source,
            size_bytes=version.size_bytes,
            isolated=version.isolated,
            keep_alive_s=min(version.keep_alive_s, tenant.max_keep_alive_s),
            context_tokens=version.context_tokens,
            slo=version.slo,
            report=version.report,
            created_at=int(version.created_at),
        )
        for version in versions
    ]


def _path(tenant: Tenant) -> str:
    return f"/t/{tenant.name}/v1{router.prefix}"
