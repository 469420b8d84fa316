"""What one call's answers may hold besides plain text."""

from typing import NamedTuple

import msgspec


class Thinking(NamedTuple):
    opener: str
    closer: str
    label: str = ""  # what follows the opener

    @property
    def markers(self) -> list[str]:
        return [self.opener, self.closer]

    @property
    def head(self) -> str:
        return self.opener + self.label


THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>", "<channel|>", "thought"),
)


class Layout(msgspec.Struct, frozen=True, kw_only=True):
    format: str | None = None  # a name in `formats.FORMATS`
    tools: frozenset[str] = frozenset()  # the names that may be called
    # The JSON types of each tool's parameters, where the format does not write them.
    types: dict[str, dict[str, frozenset[str]]] = {}
    thinking: Thinking | None = None
    is_thinking: bool = False  # the prompt has opened a thought
    continues: bool = False  # an answer goes on with a message that the caller began
    tokens: dict[str, int] = {}  # the markers that are single tokens
    grammar: str | None = None
    # How the template ends a turn, where that is none of the model's own end tokens.
    end_tokens: list[int] = []
    stop: list[str] = []


PLAIN = Layout()
