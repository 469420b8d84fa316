"""The routes, with paths relative to a tenant's endpoint."""

from typing import TypeVar

from fastapi import APIRouter, Request, Response

from sublet.api.anthropic.parameters import CountBody, MessagesBody
from sublet.api.anthropic.replies import MessageReply
from sublet.api.anthropic.schemas import Answer, TokenCount
from sublet.api.common.auth import services_of
from sublet.api.common.bodies import describe, json_response, read_as
from sublet.api.openai.fields import to_body
from sublet.api.openai.transport import CallResponse
from sublet.platform.calls import requests
from sublet.platform.calls.generation import GenerationCall
from sublet.platform.calls.tokens import tokenizer_of
from sublet.text.chat import Json

Body = TypeVar("Body", bound=CountBody)

router = APIRouter(tags=["Anthropic"])


@router.post("/messages", openapi_extra=describe(MessagesBody, Answer))
async def create_message(request: Request) -> Response:
    """Answer a conversation, through the model's chat template."""
    (body, asked), scope = await _read(request, MessagesBody), request.scope
    call = GenerationCall(services_of(request), scope["caller"], asked, scope["record"])
    reply = MessageReply(call, body)
    await call.check()
    call.count_outputs(scope["share"].grow, reply.keeps_outputs)
    return CallResponse(reply)


@router.post("/messages/count_tokens", openapi_extra=describe(CountBody, TokenCount))
async def count_tokens(request: Request) -> Response:
    """How many tokens that call would read. It is free."""
    (body, asked), scope = await _read(request, CountBody), request.scope
    services = services_of(request)
    tokenizer = await tokenizer_of(services, scope["caller"], body.model, scope["record"])
    return json_response(TokenCount(len(await tokenizer.encode(asked))))


async def _read(request: Request, type: type[Body]) -> tuple[Body, requests.Request]:
    record = request.scope["record"]

    def translate(fields: Json) -> tuple[Body, requests.Request]:
        given = fields.get("metadata")
        metadata = dict(given) if isinstance(given, dict) else {}
        user = metadata.pop("user_id", None)
        record.read({"model": fields.get("model"), "user": user, "metadata": metadata})
        body = to_body(fields, type)
        return body, body.to_request(record.id)

    return await read_as(request, Json, translate)
