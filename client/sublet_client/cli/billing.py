"""Usage and money."""

import itertools
import json
import time
from typing import Annotated, Literal

from typer import Argument, Option, Typer, echo

from sublet_client import limits
from sublet_client.cli import output, prices
from sublet_client.cli.options import Json, Newest, Tier, Whose
from sublet_client.errors import InvalidInput
from sublet_client.rest import account_of, as_operator, given, item_path, once

SUMS = ("requests", "input_tokens", "cached_tokens", "output_tokens", "cost")
INVOICE_COLUMNS = ("month", "number", "total", "closing_balance", "issued_at")
BUDGET_COLUMNS = ("key_id", "period", "amount", "spent", "held")
TRANSFER_COLUMNS = ("created_at", "kind", "id", "amount", "request_id", "credit_id")
GROUP_COLUMNS = ("day", "hour", "model", "version", "key_id", "tier", "user", "metadata")
RATE_COLUMNS = ("model", "tier", *SUMS[:-1], *prices.PRICES[1:], "amount")
FOLLOW_S = 1.0

billing_app = Typer(name="billing", help="Usage records, terms, refunds and reversals.")
invoice_app = Typer(name="invoice", help="List and print monthly invoices.")
budget_app = Typer(name="budget", help="Limit what a key may spend.")

Day = Annotated[str | None, Option(metavar="YYYY-MM-DD", help="In UTC, and included.")]


def usage(
    start: Day = None,
    end: Day = None,
    model: Annotated[str | None, Option(help="Only this function, version or backbone.")] = None,
    key: Annotated[str | None, Option(metavar="ID", help="Only this key.")] = None,
    tier: Tier = None,
    user: Annotated[str | None, Option(help="Only calls with this `user`.")] = None,
    by: Annotated[
        str | None,
        Option(help="Group by any of day,hour,model,version,key,tier,user,metadata.KEY."),
    ] = None,
    tenant: Whose = None,
    as_json: Json = False,
) -> None:
    """Show your tokens, their cost and your balance, in USD."""
    server, root = account_of(tenant)
    query = given(start=start, end=end, model=model, key=key, tier=tier, user=user)
    if by is None:
        totals = server.get(f"{root}/usage", **query)
        output.result({field: totals[field] for field in (*SUMS, "refunded", "balance")}, as_json)
        return
    rows = list(server.items(f"{root}/usage/groups", "cursor", group_by=by, **query))
    columns = [name for name in GROUP_COLUMNS if rows and name in rows[0]]
    output.table(rows, (*columns, *SUMS, "refunded"), as_json)


@billing_app.command()
def record(request_id: str, tenant: Whose = None, as_json: Json = False) -> None:
    """Show one call, by its x-request-id or its reply's id."""
    server, root = account_of(tenant)
    output.result(server.get(item_path(f"{root}/usage", request_id)), as_json)


@billing_app.command()
def records(
    after: Annotated[int, Option(metavar="CURSOR", help="That of the last one you have.")] = 0,
    follow: Annotated[bool, Option("--follow", help="Keep waiting for more.")] = False,
    everyone: Annotated[bool, Option("--all", help="As the operator, every tenant's.")] = False,
    tenant: Whose = None,
    as_json: Annotated[bool, Option("--json", hidden=True)] = False,
) -> None:
    """Print usage records, oldest first, as a line of JSON each."""
    if everyone and tenant is not None:
        raise InvalidInput("Give --all or --tenant, not both.")
    server, root = (as_operator(), "/admin") if everyone else account_of(tenant)
    while True:
        page = server.get(f"{root}/usage/records", after=after, limit=limits.MAX_PAGE_ITEMS)
        for item in page["data"]:
            print(json.dumps(item), flush=True)
            after = item["cursor"]
        if not page["has_more"]:
            if not follow:
                return
            time.sleep(FOLLOW_S)


@billing_app.command()
def terms(tenant: Whose = None, as_json: Json = False) -> None:
    """Show the monthly limit, if any, and this month's spending."""
    server, root = account_of(tenant)
    output.result(server.get(f"{root}/terms"), as_json)


@billing_app.command()
def postpaid(
    tenant: str, monthly_limit: Annotated[str, Argument(metavar="USD")], as_json: Json = False
) -> None:
    """Let a tenant spend this much a month on account (operator)."""
    _set_terms(tenant, as_json, monthly_limit=monthly_limit)


@billing_app.command()
def prepaid(tenant: str, as_json: Json = False) -> None:
    """Let a tenant spend only its balance (operator)."""
    _set_terms(tenant, as_json, monthly_limit=None)


