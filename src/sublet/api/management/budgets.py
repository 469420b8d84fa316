"""The budgets of a tenant's keys."""

import math
import time
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from sqlalchemy import Connection

from sublet.api.common.auth import services_of
from sublet.api.common.bodies import describe, json_response, read_json
from sublet.api.management import shapes
from sublet.api.management.billed import CallingKeyId, TenantId
from sublet.api.management.shapes import Fields, Limit, Money, Page
from sublet.billing import accounts, budgets
from sublet.billing.budgets import Budget, Period
from sublet.billing.money import format_usd, parse_usd
from sublet.errors import Conflict
from sublet.platform import clock
from sublet.platform.tenants import keys

router = APIRouter(prefix="/budgets")


class NewBudget(Fields, frozen=True):
    amount: Money
    period: Period = "month"


class BudgetView(msgspec.Struct, kw_only=True):
    key_id: str
    period: Period
    amount: str
    spent: str
    held: str


class Removed(msgspec.Struct):
    key_id: str
    deleted: bool = True


@router.get("", openapi_extra=describe(reply=Page[BudgetView]))
async def list_budgets(
    request: Request,
    tenant_id: TenantId,
    after: Annotated[str, Query(description="The last key_id of the previous page")] = "",
    limit: Limit = shapes.DEFAULT_LIMIT,
) -> Response:
    def read(connection: Connection) -> list[Budget]:
        month = accounts.get(connection, tenant_id).month(time.time())
        return budgets.page(connection, tenant_id, month, after, limit + 1)

    found = await services_of(request).database.read(read)
    return shapes.page_response(list(map(_view, found)), limit)


@router.put("/{key_id}", openapi_extra=describe(NewBudget, BudgetView))
async def set_budget(
    request: Request, tenant_id: TenantId, calling_key_id: CallingKeyId, key_id: str
) -> Response:
    """USD that the key may spend in each month (UTC), or in total. Past spending counts."""
    fields = await read_json(request, NewBudget)
    amount_picousd = parse_usd(str(fields.amount), "amount")

    def put(connection: Connection) -> Budget:
        budgets.check_unbudgeted(connection, calling_key_id)
        if key_id == calling_key_id:
            _check_another_key(connection, tenant_id, key_id)
        return budgets.put(connection, tenant_id, key_id, amount_picousd, fields.period)

    return json_response(_view(await services_of(request).database.write(put)))


@router.delete("/{key_id}", openapi_extra=describe(reply=Removed))
async def remove_budget(
    request: Request, tenant_id: TenantId, calling_key_id: CallingKeyId, key_id: str
) -> Response:
    def remove(connection: Connection) -> None:
        budgets.check_unbudgeted(connection, calling_key_id)
        budgets.remove(connection, tenant_id, key_id)

    await services_of(request).database.write(remove)
    return json_response(Removed(key_id))


def _check_another_key(connection: Connection, tenant_id: str, key_id: str) -> None:
    """A key with a budget cannot lift it."""
    month = accounts.get(connection, tenant_id).month(time.time())
    for key in keys.live(connection, tenant_id):
        works = "billing" in key.scopes and (key.expires_at or math.inf) > clock.now()
        if works and key.id != key_id and not budgets.find(connection, key.id, month):
            return
    raise Conflict(
        "This is your only key that can change budgets, and with a budget it could not. Make "
        "another key for your calls, and give the budget to that."
    )


def _view(budget: Budget) -> BudgetView:
    return BudgetView(
        key_id=budget.key_id,
        period=budget.period,
        amount=format_usd(budget.amount_picousd),
        spent=format_usd(budget.spent_picousd),
        held=format_usd(budget.held_picousd),
    )
