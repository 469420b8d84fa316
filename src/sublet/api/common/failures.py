"""Every failure leaves as its API's error object, and every response has a request id."""

import math
import re
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sublet import errors
from sublet.api.common.bodies import EVENT_STREAM, data_line, event_lines, json_response
from sublet.api.common.error_shapes import anthropic_error, anthropic_status, is_anthropic
from sublet.api.common.shares import Share, Shares
from sublet.billing.money import format_usd
from sublet.errors import SubletError
from sublet.platform import faults
from sublet.platform.calls.records import CLIENT_LEFT, CallRecord
from sublet.platform.observability import log_format
from sublet.store.database import new_id
from sublet.worker import tracing

# The SDKs would retry these for their status, and a retry cannot help.
PERMANENT = (errors.InsufficientQuota, errors.Conflict, errors.DamagedArtifact)
TEMPORARY = (errors.Overloaded, errors.Unavailable)
CALL_PATH = re.compile(
    r"(?:/t/[^/]+)?(/v1/(?:(?:chat/)?completions|responses|embeddings|(?:de)?tokenize"
    r"|messages(?:/count_tokens)?|classify|score)|/v[12]/rerank)"
)


def request_id(request: Request) -> str:
    """The `x-request-id` of the response, and the id of the call's hold."""
    return str(request.scope["request_id"])


def error_object(error: SubletError) -> dict[str, Any]:
    return {"error": error.fields()}


def error_response(error: SubletError, scope: Scope | None = None) -> Response:
    headers = {}
    if isinstance(error, PERMANENT):
        headers["x-should-retry"] = "false"
    elif isinstance(error, TEMPORARY):
        headers["retry-after"] = str(max(1, math.ceil(error.retry_after_s or 0)))
    elif isinstance(error, errors.Unauthorized):
        headers["www-authenticate"] = "Bearer"
    if scope and is_anthropic(scope):
        body = anthropic_error(error, scope["request_id"])
        return json_response(body, anthropic_status(error), headers)
    return json_response(error_object(error), error.status, headers)


async def refuse_route(request: Request, error: HTTPException) -> Response:
    """The router's own refusals: an unknown route, or a method that the route does not take."""
    code = "method_not_allowed" if error.status_code == 405 else "unknown_url"
    message = f"{error.detail}: {request.method} {request.scope['path']!r}. /docs lists the routes."
    response = error_response(errors.NotFound(message, code=code), request.scope)
    response.status_code = error.status_code
    response.headers.update(error.headers or {})
    return response


async def refuse_parameter(_: Request, error: RequestValidationError) -> Response:
    first = error.errors()[0]
    param = str(first["loc"][-1])
    return error_response(errors.InvalidInput(f"{param}: {first['msg']}.", param=param))


class Envelope:
    """The middleware that gives each request its id and its share, and answers what it raises.

    It also records each call, however early that is refused.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._shares = Shares()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        id = scope["request_id"] = new_id("req")
        log_format.request_id.set(id)
        tracing.name_request(id)
        share = scope["share"] = Share(self._shares)
        has_begun = is_streaming = False
        called = CALL_PATH.fullmatch(scope["path"]) if scope["method"] == "POST" else None
        record = scope["record"] = CallRecord(id, called[1]) if called else None

        async def send_with_id(message: Message) -> None:
            nonlocal has_begun, is_streaming
            if not has_begun:
                own = message.get("headers", ())
                message["headers"] = [*own, *_headers(scope)]
                has_begun, is_streaming = True, (b"content-type", EVENT_STREAM.encode()) in own
                if record and record.status != CLIENT_LEFT:
                    record.status = message["status"]
            elif not message.get("more_body"):
                is_streaming = False
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            explained = faults.explain(error, id)
            if record:
                record.fail(explained)
            if not has_begun:
                await error_response(explained, scope)(scope, receive, send_with_id)
            elif is_streaming:
                await send({"type": "http.response.body", "body": _error_event(explained, scope)})
        finally:
            share.close()
            if record:
                if not has_begun:  # a shutdown has cut it
                    record.status, record.outcome = CLIENT_LEFT, "cancelled"
                scope["app"].state.services.recorder.add(record)


def _error_event(error: SubletError, scope: Scope) -> bytes:
    if is_anthropic(scope):
        return event_lines(anthropic_error(error, scope["request_id"]))
    return data_line(error_object(error))


def _headers(scope: Scope) -> list[tuple[bytes, bytes]]:
    fields = scope["meter"].headers() if "meter" in scope else {}
    fields["x-request-id"] = scope["request_id"]
    if is_anthropic(scope):
        fields["request-id"] = scope["request_id"]
    if (record := scope["record"]) and record.low_credit_picousd is not None:
        fields["x-sublet-low-credit"] = format_usd(record.low_credit_picousd)
    return [(name.encode(), value.encode()) for name, value in fields.items()]
