"""From text and chats to tokens, each in one round trip to a confined process."""

import copy
from pathlib import Path
from typing import Any, Self

import msgspec

from sublet.errors import InvalidInput
from sublet.loader.packed import PackedFile
from sublet.sandbox.confined import Confined, Failed
from sublet.sandbox.forks import ForkServer
from sublet.text.chat import Chat, Constraint, schema_failed, template_failed
from sublet.text.config import TextConfig
from sublet.text.detokenizer import TokenizerIndex
from sublet.text.layout import Layout
from sublet.text.prompt_tasks import (
    Decode,
    EncodeChat,
    EncodeInputs,
    EncodeTexts,
    GetFraming,
    Input,
    Stage,
    Task,
    Truncation,
    WriteGrammar,
)

Encoded = tuple[list[int] | None, Layout]  # no tokens if they are too many
Framing = tuple[list[int], list[int]]  # what a tokenizer puts before a text, and after it


class Encoder:
    """Making one checks the file and starts to load the tokenizer, but does not wait for that."""

    def __init__(self, path: Path) -> None:
        self._file = PackedFile.open(path)  # keeps it in the cache, for the child
        index = PackedFile.open(path).verify().index(TokenizerIndex)  # these pages are let go
        place = path, index.definition.offset_bytes, index.definition.length, index.adds_space
        self._loaded = ForkServer("sublet.text.prompt_process", *map(str, place))
        self._process = Confined(self._loaded)
        self.is_warm = False

    @property
    def has_changed(self) -> bool:
        """Whether its file has, which a child that starts again would read unchecked."""
        return self._file.has_changed

    def warm(self) -> None:
        """Start the process now, so that the first text does not wait for that."""
        self.is_warm = True
        self.encode("Hello", 0, framed=True)

    def hand_over(self) -> Self:
        """An encoder with this one's process. This one gets a new fork of the loaded tokenizer."""
        other = copy.copy(self)
        self._process, self.is_warm = Confined(self._loaded), False
        return other

    def encode(
        self, text: str, max_tokens: int, *, framed: bool, plain: bool = False
    ) -> list[int] | None:
        """A prompt, or None for too many tokens. `framed` gives it the tokenizer's start token."""
        bounds: dict[str, Any] = {"max_tokens": max_tokens, "max_total_tokens": max_tokens}
        task = EncodeTexts(texts=[text], opened=framed, plain=plain, **bounds)
        return self.encode_all(task)[0]

    def encode_all(self, task: EncodeTexts) -> list[list[int] | None]:
        encoded: list[list[int] | None] = self._ask(task)
        return encoded

    def encode_inputs(self, task: EncodeInputs) -> list[Input | None]:
        return msgspec.convert(self._ask(task), list[Input | None])

    def encode_chat(
        self,
        chat: Chat,
        text: TextConfig,
        max_tokens: int,
        opened: bool = False,
        truncation: Truncation | None = None,
    ) -> Encoded:
        """Its prompt, and the layout of its answers."""
        tokens, layout = self._ask(EncodeChat(chat, text, max_tokens, opened, truncation))
        return tokens, msgspec.convert(layout, Layout)

    def framing(self) -> Framing:
        head, tail = self._ask(GetFraming())
        return head, tail

    def grammar(self, constraint: Constraint) -> str:
        return str(self._ask(WriteGrammar(constraint)))

    def decode(self, tokens: list[int]) -> str:
        return str(self._ask(Decode(tokens)))

    def names(self, tokens: list[int]) -> list[str]:
        return list(self._ask(Decode(tokens, names=True)))

    def _ask(self, task: Task) -> Any:
        try:
            return self._process.ask(msgspec.json.encode(task))
        except Failed as cause:
            if isinstance(task, WriteGrammar):
                raise task.constraint.failed(str(cause)) from None
            if not isinstance(task, EncodeChat) or cause.stage == Stage.TOKENIZER:
                raise InvalidInput(f"The model's tokenizer failed on this text: {cause}.") from None
            if cause.stage == Stage.SCHEMA:
                raise schema_failed(str(cause), task.chat) from None
            raise template_failed(str(cause)) from None
