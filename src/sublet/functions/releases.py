"""A tenant's functions: each is a list of immutable versions, and the number of the live one.

A version exists only once its build has succeeded, so a failed deploy changes nothing here.
A deleted function keeps its row, with no version, so that `name@1` never means other weights.
"""

from collections.abc import Collection
from typing import Any

import msgspec
from sqlalchemy import Connection, Row, Select, func, null, select

from sublet.deltas.presets import CompressionReport
from sublet.errors import Conflict, NotFound, TooLarge
from sublet.functions.options import Declared, Options
from sublet.functions.specs import Kind, TaskName, task_of
from sublet.protocol.slo import Slo
from sublet.store.database import new_id, upsert
from sublet.store.tables import batches
from sublet.store.tables.functions import backbones, functions, versions
from sublet.store.tables.tenancy import tenants
from sublet.text.config import TextConfig

_VERSIONS = select(
    functions.c.name,
    *versions.c["id", "number", "kind", "source", "size_bytes", "isolated", "keep_alive_s"],
    *versions.c["context_tokens", "slo", "report", "options", "declared", "hint", "created_at"],
    *versions.c["digest", "dimensions", "labels", "deployed_by", "files_digest"],
    *functions.c["split", "keep_versions"],
    backbones.c.name.label("backbone"),
    (versions.c.number == func.coalesce(functions.c.live_version, 0)).label("live"),
).select_from(functions.join(versions).outerjoin(backbones))
_OWN = versions.alias()
_NEWEST = (
    select(func.max(_OWN.c.number)).where(_OWN.c.function_id == functions.c.id).scalar_subquery()
)
# The version that stands for its function. A deleted function has none.
_SHOWN = func.coalesce(functions.c.live_version, _NEWEST)
IS_PRESENT = _SHOWN.is_not(None)

Function = Row[*tuple[Any, ...]]


class Built(msgspec.Struct, frozen=True, kw_only=True):
    """A version that has no number yet."""

    id: str
    kind: Kind
    backbone_id: str | None
    source: str | None
    digest: str
    size_bytes: int
    storage_bytes: int
    text: TextConfig
    vocab_size: int
    context_tokens: int
    dimensions: int | None = None
    isolated: bool
    keep_alive_s: float
    slo: Slo
    report: CompressionReport | None
    options: Options | None = None
    declared: Declared | None = None
    hint: str | None = None
    labels: dict[str, str] | None = None
    deployed_by: str | None = None
    files_digest: str | None = None
    created_at: float


class Version(msgspec.Struct, frozen=True):
    name: str
    id: str
    number: int
    kind: Kind
    source: str | None
    size_bytes: int
    isolated: bool
    keep_alive_s: float
    context_tokens: int
    slo: Slo
    report: CompressionReport | None
    options: Options | None
    declared: Declared | None
    hint: str | None
    created_at: float
    digest: str
    dimensions: int | None
    backbone: str | None
    live: bool
    labels: dict[str, str] | None
    deployed_by: str | None
    files_digest: str | None
    split: dict[str, int] | None  # its function's, as is the next
    keep_versions: int | None
    text: str = ""  # a TextConfig as JSON. It can be long, so lists leave it out

    @property
    def task(self) -> TaskName:
        return task_of(self.dimensions, self.declared.problem_type if self.declared else None)

    @property
    def traffic_percent(self) -> int:
        return self.split.get(str(self.number), 0) if self.split else 100 * self.live

    def chosen(self) -> Options:
        """Its options. For a version from before they were stored, what its other columns show."""
        if self.options:
            return self.options
        preset = self.report.preset if self.report else None
        return Options(
            backbone=self.backbone,
            isolated=self.isolated and self.kind != "embedding",
            keep_alive_s=self.keep_alive_s,
            slo=self.slo,
            compression="none" if self.kind == "model" and self.backbone else preset,
            calibration=self.report is not None and self.report.calibration == "file",
        )


def publish(
    connection: Connection, tenant_id: str, name: str, built: Built, promote: bool = True
) -> int:
    """Add the next version. Gives its number."""
    first = upsert(functions).values(
        id=new_id("fn"),
        tenant_id=tenant_id,
        name=name,
        last_version=1,
        created_at=built.created_at,
    )
    following = {"last_version": functions.c.last_version + 1}
    numbered = first.on_conflict_do_update(["tenant_id", "name"], set_=following)
    columns = functions.c["id", "last_version", "live_version"]
    id, number, live = connection.execute(numbered.returning(*columns)).one()
    text = {"text": msgspec.json.encode(built.text).decode(), "tokenizer": built.text.tokenizer}
    row = msgspec.to_builtins(built) | text
    place = {"function_id": id, "number": number, "previous_number": live}
    connection.execute(versions.insert(), row | place)
    if promote:
        set_live(connection, id, number)
    return int(number)


def describe_again(connection: Connection, version: Version, built: Built) -> None:
    """For a deploy that made the same again, and may know more of where that came from."""
    labels = version.labels if built.labels is None else built.labels
    found: dict[str, Any] = {
        "source": built.source,
        "files_digest": built.files_digest,
        "labels": labels,
    }
    found |= {"declared": msgspec.to_builtins(built.declared), "hint": built.hint}
    connection.execute(versions.update().filter_by(id=version.id).values(found))


def page(
    connection: Connection,
    tenant_id: str,
    after: str,
    limit: int,
    among: Collection[str] | None = None,
) -> list[Version]:
    """The live version of each function, or else its newest, in order of name."""
    query = _VERSIONS.where(
        functions.c.tenant_id == tenant_id, functions.c.name > after, versions.c.number == _SHOWN
    )
    if among is not None:
        query = query.where(functions.c.name.in_(among))
    return _versions(connection, query.order_by(functions.c.name).limit(limit))


