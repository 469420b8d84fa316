"""Compiles grammars, only ever in a confined process: a gateway's checks them, and a worker's has
`Matcher` say which tokens they allow.

llguidance counts fuel, but not for all that a schema can make it do. And indexing a vocabulary
keeps Python's lock for a tenth of a second or more.
"""

import copy
import functools
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from sublet.sandbox.child import MAX_CAUSE_CHARS
from sublet.text.json_schema import Schema, rewritten

LIMITS = LLParserLimits(verbose_errors=False)
KEPT_VOCABULARIES, KEPT_GRAMMARS = 4, 32
MAX_WORD_BYTES = 1000  # llguidance panics at a longer token, so no grammar allows one
# llguidance enforces these with some values, or beside some others, and refuses the rest.
FRAGILE = {"patternProperties", "minProperties", "maxProperties", "multipleOf"}
FRAGILE |= {"exclusiveMinimum", "exclusiveMaximum"}

ERROR = re.compile(
    r"(?:(?:at )?(\d+)\(\d+\): )?(?:failed to compile JSON schema: )?(.*?)(?:\n +\d+ \||$)", re.S
)
LENIENT_RULE = re.compile(r"(tool_\d+_\d+): %json (\{.*\"lenient\": true\}\})")

Place = tuple[int, int]  # an array's offset in the file and its size, in bytes


class _Words:
    """A packed vocabulary, read without NumPy, which would double the time to start."""

    bos_token_id = None

    def __init__(self, path: str, *places: Place) -> None:
        with Path(path).open("rb") as file:
            spellings, ends, controls = (os.pread(file.fileno(), size, at) for at, size in places)
        bounds = itertools.pairwise(memoryview(ends).cast("I"))
        # A model may have several end tokens, so llguidance is given one that no model has.
        words = (spellings[a:b] if b - a <= MAX_WORD_BYTES else b"" for a, b in bounds)
        self.tokens = [*words, b"<end>"]
        self.eos_token_id = len(controls)
        self.special_token_ids = [token for token, flag in enumerate(controls + b"\1") if flag]

    def __call__(self, text: bytes) -> list[int]:
        """Our grammars force no tokens, so they never have a text encoded."""
        return []


@functools.lru_cache(KEPT_VOCABULARIES)
def _tokenizer(path: str, *places: Place) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Words(path, *places)))


@functools.lru_cache(KEPT_GRAMMARS)
def _compiled(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)


class Matcher:
    def __init__(self, grammar: str, end_tokens: list[int], path: str, *places: Place) -> None:
        tokenizer = _tokenizer(path, *map(tuple, places))
        self._matcher = _compiled(tokenizer, grammar).deep_copy()
        self._end_tokens, self._own_end = end_tokens, tokenizer.eos_token

    def advance(self, tokens: list[int]) -> tuple[bytearray | None, str | None]:
        """A bit for each token that may follow these, or else the reason why none can."""
        matcher = self._matcher
        matcher.consume_tokens(tokens)
        mask = bytearray(matcher.compute_bitmask())
        if matcher.is_error():
            return None, matcher.get_error().partition("\n")[0][:MAX_CAUSE_CHARS]
        mask = mask.ljust(max(self._end_tokens) // 8 + 1, b"\0")
        may_end = matcher.is_accepting()
        for token in (self._own_end, *self._end_tokens):
            mask[token // 8] &= ~(1 << token % 8)
        for token in self._end_tokens if may_end else ():
            mask[token // 8] |= 1 << token % 8
        any_allowed = mask != bytes(len(mask))
        return (mask, None) if any_allowed else (None, "no token of the model can follow")

    def along(self, draft: list[int], mask: bytearray | None) -> Iterator[bytearray]:
        """The present mask, then the one after each drafted token, as far as they are allowed."""
        # On a copy, since llguidance rolls back neither an error nor a token named by its number.
        ahead = copy.copy(self)
        if draft:
            ahead._matcher = self._matcher.deep_copy()
        tokens = iter(draft)
        while mask:
            yield mask
            token = next(tokens, None)
            if token is None or token // 8 >= len(mask) or not mask[token // 8] >> token % 8 & 1:
                return
            mask, _ = ahead.advance([token])


def check(grammar: str) -> tuple[str | None, str]:
    """The grammar to use if it had to be relaxed, and what is still wrong with it."""
    if not error_of(grammar):
        return None, ""
    relaxed = "\n".join(map(_relaxed, grammar.split("\n")))
    return relaxed, error_of(relaxed)


def _relaxed(rule: str) -> str:
    """llguidance passes over a lenient schema's unknown keywords, but not over known ones."""
    if not (found := LENIENT_RULE.fullmatch(rule)):
        return rule
    name, schema = found[1], json.loads(found[2])
    for relax in (_without_bad_pattern, _without_fragile_keywords):
        if _compiles(schema):
            break
        schema = rewritten(schema, relax)
    return f"{name}: %json {json.dumps(schema, ensure_ascii=False)}"


def _without_bad_pattern(node: Schema) -> Schema:
    if "pattern" in node and not _compiles({"type": "string", "pattern": node["pattern"]}):
        del node["pattern"]
    return node


def _without_fragile_keywords(node: Schema) -> Schema:
    dropped = FRAGILE | ({"additionalProperties"} if "patternProperties" in node else set())
    return {keyword: value for keyword, value in node.items() if keyword not in dropped}


def _compiles(schema: Schema) -> bool:
    return not error_of(f"start: %json {json.dumps(schema)}")


def error_of(grammar: str) -> str:
    is_bad, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    return messages[0] if is_bad else ""


def cause_in(error: str) -> str:
    """Without its place, and the lines of the grammar that it quotes."""
    found = ERROR.match(error)
    return " ".join((found[2] if found else error).split())[:300].removesuffix(".")
