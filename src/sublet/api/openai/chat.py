"""/chat/completions."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from sublet import limits
from sublet.api.openai.fields import Fields, Said, unsupported
from sublet.api.openai.parameters import NEUTRAL_IN_CHATS, Alternatives, ChoicesBody, MaxTokens
from sublet.api.openai.replies import (
    LEAST_LOGPROB,
    ChoicesReply,
    Growing,
    Json,
    finish_reason,
    stop_reason,
)
from sublet.api.openai.tools import (
    BUILT_IN,
    BuiltIn,
    ContentPart,
    Effort,
    Format,
    Mode,
    Named,
    ToolChoice,
    Verbosity,
    check_results,
    make_chat,
    text_of,
    tool_call,
)
from sublet.errors import InvalidInput
from sublet.platform.calls.call import Output, Outputs
from sublet.platform.calls.generation import GenerationCall
from sublet.platform.calls.requests import Request
from sublet.text.chat import Ending
from sublet.text.layout import Layout
from sublet.text.parser import Parser
from sublet.text.reader import Piece

FIELD_OF = {"reasoning": "reasoning_content", "text": "content"}


class Called(Struct):
    name: str
    arguments: str = ""


class ToolCall(Struct):
    id: str
    function: Called
    type: Literal["function"] = "function"


class Message(Struct, Said):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None  # in a conversation that began at OpenAI
    reasoning_content: str | None = None
    reasoning: str | None = None  # the same, to vLLM
    thinking: str | None = None  # and to Ollama
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant"

    def for_template(self, param: str) -> Json:
        if not self.is_answer:
            if self.content is None:
                raise InvalidInput(f"{param} has no content.", param=f"{param}.content")
            for field in ("tool_calls", "reasoning_content", "reasoning", "thinking"):
                if getattr(self, field):
                    raise unsupported(f"{param}.{field}")
        role = "system" if self.role == "developer" else self.role
        message: Json = {"role": role, "content": text_of(self.content) or self.refusal or ""}
        if role == "tool":
            return message | {"tool_call_id": self.tool_call_id or ""}
        called = [(c.id, c.function.name, c.function.arguments) for c in self.tool_calls or ()]
        extras = {
            "name": self.name,
            "tool_calls": list(itertools.starmap(tool_call, called)),
            "reasoning_content": self.reasoning_content or self.reasoning or self.thinking,
        }
        return message | {name: value for name, value in extras.items() if value}


class Tool(Struct, Fields):
    type: Literal["function", BuiltIn]
    function: Named | None = None
    strict: bool | None = None  # often written here, where a response's tools have it

    def __post_init__(self) -> None:
        if self.type == "function" and self.function is None:
            raise ValueError("Object missing required field `function`")
        if self.function and self.function.strict is None and self.strict:
            self.function.strict = True

    def passes(self, name: str, value: Any) -> bool:
        return self.type in BUILT_IN or super().passes(name, value)


class ChatBody(ChoicesBody, kw_only=True):
    neutral: ClassVar = NEUTRAL_IN_CHATS

    messages: Annotated[list[Message], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    max_tokens: MaxTokens | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: Mode | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: Format | None = None
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    @property
    def alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    def to_request(self, id: str) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidInput("top_logprobs needs logprobs to be true.", param="top_logprobs")
        messages = [m.for_template(f"messages[{i}]") for i, m in enumerate(self.messages)]
        functions = [
            (f"tools[{index}]", tool.function.named(tool.function.name))
            for index, tool in enumerate(self.tools or ())
            if tool.function and tool.type == "function"
        ]
        chat = make_chat(
            check_results(messages, "messages"),
            functions,
            self.tool_choice,
            self.parallel_tool_calls,
            self.response_format,
            "response_format",
            self.reasoning_effort,
            self.verbosity,
            self.chat_template_kwargs,
        )
        chat = replace(chat, constraint=self._constraint(chat.constraint), ending=self._ending())
        scores = self.prompt_logprobs is not None
        request = self._request(id, self.max_tokens, prompts=[chat], score_prompt=scores)
        if request.max_tokens == 0:
            raise InvalidInput("A chat needs max_tokens of 1 or more.", param="max_tokens")
        return request

    def _ending(self) -> Ending:
        if not self.continue_final_message:
            return "closed" if self.add_generation_prompt is False else "next_turn"
        if self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true."
            raise InvalidInput(message, param="continue_final_message")
        return "open"


class ChatAnswer:
    """One choice. A streamed one needs only its parser and the count of its calls."""

    def __init__(self, layout: Layout) -> None:
        self.parser = Parser(layout)
        self.texts = {kind: Growing("") for kind in FIELD_OF}
        self.calls: list[tuple[str, Growing]] = []  # each one's name and arguments
        self.scores, self.tokens = Growing([]), Growing([])
        self.reason: str | None = None
        self.stop: Json = {}

    def read(self, output: Output) -> list[Piece]:
        self.reason, self.stop = finish_reason(output), stop_reason(output)
        pieces = self.parser.feed(output.text, self.reason)
        if self.reason == "stop" and self.parser.calls:
            self.reason = "tool_calls"
        return pieces


class ChatReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, call: GenerationCall, body: ChatBody) -> None:
        super().__init__(call, body)
        self._answers: dict[int, ChatAnswer] = defaultdict(lambda: ChatAnswer(call.layout))
        self._scores = body.alternatives is not None
        self._about_prompt: Json = {}

    def about_call(self) -> Json:
        return self._about_prompt

    def take(self, batch: Outputs) -> None:
        for index, output in batch:
            self._note_prompt(output)
            answer = self._answers[index]
            for kind, text in answer.read(output):
                if kind == "call":
                    answer.calls.append((text, Growing("")))
                else:
                    (answer.calls[-1][1] if kind == "arguments" else answer.texts[kind]).add(text)
            answer.scores.add(self._scored(output))
            answer.tokens.add(self.ids_of(output))
            if answer.calls:
                self.call.record.finish_reason = "tool_calls"

    def choice(self, index: int) -> Json:
        answer = self._answers[index]
        text, thought = answer.texts["text"], answer.texts["reasoning"]
        content = text.json() if text or not answer.calls else None
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if thought:
            message["reasoning_content"] = thought.json()
        if answer.calls:
            message["tool_calls"] = [
                tool_call(self.new_tool_call_id(), name, given.json())
                for name, given in answer.calls
            ]
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(answer.scores.json()),
            "finish_reason": answer.reason,
            **answer.stop,
            **self.about_tokens(answer.tokens.json()),
        }

    def pieces(self, index: int, output: Output) -> list[Json]:
        self._note_prompt(output)
        pieces = []
        if not self._answers:  # OpenAI's SDK needs the choices to appear in order of index
            opening = {"role": "assistant", "content": None if self.call.layout.tools else ""}
            pieces = [_piece(each, opening) for each in range(self.call.request.n)]
        answer = self._answers[index]
        deltas = [_delta(answer, piece, self.new_tool_call_id) for piece in answer.read(output)]
        scored, ids = self._scored(output), self.ids_of(output)
        if deltas or scored or ids:
            first, *rest = deltas or [{"content": ""}]
            pieces.append(_piece(index, first, self._logprobs(scored)) | self.about_tokens(ids))
            pieces += (_piece(index, delta) for delta in rest)
        if answer.calls:
            self.call.record.finish_reason = "tool_calls"
        if output.finish:
            pieces.append(_piece(index, {}, reason=answer.reason) | answer.stop)
        return [self.about_tokens([]) | piece for piece in pieces]

    def usage(self) -> Json:
        thought = sum(answer.parser.reasoning_tokens for answer in self._answers.values())
        return super().usage() | {"completion_tokens_details": {"reasoning_tokens": thought}}

    def _note_prompt(self, output: Output) -> None:
        if output.start and not self._about_prompt:
            self._about_prompt = self.about_prompt(0, output.prompt_scores)

    def _logprobs(self, content: object) -> Json | None:
        return {"content": content, "refusal": None} if self._scores else None

    def _scored(self, output: Output) -> list[Json]:
        if output.token is None or not (output.score and self._scores):
            return []
        entry = self._entry(output.token, output.score.logprob)
        top = output.score.top[: self._alternatives]
        return [entry | {"top_logprobs": list(itertools.starmap(self._entry, top))}]

    def _entry(self, token: int, logprob: float) -> Json:
        text, spelling = self.spell(token)
        return {
            "token": text,
            "logprob": max(LEAST_LOGPROB, logprob),
            "bytes": None if spelling is None else list(spelling),
        }


def _delta(answer: ChatAnswer, piece: Piece, new_id: Callable[[], str]) -> Json:
    if piece.kind in FIELD_OF:
        return {FIELD_OF[piece.kind]: piece.text}
    call: Json = {"function": {"arguments": piece.text}}
    if piece.kind == "call":
        answer.calls.append((piece.text, Growing("")))
        call = tool_call(new_id(), piece.text, "")
    return {"tool_calls": [{"index": len(answer.calls) - 1} | call]}


def _piece(
    index: int, delta: Json, logprobs: Json | None = None, reason: str | None = None
) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
