"""A tenant's functions: deploy, list, show, roll back and delete."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Path, Request, Response
from msgspec import UNSET, Meta, UnsetType

from sublet import limits
from sublet.api.common import uploads
from sublet.api.common.auth import Authenticated, note, services_of
from sublet.api.common.bodies import describe, json_response, read_json
from sublet.api.common.slo import Milliseconds
from sublet.api.management import shapes
from sublet.api.management.shapes import After, BuildView, Deleted, Fields, Limit, Page
from sublet.deltas.presets import CompressionReport
from sublet.errors import Forbidden
from sublet.functions import releases
from sublet.functions.options import Options
from sublet.functions.releases import Version
from sublet.functions.specs import Compression, FunctionSpec, Kind
from sublet.loader.files import Pooling
from sublet.platform.building import deploys
from sublet.platform.jobs import jobs
from sublet.platform.services import Services
from sublet.platform.tenants import storage
from sublet.platform.tenants.tenants import Seconds, Tenant
from sublet.protocol.control import State
from sublet.protocol.slo import Slo

MAX_VERSION = (1 << 31) - 1

router = APIRouter(prefix="/functions", tags=["functions"])


class SloChanges(Fields, frozen=True, kw_only=True):
    ttft_ms: Milliseconds | UnsetType | None = UNSET
    tbt_ms: Milliseconds | UnsetType | None = UNSET
    deadline_ms: Milliseconds | UnsetType | None = UNSET
    strict: bool | UnsetType | None = UNSET


class Deploy(Fields, frozen=True, kw_only=True):
    """An option that is left out carries over from the live version. Null gives its default."""

    name: str
    source: str | None = None
    hf_token: Annotated[str, Meta(max_length=limits.MAX_FIELD_BYTES)] | None = None
    force: bool = False
    backbone: Annotated[str, Meta(max_length=limits.MAX_NAME_CHARS)] | UnsetType | None = UNSET
    isolated: bool | UnsetType | None = UNSET
    keep_alive_s: Seconds | UnsetType | None = UNSET
    slo: SloChanges | UnsetType | None = UNSET
    compression: Compression | UnsetType | None = UNSET
    max_kl: Annotated[float, Meta(gt=0, le=limits.MAX_KL)] | UnsetType | None = UNSET
    calibration: UnsetType | None = UNSET  # a form can have a file here
    pooling: Pooling | UnsetType | None = UNSET
    normalize: bool | UnsetType | None = UNSET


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
    options: Options  # what the next deploy starts from, if this version is live
    hint: str | None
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
    disk_bytes = await services.database.read(storage.disk_share_bytes, tenant.id)
    with services.uploads.metered(tenant.id, room_bytes, disk_bytes) as grow:
        async with uploads.receive(request, Deploy, grow) as (fields, arrival):
            if fields.isolated and tenant.max_isolated == 0:
                raise Forbidden("The operator allows you no isolated instances.", param="isolated")
            given = msgspec.to_builtins(fields) | {"tenant_id": tenant.id}
            token = given.pop("hf_token")
            if arrival.has_calibration:
                given["calibration"] = True
            job = await deploys.submit(
                services, msgspec.convert(given, FunctionSpec), arrival, token
            )
    note(request, build_id=job.id)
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
            options=version.chosen(),
            hint=version.hint,
            created_at=int(version.created_at),
        )
        for version in versions
    ]


def _path(tenant: Tenant) -> str:
    return f"/t/{tenant.name}/v1{router.prefix}"
