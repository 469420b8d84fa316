"""Calls as JSON objects: Granite's, Hermes' and Qwen's, Llama's and Mistral's."""

import re
from dataclasses import dataclass

import msgspec

from sublet.text.chat import Json, Message
from sublet.text.formats import history
from sublet.text.formats.base import Format
from sublet.text.reader import Nesting, Reader, Reading

_TYPE = r'\s*"type"\s*:\s*"function"\s*,'
HEAD = re.compile(rf'\{{(?:{_TYPE})?\s*"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:')
FIRST_KEY = re.compile(r'\{\s*"(?:name|type)"\s*:')
HEAD_KEYS = 3
CALL_ID, ARGUMENTS = "[CALL_ID]", "[ARGS]"


class _Call(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw(b"{}")


@dataclass(frozen=True, kw_only=True)
class JsonCalls(Format):
    head: str = '{"name": "%s", "arguments": '
    tail: str = "}"
    one_call_a_turn: bool = False
    short_ids: bool = False

    def history(self, messages: list[Message], template: str) -> list[Message]:
        if "tool_calls" not in template:  # Granite's would leave earlier calls out
            return [history.calls_as_content(message, self.write) for message in messages]
        if self.one_call_a_turn:
            return list(history.one_call_a_turn(messages))
        return list(map(history.with_short_ids, messages)) if self.short_ids else messages

    def write(self, functions: list[Json]) -> str:
        return self.framed((f["name"], history.to_json(f["arguments"])) for f in functions)

    def read_call(self, reader: Reader, is_announced: bool) -> Reading[str | None]:
        if not reader.text.startswith("{"):
            return ""
        nesting, source = Nesting(), ""
        for _ in range(HEAD_KEYS):
            source += yield from reader.scan(nesting, 0, ":")
            if not is_announced and not FIRST_KEY.match(source):
                return source
            if nesting.depth <= 0:
                return _whole_call(reader, source)
            if (head := HEAD.fullmatch(source)) and head[1] in reader.layout.tools:
                source += yield from reader.skip()
                if not reader.text.startswith("{"):
                    break
                reader.open(head[1])
                yield from reader.scan(nesting, 1, kind="arguments")
                yield from reader.skip()
                if reader.text.startswith((",", "}")):  # small models forget the last brace
                    yield from reader.scan(nesting, 0)
                return None
        return _whole_call(reader, source + (yield from reader.scan(nesting, 0)))


def _whole_call(reader: Reader, source: str) -> str | None:
    """One with its keys in another order, or with arguments that are left out or quoted."""
    try:
        call = msgspec.json.decode(source, type=_Call)
        arguments = bytes(call.arguments or call.parameters).decode()
        if not arguments.startswith("{"):
            arguments = msgspec.json.decode(arguments, type=str | None) or "{}"
    except (msgspec.DecodeError, RecursionError):
        return source
    if call.name not in reader.layout.tools:
        return source
    reader.open(call.name)
    reader.emit("arguments", arguments)
    return None


class NamedCalls(JsonCalls):
    """Since 2025, Mistral's models write a name outside the JSON, and some an id after it."""

    def read_call(self, reader: Reader, is_announced: bool) -> Reading[str | None]:
        if reader.text.startswith("{"):
            return (yield from super().read_call(reader, is_announced))
        names = {name + marker: name for name in reader.layout.tools for marker in self.inner}
        if not (head := (yield from reader.head(names))):
            return ""
        if head.endswith(CALL_ID):
            yield from reader.copy(None, [ARGUMENTS])
        yield from reader.skip()
        if reader.text.startswith("{"):
            yield from reader.scan(Nesting(), 0, kind="arguments")
        return None


GRANITE = JsonCalls(
    name="granite",
    openers=("<|tool_call|>", "<tool_call>"),  # Granite 3.1 often spells it without the bars
    begin="[",
    between=", ",
    end="]",
)
HERMES = JsonCalls(
    name="hermes",
    openers=("<tool_call>",),
    begin="\n",
    between="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
    inner=("</tool_call>",),
)
LLAMA = JsonCalls(
    name="llama",
    openers=("", "<|python_tag|>"),
    between="; ",
    head='{"name": "%s", "parameters": ',
    one_call_a_turn=True,
)
MISTRAL = JsonCalls(
    name="mistral", openers=("[TOOL_CALLS]",), begin="[", between=", ", end="]", short_ids=True
)
MISTRAL_NAMED = NamedCalls(
    name="mistral-named",
    openers=MISTRAL.openers,
    between=MISTRAL.openers[0],
    inner=(CALL_ID, ARGUMENTS),
    head=f"%s{ARGUMENTS}",
    tail="",
    short_ids=True,
)
