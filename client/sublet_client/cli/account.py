"""A tenant's commands for its login, keys and audit log."""

import itertools
import math
import os
import shlex
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sublet_client import credentials
from sublet_client.cli import output
from sublet_client.cli.options import Json, Newest, duration_s, unix_s
from sublet_client.credentials import Credentials
from sublet_client.errors import InvalidInput
from sublet_client.rest import RestClient, as_tenant, given, item_path

KEYS_PATH = "/v1/keys"
ACCOUNT_PATH = "/v1/account"
KEY_COLUMNS = ("id", "name", "hint", "scopes", "created_at", "expires_at", "functions")
AUDIT_COLUMNS = ("created_at", "tenant", "actor", "action", "path", "outcome")

Label = Annotated[str | None, Option("--name", help="Of the key, for lists.")]
Scopes = Annotated[list[str] | None, Option(help="infer, deploy or billing; repeat it for more.")]
Expiry = Annotated[str | None, Option(metavar="WHEN", help="Like 30d, or a date or time in UTC.")]
Functions = Annotated[
    list[str] | None, Option("--function", help="Only this one; repeat it for more.")
]

keys_app = typer.Typer(name="key", help="Create, list, rotate and revoke your API keys.")


def login(
    url: Annotated[str | None, Argument(help="Else SUBLET_URL, or this machine.")] = None,
    key: Annotated[str | None, Option(help="Else SUBLET_API_KEY, or standard input.")] = None,
    as_json: Json = False,
) -> None:
    """Store a server's URL and your key for later commands."""
    url = credentials.server_url(url) if url else credentials.given_url() or credentials.local_url()
    key = key or os.environ.get("SUBLET_API_KEY") or _ask_for_key()
    if not key.strip():
        raise InvalidInput("No key was given. Pass --key, or write it to standard input.")
    checked = Credentials(url, key.strip())
    RestClient(checked).get(ACCOUNT_PATH)
    credentials.save_login(checked)
    path = credentials.login_file()
    output.result({"url": url, "file": str(path)}, as_json, f"Logged in to {url}. See {path}.")


def account(as_json: Json = False) -> None:
    """Show your tenant's limits, and the scopes of your key."""
    found = as_tenant().get(ACCOUNT_PATH)
    if not as_json:
        key = found.pop("key")
        found |= {f"key_{field}": key[field] for field in ("id", "scopes", "expires_at")}
    output.result(found, as_json)


def env(
    anthropic: Annotated[
        bool, Option("--anthropic", help="Set up Anthropic's clients instead.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Set up OpenAI's clients, with: eval "$(sublet env)"."""
    login = credentials.for_tenant()
    base_url = RestClient(login).get(ACCOUNT_PATH)["base_url"]
    variables = {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": login.key}
    if anthropic:
        variables = {
            "ANTHROPIC_BASE_URL": base_url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": login.key,
        }
    lines = (f"export {name}={shlex.quote(value)}" for name, value in variables.items())
    output.result(variables, as_json, "\n".join(lines))


def audit(limit: Newest = 100, as_json: Json = False) -> None:
    """List your tenant's management actions, newest first."""
    show_audit(as_tenant().items("/v1/audit", by="id"), limit, as_json)


@keys_app.command()
def create(
    name: Label = None,
    scope: Scopes = None,
    expires: Expiry = None,
    functions: Functions = None,
    as_json: Json = False,
) -> None:
    """Make a key, which is shown only now. By default it has your key's scopes and expiry."""
    fields = new_key(name, scope, expires, functions)
    output.result(as_tenant().call("POST", KEYS_PATH, json=fields), as_json)


@keys_app.command("list")
def list_all(as_json: Json = False) -> None:
    """List your keys."""
    output.table(as_tenant().get(KEYS_PATH)["data"], KEY_COLUMNS, as_json)


@keys_app.command()
def rotate(
    id: str,
    grace: Annotated[str, Option(metavar="DURATION", help="How long the old one works.")] = "0s",
    as_json: Json = False,
) -> None:
    """Give a key a new secret, which is shown only now."""
    path = f"{item_path(KEYS_PATH, id)}/rotate"
    output.result(as_tenant().call("POST", path, json={"grace_s": duration_s(grace)}), as_json)


@keys_app.command()
def revoke(id: str, as_json: Json = False) -> None:
    """Stop a key from working, by its id."""
    output.result(as_tenant().call("DELETE", item_path(KEYS_PATH, id)), as_json, f"Revoked {id}.")


def new_key(
    name: str | None, scopes: list[str] | None, expires: str | None, functions: list[str] | None
) -> dict[str, Any]:
    scopes, functions = (
        [item.strip() for option in options or () for item in option.split(",")] or None
        for options in (scopes, functions)
    )
    expires_at = math.ceil(unix_s(expires)) if expires else None
    return given(name=name, scopes=scopes, expires_at=expires_at, functions=functions)


def show_audit(entries: Iterator[dict[str, Any]], limit: int, as_json: bool) -> None:
    output.table(list(itertools.islice(entries, limit)), AUDIT_COLUMNS, as_json)


def _ask_for_key() -> str:
    if sys.stdin.isatty():
        return str(typer.prompt("API key", hide_input=True, err=True))
    return sys.stdin.readline()
