"""/chat/completions."""

import itertools
from collections import defaultdict
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from sublet import limits
from sublet.api.openai.parameters import Alternatives, ChoicesBody, MaxTokens, unsupported
from sublet.api.openai.replies import LEAST_LOGPROB, ChoicesReply, Json, finish_reason
from sublet.api.openai.tools import (
    Effort,
    FormatType,
    Function,
    Mode,
    Schema,
    ToolChoice,
    check_results,
    make_chat,
    schema_of,
    tool_call,
)
from sublet.errors import InvalidInput
from sublet.platform.calls.call import Call
from sublet.platform.calls.requests import Request
from sublet.protocol.messages import Output
from sublet.store.database import new_id
from sublet.text.parser import Parser, Piece

FIELD_OF = {"reasoning": "reasoning_content", "text": "content"}


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Called(Struct):
    name: str
    arguments: str = ""


class ToolCall(Struct):
    id: str
    function: Called
    type: Literal["function"] = "function"


class Message(Struct):
    """Other fields are passed over, as clients send answers back with all that came with them."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    refusal: str | None = None  # in a conversation that began at OpenAI
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None

    def for_template(self, param: str) -> Json:
        for field in ("function_call", "audio"):
            if getattr(self, field):
                raise unsupported(f"{param}.{field}")
        content = self.content
        if content is None and self.role != "assistant":
            raise InvalidInput(f"{param} has no content.", param=f"{param}.content")
        if isinstance(content, list):
            content = "\n".join(part.text for part in content)
        role = "system" if self.role == "developer" else self.role
        message: Json = {"role": role, "content": content or self.refusal or ""}
        if role == "tool":
            return message | {"tool_call_id": self.tool_call_id or ""}
        extras: Json = {"name": self.name}
        if role == "assistant":
            called = [(c.id, c.function.name, c.function.arguments) for c in self.tool_calls or ()]
            extras["tool_calls"] = list(itertools.starmap(tool_call, called))
            extras["reasoning_content"] = self.reasoning_content
        return message | {name: value for name, value in extras.items() if value}


class Tool(Struct):
    type: Literal["function"]
    function: Function


class Format(Struct):
    type: FormatType
    json_schema: Schema | None = None


class ChatBody(ChoicesBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    max_tokens: MaxTokens | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: Mode | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: Format | None = None
    reasoning_effort: Effort | None = None

    def to_request(self, id: str) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidInput("top_logprobs needs logprobs to be true.", param="top_logprobs")
        messages = [m.for_template(f"messages[{i}]") for i, m in enumerate(self.messages)]
        format, param = self.response_format or Format("text"), "response_format"
        chat = make_chat(
            check_results(messages, "messages"),
            [tool.function for tool in self.tools or ()],
            self.tool_choice,
            self.parallel_tool_calls,
            schema_of(format.type, format.json_schema, param),
            param,
            self.reasoning_effort,
        )
        top_logprobs = (self.top_logprobs or 0) if self.logprobs else None
        request = self._request(id, self.max_tokens, prompts=[chat], top_logprobs=top_logprobs)
        if request.max_tokens == 0:
            raise InvalidInput("A chat needs max_tokens of 1 or more.", param="max_tokens")
        return request


class ChatReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, call: Call, body: ChatBody) -> None:
        super().__init__(call, body)
        self._parsers: dict[int, Parser] = defaultdict(lambda: Parser(call.layout))
        self._calls: dict[int, int] = defaultdict(int)  # that each choice's stream has begun

    def choice(self, index: int, outputs: list[Output]) -> Json:
        texts: dict[str, list[str]] = {"reasoning": [], "text": []}
        calls: list[Json] = []
        for kind, text in (piece for output in outputs for piece in self._read(index, output)):
            if kind == "call":
                calls.append(tool_call(new_id("call"), text, ""))
            elif kind == "arguments":
                calls[-1]["function"]["arguments"] += text
            else:
                texts[kind].append(text)
        content = "".join(texts["text"]) or (None if calls else "")
        extras = {"reasoning_content": "".join(texts["reasoning"]), "tool_calls": calls}
        message = {"role": "assistant", "content": content, "refusal": None}
        return {
            "index": index,
            "message": message | {name: value for name, value in extras.items() if value},
            "logprobs": self._logprobs(outputs),
            "finish_reason": self._reason(index, outputs[-1]),
        }

    def pieces(self, index: int, output: Output) -> list[Json]:
        pieces = []
        if not self._parsers:  # OpenAI's SDK needs the choices to appear in order of index
            opening = {"role": "assistant", "content": None if self.call.layout.dialect else ""}
            pieces = [_piece(each, opening) for each in range(self.call.request.n)]
        deltas = [self._delta(index, piece) for piece in self._read(index, output)]
        if deltas or output.score:
            first, *rest = deltas or [{"content": ""}]
            pieces.append(_piece(index, first, self._logprobs([output])))
            pieces += (_piece(index, delta) for delta in rest)
        if output.finish:
            pieces.append(_piece(index, {}, reason=self._reason(index, output)))
        return pieces

    def usage(self) -> Json:
        thought = sum(parser.reasoning_tokens for parser in self._parsers.values())
        return super().usage() | {"completion_tokens_details": {"reasoning_tokens": thought}}

    def _read(self, index: int, output: Output) -> list[Piece]:
        return self._parsers[index].feed(output.text, finish_reason(output))

    def _reason(self, index: int, output: Output) -> str | None:
        reason = finish_reason(output)
        return "tool_calls" if reason == "stop" and self._parsers[index].calls else reason

    def _delta(self, index: int, piece: Piece) -> Json:
        if piece.kind in FIELD_OF:
            return {FIELD_OF[piece.kind]: piece.text}
        call: Json = {"function": {"arguments": piece.text}}
        if piece.kind == "call":
            self._calls[index] += 1
            call = tool_call(new_id("call"), piece.text, "")
        return {"tool_calls": [{"index": self._calls[index] - 1} | call]}

    def _logprobs(self, outputs: list[Output]) -> Json | None:
        if self.call.request.top_logprobs is None:
            return None
        content = [
            self._entry(output.token, output.score.logprob)
            | {"top_logprobs": [self._entry(*alternative) for alternative in output.score.top]}
            for output in outputs
            if output.token is not None and output.score
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self.token_text(token),
            "logprob": max(LEAST_LOGPROB, logprob),
            "bytes": list(self.vocabulary.spelling(token)),
        }


def _piece(
    index: int, delta: Json, logprobs: Json | None = None, reason: str | None = None
) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
