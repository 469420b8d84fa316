"""Whether a tenant is prepaid or postpaid, and refunds."""

import time

import msgspec
from fastapi import APIRouter, Request, Response
from sqlalchemy import Connection

from sublet.api.common.auth import note, services_of
from sublet.api.common.bodies import describe, json_response, read_json
from sublet.api.common.uploads import idempotency_key
from sublet.api.management.billed import TenantId
from sublet.api.management.shapes import Fields, Money
from sublet.billing import accounts, budgets, usage
from sublet.billing.money import format_usd, parse_usd

router = APIRouter()
operator_router = APIRouter()


class Terms(Fields, frozen=True):
    monthly_limit: Money | None  # null for prepaid


class TermsView(msgspec.Struct, kw_only=True):
    monthly_limit: str | None
    spent_this_month: str
    balance: str


class NewRefund(Fields, frozen=True):
    request_id: str  # or the id of the call's reply
    amount: Money | None = None  # all that is left of the charge


class RefundView(msgspec.Struct, kw_only=True):
    id: str
    request_id: str
    amount: str
    balance: str


@router.get("/terms", openapi_extra=describe(reply=TermsView))
async def show_terms(request: Request, tenant_id: TenantId) -> Response:
    """A prepaid tenant has no monthly limit."""

    def read(connection: Connection) -> TermsView:
        account = accounts.get(connection, tenant_id)
        limit = account.monthly_limit_picousd
        spent = budgets.spent_by_tenant(connection, tenant_id, account.month(time.time()))
        return TermsView(
            monthly_limit=None if limit is None else format_usd(limit),
            spent_this_month=format_usd(spent),
            balance=format_usd(account.balance_picousd),
        )

    return json_response(await services_of(request).database.read(read))


@operator_router.put("/terms", openapi_extra=describe(Terms, TermsView))
async def set_terms(request: Request, tenant_id: TenantId) -> Response:
    """Postpaid up to `monthly_limit` USD, or prepaid if that is null."""
    limit = (await read_json(request, Terms)).monthly_limit
    limit_picousd = None if limit is None else parse_usd(str(limit), "monthly_limit")
    await services_of(request).database.write(accounts.set_terms, tenant_id, limit_picousd)
    return await show_terms(request, tenant_id)


@operator_router.post("/refunds", openapi_extra=describe(NewRefund, RefundView))
async def refund(request: Request, tenant_id: TenantId) -> Response:
    """Return a call's charge to the balance: once for each `Idempotency-Key`, or else once."""
    fields = await read_json(request, NewRefund)
    asked = None if fields.amount is None else parse_usd(str(fields.amount), "amount")
    request_id = usage.request_id_of(fields.request_id)
    id = idempotency_key(request) or request_id

    def write(connection: Connection) -> RefundView:
        amount = format_usd(accounts.refund(connection, tenant_id, id, request_id, asked))
        note(request, id=id, request_id=request_id, amount=amount)
        balance = format_usd(accounts.get(connection, tenant_id).balance_picousd)
        return RefundView(id=id, request_id=request_id, amount=amount, balance=balance)

    return json_response(await services_of(request).database.write(write))
