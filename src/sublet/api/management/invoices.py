"""A tenant's invoices."""

import re
import time
from datetime import date
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy import Connection

from sublet.api.common.auth import services_of
from sublet.api.common.bodies import describe, json_response
from sublet.api.management import shapes
from sublet.api.management.billed import TenantId
from sublet.api.management.shapes import Limit, Page
from sublet.billing import invoice_formats, invoices
from sublet.errors import InvalidInput

MONTH = re.compile(r"([1-9][0-9]{3})-(0[1-9]|1[0-2])")
PAGE_HEADERS = {"content-security-policy": "default-src 'none'; style-src 'unsafe-inline'"}

router = APIRouter(prefix="/invoices")


@router.get("", openapi_extra=describe(reply=Page[invoices.Summary]))
async def list_invoices(
    request: Request,
    tenant_id: TenantId,
    after: Annotated[str, Query(description="The last month of the previous page")] = "",
    limit: Limit = shapes.DEFAULT_LIMIT,
) -> Response:
    last = _month(after, "after") if after else date.min
    found = await services_of(request).database.read(invoices.page, tenant_id, last, limit + 1)
    return shapes.page_response(found, limit)


@router.get("/{month}", openapi_extra=describe(reply=invoices.Invoice))
async def show_invoice(
    request: Request,
    tenant_id: TenantId,
    month: str,
    format: Literal["json", "csv", "html"] = "json",
) -> Response:
    """The month is written as 2026-01. `current` is this one so far."""

    def read(connection: Connection) -> Response:
        if month == "current":
            invoice = invoices.so_far(connection, tenant_id, time.time())
        else:
            invoice = invoices.get(connection, tenant_id, _month(month, "month"))
        if format == "html":
            return Response(invoice_formats.as_html(invoice), 200, PAGE_HEADERS, "text/html")
        if format == "csv":
            headers = {"content-disposition": f'attachment; filename="invoice-{invoice.month}.csv"'}
            return Response(invoice_formats.as_csv(invoice), 200, headers, "text/csv")
        return json_response(invoice)

    return await services_of(request).database.read(read)


def _month(text: str, param: str) -> date:
    if match := MONTH.fullmatch(text):
        return date(int(match[1]), int(match[2]), 1)
    raise InvalidInput(f"{param} must be a month, written as 2026-01.", param=param)
