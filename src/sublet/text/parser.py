"""Divides an answer into thought, text and tool calls, in the same way however it arrives."""

from sublet.text.formats import FORMATS, NO_CALLS
from sublet.text.layout import Layout
from sublet.text.reader import Piece, Reader


class Parser:
    def __init__(self, layout: Layout) -> None:
        self.reasoning_tokens = 0  # if it is fed token by token
        self._reader = Reader(layout)
        self._reading = (FORMATS[layout.format] if layout.format else NO_CALLS).read(self._reader)

    @property
    def calls(self) -> int:
        return self._reader.calls

    def feed(self, text: str, finish: str | None = None) -> list[Piece]:
        """The pieces that became certain. `finish` is the reason, with the last of the text."""
        reader = self._reader
        reader.add(text, finish)
        was_thinking = reader.is_thinking
        next(self._reading, None)
        self.reasoning_tokens += was_thinking or reader.is_thinking
        return reader.pieces
