"""The audit log: a tenant's own part, and the operator's whole."""

from fastapi import APIRouter, Request, Response

from sublet.api.common.auth import Authenticated, services_of
from sublet.api.common.bodies import describe
from sublet.api.management import shapes
from sublet.api.management.shapes import AfterId, Limit, Page
from sublet.platform.tenants import audit, tenants
from sublet.platform.tenants.audit import AuditEntry

router = APIRouter(tags=["audit"])
operator_router = APIRouter(prefix="/admin", tags=["audit"])


@router.get("/audit", openapi_extra=describe(reply=Page[AuditEntry]))
async def list_own_actions(
    request: Request,
    caller: Authenticated,
    after: AfterId = "",
    limit: Limit = shapes.DEFAULT_LIMIT,
) -> Response:
    """What your keys did, and what the operator did to your tenant, newest first."""
    database = services_of(request).database
    found = await database.read(audit.page, caller.tenant.id, after, limit + 1)
    return shapes.page_response(found, limit)


@operator_router.get("/audit", openapi_extra=describe(reply=Page[AuditEntry]))
async def list_actions(
    request: Request,
    tenant: str | None = None,
    after: AfterId = "",
    limit: Limit = shapes.DEFAULT_LIMIT,
) -> Response:
    """Every management action, newest first."""
    database = services_of(request).database
    tenant_id = None if tenant is None else (await database.read(tenants.get, tenant)).id
    return shapes.page_response(await database.read(audit.page, tenant_id, after, limit + 1), limit)
