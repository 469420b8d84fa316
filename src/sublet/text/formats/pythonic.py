"""Calls as Python writes them: LFM2's, and OLMo 3's.

<|tool_call_start|>[weather(city='Nice', days=[1, 2]), clock()]<|tool_call_end|>
"""

import json
from typing import Any

from sublet.text.chat import Json, Message
from sublet.text.formats import literals, schemas
from sublet.text.formats.base import Format
from sublet.text.formats.history import calls_as_content
from sublet.text.formats.notation import Notation, is_string, repeats
from sublet.text.json_schema import Schema
from sublet.text.reader import Reader, Reading
from sublet.text.rules import Rules, either, quoted

ARGUMENTS = literals.Bracket(")", "=")
CHARACTER = r"([^'\\\x00-\x1f]|\\[\\'nrt])"  # between single quotes


class Pythonic(Format):
    def history(self, messages: list[Message], template: str) -> list[Message]:
        messages = super().history(messages, template)
        if "tool_calls" in template:
            return messages
        return [calls_as_content(message, self._write) for message in messages]

    def _write(self, functions: list[Json]) -> str:
        def written(key: str, value: Any) -> str:
            is_word = isinstance(value, bool | None)
            return f"{key}={value if is_word else json.dumps(value, ensure_ascii=False)}"

        return self.framed(
            (f["name"], ", ".join(written(*each) for each in f["arguments"].items()))
            for f in functions
        )

    @property
    def fillers(self) -> list[str]:
        """Not the closer: after that, a function's name is only a word."""
        return ["[", "]", ",", *self.openers]

    def read_call(self, reader: Reader, is_announced: bool) -> Reading[str | None]:
        if (yield from reader.peek(self.inner)):
            if reader.calls:
                yield from reader.take(self.inner)
                yield from reader.skip()
            return ""
        if not (yield from reader.head({self.head % n: n for n in reader.layout.tools})):
            return ""
        yield from literals.read_arguments(reader, ARGUMENTS, self.inner[0])
        return None

    def arguments(self, rules: Rules, schema: Json, is_strict: bool) -> str:
        return _Notation(rules, schema, is_strict).parameters()


class _Notation(Notation):
    separator = ", "

    def member(self, key: str, schema: Any) -> str:
        nodes = schemas.branches(schema, self.root)
        values = [*map(self.json, nodes), *map(self._single_quoted, filter(is_string, nodes))]
        return f'{key} "=" {either(values)}'

    def _single_quoted(self, node: Schema) -> str:
        if "const" in node:
            content = literals.escaped(node["const"]).replace("'", "\\'")
            return quoted(f"'{content}'")
        least, most = schemas.counts(node, "Length") or (0, None)
        return self.rules.terminal(f"/'{CHARACTER}{repeats(least, most)}'/")


LFM = Pythonic(
    name="lfm",
    openers=("<|tool_call_start|>",),
    begin="[",
    between=", ",
    end="]<|tool_call_end|>",
    head="%s(",
    tail=")",
    inner=("<|tool_call_end|>",),
    prompt_markers=tuple(
        f"<|tool_{what}_{side}|>" for what in ("list", "response") for side in ("start", "end")
    ),
)
OLMO = Pythonic(
    name="olmo",
    openers=("<function_calls>",),
    between="\n",
    end="</function_calls>",
    head="%s(",
    tail=")",
    inner=("</function_calls>",),
    prompt_markers=("<functions>", "</functions>"),
)
