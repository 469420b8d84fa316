"""Checks the tables of `sublet apply`'s file by the rules of the routes that they are meant for."""

from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta

from sublet import limits
from sublet.api.common.bodies import convert, describe, json_response, read_as
from sublet.api.management.backbones import NewBackbone
from sublet.api.management.functions import Deploy
from sublet.api.management.prices import NewRule
from sublet.api.management.shapes import Fields
from sublet.api.management.tenants import NewTenant
from sublet.billing import money
from sublet.errors import InvalidInput, SubletError

TERMS = ("monthly_limit", "low_credit")
BODY_OF: dict[str, type[object]] = {
    "backbone": NewBackbone,
    "tenant": NewTenant,
    "price": NewRule,
    "function": Deploy,
}

router = APIRouter(tags=["Manifests"])


class Table(Fields, frozen=True):
    kind: Literal["backbone", "tenant", "price", "function"]
    place: Annotated[str, Meta(max_length=limits.MAX_FIELD_BYTES)]  # which a refusal begins with
    fields: dict[str, Any]


class Tables(Fields, frozen=True):
    tables: Annotated[tuple[Table, ...], Meta(max_length=limits.MAX_PAGE_ITEMS)] = ()


class Checked(msgspec.Struct):
    amounts: list[dict[str, str]]  # of each table, as the API writes them


@router.post("/manifests/check", openapi_extra=describe(Tables, Checked))
async def check_manifest(request: Request) -> Response:
    """Refuse what a route would refuse for its form alone. Nothing is read or changed."""
    amounts = await read_as(request, Tables, lambda body: list(map(_check, body.tables)))
    return json_response(Checked(amounts))


def _check(table: Table) -> dict[str, str]:
    terms = TERMS if table.kind == "tenant" else ()
    fields = {name: value for name, value in table.fields.items() if name not in terms}
    try:
        if isinstance(body := convert(fields, BODY_OF[table.kind]), NewRule):
            body.prices()
        given = ((name, str(value)) for name, value in table.fields.items() if value is not None)
        return {name: amount for name, text in given if (amount := _amount(name, text))}
    except SubletError as error:
        raise InvalidInput(f"{table.place}: {error.message}", param=error.param) from None


def _amount(name: str, text: str) -> str | None:
    if name == "price_multiplier":
        return money.format_multiplier(money.parse_multiplier(text, name))
    if name.startswith("price_"):
        return money.format_price(money.parse_price(text, name))
    return money.format_usd(money.parse_usd(text, name)) if name in (*TERMS, "credit") else None
