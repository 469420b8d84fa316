"""Billing's routes, gathered for the application."""

from fastapi import APIRouter, Depends

from sublet.api.management import billed, budgets, invoices, prices, terms, usage

router = APIRouter(tags=["billing"])
operator_router = APIRouter(prefix="/admin", tags=["billing"])

_SHARED = (usage.router, invoices.router, budgets.router, terms.router, prices.router)
for _routes in _SHARED:
    router.include_router(_routes, dependencies=[Depends(billed.own)])
for _routes in (*_SHARED, terms.operator_router):
    operator_router.include_router(
        _routes, prefix="/tenants/{name}", dependencies=[Depends(billed.named)]
    )
router.include_router(prices.own_router)
operator_router.include_router(prices.operator_router)
operator_router.include_router(usage.operator_router)
