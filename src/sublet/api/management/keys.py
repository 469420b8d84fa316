"""A tenant's keys, as its own keys manage them and as the operator does."""

import math
from collections.abc import Collection
from typing import Annotated

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import UNSET, Meta, UnsetType
from sqlalchemy import Connection

from sublet import limits
from sublet.api.common.auth import Authenticated, caller_now, note, services_of
from sublet.api.common.bodies import describe, json_response, read_json
from sublet.api.management.shapes import Fields, Name, Page
from sublet.billing import budgets
from sublet.platform.tenants import keys, tenants
from sublet.platform.tenants.keys import Caller, Key, Scope

LAST_TIME = 253_402_300_799  # of the year 9999, so a time in milliseconds is refused

router = APIRouter(prefix="/keys", tags=["keys"])
operator_router = APIRouter(prefix="/admin/tenants/{name}/keys", tags=["tenants"])


class NewKey(Fields, frozen=True):
    """By default, it has the scopes, the expiry and the functions of the key that makes it."""

    name: str = ""
    scopes: Annotated[frozenset[Scope], Meta(min_length=1)] | None = None
    expires_at: Annotated[int, Meta(gt=0, le=LAST_TIME)] | None = None
    functions: (
        Annotated[list[Name], Meta(min_length=1, max_length=limits.MAX_KEY_FUNCTIONS)] | None
    ) = None


class Rotation(Fields, frozen=True):
    grace_s: Annotated[float, Meta(ge=0, le=limits.MAX_ROTATION_GRACE_S)] = 0


class KeyView(msgspec.Struct):
    id: str
    name: str
    hint: str
    scopes: tuple[Scope, ...]
    created_at: int
    expires_at: int | None
    previous_expires_at: int | None
    functions: tuple[str, ...] | None
    api_key: str | UnsetType = UNSET  # only in the reply that creates or rotates it


class Revoked(msgspec.Struct):
    id: str
    deleted: bool = True


@router.post("", status_code=201, openapi_extra=describe(NewKey, KeyView, 201))
async def create_key(request: Request) -> Response:
    fields = await read_json(request, NewKey)
    return await _create(request, await caller_now(request), fields)


@router.get("", openapi_extra=describe(reply=Page[KeyView]))
async def list_keys(request: Request, caller: Authenticated) -> Response:
    return await _list(request, caller)


@router.post("/{id}/rotate", openapi_extra=describe(Rotation, KeyView))
async def rotate_key(request: Request, id: str) -> Response:
    """Give the key a new secret. The old one works for `grace_s` more."""
    grace_s = (await read_json(request, Rotation)).grace_s
    caller = await caller_now(request)

    def rotate(connection: Connection) -> tuple[Key, str]:
        key = keys.get(connection, caller.tenant.id, id)
        _check_rights(connection, caller, key.scopes, key.expires_at, key.functions, id)
        return keys.rotate(connection, caller.tenant.id, id, grace_s)

    return json_response(key_view(*await services_of(request).database.write(rotate)))


@router.delete("/{id}", openapi_extra=describe(reply=Revoked))
async def revoke_key(request: Request, caller: Authenticated, id: str) -> Response:
    """Its running calls end too."""

    def revoke(connection: Connection) -> None:
        key = keys.get(connection, caller.tenant.id, id)
        _check_rights(connection, caller, key.scopes, key.expires_at, key.functions, id)
        keys.revoke(connection, caller.tenant.id, id)
        keys.check_one_works(connection, caller.tenant.id)

    await services_of(request).database.write(revoke)
    return json_response(Revoked(id))


@operator_router.post("", status_code=201, openapi_extra=describe(NewKey, KeyView, 201))
async def create_tenant_key(request: Request, name: str) -> Response:
    """By default with every scope, for a tenant who has lost their keys."""
    operator = await _operator_of(request, name)
    return await _create(request, operator, await read_json(request, NewKey))


@operator_router.get("", openapi_extra=describe(reply=Page[KeyView]))
async def list_tenant_keys(request: Request, name: str) -> Response:
    return await _list(request, await _operator_of(request, name))


@operator_router.delete("/{id}", openapi_extra=describe(reply=Revoked))
async def revoke_tenant_key(request: Request, name: str, id: str) -> Response:
    """Even the last one."""
    tenant = (await _operator_of(request, name)).tenant
    await services_of(request).database.write(keys.revoke, tenant.id, id)
    return json_response(Revoked(id))


def key_view(key: Key, secret: str | UnsetType = UNSET) -> KeyView:
    expiries = (at if at is None else int(at) for at in (key.expires_at, key.previous_expires_at))
    own, previous = expiries
    times = int(key.created_at), own, previous
    return KeyView(key.id, key.name, key.hint, key.scopes, *times, key.functions, secret)


async def _operator_of(request: Request, name: str) -> Caller:
    """The operator acts like a key with every right."""
    return Caller(await services_of(request).database.read(tenants.get_living, name), key_id="")


async def _list(request: Request, caller: Caller) -> Response:
    found = await services_of(request).database.read(keys.live, caller.tenant.id)
    return json_response(Page([key_view(key) for key in found if caller.covers(key.functions)]))


async def _create(request: Request, maker: Caller, fields: NewKey) -> Response:
    functions = tuple(sorted({*fields.functions})) if fields.functions else maker.functions
    scopes = fields.scopes or [each for each in maker.scopes if each != "billing" or not functions]
    expires_at = fields.expires_at or (maker.expires_at if maker.expires_at < math.inf else None)

    def create(connection: Connection) -> tuple[Key, str]:
        _check_rights(connection, maker, scopes, expires_at, functions)
        return keys.create(connection, maker.tenant.id, fields.name, scopes, expires_at, functions)

    key, secret = await services_of(request).database.write(create)
    note(request, key_id=key.id, scopes=key.scopes, expires_at=key.expires_at)
    return json_response(key_view(key, secret), 201)


def _check_rights(
    connection: Connection,
    caller: Caller,
    scopes: Collection[Scope],
    expires_at: float | None,
    functions: Collection[str] | None,
    id: str | None = None,
) -> None:
    """To manage the key `id`, or a new one. Another key would be a way round a budget."""
    keys.check_within(caller, scopes, expires_at, functions)
    if id != caller.key_id:
        budgets.check_unbudgeted(connection, caller.key_id)
