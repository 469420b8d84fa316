"""A tenant's functions: each is a list of immutable versions, and the number of the live one.

A version exists only once its build has succeeded, so a failed deploy changes nothing here.
A deleted function keeps its row, with no live version, so that `name@1` never means other weights.
"""

from typing import Any

import msgspec
from sqlalchemy import Connection, Row, Select, func, select

from sublet.deltas.presets import CompressionReport
from sublet.errors import Conflict, NotFound, TooLarge
from sublet.functions.options import Declared, Options
from sublet.functions.specs import Kind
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
    *versions.c["digest", "dimensions"],
    backbones.c.name.label("backbone"),
    (versions.c.number == functions.c.live_version).label("live"),
).select_from(functions.join(versions).outerjoin(backbones))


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
    text: str = ""  # a TextConfig as JSON. It can be long, so only `live_version` reads it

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


def publish(connection: Connection, tenant_id: str, name: str, built: Built) -> int:
    """Add the next version and make it the live one. Gives its number."""
    check_room(built.storage_bytes, room_bytes(connection, tenant_id))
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
    _set_live(connection, id, number)
    return int(number)


def page(connection: Connection, tenant_id: str, after: str, limit: int) -> list[Version]:
    """The live version of each function, in order of name."""
    query = _VERSIONS.where(
        functions.c.tenant_id == tenant_id,
        functions.c.name > after,
        versions.c.number == functions.c.live_version,
    )
    return _versions(connection, query.order_by(functions.c.name).limit(limit))


def exists(connection: Connection, tenant_id: str, name: str) -> bool:
    query = select(functions.c.live_version).filter_by(tenant_id=tenant_id, name=name)
    return connection.scalar(query) is not None


def live_version(connection: Connection, tenant_id: str, name: str) -> Version | None:
    query = _VERSIONS.add_columns(versions.c.text).where(
        functions.c.tenant_id == tenant_id,
        functions.c.name == name,
        versions.c.number == functions.c.live_version,
    )
    return next(iter(_versions(connection, query)), None)


def history(connection: Connection, tenant_id: str, name: str) -> list[Version]:
    query = _VERSIONS.where(functions.c.tenant_id == tenant_id, functions.c.name == name)
    if found := _versions(connection, query.order_by(versions.c.number)):
        return found
    raise _no_function(name)


def roll_back(connection: Connection, tenant_id: str, name: str, number: int | None) -> None:
    """Make a version live: the given one, or the one that the live one replaced."""
    function = _lock(connection, tenant_id, name)
    query = select(*versions.c["number", "previous_number"]).filter_by(function_id=function.id)
    previous = {row.number: row.previous_number for row in connection.execute(query)}
    live = function.live_version
    if number is None:
        number = previous[live]
        if number is None:
            raise Conflict(f"{name!r} has no version that was live before {live}. Name one.")
    elif number not in previous:
        raise _no_version(name, number)
    elif number > live:  # going forward replaces a version, as a deploy does
        chosen = versions.update().filter_by(function_id=function.id, number=number)
        connection.execute(chosen.values(previous_number=live))
    _set_live(connection, function.id, number)


def delete(connection: Connection, tenant_id: str, name: str) -> list[str]:
    """Gives the ids of the versions that it had."""
    function = _lock(connection, tenant_id, name)
    gone = versions.delete().filter_by(function_id=function.id).returning(versions.c.id)
    ids = list(connection.scalars(gone))
    _set_live(connection, function.id, None)
    return ids


def delete_version(connection: Connection, tenant_id: str, name: str, number: int) -> str:
    function = _lock(connection, tenant_id, name)
    if number == function.live_version:
        raise Conflict(f"Version {number} of {name!r} is live. Roll back, or delete the function.")
    gone = versions.delete().filter_by(function_id=function.id, number=number)
    row = connection.execute(gone.returning(*versions.c["id", "previous_number"])).first()
    if row is None:
        raise _no_version(name, number)
    successors = versions.update().filter_by(function_id=function.id, previous_number=number)
    connection.execute(successors.values(previous_number=row.previous_number))
    return str(row.id)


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


def _set_live(connection: Connection, function_id: str, number: int | None) -> None:
    connection.execute(functions.update().filter_by(id=function_id).values(live_version=number))


def _lock(connection: Connection, tenant_id: str, name: str) -> Row[*tuple[Any, ...]]:
    query = select(functions).filter_by(tenant_id=tenant_id, name=name).with_for_update()
    if row := connection.execute(query.where(functions.c.live_version.is_not(None))).first():
        return row
    raise _no_function(name)


def _no_function(name: str) -> NotFound:
    return NotFound(f"There is no function {name!r}.")


def _no_version(name: str, number: int) -> NotFound:
    return NotFound(f"{name!r} has no version {number}.", param="version")
