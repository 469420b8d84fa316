"""The steps in which a format reads an answer. Each waits until more text cannot change it."""

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

from sublet import limits
from sublet.text.layout import Layout

# A "call" piece holds a tool's name, and the "arguments" pieces after it are that call's.
Kind = Literal["reasoning", "text", "call", "arguments"]
Value = TypeVar("Value")
Reading = Generator[None, None, Value]  # yields when it needs more of the answer

MARKS = '"\\{}[]:'
MARK = re.compile(f"[{re.escape(MARKS)}]")
# A step reads one mark or skips one space. A tenant's own token can hold thousands, so tokens
# earn steps, many times what real ones need. With none left, nothing more is looked for.
FIRST_STEPS, STEPS_PER_TOKEN, STEPS_PER_CALL = 1024, 16, 32


class Piece(NamedTuple):
    kind: Kind
    text: str


class Nesting:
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


class Reader:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.text = ""  # not yet read
        self.finish: str | None = None
        self.pieces: list[Piece] = []  # since the last text came
        self.calls = 0
        self.is_thinking = layout.is_thinking
        self._attempts = 0  # at reading a call
        self._steps = FIRST_STEPS  # that are left

    def add(self, text: str, finish: str | None) -> None:
        self.text, self.finish, self.pieces = self.text + text, finish, []
        self._steps += STEPS_PER_TOKEN * (self._steps >= 0)

    def step(self, count: int = 1) -> bool:
        """Whether there were that many left."""
        self._steps -= count
        return self._steps >= 0

    @property
    def may_call(self) -> bool:
        return self._attempts < limits.MAX_ANSWER_CALLS and self._steps >= 0

    @property
    def is_cut(self) -> bool:
        """The tokens ran out just here."""
        return self.finish == "length" and not self.text

    def attempt(self) -> bool:
        """Whether one more call may be read."""
        if may_call := self.may_call:
            self._attempts += 1
            self.step(STEPS_PER_CALL)
        return may_call

    def open(self, name: str) -> None:
        self.calls += 1
        self.emit("call", name)

    def emit(self, kind: Kind | None, text: str) -> None:
        if kind and text:
            self.pieces.append(Piece(kind, text))

    def head(self, names: Mapping[str, str]) -> Reading[str]:
        """Opens a call if one of the heads that `names` has comes next, and gives that."""
        if head := (yield from self.take(list(names))):
            self.open(names[head])
        else:
            self.drop_cut(list(names))
        return head

    def drop_cut(self, options: Sequence[str]) -> None:
        """Drops the start of one of these, if the tokens ran out in it."""
        if self.finish == "length" and _begins(self.text, options):
            self.text = ""

    def scan(
        self, nesting: Nesting, depth: int, stops: str = "", kind: Kind | None = None
    ) -> Reading[str]:
        """Reads JSON, and emits it as it comes if it has a `kind`."""
        parts = []
        while True:
            is_paid = self.step(sum(map(self.text.count, MARKS)))
            count = nesting.scan(self.text, depth, stops) if is_paid else None
            parts.append(self._cut(count or len(self.text)))
            self.emit(kind, parts[-1])
            if count or self.finish:
                return "".join(parts)
            yield

    def until(self, markers: Sequence[str], use: Callable[[str], object]) -> Reading[str]:
        """Hands on the text before the first marker as it comes. Reads that too, and gives it."""
        while True:
            text = self.text
            found = [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]
            safe, marker = min(found, default=(len(text), ""))
            if markers and not marker and not self.finish:
                starts = range(max(0, safe - max(map(len, markers))), safe)
                safe = next((at for at in starts if _begins(text[at:], markers)), safe)
            use(self._cut(safe + len(marker))[:safe])
            if marker or self.finish:
                return marker
            yield

    def copy(self, kind: Kind | None, markers: Sequence[str]) -> Reading[str]:
        """Emits text up to the first marker, which it gives, but not the space before that."""
        spaces: list[str] = []  # held apart, or a long run would be searched again for each token

        def use(text: str) -> None:
            if words := text.rstrip() if markers else text:
                self.emit(kind, "".join(spaces) + words)
                spaces.clear()
            if space := text[len(words) :]:
                spaces.append(space)

        if not (marker := (yield from self.until(markers, use))):
            self.emit(kind, "".join(spaces))
        return marker

    def before(self, stop: re.Pattern[str]) -> Reading[str]:
        """Reads up to the first character that `stop` matches."""
        parts = []
        while not (found := stop.search(self.text)) and not self.finish:
            parts.append(self._cut(len(self.text)))
            yield
        return "".join(parts) + self._cut(found.start() if found else len(self.text))

    def peek(self, options: Sequence[str] = ()) -> Reading[str]:
        """The longest of the options that comes next, if any does."""
        while not self.finish and (not self.text or _begins(self.text, options)):
            yield
        return max(filter(self.text.startswith, options), key=len, default="")

    def take(self, options: Sequence[str]) -> Reading[str]:
        return self._cut(len((yield from self.peek(options))))

    def skip(self, options: Sequence[str] = ()) -> Reading[str]:
        """Reads any run of space and these options."""
        skipped = []
        while self._steps >= 0 and (taken := (yield from self.take([*" \n\r\t", *options]))):
            skipped.append(taken)
            self.step()
        return "".join(skipped)

    def _cut(self, count: int) -> str:
        cut, self.text = self.text[:count], self.text[count:]
        return cut


def _begins(text: str, markers: Sequence[str]) -> bool:
    return any(len(text) < len(marker) and marker.startswith(text) for marker in markers)
