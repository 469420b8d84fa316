"""The body of /responses, and the conversation that its items make."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from sublet import limits
from sublet.api.common import structure
from sublet.api.openai.fields import Fields, Said, unsupported
from sublet.api.openai.parameters import NEUTRAL_IN_CHATS, CallBody, Metadata
from sublet.api.openai.replies import Reserve
from sublet.api.openai.tools import (
    BUILT_IN,
    BuiltIn,
    ContentPart,
    Definition,
    Effort,
    Format,
    Mode,
    Name,
    Named,
    ToolChoice,
    Verbosity,
    check_results,
    make_chat,
    qualified,
    text_of,
    tool_call,
)
from sublet.errors import InvalidInput, NotFound
from sublet.platform.calls import responses
from sublet.platform.calls.requests import Request
from sublet.platform.tenants.keys import Caller
from sublet.store.database import Database
from sublet.text.chat import Json, Message

REQUIRED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
    "item_reference": ("id",),
}
SPELLINGS = {"messages": "input", "reasoning_effort": "reasoning.effort"}
ITEM_ID = re.compile(r"[a-z]+_(req_[0-9a-f]{32})_[0-9]+")  # as `item_id` makes it
LOGPROBS = "message.output_text.logprobs"

ItemType = Literal[
    "message", "function_call", "function_call_output", "reasoning", "item_reference"
]


class Item(Struct, Said, omit_defaults=True):
    """One type for all kinds, since a message may leave its kind out. This is also stored."""

    type: ItemType | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[ContentPart] | None = None

    @property
    def kind(self) -> ItemType:
        return self.type or ("item_reference" if self.id and not self.role else "message")

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant" or self.kind in ("function_call", "reasoning")

    @property
    def text(self) -> str:
        return text_of(self.content or self.output)


class Member(Named, kw_only=True):
    type: Literal["function"]


class Tool(Definition, kw_only=True):
    type: Literal["function", "namespace", BuiltIn]
    name: Name | None = None
    tools: Annotated[list[Member], Meta(max_length=limits.MAX_TOOLS)] | None = None

    def __post_init__(self) -> None:
        if self.name is None and self.type not in BUILT_IN:
            raise ValueError("Object missing required field `name`")

    def passes(self, name: str, value: Any) -> bool:
        return self.type in BUILT_IN or super().passes(name, value)

    def functions(self) -> Iterator[Json]:
        """No template knows namespaces. What describes one is told with its first function."""
        if self.type == "function":
            yield self.named(self.name or "")
        elif self.type == "namespace":
            for index, member in enumerate(self.tools or ()):
                function = member.named(qualified(self.name, member.name))
                if index == 0 and self.description:
                    told = f"{self.name}: {self.description}\n\n{member.description or ''}"
                    function["description"] = told.rstrip()
                yield function


class TextOptions(Struct):
    format: Format | None = None
    verbosity: Verbosity | None = None


class Reasoning(Struct, Fields):
    harmless: ClassVar = {"summary", "generate_summary"}  # the whole thought comes back instead
    neutral: ClassVar = {"context": ["auto"], "mode": ["standard"]}

    effort: Effort | None = None


class ResponseBody(CallBody, kw_only=True):
    neutral: ClassVar = NEUTRAL_IN_CHATS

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
    include: list[str] | None = None  # but for `LOGPROBS`, parts of items that we never give
    chat_template_kwargs: dict[str, Any] | None = None

    def items(self) -> list[Item]:
        given = self.input
        items = [Item(role="user", content=given)] if isinstance(given, str) else given or []
        for index, item in enumerate(items):
            for field in REQUIRED[item.kind]:
                if getattr(item, field) is None:
                    param = f"input[{index}]"
                    raise InvalidInput(f"{param} has no {field}.", param=f"{param}.{field}")
        return items

    def to_request(self, id: str) -> Request:
        """Its chat has no messages yet: they may have to be loaded."""
        if self.include and LOGPROBS in self.include:
            raise unsupported(f"include[{self.include.index(LOGPROBS)}]")
        tools, text = enumerate(self.tools or ()), self.text or TextOptions()
        chat = make_chat(
            [],
            [(f"tools[{i}]", function) for i, tool in tools for function in tool.functions()],
            self.tool_choice,
            self.parallel_tool_calls,
            text.format,
            "text.format",
            self.reasoning.effort if self.reasoning else None,
            text.verbosity,
            self.chat_template_kwargs,
        )
        return self._request(id, self.max_output_tokens, prompts=[chat], spellings=SPELLINGS)

    def messages(self, items: list[Item]) -> list[Message]:
        first = [Item(role="system", content=self.instructions)] if self.instructions else []
        if not 0 < len(first + items) <= limits.MAX_MESSAGES:
            message = f"A conversation must have from 1 to {limits.MAX_MESSAGES:,} items."
            raise InvalidInput(message, param="input")
        return check_results(_messages(first + items), "input")


class StoredOutput(Struct):
    output: list[Item]


def item_id(prefix: str, request_id: str, index: int) -> str:
    """It names its response, so that a reference to it needs no index."""
    return f"{prefix}_{request_id}_{index}"


class Conversation:
    """Gathers a call's items from its tenant's stored responses. A few bytes of a body can name
    megabytes of those, so they have a body's limit, and count as a body does."""

    def __init__(self, database: Database, caller: Caller, reserve: Reserve) -> None:
        self._database, self._caller, self._reserve = database, caller, reserve
        self._room_bytes = limits.MAX_BODY_BYTES

    async def gather(self, body: ResponseBody) -> list[Item]:
        """The items of the previous response, and then the body's own."""
        items = await self._resolved(body.items())
        if body.previous_response_id is None:
            return items
        param = "previous_response_id"
        try:
            stored = await self._load(body.previous_response_id, "items")
        except NotFound as error:
            code = "previous_response_not_found"
            raise InvalidInput(error.message, param=param, code=code) from None
        self._count(stored, param)
        return msgspec.json.decode(stored, type=list[Item]) + items

    async def _resolved(self, items: list[Item]) -> list[Item]:
        places: dict[str, list[int]] = defaultdict(list)  # so that each response is read once
        for index, item in enumerate(items):
            if item.kind == "item_reference":
                if not (found := ITEM_ID.fullmatch(item.id or "")):
                    raise _no_item(index, item)
                places[f"resp_{found[1]}"].append(index)
        resolved = list(items)
        for response_id, indices in places.items():
            try:
                reply = await self._load(response_id, "reply")
            except NotFound:
                raise _no_item(indices[0], items[indices[0]]) from None
            output = {
                each.id: each for each in msgspec.json.decode(reply, type=StoredOutput).output
            }
            for index in indices:
                if items[index].id not in output:
                    raise _no_item(index, items[index])
                resolved[index] = output[items[index].id]
                self._count(msgspec.json.encode(resolved[index]), "input")
        return resolved

    async def _load(self, id: str, part: Literal["reply", "items"]) -> bytes:
        return await self._database.read(responses.load_for, self._caller, id, part)

    def _count(self, json: bytes, param: str) -> None:
        self._room_bytes -= len(json)
        if self._room_bytes < 0:
            message = (
                f"That conversation is over {limits.MAX_BODY_BYTES:,} bytes, and cannot go on."
            )
            raise InvalidInput(message, param=param, code="context_length_exceeded")
        self._reserve(len(json) + structure.parsed_bytes(json))


def _no_item(index: int, item: Item) -> NotFound:
    return NotFound(
        f"No stored response has the item {(item.id or '')[: limits.MAX_NAME_CHARS]!r}. It was "
        "not stored, was deleted or has expired. Send the item itself in its place.",
        param=f"input[{index}].id",
        code="item_not_found",
    )


def _messages(items: list[Item]) -> list[Message]:
    """Neighbouring items of the assistant are one turn, and so are those of the system."""
    turns: list[Message] = []
    for item in items:
        if item.kind == "function_call_output":
            turns.append({"role": "tool", "content": [item.text], "tool_call_id": item.call_id})
            continue
        role = item.role if item.kind == "message" else "assistant"
        role = "system" if role == "developer" else role
        if role == "user" or not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        if item.kind == "function_call":
            name = qualified(item.namespace, item.name or "")
            call = tool_call(item.call_id or "", name, item.arguments or "")
            turns[-1].setdefault("tool_calls", []).append(call)
        elif text := item.text:
            field = "content" if item.kind == "message" else "reasoning_content"
            turns[-1].setdefault(field, []).append(text)
    for turn in turns:
        for field in turn.keys() & {"content", "reasoning_content"}:
            turn[field] = "\n\n".join(turn[field])
    return turns
