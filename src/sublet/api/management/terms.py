"""Whether a tenant is prepaid or postpaid, and its credits, refunds and reversals."""

import time
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response
from msgspec import UNSET, UnsetType
from sqlalchemy import Connection

from sublet.api.common.auth import note, services_of
from sublet.api.common.bodies import describe, json_response, read_json
from sublet.api.common.uploads import idempotency_key
from sublet.api.management import shapes
from sublet.api.management.billed import TenantId
from sublet.api.management.shapes import Fields, Limit, Money, Page
from sublet.billing import accounts, budgets, caps, transfers, usage
from sublet.billing.money import format_usd, parse_usd
from sublet.errors import InvalidInput

router = APIRouter()
operator_router = APIRouter()


class Terms(Fields, frozen=True):
    """What is left out stays as it is."""

    monthly_limit: Money | UnsetType | None = UNSET  # null for prepaid
    low_credit: Money | UnsetType | None = UNSET  # null for the server's setting


class TermsView(msgspec.Struct, kw_only=True):
    monthly_limit: str | None
    spent_this_month: str
    balance: str
    low_credit: str
    own_low_credit: str | None
    is_low: bool


class TransferView(msgspec.Struct, kw_only=True):
    id: str
    kind: Literal["credit", "refund", "reversal"]
    amount: str  # what it added to the balance
    request_id: str | None  # of a refund
    credit_id: str | None  # of a reversal
    created_at: int
    cursor: int


class NewReversal(Fields, frozen=True):
    credit_id: str
    amount: Money | None = None  # all that is left of the credit


class ReversalView(msgspec.Struct, kw_only=True):
    id: str
    credit_id: str
    amount: str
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
        own, default = account.low_credit_picousd, services_of(request).low_credit_picousd
        return TermsView(
            low_credit=format_usd(default if own is None else own),
            own_low_credit=None if own is None else format_usd(own),
            is_low=caps.funds(connection, tenant_id, "", time.time()).is_low(0, default),
            monthly_limit=None if limit is None else format_usd(limit),
            spent_this_month=format_usd(spent),
            balance=format_usd(account.balance_picousd),
        )

    return json_response(await services_of(request).database.read(read))


@operator_router.put("/terms", openapi_extra=describe(Terms, TermsView))
async def set_terms(request: Request, tenant_id: TenantId) -> Response:
    """Postpaid up to `monthly_limit` USD, or prepaid if that is null."""
    given = msgspec.to_builtins(await read_json(request, Terms))
    if not given:
        raise InvalidInput("Give monthly_limit or low_credit.", param="monthly_limit")
    amounts = {name: None if v is None else parse_usd(str(v), name) for name, v in given.items()}
    setters = {"monthly_limit": accounts.set_terms, "low_credit": accounts.set_low_credit}

    def change(connection: Connection) -> None:
        for name, amount_picousd in amounts.items():
            setters[name](connection, tenant_id, amount_picousd)

    await services_of(request).database.write(change)
    return await show_terms(request, tenant_id)


@operator_router.post("/refunds", openapi_extra=describe(NewRefund, RefundView))
async def refund(request: Request, tenant_id: TenantId) -> Response:
    """Return a call's charge to the balance: once for each `Idempotency-Key`, or else once."""
    fields = await read_json(request, NewRefund)
    asked = None if fields.amount is None else parse_usd(str(fields.amount), "amount")
    request_id = usage.request_id_of(fields.request_id)
    id = idempotency_key(request) or request_id

    def write(connection: Connection) -> RefundView:
        amount = format_usd(transfers.refund(connection, tenant_id, id, request_id, asked))
        note(request, id=id, request_id=request_id, amount=amount)
        balance = format_usd(accounts.get(connection, tenant_id).balance_picousd)
        return RefundView(id=id, request_id=request_id, amount=amount, balance=balance)

    return json_response(await services_of(request).database.write(write))


@operator_router.post("/reversals", openapi_extra=describe(NewReversal, ReversalView))
async def reverse_credit(request: Request, tenant_id: TenantId) -> Response:
    """Take back a credit by a new entry: once for each `Idempotency-Key`, or else once."""
    fields = await read_json(request, NewReversal)
    asked = None if fields.amount is None else parse_usd(str(fields.amount), "amount")
    credit_id, id = fields.credit_id, idempotency_key(request) or fields.credit_id

    def write(connection: Connection) -> ReversalView:
        amount = format_usd(transfers.reverse(connection, tenant_id, id, credit_id, asked))
        note(request, id=id, amount=amount)
        balance = format_usd(accounts.get(connection, tenant_id).balance_picousd)
        return ReversalView(id=id, credit_id=credit_id, amount=amount, balance=balance)

    return json_response(await services_of(request).database.write(write))


@router.get("/transfers", openapi_extra=describe(reply=Page[TransferView]))
async def list_transfers(
    request: Request,
    tenant_id: TenantId,
    after: Annotated[int | None, Query(ge=0, lt=1 << 63, description="The last cursor")] = None,
    limit: Limit = shapes.DEFAULT_LIMIT,
) -> Response:
    """Credits, refunds and reversals, newest first."""
    found = await services_of(request).database.read(transfers.page, tenant_id, after, limit + 1)
    views = [
        TransferView(
            id=entry.id,
            kind=entry.kind,
            amount=format_usd(transfers.signed_picousd(entry)),
            request_id=entry.request_id,
            credit_id=entry.credit_id,
            created_at=int(entry.created_at),
            cursor=entry.position,
        )
        for entry in found
    ]
    return shapes.page_response(views, limit)
