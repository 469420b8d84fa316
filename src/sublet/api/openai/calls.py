"""From a route and a body to a call and its reply, for HTTP and for the lines of a batch."""

from sublet import limits
from sublet.api.common.bodies import parse_json
from sublet.api.openai import scores, transport
from sublet.api.openai.chat import ChatBody, ChatReply
from sublet.api.openai.completions import CompletionBody, CompletionReply
from sublet.api.openai.embeddings import EmbeddingBody, EmbeddingReply
from sublet.api.openai.fields import to_body
from sublet.api.openai.replies import Json, Reply, Reserve
from sublet.api.openai.response_events import ResponseReply
from sublet.api.openai.responses import ResponseBody
from sublet.errors import InvalidInput
from sublet.platform.calls.generation import GenerationCall
from sublet.platform.calls.records import CallRecord
from sublet.platform.services import Services
from sublet.platform.tenants.keys import Caller

CHAT, COMPLETIONS, RESPONSES, EMBEDDINGS, CLASSIFY, RERANK, SCORE = ENDPOINTS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/classify",
    "/v1/rerank",
    "/v1/score",
)


def reply_to(
    services: Services, caller: Caller, url: str, fields: Json, record: CallRecord
) -> Reply:
    """The reply of a call that has not begun."""

    def call_of(body: ChatBody | CompletionBody | ResponseBody) -> GenerationCall:
        return GenerationCall(services, caller, body.to_request(record.id), record)

    record.read(fields)
    if url == CHAT:
        chat = to_body(fields, ChatBody)
        return ChatReply(call_of(chat), chat)
    if url == COMPLETIONS:
        completion = to_body(fields, CompletionBody)
        return CompletionReply(call_of(completion), completion)
    if url == EMBEDDINGS:
        return EmbeddingReply(services, caller, to_body(fields, EmbeddingBody), record)
    if url == CLASSIFY:
        return scores.ClassifyReply(services, caller, to_body(fields, scores.ClassifyBody), record)
    if url == RERANK:
        return scores.RerankReply(services, caller, to_body(fields, scores.RerankBody), record)
    if url == SCORE:
        return scores.ScoreReply(services, caller, to_body(fields, scores.ScoreBody), record)
    body = to_body(fields, ResponseBody)
    return ResponseReply(call_of(body), body, services.database, caller)


async def prepare(reply: Reply, reserve: Reserve) -> None:
    await reply.call.check()  # cheap refusals come first
    await reply.prepare(reserve)


async def answer(
    services: Services, caller: Caller, url: str, body: bytes, record: CallRecord
) -> Json:
    """A batch's line, on the `flex` tier. `url` is one of ENDPOINTS."""
    fields = parse_json(body, Json) | {"service_tier": "flex"}
    if fields.get("stream"):
        raise InvalidInput("A line of a batch cannot be streamed.", param="stream")
    # A strict SLO, the line's or its function's, would have it refused and retried all day.
    if isinstance(slo := fields.get("slo") or {}, dict):
        fields["slo"] = slo | {"strict": False}
    reply = reply_to(services, caller, url, fields, record)
    await prepare(reply, _fit_line)
    await transport.run(reply)
    return reply.whole()


def _fit_line(size_bytes: int) -> None:
    if size_bytes > limits.MAX_LINE_RESULT_BYTES:
        raise InvalidInput(
            f"The vectors or the echo of a batch's line may have {limits.MAX_LINE_RESULT_BYTES:,} "
            "bytes. Split it into several lines."
        )
