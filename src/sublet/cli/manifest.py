"""The file of `sublet apply`. All of it is checked, by the API's own rules, before any is used."""

import contextlib
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from sublet import limits
from sublet.api.common.bodies import convert
from sublet.api.management.backbones import NewBackbone
from sublet.api.management.functions import Deploy
from sublet.api.management.prices import NewRule
from sublet.api.management.tenants import NewTenant
from sublet.billing import money
from sublet.errors import InvalidInput, SubletError
from sublet_client import builds
from sublet_client.cli.options import unix_s
from sublet_client.config import read_toml
from sublet_client.names import check_name
from sublet_client.sizes import parse_size

Table = dict[str, Any]
TERMS = ("monthly_limit", "low_credit")
SCOPE = ("tenant", "backbone", "tier")
# The file has "none" for these where the API has null, as TOML has no null.
NULLABLE = (*TERMS, "max_isolated", "max_resident_bytes", "s3_prefix")


class Sections(msgspec.Struct, forbid_unknown_fields=True):
    backbones: dict[str, Table] = {}
    tenants: dict[str, Table] = {}
    prices: list[Table] = []
    functions: dict[str, Table] = {}  # of the tenant whose key is used


class Function(NamedTuple):
    tenant: str | None
    name: str
    source: str
    calibration: Path | None
    fields: Table


class Manifest(NamedTuple):
    """Fields are the API's, and amounts are written as it writes them."""

    backbones: dict[str, Table]
    tenants: dict[str, Table]
    prices: list[Table]
    functions: list[Function]


def read(path: Path) -> Manifest:
    tables = read_toml(path, limits.MAX_MANIFEST_BYTES)
    with _within(str(path)):
        sections, found = convert(tables, Sections), Manifest({}, {}, [], [])
        owned: dict[str | None, Any] = {None: sections.functions}
        for name, fields in sections.backbones.items():
            with _within(f"backbones.{name}"):
                found.backbones[name] = _checked(name, _with_source(fields, path), NewBackbone)
        for name, fields in sections.tenants.items():
            with _within(f"tenants.{name}"):
                owned[name] = convert(
                    {"functions": fields.pop("functions", {})}, Sections
                ).functions
                found.tenants[name] = _tenant(name, fields)
        for number, fields in enumerate(sections.prices, 1):
            with _within(f"prices, rule {number}"):
                found.prices.append(_rule(fields, found))
        for tenant, functions in owned.items():
            for name, fields in functions.items():
                with _within(
                    f"tenants.{tenant}.functions.{name}" if tenant else f"functions.{name}"
                ):
                    found.functions.append(_function(tenant, name, fields, path))
    return found


@contextlib.contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except SubletError as error:
        raise InvalidInput(f"{place}: {error.message}") from None


def _checked(name: str, fields: Table, body: type) -> Table:
    check_name(name)
    if "name" in fields:
        raise InvalidInput("The table's heading is its name. Leave out `name`.")
    convert(fields | {"name": name}, body)
    return _with_amounts(fields)


def _with_amounts(fields: Table) -> Table:
    def written(name: str, value: Any) -> Any:
        if name == "price_multiplier":
            return money.format_multiplier(money.parse_multiplier(str(value), name))
        if name.startswith("price_"):
            return money.format_price(money.parse_price(str(value), name))
        if name in (*TERMS, "credit") and value is not None:
            return money.format_usd(money.parse_usd(str(value), name))
        return value

    return {name: written(name, value) for name, value in fields.items()}


def _with_source(fields: Table, file: Path) -> Table:
    """A folder is found from the file's own."""
    if not isinstance(source := fields.get("source"), str):
        raise InvalidInput("Give a source: a folder, a hub id or an s3:// prefix.")
    folder = file.parent / Path(source).expanduser()
    if source and folder.exists():
        return fields | {"source": str(folder.absolute())}
    if not builds.REMOTE_SOURCE.fullmatch(source) or Path(source).exists():
        raise InvalidInput(f"There is no folder {str(folder)!r}, and it is no hub id.")
    return fields


def _tenant(name: str, fields: Table) -> Table:
    for field, value in fields.items():
        if field in NULLABLE and value == "none":
            fields[field] = None
        elif field.endswith("_bytes") and isinstance(value, str):
            fields[field] = parse_size(value)
    terms = {field: fields.pop(field) for field in TERMS if field in fields}
    return _checked(name, fields, NewTenant) | _with_amounts(terms)


def _rule(fields: Table, found: Manifest) -> Table:
    if isinstance(at := fields.get("effective_at"), date | str):
        fields["effective_at"] = int(unix_s(str(at)))
    convert(fields, NewRule).prices()
    rule = _with_amounts(fields)
    if "price_input" in rule:
        rule.setdefault("price_cached", rule["price_input"])
    place = [rule.get(field) for field in (*SCOPE, "effective_at")]
    if any(
        place == [other.get(field) for field in (*SCOPE, "effective_at")] for other in found.prices
    ):
        raise InvalidInput("An earlier rule has the same scope and time.")
    backbone = found.backbones.get(rule.get("backbone", ""), {})
    if not rule.keys() & {"tenant", "tier"} and any(name.startswith("price_") for name in backbone):
        raise InvalidInput("This backbone has prices in its own table too. Keep one of the two.")
    return rule


def _function(tenant: str | None, name: str, fields: Table, file: Path) -> Function:
    given = fields.pop("calibration", None)
    calibration = None if given is None else file.parent / str(given)
    if calibration and not calibration.is_file():
        raise InvalidInput(f"There is no calibration file {str(calibration)!r}.")
    if passing := fields.keys() & {"promote", "hf_token"}:
        raise InvalidInput(f"{min(passing)} is for `sublet deploy`, and has no place here.")
    if fields.get("keep_versions") == "all":
        fields["keep_versions"] = None
    fields = _checked(name, _with_source(fields, file), Deploy)
    builds.local_files(source := fields.pop("source"))
    return Function(tenant, name, source, calibration, fields)
