"""The changes that take a server to what a manifest says."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from sublet_client import builds
from sublet_client.cli import prices
from sublet_client.cli.backbones import folder_origin
from sublet_client.cli.manifest import SCOPE, TERMS, Function, Manifest, Table
from sublet_client.cli.progress import progress
from sublet_client.errors import InvalidInput, NotFound, SubletError
from sublet_client.fingerprints import files_digest
from sublet_client.rest import RestClient, account_of, as_operator, given, item_path

BACKBONES, TENANTS = "/admin/backbones", "/admin/tenants"
AMOUNTS = prices.PRICES[1:]


class Change(NamedTuple):
    action: str
    kind: str
    name: str
    fields: list[str]
    make: Callable[[], Table]  # gives what is worth telling


def changes(wanted: Manifest) -> Iterator[Change]:
    """Each is worked out when the one before it has been made, or passed over."""
    if wanted.backbones or wanted.tenants or wanted.prices:
        server = as_operator()
        _check_names(server, wanted)
        additions = [_addition(server, *each) for each in wanted.backbones.items()]
        yield from filter(None, additions)
        for name, fields in wanted.tenants.items():
            yield from _tenant(server, name, fields)
        yield from _rules(server, wanted.prices)
        for name, fields in wanted.backbones.items():  # after the rules, which may overrule it
            own = {k: v for k, v in fields.items() if k in (*AMOUNTS, "origin")}
            path = f"{BACKBONES}/{name}"
            if (now := _find(server, path)) and (differing := _differing(own, now)):
                if "price_input" in own:  # which alone would set the cached price too
                    own.setdefault("price_cached", now["price_cached"])
                yield Change(
                    "update", "backbone", name, differing, _send(server, "PATCH", path, own)
                )
    for function in wanted.functions:
        yield from _function(function)


def _check_names(server: RestClient, wanted: Manifest) -> None:
    """So that a dry run finds a misspelt name too."""
    for fields in (*wanted.prices, *(function.fields for function in wanted.functions)):
        for kind, listed in (("backbone", wanted.backbones), ("tenant", wanted.tenants)):
            if (name := fields.get(kind)) and name not in listed:
                server.get(item_path(f"/admin/{kind}s", name))


def _addition(server: RestClient, name: str, fields: Table) -> Change | None:
    source = fields["source"]
    if now := _find(server, f"{BACKBONES}/{name}"):
        fixed = given(source=None if Path(source).is_absolute() else source)
        fixed |= given(**{field: fields.get(field) for field in ("context_tokens", "kv_bits")})
        fixed |= (
            {} if fields.get("precision", "auto") == "auto" else {"precision": fields["precision"]}
        )
        if differing := _differing(fixed, now):
            raise InvalidInput(
                f"The backbone {name!r} has another {differing[0]}, which cannot change: "
                f"{now[differing[0]]}. Give the new one another name, or remove the old one."
            )
        return None
    builds.local_files(source)
    body = given(name=name, origin=folder_origin(source)) | fields
    del body["source"]

    def add() -> Table:
        with progress(name) as show:
            builds.build(server, BACKBONES, source, body, show)
        return {}

    return Change("add", "backbone", name, [], add)


def _tenant(server: RestClient, name: str, fields: Table) -> Iterator[Change]:
    path = f"{TENANTS}/{name}"
    caps = {field: value for field, value in fields.items() if field not in (*TERMS, "credit")}
    if (now := _find(server, path)) is None:
        body = caps | given(name=name, credit=fields.get("credit"))
        yield Change("create", "tenant", name, [], _send(server, "POST", TENANTS, body, "api_key"))
    elif differing := _differing(caps, now):
        yield Change("update", "tenant", name, differing, _send(server, "PATCH", path, caps))
    terms = {field: fields[field] for field in TERMS if field in fields}
    now = _find(server, f"{path}/terms") or {}
    if differing := _differing(terms, now | {"low_credit": now.get("own_low_credit")}):
        yield Change(
            "update", "terms", name, differing, _send(server, "PUT", f"{path}/terms", terms)
        )


def _rules(server: RestClient, wanted: list[Table]) -> Iterator[Change]:
    now, book = time.time(), list(server.items(prices.PATH, "id"))

    def in_force(rules: list[Table], like: Table, at: float) -> Table:
        own = (rule for rule in rules if all(rule.get(part) == like.get(part) for part in SCOPE))
        begun = [rule for rule in own if rule.get("effective_at", 0) <= at]
        return max(reversed(begun), key=lambda rule: rule.get("effective_at", 0), default={})

    for rule in sorted(wanted, key=lambda rule: rule.get("effective_at", 0)):
        at = max(now, rule.get("effective_at", now))
        amounts = {name: rule.get(name) for name in AMOUNTS}
        if in_force(wanted, rule, at) is rule and _differing(amounts, in_force(book, rule, at)):
            body = rule | {"effective_at": at if at > now else None}
            book.append(rule | {"effective_at": at})
            name = " ".join(f"{part}={rule[part]}" for part in SCOPE if part in rule) or "for all"
            fields = [field for field in rule if field not in SCOPE]
            yield Change("add", "price", name, fields, _send(server, "POST", prices.PATH, body))


def _function(function: Function) -> Iterator[Change]:
    tenant, name, source, calibration, fields = function
    server, root = account_of(tenant)
    path, title = f"{root}/functions", f"{tenant}/{name}" if tenant else name
    now = _find(server, f"{path}/{name}")

    def deploy() -> Table:
        body = fields | {"name": name} | ({} if calibration else {"calibration": None})
        token = os.environ.get("SUBLET_HF_TOKEN")
        with progress(title) as show:
            built = builds.build(server, path, source, body, show, token, calibration)
        return given(version=built["version"], hint=built["hint"])

    if not (now and now["live"]):
        yield Change("deploy", "function", title, [], deploy)
    elif differing := _differing_version(function, now):
        yield Change("deploy", "function", title, differing, deploy)
    else:
        own = {k: v for k, v in fields.items() if k in ("labels", "keep_versions")}
        if differing := _differing(own, now):
            change = _send(server, "PATCH", f"{path}/{name}", own)
            yield Change("update", "function", title, differing, change)


def _differing_version(function: Function, live: Table) -> list[str]:
    fields, options = function.fields, live["options"]
    wanted = {name: value for name, value in fields.items() if name in options}
    wanted["calibration"] = function.calibration is not None
    if wanted.get("slo"):  # each of its fields carries over
        slo = options["slo"] | wanted["slo"]
        wanted["slo"] = {name: value for name, value in slo.items() if value is not False}
    elif "slo" in wanted:
        wanted["slo"] = {}
    if files := builds.local_files(function.source):
        wanted["files"] = files_digest(files, function.calibration)
    else:
        wanted["source"] = function.source
    return _differing(wanted, live | options | {"files": live["files_digest"]})


def _differing(wanted: Table, now: Table) -> list[str]:
    return [name for name, value in wanted.items() if value != now.get(name)]


def _find(server: RestClient, path: str) -> Table | None:
    try:
        return server.get(path)
    except SubletError as error:
        if error.code == NotFound.code:
            return None
        raise


def _send(
    server: RestClient, method: str, path: str, body: Table, *told: str
) -> Callable[[], Table]:
    def send() -> Table:
        reply = server.call(method, path, json=body)
        return {name: reply[name] for name in told}

    return send