def exists(connection: Connection, tenant_id: str, name: str) -> bool:
    query = select(functions.c.id).filter_by(tenant_id=tenant_id, name=name).where(IS_PRESENT)
    return connection.scalar(query) is not None


def live_version(connection: Connection, tenant_id: str, name: str) -> Version | None:
    query = _VERSIONS.add_columns(versions.c.text).where(
        functions.c.tenant_id == tenant_id,
        functions.c.name == name,
        versions.c.number == functions.c.live_version,
    )
    return next(iter(_versions(connection, query)), None)


def newest_version(connection: Connection, tenant_id: str, name: str) -> Version | None:
    query = _VERSIONS.add_columns(versions.c.text).where(
        functions.c.tenant_id == tenant_id, functions.c.name == name
    )
    return next(
        iter(_versions(connection, query.order_by(versions.c.number.desc()).limit(1))), None
    )


def history(connection: Connection, tenant_id: str, name: str) -> list[Version]:
    query = _VERSIONS.where(functions.c.tenant_id == tenant_id, functions.c.name == name)
    if found := _versions(connection, query.order_by(versions.c.number)):
        return found
    raise _no_function(name)


def delete(connection: Connection, tenant_id: str, name: str) -> list[str]:
    """Gives the ids of the versions that it had."""
    function = lock(connection, tenant_id, name)
    gone = versions.delete().filter_by(function_id=function.id).returning(versions.c.id)
    ids = list(connection.scalars(gone))
    set_live(connection, function.id, None)
    connection.execute(functions.update().filter_by(id=function.id).values(keep_versions=None))
    return ids


def delete_version(connection: Connection, tenant_id: str, name: str, number: int) -> str:
    function = lock(connection, tenant_id, name)
    if number == function.live_version:
        raise Conflict(f"Version {number} of {name!r} is live. Roll back, or delete the function.")
    if str(number) in (function.split or ()):
        raise Conflict(f"Version {number} of {name!r} takes traffic. End the split first.")
    gone = versions.delete().filter_by(function_id=function.id, number=number)
    row = connection.execute(gone.returning(*versions.c["id", "previous_number"])).first()
    if row is None:
        raise no_version(name, number)
    successors = versions.update().filter_by(function_id=function.id, previous_number=number)
    connection.execute(successors.values(previous_number=row.previous_number))
    return str(row.id)


def label(connection: Connection, tenant_id: str, name: str, labels: dict[str, str]) -> None:
    """Of the live version, or else the newest."""
    function = lock(connection, tenant_id, name)
    number = connection.scalar(select(_SHOWN).where(functions.c.id == function.id))
    shown = versions.update().filter_by(function_id=function.id, number=number)
    connection.execute(shown.values(labels=labels))


def keep(connection: Connection, tenant_id: str, name: str, count: int | None) -> None:
    """Have `prune` leave this many versions, or all."""
    function = lock(connection, tenant_id, name)
    connection.execute(functions.update().filter_by(id=function.id).values(keep_versions=count))


def prune(connection: Connection, tenant_id: str, name: str) -> dict[int, str]:
    """Delete old versions that take no traffic. Gives their ids, by number."""
    function = lock(connection, tenant_id, name)
    if function.keep_versions is None:
        return {}
    numbers = select(versions.c.number).filter_by(function_id=function.id)
    old = numbers.order_by(versions.c.number.desc()).offset(function.keep_versions)
    serving = {function.live_version, *map(int, function.split or ())}
    idle = sorted(set(connection.scalars(old)) - serving)
    return {number: delete_version(connection, tenant_id, name, number) for number in idle}


def stored_bytes(connection: Connection, tenant_id: str) -> int:
    """Every version counts in full, so a quota never shows who else has the same bytes."""
    query = select(func.sum(versions.c.storage_bytes)).select_from(versions.join(functions))
    parts = (
        query.where(functions.c.tenant_id == tenant_id),
        select(batches.stored_bytes(tenant_id)),
    )
    return sum(int(connection.scalar(part) or 0) for part in parts)


def room_bytes(connection: Connection, tenant_id: str) -> int:
    """What is left of the tenant's storage quota."""
    quota = select(tenants.c.max_storage_bytes).filter_by(id=tenant_id)
    return int(connection.execute(quota).scalar_one()) - stored_bytes(connection, tenant_id)


def check_room(needed_bytes: int, room_bytes: int) -> None:
    if needed_bytes > room_bytes:
        raise TooLarge(
            f"This does not fit in your storage quota, which has {max(room_bytes, 0):,} "
            "bytes left. Delete functions, old versions or files, or ask the operator for more.",
            code="storage_quota_exceeded",
        )


def _versions(connection: Connection, query: Select[*tuple[Any, ...]]) -> list[Version]:
    return msgspec.convert(list(connection.execute(query).mappings()), list[Version])


def set_live(connection: Connection, function_id: str, number: int | None) -> None:
    """It ends any split."""
    change = functions.update().filter_by(id=function_id)
    connection.execute(change.values(live_version=number, split=null()))


def lock(connection: Connection, tenant_id: str, name: str) -> Function:
    query = select(functions).filter_by(tenant_id=tenant_id, name=name).with_for_update()
    if row := connection.execute(query.where(IS_PRESENT)).first():
        return row
    raise _no_function(name)


def no_version(name: str, number: int) -> NotFound:
    return NotFound(f"{name!r} has no version {number}.", param="version")


def _no_function(name: str) -> NotFound:
    return NotFound(f"There is no function {name!r}.")
