"""The price book."""

from typing import Annotated
from urllib.parse import quote

from typer import Argument, Option, Typer

from sublet_client.cli import output
from sublet_client.cli.options import Json, Price, Tier, Whose, unix_s
from sublet_client.errors import InvalidInput
from sublet_client.rest import account_of, as_operator, as_tenant, given

PATH = "/admin/prices"
PRICES = ("tier", "price_input", "price_cached", "price_output", "price_multiplier")

app = Typer(name="price", help="Show your prices, or keep the price book (operator).")


@app.command()
def show(
    model: Annotated[str | None, Argument(help="Else every backbone.")] = None,
    tenant: Whose = None,
    as_json: Json = False,
) -> None:
    """Show what you would pay for a function or backbone now."""
    if model is None:
        server, root = account_of(tenant)
        output.table(server.get(f"{root}/prices")["data"], ("backbone", *PRICES), as_json)
    elif tenant is None:
        output.table(
            as_tenant().get(f"/v1/prices/{quote(model, safe='')}")["data"], PRICES, as_json
        )
    else:
        raise InvalidInput("Give a model or --tenant, not both.")


@app.command("set")
def set_rule(
    tenant: Annotated[str | None, Option(help="Only this tenant.")] = None,
    backbone: Annotated[str | None, Option(help="Only this backbone and its functions.")] = None,
    tier: Tier = None,
    price_input: Price = None,
    price_cached: Price = None,
    price_output: Price = None,
    multiplier: Annotated[str | None, Option(help="Of the tier.")] = None,
    start: Annotated[
        str | None, Option("--from", metavar="WHEN", help="Like 30d, or a date or time in UTC.")
    ] = None,
    end: Annotated[bool, Option("--end", help="End this scope's rule instead.")] = False,
    as_json: Json = False,
) -> None:
    """Add a rule to the price book (operator)."""
    prices = given(
        price_input=price_input,
        price_cached=price_cached,
        price_output=price_output,
        price_multiplier=multiplier,
    )
    if end == bool(prices):
        raise InvalidInput("Give prices or --multiplier, or else --end.")
    effective_at = None if start is None else unix_s(start)
    fields = given(tenant=tenant, backbone=backbone, tier=tier, effective_at=effective_at)
    output.result(as_operator().call("POST", PATH, json=fields | prices), as_json)


@app.command("list")
def list_rules(as_json: Json = False) -> None:
    """List the rules: past, present and coming (operator)."""
    columns = ("id", "effective_at", "tenant", "backbone", *PRICES)
    output.table(list(as_operator().items(PATH, "id")), columns, as_json)


@app.command()
def withdraw(id: int, as_json: Json = False) -> None:
    """Withdraw a rule that has yet to take effect (operator)."""
    output.result(as_operator().call("DELETE", f"{PATH}/{id}"), as_json, f"Withdrew rule {id}.")
