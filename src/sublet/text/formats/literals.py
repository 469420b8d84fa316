"""Reads arguments in Python's or Gemma's notation, or JSON's, and emits them as JSON."""

import json
import re
import sys
from collections.abc import Callable
from typing import NamedTuple

from sublet.text.reader import Reader, Reading

RAW_QUOTE = '<|"|>'  # Gemma's, around a string that has no escapes
QUOTES = [RAW_QUOTE, '"', "'", '"""', "'''"]
WORDS = {"True": "true", "False": "false", "None": "null"}
SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
WORD_END = re.compile(r"[,)\]}<]")
KEY_ENDS = {">": re.compile("[>\n]"), ":": re.compile("[:,{}<]"), "=": re.compile("[=,()<]")}
HEX = "0123456789abcdefABCDEF"
ESCAPES = dict(zip("\\'\"/abfnrtv\n", [*"\\'\"/\a\b\f\n\r\t\v", ""], strict=True))
CODE_DIGITS = {"x": 2, "u": 4, "U": 8}


class Bracket(NamedTuple):
    closer: str
    assign: str = ""  # what follows a key, if it holds keys


BRACKETS = {"{": Bracket("}", ":"), "[": Bracket("]"), "(": Bracket(")")}


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def scalar(word: str) -> str | None:
    """The JSON of a number, a truth value or null."""
    word = WORDS.get(word, word)
    return word if SCALAR.fullmatch(word) else None


def read_arguments(reader: Reader, bracket: Bracket, end: str) -> Reading[None]:
    """From a fault to the `end` of the call, they are passed on as written, and so are no JSON."""
    if not (yield from read_nested(reader, bracket)):
        yield from reader.copy("arguments", [end])


def read_nested(reader: Reader, bracket: Bracket) -> Reading[bool]:
    """What follows an opening bracket, to its closer. False at a fault."""
    opened, is_first = [bracket], True
    reader.emit("arguments", "{" if bracket.assign else "[")
    while opened and reader.step():
        closer, assign = opened[-1]
        yield from reader.skip([","])
        if (yield from reader.take([closer])):
            reader.emit("arguments", "}" if opened.pop().assign else "]")
            is_first = False
            continue
        if not reader.text:
            return False
        reader.emit("arguments", "" if is_first else ", ")
        if assign and not (yield from read_key(reader, assign))[1]:
            return False
        yield from reader.skip()
        if is_first := bool(opener := (yield from reader.take(list(BRACKETS)))):
            opened.append(BRACKETS[opener])
            reader.emit("arguments", "{" if opened[-1].assign else "[")
        elif not (yield from read_plain(reader)):
            return False
    return not opened


def read_key(reader: Reader, assign: str) -> Reading[tuple[str, bool]]:
    """A key as JSON writes it between its quotes, and whether `assign` followed."""
    parts: list[str] = []
    if quote := (yield from reader.take(QUOTES)):
        yield from _string(reader, quote, parts.append)
        yield from reader.skip()
    else:
        parts.append(escaped((yield from reader.before(KEY_ENDS[assign])).strip()))
    key, is_assigned = "".join(parts), bool((yield from reader.take([assign])))
    reader.emit("arguments", f'"{key}": ' if is_assigned else f'"{key}')
    return key, is_assigned


def read_plain(reader: Reader) -> Reading[bool]:
    """A value without brackets. Any other word than a scalar is a string that lacks its quotes."""
    if quote := (yield from reader.take(QUOTES)):
        reader.emit("arguments", '"')
        is_whole = yield from _string(reader, quote, lambda text: reader.emit("arguments", text))
        reader.emit("arguments", '"' * is_whole)
        return is_whole
    word = (yield from reader.before(WORD_END)).strip()
    is_whole = bool(word and reader.text)
    reader.emit("arguments", scalar(word) or f'"{escaped(word)}"' if is_whole else word)
    return is_whole


def _string(reader: Reader, quote: str, use: Callable[[str], object]) -> Reading[bool]:
    """Hands on its content as JSON writes that. False if it never ends."""
    markers = [quote] if quote == RAW_QUOTE else [quote, "\\"]
    while reader.step():
        marker = yield from reader.until(markers, lambda text: use(escaped(text)))
        yield from reader.peek() if marker in ("\\", "'") else ()
        if marker == "\\":
            use((yield from _escape(reader)))
        elif marker == "'" and reader.text[:1].isalpha():  # some templates leave apostrophes bare
            use(marker)
        else:
            return bool(marker)
    return False


def _escape(reader: Reader) -> Reading[str]:
    """As in Python, an unknown one keeps its backslash."""
    letter = yield from reader.take([*ESCAPES, *CODE_DIGITS])
    if letter in ESCAPES:
        return escaped(ESCAPES[letter])
    digits, count = "", CODE_DIGITS.get(letter, 0)
    while len(digits) < count and (digit := (yield from reader.take(HEX))):
        digits += digit
    if digits and len(digits) == count and (code := int(digits, 16)) <= sys.maxunicode:
        return json.dumps(chr(code))[1:-1]  # in ASCII, as it may be half of a pair
    return escaped(f"\\{letter}{digits}")
