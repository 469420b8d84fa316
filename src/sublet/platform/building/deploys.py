"""The gateway's part in a function's or a backbone's life: accepting a build, and deleting."""

import asyncio
import hashlib
import time
from typing import NamedTuple, get_args

import msgspec
from sqlalchemy import Connection

from sublet import limits
from sublet.errors import Conflict, InvalidInput, NotFound, Overloaded
from sublet.functions import backbones, options, releases, succession
from sublet.functions.options import Contents, Form
from sublet.functions.specs import BackboneSpec, FunctionSpec, Spec, TaskName
from sublet.platform import faults
from sublet.platform.building import sources
from sublet.platform.jobs import jobs, staging
from sublet.platform.jobs.jobs import Job
from sublet.platform.services import Services
from sublet.platform.tenants import tenants
from sublet_client.folders import check_listing, names_an_adapter
from sublet_client.names import check_name


class Arrival(NamedTuple):
    """What came with a request. Its files are in `staging.arriving(settings, id)`."""

    id: str
    idempotency_key: str | None
    names: list[str]  # of every file sent, wanted or not
    size_bytes: int  # of the wanted ones
    checksums: dict[str, str]
    has_calibration: bool


def upload_room_bytes(connection: Connection, tenant_id: str, idempotency_key: str | None) -> int:
    """A repeat may always be as large as its original, since it will be thrown away."""
    earlier = jobs.by_key(connection, tenant_id, idempotency_key)
    room = releases.room_bytes(connection, tenant_id) - jobs.backlog(connection, tenant_id)[1]
    return max(room, earlier.upload_bytes if earlier else 0)


async def submit(services: Services, spec: Spec, arrival: Arrival, token: str | None) -> Job:
    """Queue the build. Once this returns, the job and its files survive a crash."""
    check_name(spec.name)
    settings = services.settings
    if (spec.source is None) == (not arrival.names):
        raise InvalidInput(
            "Send either files, or a hub id or S3 folder as `source`.", param="source"
        )
    if spec.source is None:
        check_listing(arrival.names)
    else:
        await services.database.read(sources.check, settings, spec, spec.source)
    new = _new_job(spec, arrival)
    if token and spec.source and not sources.is_s3(spec.source):
        pad = staging.arriving(settings, new.id).keep_token(token)
        new = msgspec.structs.replace(new, token_pad=pad)

    def accept(connection: Connection) -> Job:
        earlier = jobs.by_key(connection, new.owner, new.idempotency_key)
        if earlier and _repeats_first_release(earlier, spec, arrival):
            return earlier
        job = jobs.add(connection, new)
        if job.id == new.id:
            _admit(connection, spec, job)
            staging.hand_over(settings, job.id)
        return job

    is_needed = False
    try:
        await services.transfers.run(new.owner, staging.secure, settings, services.blobs, new.id)
        job = await services.database.write(accept)
        is_needed = job.id == new.id
    except BaseException as error:  # a commit that gave no answer may have happened
        is_needed = faults.is_outage(error) or isinstance(error, asyncio.CancelledError)
        raise
    finally:
        if not is_needed:
            with faults.despite_outage():
                await services.transfers.run(new.owner, staging.withdraw, services.blobs, new.id)
    services.queue.announce(job.id)
    return job


async def delete_function(services: Services, tenant_id: str, name: str) -> None:
    def delete(connection: Connection) -> list[str]:
        cancelled = jobs.cancel(connection, tenant_id, name)
        try:
            return releases.delete(connection, tenant_id, name)
        except NotFound:
            if not cancelled:
                raise
            return []

    await services.nodes.release(await services.database.write(delete))


async def cancel_build(services: Services, owner: str, name: str, id: str) -> Job:
    def cancel(connection: Connection) -> Job:
        job = jobs.get(connection, owner, name, id)
        if job.finished_at is None:
            jobs.cancel_one(connection, id)
        elif (job.error or {}).get("code") != "cancelled":
            raise Conflict(f"This build has ended already: it is {job.status}.")
        return jobs.get(connection, owner, name, id)

    return await services.database.write(cancel)


