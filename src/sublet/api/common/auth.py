"""The guards of routes. No route declares a body to FastAPI, so these run before one is read.

A guard stands on a whole router, and does all that its kind of route needs: the key, the scope,
the tenant's limits and the audit log. So a new route can forget none of them.
"""

import contextlib
import os
import secrets
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any

import msgspec
from fastapi import Depends, Request
from fastapi.dependencies.models import Dependant
from sqlalchemy import Connection

from sublet import limits
from sublet.errors import Forbidden, InvalidInput, SubletError, Unauthorized, Unavailable
from sublet.platform.services import Services
from sublet.platform.tenants import admin_key, audit, keys, rates, storage, tenants
from sublet.platform.tenants.keys import Caller, Scope
from sublet.store import database

READS = ("GET", "HEAD")
CHECKING = "/check"  # a read that needs a body
STOPPING = ("/cancel", "/suspend", "/drain")  # which a full disk allows, as it does DELETE
PAGING = {"after", "limit"}  # a client may send them to any list, even one that is never cut
METRICS_PATHS = ("/metrics", "/metrics/cluster")
METRICS_KEY_VARIABLE = "SUBLET_METRICS_KEY"


def services_of(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


def public_url(request: Request) -> str:
    """The base of the URLs that we give out, with no slash at its end."""
    return (services_of(request).settings.public_url or str(request.base_url)).rstrip("/")


def note(request: Request, **details: Any) -> None:
    """Add to the request's audit entry, which has the fields of its body already."""
    request.scope.setdefault("notes", {}).update(details)


async def caller_now(request: Request) -> Caller:
    """With the rights that its key had when last checked: at the body's end, once that is read."""
    caller: Caller = request.scope["caller"]
    return caller


def for_calls() -> Any:
    """The guard of the routes that run a model. It lasts until the last byte of a stream."""
    return Depends(_inferring)


def for_what_calls_use() -> Any:
    """The guard of OpenAI's other routes: models, stored responses, files and batches."""

    async def guard(request: Request, _: Annotated[None, for_calls()]) -> AsyncIterator[None]:
        if request.method in READS:
            async with request.scope["share"].reading():
                yield
            return
        _check_disk(request)
        tenant = (await caller_now(request)).tenant
        await rates.count_change(services_of(request).counts, tenant.id, "infer")
        yield

    return Depends(guard, scope="function")  # a download keeps no turn while it is sent


def for_the_whole_tenant() -> Any:
    """After another guard, on routes that would show one function's data to another's key."""

    async def guard(caller: Authenticated) -> None:
        if caller.functions:
            raise caller.limited()

    return Depends(guard)


def for_the_operator_as_a_tenant() -> Any:
    """After the operator's guard, on a tenant's routes under /admin/tenants/{tenant}."""

    async def guard(request: Request, tenant: str) -> None:
        found = await services_of(request).database.read(tenants.get_living, tenant)
        request.scope["caller"] = Caller(found, audit.OPERATOR)

    return Depends(guard)


def for_tenants(*scopes: Scope) -> Any:
    """The guard of a tenant's management routes. Any of `scopes` will do, or with none any key."""

    async def guard(request: Request) -> AsyncIterator[None]:
        caller = await _authenticate(request, keys.digest_of(_secret(request)))
        used = next((scope for scope in scopes if scope in caller.scopes), None)
        scope = used or next(iter(scopes), None)
        if _is_read(request):
            _check_scope(caller, scope)
            _check_query(request)
            async with request.scope["share"].reading():
                yield
            return
        await rates.count_change(services_of(request).counts, caller.tenant.id, used)
        async with _audited(request, caller.key_id, caller.tenant.name):
            _check_scope(caller, scope)
            _check_query(request)
            yield

    return Depends(guard, scope="function")  # the entry is complete before the reply goes out


def for_the_operator() -> Any:
    async def guard(request: Request) -> AsyncIterator[None]:
        path, secret = request.scope["path"], _secret(request)
        if not (path in METRICS_PATHS and _is_metrics_key(secret)):
            admin_key.check(services_of(request).settings, secret)
        tenant_name = path.split("/")[3] if path.startswith("/admin/tenants/") else None
        async with _audited(request, audit.OPERATOR, tenant_name):
            _check_query(request)
            yield

    return Depends(guard, scope="function")


async def _inferring(request: Request) -> AsyncIterator[None]:
    services, digest = services_of(request), keys.digest_of(_secret(request))
    caller = await _authenticate(request, digest)
    _check_scope(caller, "infer")
    async with services.keyring.watching(digest):
        if request.method != "POST":
            yield
            return
        meter = request.scope["meter"] = rates.RateMeter(services.counts, caller.tenant)
        request.scope["caller"] = msgspec.structs.replace(caller, meter=meter)
        async with meter.running(request.scope["request_id"]):
            yield


async def _authenticate(request: Request, digest: str) -> Caller:
    keyring = services_of(request).keyring
    known = await keyring.find(digest)
    if known and (record := request.scope["record"]):
        record.identify(known)
    caller = keys.check(known)

    async def confirm() -> None:
        """A body can take hours to arrive, and must not outlast its key."""
        found, scope = keys.check(await keyring.find(digest)), request.scope
        scope["caller"] = msgspec.structs.replace(scope["caller"], expires_at=found.expires_at)

    if request.path_params.get("tenant", caller.tenant.name) != caller.tenant.name:
        # The same answer whether or not the other tenant exists.
        raise Forbidden(f"This key is for /t/{caller.tenant.name}/v1.")
    request.scope["caller"], request.scope["confirm_key"] = caller, confirm
    request.scope["share"].open(caller.tenant.id)
    database.tenant_id.set(caller.tenant.id)
    return caller


def _check_scope(caller: Caller, scope: Scope | None) -> None:
    if scope and scope not in caller.scopes:
        raise Forbidden(
            f"This route needs a key with the scope {scope!r}. Yours has: "
            f"{', '.join(caller.scopes)}.",
            code="insufficient_scope",
        )


def _is_metrics_key(secret: str) -> bool:
    """With this key, Prometheus can read the metrics and do nothing else."""
    key = os.environ.get(METRICS_KEY_VARIABLE, "").strip()
    return secrets.compare_digest(key.encode(), secret.encode())


def _check_query(request: Request) -> None:
    """A misspelt filter must not pass for none, and give the sums of everything."""
    known = list(_query_names(request.scope["route"].dependant))
    if unknown := request.query_params.keys() - {*known, *PAGING}:
        name = min(unknown)[: limits.MAX_NAME_CHARS]
        message = f"This route has no parameter {name!r}. It takes {', '.join(known) or 'none'}."
        raise InvalidInput(message, param=name, code="unknown_parameter")


def _query_names(dependant: Dependant) -> Iterator[str]:
    yield from (field.alias for field in dependant.query_params)
    for inner in dependant.dependencies:
        yield from _query_names(inner)


@contextlib.asynccontextmanager
async def _audited(request: Request, actor: str, tenant_name: str | None) -> AsyncIterator[None]:
    if _is_read(request):
        yield
        return
    services, scope = services_of(request), request.scope
    id, what = scope["request_id"], (scope["route"].name, request.method, scope["path"])

    def begin(connection: Connection) -> bool:
        """Gives whether the entry has room. A removal is recorded even if it has none."""
        caller = scope.get("caller")
        refusal = storage.record_refusal(connection, caller.tenant.id) if caller else None
        if refusal and not _is_removal(request):
            raise refusal
        audit.begin(connection, id, actor, tenant_name, *what)
        return refusal is None

    _check_disk(request)
    has_room = await services.database.write(begin)
    outcome, details = SubletError.code, {}
    try:
        yield
        outcome = "ok"
        details = msgspec.to_builtins(scope.get("fields", {})) | scope.get("notes", {})
    except SubletError as error:  # its fields may be anything, so they are not kept
        outcome = error.code
        raise
    finally:
        if tenant_name:
            services.keyring.forget(tenant_name)
        with contextlib.suppress(Unavailable):  # the action stands, and its reply may hold a key
            if has_room or outcome == "ok":
                await services.database.write(audit.end, id, outcome, details)
            else:
                await services.database.write(storage.forget_request, id)


def _is_read(request: Request) -> bool:
    return request.method in READS or request.scope["route"].path.endswith(CHECKING)


def _is_removal(request: Request) -> bool:
    return request.method == "DELETE" or request.scope["route"].path.endswith(STOPPING)


def _check_disk(request: Request) -> None:
    if not _is_removal(request):
        services_of(request).database.check_disk()


def _secret(request: Request) -> str:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secret.strip():
        secret = request.headers.get("x-api-key", "")  # where Anthropic's clients send it
    if not secret.strip():
        raise Unauthorized(
            "No API key was sent. Send the header 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        )
    return secret.strip()


Authenticated = Annotated[Caller, Depends(caller_now)]
