"""A tenant's functions: deploy, list, show, release and delete."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, Path, Request, Response
from msgspec import UNSET, Meta, UnsetType
from sqlalchemy import Connection

from sublet import limits
from sublet.api.common import uploads
from sublet.api.common.auth import Authenticated, note, services_of
from sublet.api.common.bodies import describe, json_response, read_json
from sublet.api.common.slo import Milliseconds
from sublet.api.management import shapes
from sublet.api.management.shapes import (
    After,
    AfterId,
    BuildView,
    Deleted,
    Fields,
    Limit,
    Name,
    Page,
)
from sublet.deltas.presets import CompressionReport
from sublet.errors import Forbidden
from sublet.functions import releases, traffic
from sublet.functions.options import Options
from sublet.functions.releases import Version
from sublet.functions.specs import Compression, FunctionSpec, Kind, TaskName
from sublet.platform.building import deploys
from sublet.platform.calls.inputs import KeptTokens, check_kept
from sublet.platform.jobs import jobs
from sublet.platform.services import Services
from sublet.platform.tenants import audit, storage
from sublet.platform.tenants.keys import Caller
from sublet.platform.tenants.tenants import Seconds, Tenant
from sublet.protocol.control import State
from sublet.protocol.slo import Slo
from sublet_client.folders import Pooling, ProblemType

MAX_VERSION = (1 << 31) - 1

router = APIRouter(tags=["functions"])

Number = Annotated[int, Meta(ge=1, le=MAX_VERSION)]
Label = Annotated[str, Meta(max_length=limits.MAX_LABEL_CHARS)]
Labels = Annotated[dict[Name, Label], Meta(max_length=limits.MAX_LABELS)]


async def _allowed(caller: Authenticated, name: str) -> str:
    caller.check_use(name)
    return name


Allowed = Annotated[str, Depends(_allowed)]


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
    promote: bool | UnsetType = UNSET  # true, unless it is sent
    labels: Labels | UnsetType = UNSET
    keep_versions: Number | UnsetType | None = UNSET
    backbone: Annotated[str, Meta(max_length=limits.MAX_NAME_CHARS)] | UnsetType | None = UNSET
    isolated: bool | UnsetType | None = UNSET
    keep_alive_s: Seconds | UnsetType | None = UNSET
    slo: SloChanges | UnsetType | None = UNSET
    compression: Compression | UnsetType | None = UNSET
    max_kl: Annotated[float, Meta(gt=0, le=limits.MAX_KL)] | UnsetType | None = UNSET
    calibration: UnsetType | None = UNSET  # a form can have a file here
    pooling: Pooling | UnsetType | None = UNSET
    normalize: bool | UnsetType | None = UNSET
    problem_type: ProblemType | UnsetType | None = UNSET
    truncate_prompt_tokens: KeptTokens | UnsetType | None = UNSET

    def __post_init__(self) -> None:
        check_kept(self.truncate_prompt_tokens)


class Rollback(Fields, frozen=True):
    version: Number | None = None


class Promotion(Fields, frozen=True):
    version: Number


class Split(Fields, frozen=True):
    split: dict[Number, Annotated[int, Meta(ge=0, le=100)]]  # percent, by version


class FunctionChanges(Fields, frozen=True):
    keep_versions: Number | UnsetType | None = UNSET  # null for all
    labels: Labels | UnsetType = UNSET


class VersionView(msgspec.Struct, kw_only=True):
    name: str
    version: int
    kind: Kind
    task: TaskName
    status: str = "ready"
    state: State
    live: bool
    traffic_percent: int
    backbone: str | None
    source: str | None
    digest: str  # of its weights, as they are served
    files_digest: str | None  # of the files that were deployed
    labels: dict[str, str]
    deployed_by: str | None  # a key's id, or "operator"
    size_bytes: int
    isolated: bool
    keep_alive_s: float
    context_tokens: int
    slo: Slo
    report: CompressionReport | None
    options: Options  # what the next deploy starts from, if this version is live
    hint: str | None
    created_at: int
    split: dict[str, int] | None  # its function's, as is the next
    keep_versions: int | None


class FunctionView(VersionView, kw_only=True):
    """The live version, or else the newest, and all of them."""

    versions: list[VersionView]


@router.post(
    "/functions",
    status_code=202,
    openapi_extra=uploads.describe(Deploy, BuildView, calibration=True),
)
async def deploy(request: Request, caller: Authenticated) -> Response:
    """Build the next version of a function. Poll `status_url` until it is ready or has failed."""
    services, tenant = services_of(request), caller.tenant
    key = uploads.idempotency_key(request)
    room_bytes = await services.database.read(deploys.upload_room_bytes, tenant.id, key)
    disk_bytes = await services.database.read(storage.disk_share_bytes, tenant.id)
    with services.uploads.metered(tenant.id, room_bytes, disk_bytes) as grow:
        async with uploads.receive(request, Deploy, grow) as (fields, arrival):
            caller.check_use(fields.name)
            if fields.isolated and tenant.max_isolated == 0:
                raise Forbidden("The operator allows you no isolated instances.", param="isolated")
            given = msgspec.to_builtins(fields) | {"tenant_id": tenant.id}
            given["deployed_by"] = caller.key_id
            token = given.pop("hf_token")
            if arrival.has_calibration:
                given["calibration"] = True
            job = await deploys.submit(
                services, msgspec.convert(given, FunctionSpec), arrival, token
            )
    note(request, build_id=job.id)
    return shapes.build_response(job, _path(caller), 202)


@router.get("/builds", openapi_extra=describe(reply=Page[BuildView]))
async def list_builds(
    request: Request,
    caller: Authenticated,
    after: AfterId = "",
    limit: Limit = shapes.DEFAULT_LIMIT,
) -> Response:
    """Those of the last week, newest first."""
    database = services_of(request).database
    found = await database.read(jobs.builds, caller.tenant.id, after, limit + 1, caller.functions)
    return shapes.page_response([shapes.build_view(job, _path(caller)) for job in found], limit)


@router.get("/functions/{name}/builds/{id}", openapi_extra=describe(reply=BuildView))
async def show_build(request: Request, caller: Authenticated, name: Allowed, id: str) -> Response:
    job = await services_of(request).database.read(jobs.get, caller.tenant.id, name, id)
    return shapes.build_response(job, _path(caller))


@router.post("/functions/{name}/builds/{id}/cancel", openapi_extra=describe(reply=BuildView))
async def cancel_build(request: Request, caller: Authenticated, name: Allowed, id: str) -> Response:
    job = await deploys.cancel_build(services_of(request), caller.tenant.id, name, id)
    return shapes.build_response(job, _path(caller))


@router.get("/functions", openapi_extra=describe(reply=Page[VersionView]))
async def list_functions(
    request: Request, caller: Authenticated, after: After = "", limit: Limit = shapes.DEFAULT_LIMIT
) -> Response:
    services, tenant = services_of(request), caller.tenant
    found = await services.database.read(
        releases.page, tenant.id, after, limit + 1, caller.functions
    )
    return shapes.page_response(await _views(services, tenant, found), limit)


@router.get("/functions/{name}", openapi_extra=describe(reply=FunctionView))
async def show_function(request: Request, caller: Authenticated, name: Allowed) -> Response:
    services = services_of(request)
    versions = await services.database.read(releases.history, caller.tenant.id, name)
    views = await _views(services, caller.tenant, versions)
    live = next((view for view in views if view.live), views[-1])
    return json_response(FunctionView(**msgspec.structs.asdict(live), versions=views))


@router.patch("/functions/{name}", openapi_extra=describe(FunctionChanges, FunctionView))
async def change_function(request: Request, caller: Authenticated, name: Allowed) -> Response:
    """Keep the newest `keep_versions` and any that takes traffic, now and after each deploy.

    `labels` replace those of the live version, or else of the newest.
    """
    services, changes = services_of(request), await read_json(request, FunctionChanges)

    def change(connection: Connection) -> dict[int, str]:
        if changes.labels is not UNSET:
            releases.label(connection, caller.tenant.id, name, changes.labels)
        if changes.keep_versions is not UNSET:
            releases.keep(connection, caller.tenant.id, name, changes.keep_versions)
        return releases.prune(connection, caller.tenant.id, name)

    removed = await services.database.write(change)
    note(request, removed=list(removed))
    await services.nodes.release(list(removed.values()))
    return await show_function(request, caller, name)


@router.post("/functions/{name}/promote", openapi_extra=describe(Promotion, FunctionView))
async def promote(request: Request, caller: Authenticated, name: Allowed) -> Response:
    """Make `version` the live one, with all the traffic."""
    number = (await read_json(request, Promotion)).version
    await services_of(request).database.write(traffic.promote, caller.tenant.id, name, number)
    return await show_function(request, caller, name)


@router.post("/functions/{name}/split", openapi_extra=describe(Split, FunctionView))
async def split(request: Request, caller: Authenticated, name: Allowed) -> Response:
    """Divide the traffic, in percent by version. Calls with one `user` reach one version."""
    percents = (await read_json(request, Split)).split
    await services_of(request).database.write(traffic.split, caller.tenant.id, name, percents)
    return await show_function(request, caller, name)


@router.post("/functions/{name}/rollback", openapi_extra=describe(Rollback, FunctionView))
async def roll_back(request: Request, caller: Authenticated, name: Allowed) -> Response:
    """Give `version` all the traffic. By default, undo the last release."""
    number = (await read_json(request, Rollback)).version
    await services_of(request).database.write(traffic.roll_back, caller.tenant.id, name, number)
    return await show_function(request, caller, name)


@router.delete("/functions/{name}", openapi_extra=describe(reply=Deleted))
async def delete_function(request: Request, caller: Authenticated, name: Allowed) -> Response:
    """Delete every version, and cancel its builds. Running calls finish."""
    await deploys.delete_function(services_of(request), caller.tenant.id, name)
    return json_response(Deleted(name))


@router.delete("/functions/{name}/versions/{version}", openapi_extra=describe(reply=Deleted))
async def delete_version(
    request: Request,
    caller: Authenticated,
    name: Allowed,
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
            task=version.task,
            state=states.get(version.id, "cold"),
            live=version.live,
            traffic_percent=version.traffic_percent,
            backbone=version.backbone,
            source=version.source,
            digest=version.digest,
            files_digest=version.files_digest,
            labels=version.labels or {},
            deployed_by=version.deployed_by,
            size_bytes=version.size_bytes,
            isolated=version.isolated,
            keep_alive_s=min(version.keep_alive_s, tenant.max_keep_alive_s),
            context_tokens=version.context_tokens,
            slo=version.slo,
            report=version.report,
            options=version.chosen(),
            hint=version.hint,
            created_at=int(version.created_at),
            split=version.split,
            keep_versions=version.keep_versions,
        )
        for version in versions
    ]


def _path(caller: Caller) -> str:
    name = caller.tenant.name
    root = f"/admin/tenants/{name}" if caller.key_id == audit.OPERATOR else f"/t/{name}/v1"
    return f"{root}/functions"
