"""The operator's commands for tenants."""

import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sublet_client.cli import account, output
from sublet_client.cli.options import Json, Newest, TierName
from sublet_client.errors import InvalidInput
from sublet_client.rest import as_operator, given, item_path, once
from sublet_client.sizes import parse_size

PATH = "/admin/tenants"
COLUMNS = ("name", "status", "balance", "spent_this_month", "weight", "max_tier", "storage_bytes")
NO_CAP = "none"

app = typer.Typer(name="tenant", help="Manage tenants, their credit and their caps (operator).")

Weight = Annotated[float | None, Option(help="Its share of a busy device.")]
Tier = Annotated[TierName | None, Option(help="Its highest tier.")]
KeepAlive = Annotated[float | None, Option(metavar="SECONDS", help="Caps each function's own.")]
Isolated = Annotated[str | None, Option(metavar="N|none", help="Isolated instances at once.")]
Resident = Annotated[str | None, Option(metavar="SIZE|none", help="Memory for its functions.")]
Storage = Annotated[str | None, Option(metavar="SIZE", help="Disk for its versions and files.")]
Functions = Annotated[int | None, Option(metavar="N", help="Functions at once.")]
Concurrency = Annotated[int | None, Option(metavar="N", help="Calls at once.")]
Requests = Annotated[int | None, Option(metavar="N", help="Requests a minute.")]
Tokens = Annotated[int | None, Option(metavar="N", help="Tokens a minute.")]
Prefix = Annotated[str | None, Option(metavar="URL|none", help="Where in S3 it may deploy from.")]


@app.command()
def create(
    name: str,
    credit: Annotated[str | None, Option(metavar="USD", help="Its first balance.")] = None,
    weight: Weight = None,
    max_tier: Tier = None,
    max_keep_alive: KeepAlive = None,
    max_isolated: Isolated = None,
    max_resident: Resident = None,
    max_storage: Storage = None,
    max_functions: Functions = None,
    max_concurrency: Concurrency = None,
    rpm: Requests = None,
    tpm: Tokens = None,
    s3_prefix: Prefix = None,
    as_json: Json = False,
) -> None:
    """Create a tenant and its first key, which is shown only now."""
    fields = given(name=name, credit=credit, weight=weight, max_tier=max_tier)
    fields |= _caps(max_keep_alive, max_isolated, max_resident, max_storage, s3_prefix)
    fields |= _counts(max_functions, max_concurrency, rpm, tpm)
    tenant = as_operator().call("POST", PATH, json=fields)
    output.result({field: tenant[field] for field in ("name", "api_key", "base_url")}, as_json)


@app.command("list")
def list_all(
    deleted: Annotated[bool, Option("--deleted", help="List the deleted instead.")] = False,
    as_json: Json = False,
) -> None:
    """List the tenants."""
    output.table(list(as_operator().items(PATH, deleted=deleted)), COLUMNS, as_json)


@app.command()
def show(name: str, as_json: Json = False) -> None:
    """Show a tenant's balance and caps."""
    output.result(as_operator().get(item_path(PATH, name)), as_json)


@app.command()
def update(
    name: str,
    weight: Weight = None,
    max_tier: Tier = None,
    max_keep_alive: KeepAlive = None,
    max_isolated: Isolated = None,
    max_resident: Resident = None,
    max_storage: Storage = None,
    max_functions: Functions = None,
    max_concurrency: Concurrency = None,
    rpm: Requests = None,
    tpm: Tokens = None,
    s3_prefix: Prefix = None,
    as_json: Json = False,
) -> None:
    """Change a tenant's weight or caps."""
    fields = given(weight=weight, max_tier=max_tier)
    fields |= _caps(max_keep_alive, max_isolated, max_resident, max_storage, s3_prefix)
    fields |= _counts(max_functions, max_concurrency, rpm, tpm)
    output.result(as_operator().call("PATCH", item_path(PATH, name), json=fields), as_json)


