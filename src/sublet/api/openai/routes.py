"""The routes, with paths relative to a tenant's endpoint."""

from typing import Literal

import msgspec
from fastapi import APIRouter, Request, Response

from sublet.api.common.auth import Authenticated, services_of
from sublet.api.common.bodies import describe, json_response, read_as
from sublet.api.openai import calls, schemas, tokens
from sublet.api.openai.chat import ChatBody
from sublet.api.openai.completions import CompletionBody
from sublet.api.openai.embeddings import EmbeddingBody
from sublet.api.openai.fields import Body, to_body, unsupported
from sublet.api.openai.replies import Json, Reply
from sublet.api.openai.responses import ResponseBody
from sublet.api.openai.scores import ClassifyBody, RerankBody, ScoreBody
from sublet.api.openai.transport import CallResponse
from sublet.functions.routing import Listed, Model
from sublet.functions.specs import TaskName
from sublet.platform.calls import responses

calls_router = APIRouter(tags=["OpenAI"])
router = APIRouter(tags=["OpenAI"])
cohere_router = APIRouter(tags=["Cohere"])  # at /v2, where its newer client calls


class ModelView(msgspec.Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str
    backbone: str | None
    version: int | None
    task: TaskName
    context_tokens: int
    max_model_len: int  # the same, where clients written for vLLM look


class Models(msgspec.Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[ModelView]


class DeletedResponse(msgspec.Struct):
    id: str
    object: Literal["response.deleted"] = "response.deleted"
    deleted: bool = True


@calls_router.post("/chat/completions", openapi_extra=describe(ChatBody, schemas.ChatCompletion))
async def create_chat_completion(request: Request) -> Response:
    """Answer a conversation, through the model's chat template."""
    return await _call(request, calls.CHAT)


@calls_router.post("/completions", openapi_extra=describe(CompletionBody, schemas.Completion))
async def create_completion(request: Request) -> Response:
    """Continue or score prompts, given as text or as token ids."""
    return await _call(request, calls.COMPLETIONS)


@calls_router.post("/embeddings", openapi_extra=describe(EmbeddingBody, schemas.Embeddings))
async def create_embedding(request: Request) -> Response:
    """A vector for each input, from an embedding function."""
    return await _call(request, calls.EMBEDDINGS)


@calls_router.post("/classify", openapi_extra=describe(ClassifyBody, schemas.Classifications))
async def classify(request: Request) -> Response:
    """A classifier's probabilities and its label for each input, or a reward model's score."""
    return await _call(request, calls.CLASSIFY)


@calls_router.post("/rerank", openapi_extra=describe(RerankBody, schemas.Ranking))
@cohere_router.post("/rerank", openapi_extra=describe(RerankBody, schemas.Ranking))
async def rerank(request: Request) -> Response:
    """Documents by their relevance to a query, the best first."""
    return await _call(request, calls.RERANK)


@calls_router.post("/score", openapi_extra=describe(ScoreBody, schemas.Scores))
async def score(request: Request) -> Response:
    """A score for each pair of texts."""
    return await _call(request, calls.SCORE)


@calls_router.post("/responses", openapi_extra=describe(ResponseBody, schemas.Response))
async def create_response(request: Request) -> Response:
    """Answer a list of items, which may continue a stored response."""
    return await _call(request, calls.RESPONSES)


@calls_router.post("/tokenize", openapi_extra=describe(tokens.TokenizeBody, tokens.Tokenized))
async def tokenize(request: Request) -> Response:
    """The tokens that a call would read for a text or a chat. It is free."""
    body, scope = await _read(request, tokens.TokenizeBody), request.scope
    reply = await tokens.tokenize(services_of(request), scope["caller"], body, scope["record"])
    return json_response(reply)


@calls_router.post("/detokenize", openapi_extra=describe(tokens.DetokenizeBody, tokens.Detokenized))
async def detokenize(request: Request) -> Response:
    """The text of some tokens, with the special ones. It is free."""
    body, scope = await _read(request, tokens.DetokenizeBody), request.scope
    reply = await tokens.detokenize(services_of(request), scope["caller"], body, scope["record"])
    return json_response(reply)


@router.get("/responses/{id}", openapi_extra=describe(reply=schemas.Response))
async def retrieve_response(
    id: str, request: Request, caller: Authenticated, stream: bool = False
) -> Response:
    """A stored response, as it was given."""
    if stream:
        raise unsupported("stream")
    reply = await services_of(request).database.read(responses.load_for, caller, id, "reply")
    return Response(reply, media_type="application/json")


@router.delete("/responses/{id}", openapi_extra=describe(reply=DeletedResponse))
async def delete_response(id: str, request: Request, caller: Authenticated) -> Response:
    """Later responses of the conversation keep their own copy of it."""
    database = services_of(request).database
    await database.read(responses.check_use, caller, id)
    await database.write(responses.delete, caller.tenant.id, id)
    return json_response(DeletedResponse(id))


@router.get("/models", openapi_extra=describe(reply=Models))
async def list_models(request: Request, caller: Authenticated) -> Response:
    """The backbones and your functions. Nothing is loaded."""
    models = await services_of(request).models(caller)
    data = [_view(model.name, model, caller.tenant.name) for model in models]
    return json_response(Models(data=data))


@router.get("/models/{id:path}", openapi_extra=describe(reply=ModelView))
async def retrieve_model(id: str, request: Request, caller: Authenticated) -> Response:
    """A function, `function@version` or a backbone."""
    model = await services_of(request).resolve(caller, id)
    return json_response(_view(id, model, caller.tenant.name))


async def _call(request: Request, url: str) -> Response:
    def to_reply(fields: Json) -> Reply:
        caller = request.scope["caller"]  # as it was at the body's end
        return calls.reply_to(services_of(request), caller, url, fields, request.scope["record"])

    reply = await read_as(request, Json, to_reply)
    reserve = request.scope["share"].grow
    await calls.prepare(reply, reserve)
    reply.call.count_outputs(reserve, reply.keeps_outputs)
    return CallResponse(reply)


async def _read(request: Request, type: type[Body]) -> Body:
    def finish(fields: Json) -> Body:
        request.scope["record"].read(fields)
        return to_body(fields, type)

    return await read_as(request, Json, finish)


def _view(id: str, model: Listed | Model, tenant: str) -> ModelView:
    return ModelView(
        id=id,
        created=int(model.created_at),
        owned_by="sublet" if model.version is None else tenant,
        backbone=model.backbone,
        version=model.version,
        task=model.task,
        context_tokens=model.context_tokens,
        max_model_len=model.context_tokens,
    )
