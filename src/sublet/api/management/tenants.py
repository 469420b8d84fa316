"""The operator's view of tenants: their allowances, credit and status. And a tenant's own."""

import time
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from sqlalchemy import Connection

from sublet.api.common.auth import Authenticated, note, public_url, services_of
from sublet.api.common.bodies import convert, describe, json_response, read_json
from sublet.api.common.failures import request_id
from sublet.api.common.uploads import idempotency_key
from sublet.api.management import shapes
from sublet.api.management.keys import KeyView, key_view
from sublet.api.management.shapes import After, Deleted, Fields, Limit, Money, Page
from sublet.billing import accounts, budgets, transfers
from sublet.billing.money import format_usd, parse_usd
from sublet.errors import InvalidInput
from sublet.functions import releases
from sublet.platform.tenants import audit, keys, removal, tenants
from sublet.platform.tenants.tenants import Allowance, Status, Tenant
from sublet.store.database import new_id

router = APIRouter(prefix="/admin/tenants", tags=["tenants"])
own_router = APIRouter(tags=["keys"])


class Changes(Allowance, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class NewTenant(Changes, frozen=True, kw_only=True):
    name: str
    credit: Money = "0"


class Credit(Fields, frozen=True):
    amount: Money


class TenantView(Allowance, frozen=True, kw_only=True):
    name: str
    status: Status
    base_url: str
    balance: str
    monthly_limit: str | None
    spent_this_month: str
    storage_bytes: int
    created_at: int


class CreatedTenant(TenantView, frozen=True, kw_only=True):
    api_key: str


class DeletedTenant(Deleted, kw_only=True):
    ledger_name: str


class AccountView(Allowance, frozen=True, kw_only=True):
    name: str
    base_url: str
    key: KeyView


@router.post("", status_code=201, openapi_extra=describe(NewTenant, CreatedTenant, 201))
async def create_tenant(request: Request) -> Response:
    fields = await read_json(request, NewTenant)
    credit_picousd = parse_usd(str(fields.credit), "credit")

    def create(connection: Connection) -> CreatedTenant:
        tenant = tenants.create(connection, fields.name, fields, credit_picousd)
        _, secret = keys.create(connection, tenant.id, "first")
        audit.attribute(connection, request_id(request), tenant.id)
        view = _view(connection, request, tenant)
        return CreatedTenant(**msgspec.structs.asdict(view), api_key=secret)

    return json_response(await services_of(request).database.write(create), 201)


@router.get("", openapi_extra=describe(reply=Page[TenantView]))
async def list_tenants(
    request: Request, after: After = "", limit: Limit = shapes.DEFAULT_LIMIT, deleted: bool = False
) -> Response:
    def read(connection: Connection) -> list[TenantView]:
        found = tenants.page(connection, after, limit + 1, deleted)
        return [_view(connection, request, tenant) for tenant in found]

    return shapes.page_response(await services_of(request).database.read(read), limit)


@router.get("/{name}", openapi_extra=describe(reply=TenantView))
async def show_tenant(request: Request, name: str) -> Response:
    def read(connection: Connection) -> TenantView:
        return _view(connection, request, tenants.get(connection, name))

    return json_response(await services_of(request).database.read(read))


@router.patch("/{name}", openapi_extra=describe(Changes, TenantView))
async def update_tenant(request: Request, name: str) -> Response:
    """Change the fields that the body has, and leave the others."""
    given = await read_json(request, dict[str, Any])
    checked = convert(given, Changes)
    changes = {field: getattr(checked, field) for field in given}
    await services_of(request).database.write(tenants.update, name, changes)
    return await show_tenant(request, name)


@router.post("/{name}/credits", openapi_extra=describe(Credit, TenantView))
async def add_credit(request: Request, name: str) -> Response:
    """Add USD to the balance: once for each `Idempotency-Key`, if one is sent."""
    amount_picousd = parse_usd(str((await read_json(request, Credit)).amount), "amount")
    if not amount_picousd:
        raise InvalidInput("amount must be more than 0.", param="amount")
    database = services_of(request).database
    tenant = await database.read(tenants.get, name)
    id = idempotency_key(request) or new_id("credit")
    note(request, id=id)
    await database.write(transfers.credit, tenant.id, id, amount_picousd)
    return await show_tenant(request, name)


@router.post("/{name}/suspend", openapi_extra=describe(reply=TenantView))
async def suspend_tenant(request: Request, name: str) -> Response:
    """Refuse its keys, and end its running calls. Nothing that it stored is lost."""
    await services_of(request).database.write(tenants.update, name, {"status": "suspended"})
    return await show_tenant(request, name)


@router.post("/{name}/resume", openapi_extra=describe(reply=TenantView))
async def resume_tenant(request: Request, name: str) -> Response:
    await services_of(request).database.write(tenants.update, name, {"status": "active"})
    return await show_tenant(request, name)


@router.delete("/{name}", openapi_extra=describe(reply=DeletedTenant))
async def delete_tenant(request: Request, name: str) -> Response:
    """Remove all that it stored. Its ledger stays, under `ledger_name`."""
    services = services_of(request)
    tenant = await removal.delete(services.database, services.nodes, name)
    return json_response(DeletedTenant(name=name, ledger_name=tenant.name))


@own_router.get("/account", openapi_extra=describe(reply=AccountView))
async def show_account(request: Request, caller: Authenticated) -> Response:
    """Your tenant's limits, and the key that you sent. Any scope will do."""
    tenant = caller.tenant
    key = await services_of(request).database.read(keys.get, tenant.id, caller.key_id)
    base_url = _base_url(request, tenant)
    return json_response(
        AccountView(**tenant.allowance(), name=tenant.name, base_url=base_url, key=key_view(key))
    )


def _base_url(request: Request, tenant: Tenant) -> str:
    return f"{public_url(request)}/t/{tenant.name}/v1"


def _view(connection: Connection, request: Request, tenant: Tenant) -> TenantView:
    account = accounts.get(connection, tenant.id)
    limit, month = account.monthly_limit_picousd, account.month(time.time())
    return TenantView(
        **tenant.allowance(),
        name=tenant.name,
        status=tenant.status,
        base_url=_base_url(request, tenant),
        balance=format_usd(account.balance_picousd),
        monthly_limit=None if limit is None else format_usd(limit),
        spent_this_month=format_usd(budgets.spent_by_tenant(connection, tenant.id, month)),
        storage_bytes=releases.stored_bytes(connection, tenant.id),
        created_at=int(tenant.created_at),
    )