@billing_app.command()
def refund(
    tenant: str,
    request_id: str,
    amount: Annotated[str | None, Option(metavar="USD", help="Only this much.")] = None,
    id: Annotated[str | None, Option(help="Needed for a second refund of one call.")] = None,
    as_json: Json = False,
) -> None:
    """Return a call's charge to the balance. A repeat returns nothing more (operator)."""
    server, root = account_of(tenant)
    fields = given(request_id=request_id, amount=amount)
    output.result(server.call("POST", f"{root}/refunds", json=fields, headers=once(id)), as_json)


@billing_app.command()
def reverse(
    tenant: str,
    credit_id: Annotated[str, Argument(help="As `sublet billing transfers` shows it.")],
    amount: Annotated[str | None, Option(metavar="USD", help="Only this much.")] = None,
    id: Annotated[str | None, Option(help="Needed for a second reversal of one credit.")] = None,
    as_json: Json = False,
) -> None:
    """Take back a mistaken credit. A repeat takes nothing more (operator)."""
    server, root = account_of(tenant)
    fields = given(credit_id=credit_id, amount=amount)
    output.result(server.call("POST", f"{root}/reversals", json=fields, headers=once(id)), as_json)


@billing_app.command()
def transfers(tenant: Whose = None, limit: Newest = 100, as_json: Json = False) -> None:
    """List credits, refunds and reversals, newest first."""
    server, root = account_of(tenant)
    found = itertools.islice(server.items(f"{root}/transfers", "cursor"), limit)
    output.table(list(found), TRANSFER_COLUMNS, as_json)


@billing_app.command()
def low_credit(
    tenant: str, threshold: Annotated[str, Argument(metavar="USD|default")], as_json: Json = False
) -> None:
    """Signal when a tenant has less than this left (operator)."""
    _set_terms(tenant, as_json, low_credit=None if threshold == "default" else threshold)


@invoice_app.command("list")
def list_invoices(tenant: Whose = None, as_json: Json = False) -> None:
    """List the invoices."""
    server, root = account_of(tenant)
    output.table(list(server.items(f"{root}/invoices", "month")), INVOICE_COLUMNS, as_json)


@invoice_app.command("show")
def show_invoice(
    month: Annotated[
        str, Argument(metavar="[YYYY-MM]", help="Else this month so far.")
    ] = "current",
    format: Annotated[Literal["csv", "html"] | None, Option(help="To save as a file.")] = None,
    tenant: Whose = None,
    as_json: Json = False,
) -> None:
    """Print an invoice."""
    server, root = account_of(tenant)
    path = item_path(f"{root}/invoices", month)
    if format:
        echo(server.download(path, format=format), nl=False)
        return
    invoice = server.get(path)
    if as_json:
        output.result(invoice, as_json)
    else:
        rows = [line | rate for line in invoice["lines"] for rate in line["rates"] or [{}]]
        output.table(rows, RATE_COLUMNS, as_json)
        print()
        output.result({k: v for k, v in invoice.items() if not isinstance(v, list)}, as_json)


@budget_app.command("set")
def set_budget(
    key_id: str,
    amount: Annotated[str, Argument(metavar="USD")],
    period: Annotated[Literal["month", "total"], Option(help="A month is UTC's.")] = "month",
    tenant: Whose = None,
    as_json: Json = False,
) -> None:
    """Give a key a budget. What it has already spent counts."""
    server, root = account_of(tenant)
    fields = {"amount": amount, "period": period}
    output.result(server.call("PUT", item_path(f"{root}/budgets", key_id), json=fields), as_json)


@budget_app.command("list")
def list_budgets(tenant: Whose = None, as_json: Json = False) -> None:
    """List the budgets, and what is spent of each."""
    server, root = account_of(tenant)
    output.table(list(server.items(f"{root}/budgets", "key_id")), BUDGET_COLUMNS, as_json)


@budget_app.command("remove")
def remove_budget(key_id: str, tenant: Whose = None, as_json: Json = False) -> None:
    """Remove a key's budget."""
    server, root = account_of(tenant)
    reply = server.call("DELETE", item_path(f"{root}/budgets", key_id))
    output.result(reply, as_json, f"{key_id} has no budget now.")


def _set_terms(tenant: str, as_json: bool, **fields: str | None) -> None:
    server, root = account_of(tenant)
    output.result(server.call("PUT", f"{root}/terms", json=fields), as_json)
