"""The operator's price book, and what it comes to for a tenant."""

import time
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Path, Query, Request, Response
from msgspec import Meta
from sqlalchemy import Connection

from sublet.api.common.auth import Authenticated, services_of
from sublet.api.common.bodies import describe, json_response, read_json
from sublet.api.management import shapes
from sublet.api.management.backbones import PriceFields
from sublet.api.management.billed import TenantId
from sublet.api.management.shapes import Limit, Money, Page
from sublet.billing import prices
from sublet.billing.money import Prices, format_multiplier, format_price, parse_multiplier
from sublet.errors import InvalidInput
from sublet.functions import backbones
from sublet.platform.calls import costs
from sublet.platform.tenants import tenants
from sublet.protocol.slo import TIERS, Tier

YEAR_3000_S = 32_503_680_000  # a later time was surely meant in milliseconds

router = APIRouter(prefix="/prices")
own_router = APIRouter(prefix="/prices")
operator_router = APIRouter(prefix="/prices")


class NewRule(PriceFields, frozen=True, kw_only=True):
    tenant: str | None = None
    backbone: str | None = None
    tier: Tier | None = None
    price_multiplier: Money | None = None
    effective_at: Annotated[float, Meta(ge=0, le=YEAR_3000_S)] | None = None  # Unix seconds

    def prices(self) -> Prices | None:
        texts = self.texts()
        if texts and not texts.keys() >= {"input", "output"}:
            raise InvalidInput("Give price_input and price_output together.", param="price_output")
        return Prices.parse(**texts) if texts else None


class PriceView(msgspec.Struct, kw_only=True):
    tier: str | None
    price_input: str | None = None
    price_cached: str | None = None
    price_output: str | None = None
    price_multiplier: str | None = None


class ListedPrices(PriceView, kw_only=True):
    backbone: str | None  # null for functions that have none


class RuleView(PriceView, kw_only=True):
    id: int
    tenant: str | None
    backbone: str | None
    effective_at: int
    created_at: int


@router.get("", openapi_extra=describe(reply=Page[ListedPrices]))
async def list_prices(request: Request, tenant_id: TenantId) -> Response:
    """What calls pay now, for each backbone and tier. A function has its backbone's prices."""
    services = services_of(request)

    def read(connection: Connection) -> list[ListedPrices]:
        tenant = tenants.get(connection, tenants.names(connection)[tenant_id])
        listed: dict[str | None, Prices] = {b.name: b.prices for b in backbones.page(connection)}
        views = []
        for backbone, first in (listed | {None: services.whole_prices}).items():
            for tier in dict.fromkeys(map(tenant.tier_for, TIERS)):
                tariff = costs.tariff(services, prices.Scope(tenant_id, backbone, tier), first)
                texts = _texts(tariff.prices, tariff.multiplier_percent)
                views.append(ListedPrices(backbone=backbone, tier=tier, **texts))
        return views

    return json_response(Page(await services.database.read(read)))


@own_router.get("/{model}", openapi_extra=describe(reply=Page[PriceView]))
async def show_prices(request: Request, caller: Authenticated, model: str) -> Response:
    """What a call of yours to this model would pay now, in each tier that you may use."""
    services, views = services_of(request), []
    found = await services.resolve(caller, model)
    for tier in dict.fromkeys(map(caller.tenant.tier_for, TIERS)):
        scope = prices.Scope(caller.tenant.id, found.backbone, tier)
        tariff = costs.tariff(services, scope, found.prices)
        views.append(PriceView(tier=tier, **_texts(tariff.prices, tariff.multiplier_percent)))
    return json_response(Page(views))


@operator_router.post("", status_code=201, openapi_extra=describe(NewRule, RuleView, 201))
async def add_rule(request: Request) -> Response:
    """A rule holds until the next with its tenant, backbone and tier. An empty one ends that."""
    fields = await read_json(request, NewRule)
    given, multiplier = fields.prices(), fields.price_multiplier
    percent = None if multiplier is None else parse_multiplier(str(multiplier), "price_multiplier")

    def add(connection: Connection) -> RuleView:
        tenant_id = None if fields.tenant is None else tenants.get(connection, fields.tenant).id
        if fields.backbone is not None:
            backbones.get(connection, fields.backbone)
        scope = prices.Scope(tenant_id, fields.backbone, fields.tier)
        rule = prices.add(connection, scope, given, percent, fields.effective_at, time.time())
        return _views(connection, [rule])[0]

    view = await services_of(request).database.write(add)
    await services_of(request).ledger.refresh()
    return json_response(view, 201)


@operator_router.get("", openapi_extra=describe(reply=Page[RuleView]))
async def list_rules(
    request: Request,
    after: Annotated[int, Query(ge=0, lt=1 << 63, description="The last rule's id")] = 0,
    limit: Limit = shapes.DEFAULT_LIMIT,
) -> Response:
    """Past, present and coming rules, in the order of their making."""

    def read(connection: Connection) -> list[RuleView]:
        return _views(connection, prices.page(connection, after, limit + 1))

    return shapes.page_response(await services_of(request).database.read(read), limit)


@operator_router.delete("/{id}", openapi_extra=describe(reply=RuleView))
async def withdraw_rule(request: Request, id: Annotated[int, Path(ge=0, lt=1 << 63)]) -> Response:
    """Only one that has yet to take effect."""

    def withdraw(connection: Connection) -> RuleView:
        return _views(connection, [prices.withdraw(connection, id, time.time())])[0]

    view = await services_of(request).database.write(withdraw)
    await services_of(request).ledger.refresh()
    return json_response(view)


def _views(connection: Connection, rules: list[prices.Rule]) -> list[RuleView]:
    names = tenants.names(connection)
    return [
        RuleView(
            id=rule.id,
            tenant=names.get(rule.scope.tenant_id or ""),
            backbone=rule.scope.backbone,
            tier=rule.scope.tier,
            effective_at=int(rule.effective_at),
            created_at=int(rule.created_at),
            **_texts(rule.prices, rule.multiplier_percent),
        )
        for rule in rules
    ]


def _texts(given: Prices | None, percent: int | None) -> dict[str, Any]:
    fields = msgspec.structs.asdict(given) if given else {}
    texts = {
        f"price_{name.removesuffix('_picousd')}": format_price(fields[name]) for name in fields
    }
    return texts | ({} if percent is None else {"price_multiplier": format_multiplier(percent)})
