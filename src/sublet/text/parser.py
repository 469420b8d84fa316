"""Divides an answer into thought, text and tool calls, in the same way however it arrives."""

import re
from collections.abc import Generator, Sequence
from typing import Literal, NamedTuple, TypeVar

import msgspec

from sublet import limits
from sublet.text.tool_formats import ARGUMENTS, CALL_ID, MISTRAL_NAMED, Layout, ToolCallFormat

# A "call" piece holds a tool's name, and the "arguments" pieces after it are that call's.
Kind = Literal["reasoning", "text", "call", "arguments"]
Value = TypeVar("Value")
Reading = Generator[None, None, Value]  # yields when it needs more of the answer

_TYPE = r'\s*"type"\s*:\s*"function"\s*,'
HEAD = re.compile(rf'\{{(?:{_TYPE})?\s*"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:')
FIRST_KEY = re.compile(r'\{\s*"(?:name|type)"\s*:')
HEAD_KEYS = 3
MARKS = '"\\{}[]:'
MARK = re.compile(f"[{re.escape(MARKS)}]")
# A step reads one mark of JSON or skips one space. A tenant's own token can hold thousands, so
# tokens earn steps, many times what real ones need. With none left, nothing more is looked for.
FIRST_STEPS, STEPS_PER_TOKEN, STEPS_PER_CALL = 1024, 16, 32


class Piece(NamedTuple):
    kind: Kind
    text: str


