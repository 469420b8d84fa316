"""The record of calls."""

import itertools
from typing import Annotated, Literal

from typer import Option, Typer

from sublet_client.cli import output
from sublet_client.cli.options import Json, Newest, Since, Tier, Whose, past_s
from sublet_client.rest import RestClient, as_operator, as_tenant, given, item_path

COLUMNS = (
    *("id", "created_at", "model", "version", "user", "outcome", "status", "error_code"),
    *("finish_reason", "ttft_ms", "total_ms", "cost"),
)

app = Typer(name="call", help="Find any call, with its outcome and its charge.")

Everyone = Annotated[bool, Option("--all", help="As the operator, among every tenant's.")]
Slow = Annotated[float | None, Option(metavar="MS", help="Only those that took this long.")]


@app.command()
def show(id: str, everyone: Everyone = False, as_json: Json = False) -> None:
    """Show one call, by its x-request-id or any id in its reply."""
    server, path = _calls(everyone)
    output.result(server.get(item_path(path, id.strip())), as_json)


@app.command("list")
def list_all(
    model: Annotated[
        str | None, Option("--model", "--function", metavar="NAME[@VERSION]", help="Only this one.")
    ] = None,
    key: Annotated[str | None, Option(metavar="ID", help="Only this key.")] = None,
    user: Annotated[str | None, Option(help="Only calls with this `user`.")] = None,
    outcome: Annotated[
        Literal["completed", "cancelled", "refused", "failed"] | None,
        Option(help="How they ended."),
    ] = None,
    status: Annotated[int | None, Option(help="The HTTP status, such as 429.")] = None,
    error_code: Annotated[str | None, Option(help="Such as rate_limit_exceeded.")] = None,
    finish_reason: Annotated[str | None, Option(help="Such as length.")] = None,
    tier: Tier = None,
    worker: Annotated[str | None, Option(help="The last one to serve them.")] = None,
    since: Since = None,
    until: Since = None,
    min_ttft_ms: Slow = None,
    min_total_ms: Slow = None,
    slo_met: Annotated[bool | None, Option("--slo-met/--slo-missed", help="Only those.")] = None,
    failed_over: Annotated[bool, Option("--failed-over", help="Their worker was lost.")] = False,
    min_cost: Annotated[
        str | None, Option(metavar="USD", help="Only those from this cost.")
    ] = None,
    refunded: Annotated[bool, Option("--refunded", help="Wholly or in part.")] = False,
    limit: Newest = 100,
    everyone: Everyone = False,
    tenant: Whose = None,
    as_json: Json = False,
) -> None:
    """List calls, newest first."""
    query = given(model=model, key=key, user=user, outcome=outcome, status=status, tier=tier)
    query |= given(error_code=error_code, finish_reason=finish_reason, worker=worker, tenant=tenant)
    query |= given(since=past_s(since), until=past_s(until), slo_met=slo_met)
    query |= given(min_ttft_ms=min_ttft_ms, min_total_ms=min_total_ms, min_cost=min_cost)
    query |= given(failed_over=failed_over or None, refunded=refunded or None)
    server, path = _calls(everyone or tenant is not None)
    rows = list(itertools.islice(server.items(path, "id", **query), limit))
    output.table(rows, (*COLUMNS, "tenant") if everyone else COLUMNS, as_json)


def _calls(is_operator: bool) -> tuple[RestClient, str]:
    return (as_operator(), "/admin/calls") if is_operator else (as_tenant(), "/v1/calls")
