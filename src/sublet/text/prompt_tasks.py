"""What an `Encoder` asks of its process. They travel as JSON, whose numbers may have any size."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct

from sublet.text.chat import Chat, Constraint, Message
from sublet.text.config import TextConfig


class Stage(StrEnum):
    """Those that follow a chat's template."""

    TOKENIZER = "tokenizer"
    SCHEMA = "schema"


class Truncation(Struct, frozen=True):
    tokens: int  # that are kept, with any that the tokenizer puts around a text
    side: Literal["left", "right"]  # from which the others are dropped

    def cut(self, tokens: list[int], framing_tokens: int = 0) -> list[int]:
        kept = min(len(tokens), max(0, self.tokens - framing_tokens))
        return tokens[:kept] if self.side == "right" else tokens[len(tokens) - kept :]


class EncodeChat(Struct, frozen=True, tag=True):
    chat: Chat
    text: TextConfig
    max_tokens: int
    opened: bool = False  # as below: most templates write their own start token
    truncation: Truncation | None = None


class EncodeTexts(Struct, frozen=True, tag=True, kw_only=True):
    """The reply ends with the first text that passes a limit: as None, if it is too long itself."""

    texts: list[str]
    max_tokens: int
    max_total_tokens: int
    opened: bool = True  # with what the tokenizer puts before a text, such as a start token
    plain: bool = False  # control tokens' spellings are ordinary text
    truncation: Truncation | None = None


class EncodeInputs(Struct, frozen=True, tag=True, kw_only=True):
    """For a model that has a task. The reply ends early, as that of `EncodeTexts` does."""

    text: TextConfig
    texts: list[str] = []
    queries: list[str] = []  # what comes first in a pair: one for all the texts, or one for each
    messages: list[Message] = []  # in place of those
    prompt: str = ""
    max_tokens: int
    max_total_tokens: int
    truncation: Truncation | None = None
    max_query_tokens: int | None = None  # these two cut their texts before all else
    max_text_tokens: int | None = None


class Input(Struct, array_like=True):
    """A text, a pair or a conversation as tokens."""

    tokens: list[int]
    typed_from: int | None = None  # where those of the type 1 begin
    prompt_tokens: int = 0  # that come before the text's own


class GetFraming(Struct, frozen=True, tag=True):
    pass


class WriteGrammar(Struct, frozen=True, tag=True):
    """For an answer that continues a text."""

    constraint: Constraint


class Decode(Struct, frozen=True, tag=True):
    tokens: list[int]
    names: bool = False  # each one's name in the vocabulary, rather than their text


Task = EncodeChat | EncodeTexts | EncodeInputs | GetFraming | WriteGrammar | Decode
