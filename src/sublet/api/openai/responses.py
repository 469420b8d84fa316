"""The body of /responses, and the conversation that its items make."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from sublet import limits
from sublet.api.openai.parameters import CallBody, Metadata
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
from sublet.errors import InvalidInput, NotFound
from sublet.platform.calls import responses
from sublet.platform.calls.requests import Request
from sublet.store.database import Database
from sublet.text.chat import Message

REQUIRED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
}
SPELLINGS = {"messages": "input", "reasoning_effort": "reasoning.effort"}


class ContentPart(Struct):
    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: str


class Item(Struct, omit_defaults=True):
    """One type for all kinds, since a message may leave its kind out. This is also stored."""

    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[ContentPart] | None = None

    @property
    def text(self) -> str:
        parts = self.content or self.output or ""
        return parts if isinstance(parts, str) else "\n".join(part.text for part in parts)


class Tool(Function, kw_only=True):
    type: Literal["function"]


class Format(Schema, kw_only=True):
    type: FormatType


class TextOptions(Struct, forbid_unknown_fields=True):
    format: Format | None = None
    verbosity: Literal["medium"] | None = None


class Reasoning(Struct):
    """A summary may be asked for. The whole thought comes back instead."""

    effort: Effort | None = None


class ResponseBody(CallBody, kw_only=True):
    input: str | Annotated[list[Item], Meta(max_length=limits.MAX_MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    metadata: Metadata | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, lt=1 << 31)] | None = None
    tools: Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: Mode | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: Reasoning | None = None
    include: list[Literal["reasoning.encrypted_content"]] | None = None  # ours is in the clear

    @property
    def format(self) -> Format:
        return (self.text and self.text.format) or Format(type="text")

    def to_request(self, id: str, items: list[Item]) -> Request:
        first = [Item(role="system", content=self.instructions)] if self.instructions else []
        if not 0 < len(first + items) <= limits.MAX_MESSAGES:
            message = f"A conversation must have from 1 to {limits.MAX_MESSAGES:,} items."
            raise InvalidInput(message, param="input")
        chat = make_chat(
            check_results(_messages(first + items), "input"),
            list(self.tools or ()),
            self.tool_choice,
            self.parallel_tool_calls,
            schema_of(self.format.type, self.format, "text.format"),
            "text.format",
            self.reasoning.effort if self.reasoning else None,
        )
        return self._request(id, self.max_output_tokens, prompts=[chat], spellings=SPELLINGS)


async def conversation(database: Database, tenant_id: str, body: ResponseBody) -> list[Item]:
    """The items of the previous response, and then the body's own."""
    given = body.input
    items = [Item(role="user", content=given)] if isinstance(given, str) else given or []
    for index, item in enumerate(items):
        for field in REQUIRED[item.type]:
            if getattr(item, field) is None:
                raise InvalidInput(
                    f"input[{index}] has no {field}.", param=f"input[{index}].{field}"
                )
    if body.previous_response_id is None:
        return items
    try:
        stored = await database.read(responses.load, tenant_id, body.previous_response_id, "items")
    except NotFound as error:
        param, code = "previous_response_id", "previous_response_not_found"
        raise InvalidInput(error.message, param=param, code=code) from None
    if len(stored) > limits.MAX_BODY_BYTES:
        message = f"That conversation is over {limits.MAX_BODY_BYTES:,} bytes, and cannot go on."
        raise InvalidInput(message, param="previous_response_id", code="context_length_exceeded")
    return msgspec.json.decode(stored, type=list[Item]) + items


def _messages(items: list[Item]) -> list[Message]:
    """Neighbouring items of the assistant are one turn, and so are those of the system."""
    messages: list[Message] = []
    for item in items:
        if item.type == "function_call_output":
            messages.append({"role": "tool", "content": item.text, "tool_call_id": item.call_id})
            continue
        role = item.role if item.type == "message" else "assistant"
        role = "system" if role == "developer" else role
        if role == "user" or not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": ""})
        turn = messages[-1]
        if item.type == "function_call":
            call = tool_call(item.call_id or "", item.name or "", item.arguments or "")
            turn.setdefault("tool_calls", []).append(call)
        elif item.text:
            field = "content" if item.type == "message" else "reasoning_content"
            turn[field] = f"{turn[field]}\n\n{item.text}" if turn.get(field) else item.text
    return messages
