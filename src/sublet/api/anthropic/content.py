"""Messages and their content blocks, and the conversation that they make for a template."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from sublet import limits
from sublet.api.openai.fields import BOOKKEEPING, Fields
from sublet.api.openai.tools import check_results, tool_call
from sublet.errors import InvalidInput
from sublet.text.chat import Json

# Claude Code opens its system prompt with this note to Anthropic. It changes from call to call, so
# nothing after it could be cached.
ATTRIBUTION = re.compile(r"x-anthropic-billing-header:.*\n?")
FAILED_RESULT = "Error: "  # no template has a place for `is_error`


class Block(Struct, Fields, tag_field="type", omit_defaults=True):
    harmless: ClassVar = BOOKKEEPING
    neutral: ClassVar[dict[str, list[Any]]] = {"citations": [[], {}, {"enabled": False}]}


class Text(Block, tag="text"):
    harmless: ClassVar = BOOKKEEPING | {"citations", "parsed_output"}  # of an earlier answer

    text: str


class Source(Struct):
    type: Literal["text"]
    data: str
    media_type: Literal["text/plain"] = "text/plain"


class Document(Block, tag="document"):
    source: Source
    title: str | None = None
    context: str | None = None

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, self.source.data]))


class SearchResult(Block, tag="search_result"):
    source: str
    title: str
    content: list[Text]

    @property
    def text(self) -> str:
        return "\n".join([self.title, self.source, text_of(self.content)])


class ToolReference(Block, tag="tool_reference"):
    """What a search for tools has found. The model has been shown them all."""

    text: str = msgspec.field(name="tool_name")


Words = Text | Document | SearchResult | ToolReference


class Thought(Block, tag="thinking"):
    thinking: str
    signature: str | None = None  # not checked: a caller may put any words in a model's mouth


class RedactedThought(Block, tag="redacted_thinking"):
    data: str  # only Anthropic can read it


class ToolUse(Block, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Block, tag="tool_result"):
    tool_use_id: str
    content: str | list[Words] | None = None
    is_error: bool | None = None


class Message(Struct, Fields):
    harmless: ClassVar = BOOKKEEPING | {"output_config"}

    role: Literal["user", "assistant", "system"]
    content: str | list[Words | Thought | RedactedThought | ToolUse | ToolResult] = ""
    clear_at: Literal["next_user_message", "never"] | None = None

    @property
    def blocks(self) -> Sequence[Block]:
        return [Text(self.content)] if isinstance(self.content, str) else self.content


def text_of(content: str | Sequence[Block] | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(block.text for block in content if isinstance(block, Words) and block.text)


def conversation(system: str | list[Text] | None, messages: list[Message]) -> list[Json]:
    """As on /chat/completions. Messages of one role in a row are one turn."""
    _check_roles(messages)
    last_asked = max((i for i, each in enumerate(messages) if each.role == "user"), default=0)
    shown = [
        message
        for index, message in enumerate(messages)
        if message.clear_at != "next_user_message" or index >= last_asked
    ]
    opening = list(itertools.takewhile(lambda message: message.role == "system", shown))
    parts = [system, *(message.content for message in opening)]
    instructions = "\n".join(filter(None, map(text_of, parts)))
    if note := ATTRIBUTION.match(instructions):
        instructions = instructions[note.end() :]
    turns = [{"role": "system", "content": instructions}] if instructions else []
    # A later system message joins the user's turn. Templates refuse one there, or move it to the
    # top, where it would undo the cache of all that follows.
    for is_answer, group in itertools.groupby(
        shown[len(opening) :], lambda message: message.role == "assistant"
    ):
        blocks = [block for message in group for block in message.blocks]
        turns += [_answer(blocks)] if is_answer else _results_and_words(blocks)
    if turns and turns[-1] == {"role": "assistant", "content": ""}:
        turns.pop()
    if all(turn["role"] == "system" for turn in turns):
        raise InvalidInput("messages needs a turn of the user.", param="messages")
    if len(turns) > limits.MAX_MESSAGES:
        cause = f"A call may have {limits.MAX_MESSAGES:,} messages and results of tools together."
        raise InvalidInput(cause, param="messages")
    return check_results(turns, "messages")


def _check_roles(messages: list[Message]) -> None:
    for index, message in enumerate(messages):
        for place, block in enumerate(message.blocks):
            role = "user" if isinstance(block, ToolResult) else "assistant"
            if not isinstance(block, Words) and message.role != role:
                param = f"messages[{index}].content[{place}]"
                raise InvalidInput(f"{param} belongs in a message of the {role}.", param=param)


def _answer(blocks: list[Block]) -> Json:
    thoughts = (block.thinking for block in blocks if isinstance(block, Thought))
    extras = {
        "tool_calls": [
            tool_call(block.id, block.name, msgspec.json.encode(block.input).decode())
            for block in blocks
            if isinstance(block, ToolUse)
        ],
        "reasoning_content": "\n".join(filter(None, thoughts)),
    }
    said: Json = {"role": "assistant", "content": text_of(blocks)}
    return said | {name: value for name, value in extras.items() if value}


def _results_and_words(blocks: list[Block]) -> Iterator[Json]:
    results = [block for block in blocks if isinstance(block, ToolResult)]
    for result in results:
        content = (FAILED_RESULT if result.is_error else "") + text_of(result.content)
        yield {"role": "tool", "content": content, "tool_call_id": result.tool_use_id}
    if (words := text_of(blocks)) or not results:
        yield {"role": "user", "content": words}
