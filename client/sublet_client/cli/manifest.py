"""The file of `sublet apply`. All of it is checked, by the API's own rules, before any is used."""

import contextlib
import json
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from sublet_client import builds, limits
from sublet_client.cli.options import unix_s
from sublet_client.config import read_toml
from sublet_client.errors import InvalidInput, SubletError
from sublet_client.names import check_name
from sublet_client.rest import as_operator, as_tenant
from sublet_client.sizes import parse_size

Table = dict[str, Any]
# `functions` are those of the tenant whose key is used.
SECTIONS = ("backbones", "tenants", "prices", "functions")
TERMS = ("monthly_limit", "low_credit")
SCOPE = ("tenant", "backbone", "tier")
# The file has "none" for these where the API has null, as TOML has no null.
NULLABLE = (*TERMS, "max_isolated", "max_resident_bytes", "s3_prefix")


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


class Unchecked(NamedTuple):
    kind: str
    place: str
    fields: Table
    name: str | None = None


def read(path: Path) -> Manifest:
    sections, found = read_toml(path, limits.MAX_MANIFEST_BYTES), Manifest({}, {}, [], [])
    with _within(str(path)):
        tables = list(_read_sections(sections, path, found))
        for table in tables:
            with _within(table.place):
                _check_form(table)
    if tables:
        _ask_server(tables, path, bool(found.backbones or found.tenants or found.prices))
    for rule in found.prices:
        if "price_input" in rule:
            rule.setdefault("price_cached", rule["price_input"])
    return found


def _read_sections(sections: Table, file: Path, found: Manifest) -> Iterator[Unchecked]:
    """Fills `found`, and gives each of its tables."""
    if unknown := sections.keys() - {*SECTIONS}:
        raise InvalidInput(f"{min(unknown)!r} is none of {', '.join(SECTIONS)}.")
    owned: dict[str | None, Any] = {None: sections.get("functions", {})}
    for name, fields in _named(sections.get("backbones", {}), "backbones"):
        with _within(place := f"backbones.{name}"):
            found.backbones[name] = _with_source(fields, file)
        yield Unchecked("backbone", place, found.backbones[name], name)
    for name, fields in _named(sections.get("tenants", {}), "tenants"):
        owned[name] = fields.pop("functions", {})
        with _within(place := f"tenants.{name}"):
            found.tenants[name] = _tenant(fields)
        yield Unchecked("tenant", place, found.tenants[name], name)
    rules = sections.get("prices", [])
    if not (isinstance(rules, list) and all(isinstance(rule, dict) for rule in rules)):
        raise InvalidInput("Write each rule of prices under the heading [[prices]].")
    for number, fields in enumerate(rules, 1):
        with _within(place := f"prices, rule {number}"):
            found.prices.append(_rule(fields, found))
        yield Unchecked("price", place, found.prices[-1])
    for tenant, functions in owned.items():
        heading = f"tenants.{tenant}.functions" if tenant else "functions"
        for name, fields in _named(functions, heading):
            with _within(place := f"{heading}.{name}"):
                found.functions.append(_function(tenant, name, fields, file))
            yield Unchecked("function", place, found.functions[-1].fields, name)


@contextlib.contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except SubletError as error:
        raise InvalidInput(f"{place}: {error.message}") from None


def _named(section: object, heading: str) -> list[tuple[str, Table]]:
    if not (isinstance(section, dict) and all(isinstance(t, dict) for t in section.values())):
        raise InvalidInput(f"Write each of {heading} under a heading like [{heading}.NAME].")
    return list(section.items())


def _check_form(table: Unchecked) -> None:
    if table.name is not None:
        check_name(table.name)
        if "name" in table.fields:
            raise InvalidInput("The table's heading is its name. Leave out `name`.")
    for field, value in table.fields.items():
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise InvalidInput(f"{field} cannot be a date, a time, inf or nan.") from None


def _ask_server(tables: list[Unchecked], file: Path, is_operator: bool) -> None:
    """It checks each table's fields, and its way to write their amounts replaces the file's."""
    server, root = (as_operator(), "/admin") if is_operator else (as_tenant(), "/v1")
    for first in range(0, len(tables), limits.MAX_PAGE_ITEMS):
        some = tables[first : first + limits.MAX_PAGE_ITEMS]
        sent = [
            {"kind": kind, "place": place, "fields": fields | ({"name": name} if name else {})}
            for kind, place, fields, name in some
        ]
        try:
            reply = server.call("POST", f"{root}/manifests/check", json={"tables": sent})
        except InvalidInput as error:
            raise InvalidInput(f"{file}: {error.message}") from None
        for table, amounts in zip(some, reply["amounts"], strict=True):
            table.fields.update(amounts)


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


def _tenant(fields: Table) -> Table:
    for field, value in fields.items():
        if field in NULLABLE and value == "none":
            fields[field] = None
        elif field.endswith("_bytes") and isinstance(value, str):
            fields[field] = parse_size(value)
    return fields


def _rule(rule: Table, found: Manifest) -> Table:
    if isinstance(at := rule.get("effective_at"), date | str):
        rule["effective_at"] = int(unix_s(str(at)))
    place = [rule.get(field) for field in (*SCOPE, "effective_at")]
    if any(
        place == [other.get(field) for field in (*SCOPE, "effective_at")] for other in found.prices
    ):
        raise InvalidInput("An earlier rule has the same scope and time.")
    backbone = found.backbones.get(str(rule.get("backbone", "")), {})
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
    fields = _with_source(fields, file)
    builds.local_files(source := fields.pop("source"))
    return Function(tenant, name, source, calibration, fields)