class _Call(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw(b"{}")


class _Nesting:
    """Follows JSON just far enough to know where a value ends."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = self._is_escaped = False

    def scan(self, text: str, depth: int, stops: str = "") -> int | None:
        """How much of the text closes all but `depth` brackets, or ends with one of `stops`."""
        escaped_at = 0 if self._is_escaped else -1
        self._is_escaped = False
        for mark in MARK.finditer(text):
            character = mark[0]
            if mark.start() == escaped_at:
                continue
            if character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                escaped_at = mark.end() if character == "\\" else -1
            else:
                self.depth += (character in "{[") - (character in "}]")
                if self.depth <= depth or character in stops:
                    return mark.end()
        self._is_escaped = escaped_at == len(text)
        return None


class Parser:
    def __init__(self, layout: Layout) -> None:
        self.calls = 0
        self.reasoning_tokens = 0  # if it is fed token by token
        self._is_thinking = layout.is_thinking
        self._layout = layout
        self._text = ""  # not yet read
        self._finish: str | None = None
        self._pieces: list[Piece] = []
        self._attempts = 0  # at reading a call
        self._steps = FIRST_STEPS  # that are left
        self._reading = self._answer()

    def feed(self, text: str, finish: str | None = None) -> list[Piece]:
        """The pieces that became certain. `finish` is the reason, with the last of the text."""
        self._text, self._finish, self._pieces = self._text + text, finish, []
        self._steps += STEPS_PER_TOKEN * (self._steps >= 0)
        was_thinking = self._is_thinking
        next(self._reading, None)
        self.reasoning_tokens += was_thinking or self._is_thinking
        return self._pieces

    def _answer(self) -> Reading[None]:
        thinking, dialect = self._layout.thinking, self._layout.dialect
        space = (yield from self._skip()) if thinking or dialect else ""
        if thinking and ((yield from self._take([thinking.opener])) or self._is_thinking):
            self._is_thinking = True
            yield from self._skip()
            yield from self._copy("reasoning", [thinking.closer])
            self._is_thinking, space = False, ""
            yield from self._skip()
        if dialect and "" in dialect.openers and self._text.startswith("{"):
            yield from self._calls(dialect, "")
        else:
            self._text = space + self._text
        openers = [opener for opener in dialect.openers if opener] if dialect else []
        while opener := (yield from self._copy("text", openers if self._may_call() else [])):
            assert dialect
            yield from self._calls(dialect, opener)

    def _may_call(self) -> bool:
        return self._attempts < limits.MAX_ANSWER_CALLS and self._steps >= 0

    def _calls(self, dialect: ToolCallFormat, opener: str) -> Reading[None]:
        """What turns out to be no call of a known tool is text, unless it was only cut short."""
        unused = opener
        while self._may_call():
            self._attempts += 1
            self._steps -= STEPS_PER_CALL
            unused += yield from self._skip(["[", "]", ",", ";", *dialect.markers])
            if self._text.startswith("{"):
                if source := (yield from self._call(is_announced=bool(opener or self.calls))):
                    unused += source
                    break
            elif dialect != MISTRAL_NAMED or not (yield from self._named_call()):
                break
            unused = ""
        is_cut = self._finish == "length" and not self._text and bool(opener)
        if not is_cut and (not self.calls or "{" in unused):
            self._emit("text", unused)

    def _call(self, is_announced: bool) -> Reading[str]:
        """Reads an object. Gives what it read if that is no call."""
        nesting, source = _Nesting(), ""
        for _ in range(HEAD_KEYS):
            source += yield from self._scan(nesting, 0, ":")
            if not is_announced and not FIRST_KEY.match(source):
                return source
            if nesting.depth <= 0:
                return self._whole_call(source)
            if (head := HEAD.fullmatch(source)) and head[1] in self._layout.tools:
                source += yield from self._skip()
                if not self._text.startswith("{"):
                    break
                self._open(head[1])
                yield from self._scan(nesting, 1, kind="arguments")
                yield from self._skip()
                if self._text.startswith((",", "}")):  # small models forget the last brace
                    yield from self._scan(nesting, 0)
                return ""
        return self._whole_call(source + (yield from self._scan(nesting, 0)))

    def _named_call(self) -> Reading[bool]:
        heads = [name + marker for name in self._layout.tools for marker in (CALL_ID, ARGUMENTS)]
        if not (head := (yield from self._take(heads))):
            if self._finish == "length" and _begins(self._text, heads):
                self._text = ""
            return False
        self._open(head.partition("[")[0])
        if head.endswith(CALL_ID):
            yield from self._copy(None, [ARGUMENTS])
        yield from self._skip()
        if self._text.startswith("{"):
            yield from self._scan(_Nesting(), 0, kind="arguments")
        return True

    def _whole_call(self, source: str) -> str:
        """One with its keys in another order, or with arguments that are left out or quoted."""
        try:
            call = msgspec.json.decode(source, type=_Call)
            arguments = bytes(call.arguments or call.parameters).decode()
            if not arguments.startswith("{"):
                arguments = msgspec.json.decode(arguments, type=str | None) or "{}"
        except (msgspec.DecodeError, RecursionError):
            return source
        if call.name not in self._layout.tools:
            return source
        self._open(call.name)
        self._emit("arguments", arguments)
        return ""

    def _open(self, name: str) -> None:
        self.calls += 1
        self._emit("call", name)

    def _scan(
        self, nesting: _Nesting, depth: int, stops: str = "", kind: Kind | None = None
    ) -> Reading[str]:
        """Reads JSON, and emits it as it comes if it has a `kind`."""
        parts = []
        while True:
            self._steps -= sum(map(self._text.count, MARKS))
            count = nesting.scan(self._text, depth, stops) if self._steps >= 0 else None
            parts.append(self._cut(count or len(self._text)))
            self._emit(kind, parts[-1])
            if count or self._finish:
                return "".join(parts)
            yield

    def _copy(self, kind: Kind | None, markers: Sequence[str]) -> Reading[str]:
        """Emits text up to the first marker, which it gives, but not the space before that."""
        spaces: list[str] = []  # held apart, or a long run would be searched again for each token
        while True:
            text = self._text
            found = [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]
            safe, marker = min(found, default=(len(text), ""))
            may_precede = bool(markers) and not self._finish  # a marker that is yet to come
            if may_precede and not marker:
                starts = range(max(0, safe - max(map(len, markers))), safe)
                safe = next((at for at in starts if _begins(text[at:], markers)), safe)
            text = self._cut(safe + len(marker))[:safe]
            words = text.rstrip() if marker or may_precede else text
            if words or (self._finish and not marker):
                self._emit(kind, "".join(spaces) + words)
                spaces.clear()
            if marker or self._finish:
                return marker
            if space := text[len(words) :]:
                spaces.append(space)
            yield

    def _take(self, options: Sequence[str]) -> Reading[str]:
        """Reads the longest of the options that comes next, if any does."""
        while not self._finish and (not self._text or _begins(self._text, options)):
            yield
        found = (option for option in options if self._text.startswith(option))
        return self._cut(max(map(len, found), default=0))

    def _skip(self, options: Sequence[str] = ()) -> Reading[str]:
        """Reads any run of space and these options."""
        skipped = ""
        while self._steps >= 0 and (taken := (yield from self._take([*" \n\r\t", *options]))):
            skipped += taken
            self._steps -= 1
        return skipped

    def _cut(self, count: int) -> str:
        cut, self._text = self._text[:count], self._text[count:]
        return cut

    def _emit(self, kind: Kind | None, text: str) -> None:
        if kind and text:
            self._pieces.append(Piece(kind, text))


def _begins(text: str, markers: Sequence[str]) -> bool:
    return any(len(text) < len(marker) and marker.startswith(text) for marker in markers)
