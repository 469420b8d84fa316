"""The gateway's ASGI application."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from sublet.api.anthropic import routes as anthropic
from sublet.api.common import auth, deliveries, failures
from sublet.api.common.error_shapes import ANTHROPIC_PATH
from sublet.api.console import routes as console
from sublet.api.management import (
    audit,
    backbones,
    billing,
    calls,
    functions,
    keys,
    manifests,
    operations,
    tenants,
)
from sublet.api.openai import batches, files, routes
from sublet.platform.services import Services
from sublet.settings import Settings
from sublet.worker import tracing


class Gateway(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """With the key's two headers, and with our refusals in place of FastAPI's."""
        if self.openapi_schema is None:
            document = super().openapi()
            bearer = {"type": "http", "scheme": "bearer"}
            header = {"type": "apiKey", "in": "header", "name": "x-api-key"}
            document["components"] = {"securitySchemes": {"key": bearer, "x-api-key": header}}
            document["security"] = [{"key": []}, {"x-api-key": []}]
            for path, methods in document["paths"].items():
                whose = "Anthropic" if ANTHROPIC_PATH.fullmatch(path) else "OpenAI"
                for operation in methods.values():
                    operation["responses"].pop("422", None)
                    operation["responses"]["default"] = {"description": f"{whose}'s error object"}
        return super().openapi()


def create_app(settings: Settings) -> FastAPI:
    """The data folder must have been prepared."""

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        services = app.state.services = Services(settings)
        await services.start()
        try:
            yield
        finally:
            await services.stop()
            tracing.flush()

    app = Gateway(
        title="Sublet",
        description="Every /v1 route is also at /t/{tenant}/v1, for the key's own tenant. The "
        "operator has those of functions and builds under /admin/tenants/{tenant}.",
        lifespan=lifespan,
        docs_url=None,  # the console has a page that needs no CDN
        redoc_url=None,
        telemetry={
            "logs": False,  # they would quote requests
            "metrics": False,
            "operation_spans": False,
            "exclude": lambda scope: scope["path"].startswith(("/health", "/readyz", "/metrics")),
        },
        servers=[{"url": settings.public_url}] if settings.public_url else None,
        exception_handlers={
            HTTPException: failures.refuse_route,
            RequestValidationError: failures.refuse_parameter,
        },
    )
    app.add_middleware(deliveries.Deliveries)
    app.add_middleware(failures.Envelope)  # the outermost
    # Guards go on whole routers, so that no route can be left without one.
    whole = auth.for_the_whole_tenant()
    for guards, routers in (
        ([auth.for_calls()], [routes.calls_router, anthropic.router]),
        ([auth.for_what_calls_use()], [routes.router]),
        ([auth.for_what_calls_use(), whole], [files.router, batches.router]),
        ([auth.for_tenants("deploy")], [functions.router, keys.router, manifests.router]),
        ([auth.for_tenants("deploy"), whole], [audit.router]),
        ([auth.for_tenants("deploy", "billing")], [calls.router]),
        ([auth.for_tenants("billing")], [billing.router]),
        ([auth.for_tenants()], [tenants.own_router]),
    ):
        for router in routers:
            app.include_router(router, prefix="/v1", dependencies=guards)
            app.include_router(
                router, prefix="/t/{tenant}/v1", dependencies=guards, include_in_schema=False
            )
    for prefix in ("/v2", "/t/{tenant}/v2"):
        is_plain = prefix == "/v2"
        guard = auth.for_calls()
        app.include_router(
            routes.cohere_router, prefix=prefix, dependencies=[guard], include_in_schema=is_plain
        )
    for router in (
        backbones.router,
        backbones.builds_router,
        tenants.router,
        keys.operator_router,
        billing.operator_router,
        audit.operator_router,
        calls.operator_router,
        operations.router,
    ):
        app.include_router(router, dependencies=[auth.for_the_operator()])
    app.include_router(manifests.router, prefix="/admin", dependencies=[auth.for_the_operator()])
    as_a_tenant = [auth.for_the_operator(), auth.for_the_operator_as_a_tenant()]
    app.include_router(
        functions.router,
        prefix="/admin/tenants/{tenant}",
        dependencies=as_a_tenant,
        include_in_schema=False,
    )
    app.include_router(operations.public_router)
    app.include_router(console.router)
    return app
