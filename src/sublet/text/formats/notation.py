"""The grammar of one tool's arguments where they are not JSON.

A format spells the common cases its own way. Any other value, such as a string with a pattern, is
written as JSON, which every format's reader takes too. So llguidance enforces all that it can.
"""

import json
import re
from typing import Any

from sublet.text.formats import schemas
from sublet.text.formats.base import Unenforceable
from sublet.text.formats.literals import WORDS
from sublet.text.json_schema import Schema
from sublet.text.rules import Rules, either, quoted

ANY_KEY = r"[A-Za-z0-9_$@\u00c0-\ud7ff][A-Za-z0-9_$@\u00c0-\ud7ff. -]*"
NEEDS_QUOTES = re.compile(r"""[,(){}<>:=\n]|^[\s"']|\s$|^$""")  # to be read back as a key
PYTHON_WORDS = {word: python for python, word in WORDS.items()}


def repeats(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"


def is_string(node: Schema) -> bool:
    """Whether it is one string, or any string of some lengths."""
    if node.keys() == {"const"}:
        return isinstance(node["const"], str)
    is_plain = node.get("type") == "string" and node.keys() <= schemas.LENGTHS | {"type"}
    return is_plain and schemas.counts(node, "Length") is not None


class Notation:
    separator = ""  # between two members

    def __init__(self, rules: Rules, root: Schema, is_strict: bool) -> None:
        self.rules, self.root, self._is_strict = rules, root, is_strict

    def member(self, key: str, schema: Any) -> str:
        """From the expression of a key."""
        raise NotImplementedError

    def order(self, keys: list[str]) -> list[str]:
        return keys

    def parameters(self) -> str:
        node = schemas.top(self.root)
        if self._is_strict and (others := sorted(node.keys() - schemas.MEMBERS - {"type"})):
            raise Unenforceable(f"this model's calls take no {others[0]} at the top of a schema")
        return self.members(node)

    def members(self, node: Schema) -> str:
        """Those that are listed, in order. If none are, any that it allows."""
        listed, required = node.get("properties", {}), node.get("required", [])
        if not isinstance(listed, dict) or not isinstance(required, list):
            raise Unenforceable("properties must be an object, and required a list")
        other, needed = node.get("additionalProperties", True), dict.fromkeys(map(str, required))
        listed = listed | {key: other for key in needed if key not in listed}
        rules, separator = self.rules, self.rules.literal(self.separator)
        if not listed and schemas.branches(other, self.root):
            member = rules.rule(self.member(rules.terminal(f"/{ANY_KEY}/"), other))
            return f"({member} ({separator} {member})*)?"
        first = rest = ""  # the members from here on, if none came before and if some did
        for key in reversed(self.order(list(listed))):
            if not schemas.branches(listed[key], self.root):
                if key in needed:
                    raise Unenforceable(f"no value is allowed for {quoted(key)}")
                continue
            spelled = quoted(key) if NEEDS_QUOTES.search(key) else key
            member = rules.rule(self.member(quoted(spelled), listed[key]))
            first = rules.rule(f"{member} {rest}" + ("" if key in needed else f" | {first}"))
            rest = rules.rule(f"({separator} {member}){'' if key in needed else '?'} {rest}")
        return first

    def json(self, node: Schema) -> str:
        if node.keys() == {"const"} and isinstance(node["const"], str | bool | None):
            word = json.dumps(node["const"], ensure_ascii=False)
            python = [PYTHON_WORDS[word]] if word in PYTHON_WORDS else []
            return either([quoted(each) for each in (word, *python)])
        return self.rules.json(schemas.standalone(node, self.root), self._is_strict)

    def raw(self, node: Schema, closer: str, lead: str = "") -> str:
        """A string without escapes, then `lead` and `closer`. `is_raw` holds for `node`."""
        if "const" in node:
            return self.rules.literal(node["const"] + lead + closer)
        least, most = schemas.counts(node, "Length") or (0, None)
        body = f"/(?s:.{repeats(least, most)})/ & ~(ANY {quoted(closer)} ANY)"
        if lead or (token := self.rules.layout.tokens.get(closer)) is None:
            return self.rules.terminal(f"({body}) {quoted(lead + closer)}")
        return f"{self.rules.terminal(body)}{'' if least else '?'} <[{token}]>"


def is_raw(node: Schema, closer: str) -> bool:
    return is_string(node) and closer not in node.get("const", "")
