"""Gemma 4's calls. Keys are bare, and a string stands unescaped between two tokens.

<|tool_call>call:weather{city:<|"|>Nice<|"|>,days:[1,2]}<tool_call|>
"""

import json
from typing import Any

from sublet.text.chat import Json, Message
from sublet.text.formats import literals, schemas
from sublet.text.formats.base import Format
from sublet.text.formats.literals import RAW_QUOTE
from sublet.text.formats.notation import Notation, is_raw, repeats
from sublet.text.json_schema import Schema
from sublet.text.reader import Reader, Reading
from sublet.text.rules import Rules, either

OPENER, CLOSER, RESULT = "<|tool_call>", "<tool_call|>", "<|tool_response>"


class Gemma(Format):
    def history(self, messages: list[Message], template: str) -> list[Message]:
        """The first templates know a result only as a part of the turn that called for it."""
        turns: list[Message] = []
        for message in super().history(messages, template):
            if message["role"] == "tool" and "tool_call_id" not in template and turns:
                result = {"name": message.get("name"), "response": message["content"]}
                turns[-1].setdefault("tool_responses", []).append(result)
            else:
                turns.append(dict(message))
        return turns

    def read_call(self, reader: Reader, is_announced: bool) -> Reading[str | None]:
        if not (yield from reader.head({self.head % n + "{": n for n in reader.layout.tools})):
            return ""
        yield from literals.read_arguments(reader, literals.BRACKETS["{"], CLOSER)
        return None

    def arguments(self, rules: Rules, schema: Json, is_strict: bool) -> str:
        return _Notation(rules, schema, is_strict).value(schemas.top(schema) | {"type": "object"})


class _Notation(Notation):
    separator = ","

    def __init__(self, rules: Rules, root: Schema, is_strict: bool) -> None:
        super().__init__(rules, root, is_strict)
        self._values: dict[str, str] = {}

    def order(self, keys: list[str]) -> list[str]:
        """The template shows them so, and the model has learnt to write them so."""
        return sorted(keys, key=str.lower)

    def member(self, key: str, schema: Any) -> str:
        return f'{key} ":" {self.value(schema)}'

    def value(self, schema: Any) -> str:
        if (source := json.dumps(schema)) not in self._values:
            name = self._values[source] = self.rules.declare()
            options = list(map(self._branch, schemas.branches(schema, self.root)))
            self.rules.define(name, either(options))
        return self._values[source]

    def _branch(self, node: Schema) -> str:
        type, keywords = node.get("type"), node.keys() - {"type"}
        if is_raw(node, RAW_QUOTE):
            return f"{self.rules.literal(RAW_QUOTE)} {self.raw(node, RAW_QUOTE)}"
        if type == "object" and keywords <= schemas.MEMBERS:
            return f'"{{" {self.members(node)} "}}"'
        items, counts = node.get("items", True), schemas.counts(node, "Items")
        is_list = type == "array" and keywords <= schemas.ITEMS and not isinstance(items, list)
        if is_list and counts and counts[1] != 0 and schemas.branches(items, self.root):
            item, (least, most) = self.value(items), counts
            more = f'("," {item}){repeats(max(0, least - 1), most and most - 1)}'
            return f'"[" ({item} {"" if most == 1 else more}){"" if least else "?"} "]"'
        return self.json(node)


GEMMA = Gemma(
    name="gemma",
    openers=(OPENER,),
    between=CLOSER + OPENER,
    end=CLOSER,
    head="call:%s",
    inner=(CLOSER, RAW_QUOTE),
    prompt_markers=("<|tool>", "<tool|>", RESULT, "<tool_response|>"),
    end_markers=(RESULT,),
)
