"""A grammar while it is written, in llguidance's Lark syntax: a rule to a line."""

import json
import re

from sublet.text.chat import Json
from sublet.text.layout import Layout

# Forcing would fix one way to cut a key into tokens, and needs the tokenizer to choose it.
PRELUDE = ['%llguidance {"no_forcing": true}', r"ANY: /(?s:.*)/", r"SPACE: /[ \n]{1,2}/"]
# A weak model that is free to write white space can do so until its tokens run out.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: list[str]) -> str:
    return f"({' | '.join(options)})"


class Rules:
    """A marker that is a token can also be spelled out, and the parser takes the two alike."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.lines = list(PRELUDE)
        self.owner = "answer"  # begins the names of new rules, so that an error has a place
        self._names: dict[str, str] = {}

    def declare(self) -> str:
        """The name of a rule that is defined later, as it may hold itself."""
        self.lines.append("")
        return f"{self.owner}_{len(self.lines) - 1}"

    def define(self, name: str, body: str) -> str:
        self.lines[int(name.rpartition("_")[2])] = f"{name}: {body}"
        return name

    def rule(self, body: str) -> str:
        if body not in self._names:
            self._names[body] = self.define(self.declare(), body)
        return self._names[body]

    def terminal(self, body: str) -> str:
        key = f"terminal {body}"
        if key not in self._names:
            self._names[key] = self.define(self.declare().upper(), body)
        return self._names[key]

    def json(self, schema: Json, is_strict: bool) -> str:
        """Unless it is strict, keywords that cannot be enforced are passed over."""
        options = {"x-guidance": JSON_OPTIONS | {"lenient": not is_strict}}
        return self.rule(f"%json {json.dumps(schema | options, ensure_ascii=False)}")

    def literal(self, text: str) -> str:
        tokens = self.layout.tokens
        parts = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
        return " ".join(
            f"(<[{tokens[part]}]> | {quoted(part)})" if part in tokens else quoted(part)
            for part in parts
            if part
        )

    def through(self, terminal: str, marker: str) -> str:
        """Text up to the first `marker`, and that."""
        name = f"through_{len(self.lines)}"
        self.lines.append(f"{name}[lazy]: {terminal} {quoted(marker)}")
        token = self.layout.tokens.get(marker)
        return name if token is None else f"({name} | {terminal}? <[{token}]>)"

    def thought(self) -> str:
        if not (thinking := self.layout.thinking):
            return ""
        rest = f"{self.through('ANY', thinking.closer)} SPACE?"
        return rest if self.layout.is_thinking else f"({self.literal(thinking.head)} {rest})?"