async def remove_backbone(services: Services, name: str) -> None:
    def remove(connection: Connection) -> list[str]:
        if jobs.cancel(connection, jobs.OPERATOR, name) and not backbones.exists(connection, name):
            return []
        return [backbones.remove(connection, name)]

    await services.nodes.release(await services.database.write(remove))


def _new_job(spec: Spec, arrival: Arrival) -> Job:
    encoded = asked = msgspec.json.encode(spec)
    if isinstance(spec, FunctionSpec):  # a repeat may come with another key
        asked = msgspec.json.encode(msgspec.structs.replace(spec, deployed_by=msgspec.UNSET))
    return Job(
        id=arrival.id,
        owner=jobs.OPERATOR if isinstance(spec, BackboneSpec) else spec.tenant_id,
        subject=spec.name,
        lane=_lane(spec, arrival),
        spec=encoded.decode(),
        upload_bytes=arrival.size_bytes,
        idempotency_key=arrival.idempotency_key,
        fingerprint=_fingerprint(asked, arrival),
        created_at=time.time(),
    )


def _fingerprint(spec: bytes, arrival: Arrival) -> str:
    return hashlib.sha256(spec + msgspec.json.encode(arrival.checksums, order="sorted")).hexdigest()


def _repeats_first_release(earlier: Job, spec: Spec, arrival: Arrival) -> bool:
    """That stored each option's default where a request left it out, and lacked two fields."""
    stored, asked = msgspec.json.decode(earlier.spec), msgspec.to_builtins(spec)
    newer = "force" if isinstance(spec, FunctionSpec) else "origin"
    if asked.pop(newer) or newer in stored:
        return False
    if isinstance(spec, FunctionSpec):
        del asked["deployed_by"]
        slo = {field: value for field, value in (asked.get("slo") or {}).items() if value}
        defaults = {name: value for name, value in options.DEFAULTS.items() if name in stored}
        asked = defaults | asked | {"slo": slo}
    return asked == stored and earlier.fingerprint == _fingerprint(earlier.spec.encode(), arrival)


def _lane(spec: Spec, arrival: Arrival) -> jobs.Lane:
    """A guess, which the build corrects."""
    if isinstance(spec, BackboneSpec):
        if arrival.has_calibration:
            raise InvalidInput("A backbone takes no calibration file.", param="calibration")
        return "backbone"
    if spec.source is not None:
        return "download"
    if names_an_adapter(arrival.names):
        return "lora"
    return "delta" if spec.backbone and spec.compression != "none" else "model"


def _admit(connection: Connection, spec: Spec, job: Job) -> None:
    """Refuse now whatever the build would refuse without opening a file."""
    owner = job.owner
    waiting, upload_bytes = jobs.backlog(connection, owner)
    if waiting > limits.MAX_WAITING_BUILDS:
        raise Overloaded(f"{limits.MAX_WAITING_BUILDS} of your builds are waiting. Try later.")
    if not isinstance(spec, FunctionSpec):
        backbones.check_unused(connection, spec.name)
        return
    releases.check_room(upload_bytes, releases.room_bytes(connection, owner))
    tenants.check_function_room(connection, owner, spec.name)
    if waiting == 1:  # or else an earlier build may yet change what carries over
        _check_options(connection, spec, job.lane)
    if isinstance(spec.backbone, str):
        backbones.get(connection, spec.backbone)
    if backbones.exists(connection, spec.name) and not releases.exists(
        connection, owner, spec.name
    ):
        raise Conflict(f"{spec.name!r} is a backbone's name. Choose another.", param="name")


def _check_options(connection: Connection, spec: FunctionSpec, lane: jobs.Lane) -> None:
    """Refuse those that suit nothing that the files can turn out to be."""
    live = releases.live_version(connection, spec.tenant_id, spec.name)
    forms: list[Form] = ["adapter"] if lane == "lora" else ["model", "adapter", "graph"]
    possible = [Contents(form, task) for form in forms for task in get_args(TaskName)]
    refusals = []
    for contents in possible:
        try:
            succession.resolve(spec, contents, live)
            return
        except InvalidInput as refusal:
            refusals.append(refusal)
    raise refusals[0]