@app.command()
def credit(
    name: str,
    amount: Annotated[str, Argument(metavar="USD")],
    id: Annotated[str | None, Option(help="A repeat with the same id adds nothing.")] = None,
    as_json: Json = False,
) -> None:
    """Add to a tenant's balance."""
    path = f"{item_path(PATH, name)}/credits"
    tenant = as_operator().call("POST", path, json={"amount": amount}, headers=once(id))
    output.result(tenant, as_json, f"The balance of {name} is {tenant['balance']} USD.")


@app.command()
def suspend(name: str, as_json: Json = False) -> None:
    """Refuse a tenant's keys and end its running calls. Nothing is lost."""
    tenant = as_operator().call("POST", f"{item_path(PATH, name)}/suspend")
    output.result(tenant, as_json, f"Suspended {name}.")


@app.command()
def resume(name: str, as_json: Json = False) -> None:
    """End a suspension."""
    tenant = as_operator().call("POST", f"{item_path(PATH, name)}/resume")
    output.result(tenant, as_json, f"Resumed {name}.")


@app.command()
def delete(
    name: str,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask at a terminal.")] = False,
    as_json: Json = False,
) -> None:
    """Remove a tenant and all that it stored, for good. Its ledger stays."""
    path = item_path(PATH, name)
    if not yes and sys.stdin.isatty():
        typer.confirm(f"Delete {name}, with its functions and files?", abort=True, err=True)
    gone = as_operator().call("DELETE", path)
    output.result(gone, as_json, f"Deleted {name}. Its ledger is under {gone['ledger_name']}.")


@app.command()
def key(
    name: str,
    label: account.Label = None,
    scope: account.Scopes = None,
    expires: account.Expiry = None,
    functions: account.Functions = None,
    as_json: Json = False,
) -> None:
    """Make another key for a tenant, by default with every scope."""
    fields = account.new_key(label, scope, expires, functions)
    output.result(as_operator().call("POST", f"{item_path(PATH, name)}/keys", json=fields), as_json)


@app.command()
def keys(name: str, as_json: Json = False) -> None:
    """List a tenant's keys."""
    found = as_operator().get(f"{item_path(PATH, name)}/keys")
    output.table(found["data"], account.KEY_COLUMNS, as_json)


@app.command()
def revoke(name: str, id: str, as_json: Json = False) -> None:
    """Stop one of a tenant's keys from working, by its id."""
    path = item_path(f"{item_path(PATH, name)}/keys", id)
    output.result(as_operator().call("DELETE", path), as_json, f"Revoked {id}.")


@app.command()
def audit(
    name: Annotated[str | None, Argument(help="Else all actions, the operator's too.")] = None,
    limit: Newest = 100,
    as_json: Json = False,
) -> None:
    """List management actions, newest first."""
    account.show_audit(as_operator().items("/admin/audit", by="id", tenant=name), limit, as_json)


def _counts(
    functions: int | None, concurrency: int | None, rpm: int | None, tpm: int | None
) -> dict[str, Any]:
    rates = given(max_requests_per_minute=rpm, max_tokens_per_minute=tpm)
    return rates | given(max_functions=functions, max_concurrency=concurrency)


def _caps(
    keep_alive_s: float | None,
    isolated: str | None,
    resident: str | None,
    storage: str | None,
    s3_prefix: str | None,
) -> dict[str, Any]:
    caps = given(max_keep_alive_s=keep_alive_s)
    if s3_prefix is not None:
        caps["s3_prefix"] = None if s3_prefix == NO_CAP else s3_prefix
    if isolated is not None:
        if isolated != NO_CAP and not isolated.isdecimal():
            raise InvalidInput(f"--max-isolated takes a count or {NO_CAP!r}, not {isolated!r}.")
        caps["max_isolated"] = None if isolated == NO_CAP else int(isolated)
    if resident is not None:
        caps["max_resident_bytes"] = None if resident == NO_CAP else parse_size(resident)
    if storage is not None:
        caps["max_storage_bytes"] = parse_size(storage)
    return caps
