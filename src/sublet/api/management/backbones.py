"""The operator's backbones and their prices."""

import time
from typing import Annotated

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta
from sqlalchemy import Connection

from sublet import limits
from sublet.api.common import uploads
from sublet.api.common.auth import note, services_of
from sublet.api.common.bodies import describe, json_response, read_json
from sublet.api.management import shapes
from sublet.api.management.shapes import (
    After,
    AfterId,
    BuildView,
    Deleted,
    Fields,
    Limit,
    Money,
    Page,
)
from sublet.billing import prices
from sublet.billing.money import Prices, format_price, parse_price
from sublet.deltas.presets import CompressionReport
from sublet.functions import backbones
from sublet.functions.backbones import Backbone
from sublet.functions.specs import BackboneSpec
from sublet.loader.weights import Precision
from sublet.models.spec import Architecture, KvBits
from sublet.platform.building import deploys
from sublet.platform.jobs import jobs
from sublet_client import model_names

router = APIRouter(prefix="/admin/backbones", tags=["backbones"])
builds_router = APIRouter(prefix="/admin/builds", tags=["backbones"])


class PriceFields(Fields, frozen=True, kw_only=True):
    """USD per million tokens."""

    price_input: Money | None = None
    price_cached: Money | None = None
    price_output: Money | None = None

    def texts(self) -> dict[str, str]:
        given = {
            "input": self.price_input,
            "cached": self.price_cached,
            "output": self.price_output,
        }
        return {name: str(price) for name, price in given.items() if price is not None}


class BackboneFields(PriceFields, frozen=True, kw_only=True):
    origin: Annotated[str, Meta(min_length=1, max_length=model_names.MAX_NAME_CHARS)] | None = None


class NewBackbone(BackboneFields, frozen=True, kw_only=True):
    name: str
    source: str | None = None
    precision: Precision = "auto"
    kv_bits: KvBits = 16
    context_tokens: Annotated[int, Meta(ge=2, le=limits.MAX_POSITIONS)] | None = None


class BackboneView(msgspec.Struct, kw_only=True):
    name: str
    status: str = "ready"
    source: str | None
    origin: str | None
    architecture: str
    precision: str
    kv_bits: int | None  # None where vLLM decides
    digest: str
    size_bytes: int
    report: CompressionReport | None  # of quantising it to int4
    context_tokens: int
    price_input: str
    price_cached: str
    price_output: str
    created_at: int


@router.post("", status_code=202, openapi_extra=uploads.describe(NewBackbone, BuildView))
async def add_backbone(request: Request) -> Response:
    async with uploads.receive(request, NewBackbone) as (fields, arrival):
        spec = BackboneSpec(
            name=fields.name,
            source=fields.source,
            origin=fields.origin,
            precision=fields.precision,
            kv_bits=fields.kv_bits,
            context_tokens=fields.context_tokens,
            prices=Prices.parse(**fields.texts()),
        )
        job = await deploys.submit(services_of(request), spec, arrival, None)
    note(request, build_id=job.id)
    return shapes.build_response(job, router.prefix, 202)


@router.get("/{name}/builds/{id}", openapi_extra=describe(reply=BuildView))
async def show_backbone_build(request: Request, name: str, id: str) -> Response:
    job = await services_of(request).database.read(jobs.get, jobs.OPERATOR, name, id)
    return shapes.build_response(job, router.prefix)


@router.post("/{name}/builds/{id}/cancel", openapi_extra=describe(reply=BuildView))
async def cancel_backbone_build(request: Request, name: str, id: str) -> Response:
    job = await deploys.cancel_build(services_of(request), jobs.OPERATOR, name, id)
    return shapes.build_response(job, router.prefix)


@builds_router.get("", openapi_extra=describe(reply=Page[BuildView]))
async def list_backbone_builds(
    request: Request, after: AfterId = "", limit: Limit = shapes.DEFAULT_LIMIT
) -> Response:
    """Those of the last week, newest first."""
    found = await services_of(request).database.read(jobs.builds, jobs.OPERATOR, after, limit + 1)
    return shapes.page_response([shapes.build_view(job, router.prefix) for job in found], limit)


@router.get("", openapi_extra=describe(reply=Page[BackboneView]))
async def list_backbones(
    request: Request, after: After = "", limit: Limit = shapes.DEFAULT_LIMIT
) -> Response:
    found = await services_of(request).database.read(backbones.page, after, limit + 1)
    return shapes.page_response([_view(request, backbone) for backbone in found], limit)


@router.get("/{name}", openapi_extra=describe(reply=BackboneView))
async def show_backbone(request: Request, name: str) -> Response:
    backbone = await services_of(request).database.read(backbones.get, name)
    return json_response(_view(request, backbone))


@router.patch("/{name}", openapi_extra=describe(BackboneFields, BackboneView))
async def change_prices(request: Request, name: str) -> Response:
    """Prices change by a rule in the price book. An input price alone holds for cached tokens."""
    fields = await read_json(request, BackboneFields)
    texts = fields.texts()
    changes = {f"{kind}_picousd": parse_price(texts[kind], f"price_{kind}") for kind in texts}
    if "input" in texts:
        changes.setdefault("cached_picousd", changes["input_picousd"])
    ledger = services_of(request).ledger

    def change(connection: Connection) -> None:
        first, now = backbones.get(connection, name).prices, time.time()
        current = ledger.prices.updated(connection).of_backbone(name, first, now)
        if (changed := msgspec.structs.replace(current, **changes)) != current:
            prices.add(connection, prices.Scope(backbone=name), changed, None, None, now)
        if fields.origin:
            backbones.set_origin(connection, name, fields.origin)

    await services_of(request).database.write(change)
    await ledger.refresh()
    return await show_backbone(request, name)


@router.delete("/{name}", openapi_extra=describe(reply=Deleted))
async def remove_backbone(request: Request, name: str) -> Response:
    await deploys.remove_backbone(services_of(request), name)
    await services_of(request).ledger.refresh()
    return json_response(Deleted(name))


def _view(request: Request, backbone: Backbone) -> BackboneView:
    book = services_of(request).ledger.prices
    current = book.of_backbone(backbone.name, backbone.prices, time.time())
    shape = backbone.architecture
    return BackboneView(
        name=backbone.name,
        source=backbone.source,
        origin=backbone.origin,
        architecture=shape.family,
        precision=backbone.precision,
        kv_bits=shape.kv_bits if isinstance(shape, Architecture) else None,
        digest=backbone.digest,
        size_bytes=backbone.size_bytes,
        report=backbone.report,
        context_tokens=backbone.context_tokens,
        price_input=format_price(current.input_picousd),
        price_cached=format_price(current.cached_picousd),
        price_output=format_price(current.output_picousd),
        created_at=int(backbone.created_at),
    )
