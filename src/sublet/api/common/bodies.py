"""JSON in and out, within the limits, and its description for /docs."""

import asyncio
import codecs
import contextlib
import re
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from sublet import limits
from sublet.api.common import structure
from sublet.errors import InvalidInput, TooLarge
from sublet.loader.files import json_depth

EVENT_STREAM = "text/event-stream; charset=utf-8"
FIELD = re.compile(r"(?:unknown|required) field `([^`]*)`")
PLACE = re.compile(r"at `\$\.([^`]*)`")

Body = TypeVar("Body")
Result = TypeVar("Result")


async def read_json(request: Request, type: type[Body]) -> Body:
    """The body as `type`, whatever its content type says. An empty one counts as `{}`."""
    fields = await read_as(request, type, lambda fields: fields)
    request.scope["fields"] = fields  # for the audit log, if the route is a management action
    return fields


async def read_as(request: Request, type: type[Body], finish: Callable[[Body], Result]) -> Result:
    """What `finish` makes of the body. If that is large, both are done in its tenant's turn."""
    share, chunks = request.scope["share"], []
    async for chunk in read_chunks(request, limits.MAX_BODY_BYTES):
        share.grow(len(chunk))
        chunks.append(chunk)
    is_large = sum(map(len, chunks)) > structure.SLICE_BYTES
    async with share.turn() if is_large else contextlib.nullcontext():
        body = b"".join(chunks)
        share.grow(structure.parsed_bytes(body))
        for _ in structure.check(body):
            await asyncio.sleep(0)
        return finish(_decode(body, type))


def parse_json(text: bytes, type: type[Body]) -> Body:
    for _ in structure.check(text):
        pass
    return _decode(text, type)


def convert(fields: dict[str, Any], type: type[Body], *, strict: bool = True) -> Body:
    """Fields as `type`. Unless `strict`, numbers and truth values may be text, as in a form."""
    return _validated(lambda strict: msgspec.convert(fields, type, strict=strict), strict)


async def read_chunks(request: Request, max_bytes: int) -> AsyncIterator[bytes]:
    too_large = TooLarge(f"The request body is over the limit of {max_bytes:,} bytes.")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    chunks, size_bytes = request.stream(), 0
    patience_s = limits.MAX_BODY_PAUSE_S  # waiting spends it, and bytes earn it back
    while True:
        began = time.monotonic()
        try:
            async with asyncio.timeout(patience_s):
                chunk = await anext(chunks, None)
        except TimeoutError:
            raise InvalidInput(
                f"The request body came too slowly: it fell {limits.MAX_BODY_PAUSE_S:g} seconds "
                f"behind {limits.MIN_BODY_BYTES_PER_S:,} bytes a second.",
                code="request_timeout",
            ) from None
        except ClientDisconnect:
            raise InvalidInput("The connection closed before the request body ended.") from None
        if chunk is None:
            if confirm := request.scope.get("confirm_key"):
                await confirm()
            return
        size_bytes += len(chunk)
        if size_bytes > max_bytes:
            raise too_large
        patience_s += len(chunk) / limits.MIN_BODY_BYTES_PER_S - (time.monotonic() - began)
        patience_s = min(patience_s, limits.MAX_BODY_PAUSE_S)
        yield chunk


def json_response(
    content: Any, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def data_line(content: Any) -> bytes:
    """A server-sent event."""
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def event_lines(event: dict[str, Any]) -> bytes:
    """A server-sent event that is named for its type."""
    return f"event: {event['type']}\n".encode() + data_line(event)


def describe(body: Any = None, reply: Any = None, status: int = 200) -> dict[str, Any]:
    """A route's `openapi_extra`, from the msgspec types of its JSON body and reply."""
    extra: dict[str, Any] = {}
    if body is not None:
        extra["requestBody"] = {"content": {"application/json": {"schema": schema(body)}}}
    if reply is not None:
        content = {"application/json": {"schema": schema(reply)}}
        extra["responses"] = {str(status): {"description": "Success", "content": content}}
    return extra


def schema(type: Any) -> Any:
    """The JSON schema of a type that is not recursive, with its references written out."""
    [root], definitions = msgspec.json.schema_components([type], ref_template="{name}")

    def expand(node: Any) -> Any:
        if isinstance(node, list):
            return [expand(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return expand(definitions[node["$ref"]])
        return {key: expand(value) for key, value in node.items() if key != "discriminator"}

    return expand(root)


def _decode(text: bytes, type: type[Body]) -> Body:
    text = text.removeprefix(codecs.BOM_UTF8) or b"{}"
    too_deep = InvalidInput(f"The JSON is nested over {limits.MAX_JSON_DEPTH} levels deep.")
    try:
        body = _validated(lambda strict: msgspec.json.decode(text, type=type, strict=strict), True)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidInput(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    except RecursionError:
        raise too_deep from None
    may_be_deep = text.count(b"[") + text.count(b"{") > limits.MAX_JSON_DEPTH
    if may_be_deep and json_depth(body) > limits.MAX_JSON_DEPTH:
        raise too_deep
    return body


def _validated(read: Callable[[bool], Body], strict: bool) -> Body:
    """JSON has one kind of number, but msgspec takes 2.0 for 2 only when it is not strict."""
    try:
        return read(strict)
    except msgspec.ValidationError as error:
        if strict and "got `float`" in str(error):
            return _validated(read, False)
        raise _invalid(error) from None


def _invalid(error: msgspec.ValidationError) -> InvalidInput:
    cause = str(error)[:500]
    name, place = FIELD.search(cause), PLACE.search(cause)
    param = ".".join(match[1] for match in (place, name) if match)
    return InvalidInput(f"{cause.replace('`$.', '`')}.", param=param or None)
