"""Whose money a route is about. The same routes serve a tenant, and the operator for any tenant."""

from typing import Annotated

from fastapi import Depends, Request

from sublet.api.common.auth import Authenticated, services_of
from sublet.platform.tenants import tenants


async def own(request: Request, caller: Authenticated) -> None:
    request.state.billed_id, request.state.billing_key_id = caller.tenant.id, caller.key_id


async def named(request: Request, name: str) -> None:
    tenant = await services_of(request).database.read(tenants.get, name)
    request.state.billed_id, request.state.billing_key_id = tenant.id, None


async def _tenant_id(request: Request) -> str:
    return str(request.state.billed_id)


async def _key_id(request: Request) -> str | None:
    key_id: str | None = request.state.billing_key_id
    return key_id


TenantId = Annotated[str, Depends(_tenant_id)]
CallingKeyId = Annotated[str | None, Depends(_key_id)]  # None for the operator
