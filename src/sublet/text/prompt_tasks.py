"""What an `Encoder` asks of its process. They travel as JSON, whose numbers may have any size."""

from enum import StrEnum

from msgspec import Struct

from sublet.text.chat import Chat
from sublet.text.config import TextConfig


class Stage(StrEnum):
    """Those that follow a chat's template."""

    TOKENIZER = "tokenizer"
    SCHEMA = "schema"


class EncodeChat(Struct, frozen=True, tag=True):
    chat: Chat
    text: TextConfig
    max_tokens: int


class EncodeTexts(Struct, frozen=True, tag=True, kw_only=True):
    """The reply ends with the first text that passes a limit: as None, if it is too long itself."""

    texts: list[str]
    max_tokens: int
    max_total_tokens: int
    opened: bool = True  # with what the tokenizer puts before a text, such as a start token
    closed: bool = False  # with what it puts after one. A prompt that has ended has no sequel
    plain: bool = False  # control tokens' spellings are ordinary text


class GetFraming(Struct, frozen=True, tag=True):
    pass
