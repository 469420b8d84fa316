"""The process that loads one tokenizer, and its forks, which make one tenant's prompts tokens.

Loading a tokenizer keeps Python's lock for a tenth of a second or more, which would stall every
stream of a gateway. And a template, a tokenizer or a schema can take any time and memory over a
short text. The forks share the loaded tokenizer's pages and nothing else.
"""

import ctypes
import gc
import sys
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from tokenizers import pre_tokenizers

from sublet import limits
from sublet.sandbox import child, confined, forks
from sublet.sandbox.child import Channel
from sublet.text import chat_prompt, grammar, templates
from sublet.text.chat import Chat
from sublet.text.inputs import InputEncoder
from sublet.text.layout import PLAIN, Layout
from sublet.text.prompt_tasks import (
    Decode,
    EncodeChat,
    EncodeInputs,
    EncodeTexts,
    GetFraming,
    Stage,
    Task,
    Truncation,
    WriteGrammar,
)
from sublet.text.tokenizer import Tokenizer

KEPT_BYTES = 32 * limits.MIB  # the most that an idle fork has grown by
TASKS = msgspec.json.Decoder(Task)


class TenantProcess:
    def __init__(self, tokenizer: Tokenizer, channel: Channel) -> None:
        self._tokenizer, self._calls = tokenizer, confined.Calls(channel)

    def serve(self) -> None:
        cpu_s = limits.TOKENIZER_CPU_S + limits.TEMPLATE_CPU_S
        cpu_s_per_mib = limits.TOKENIZER_CPU_S_PER_MIB + limits.TEMPLATE_CPU_S_PER_MIB
        self._calls.serve(self._answer, cpu_s, cpu_s_per_mib, KEPT_BYTES)

    def _answer(self, data: bytes) -> Any:
        task = TASKS.decode(data)
        if isinstance(task, GetFraming):
            return self._tokenizer.framing()
        if isinstance(task, EncodeInputs):
            return InputEncoder(self._tokenizer, task).encode()
        if isinstance(task, Decode):
            names = self._tokenizer.names(task.tokens)  # which refuses too long a text
            return names if task.names else self._tokenizer.decode(task.tokens)
        if isinstance(task, WriteGrammar):
            self._begin_grammar()
            chat = Chat([], constraint=task.constraint)
            return grammar.checked(grammar.grammar_of(chat, PLAIN, adds_space=False), chat)
        return self._chat(task) if isinstance(task, EncodeChat) else self._texts(task)

    def _chat(self, task: EncodeChat) -> tuple[list[int] | None, Layout]:
        prompt, layout = chat_prompt.render(task.chat, task.text, self._tokenizer)
        self._calls.begin(Stage.TOKENIZER)
        head = self._tokenizer.framing()[0] if task.opened else []
        tokens = self._encode(prompt, head, task.max_tokens, task.truncation)
        if tokens and task.chat.is_constrained:
            self._begin_grammar()
            adds_space = self._tokenizer.adds_space and not layout.continues
            written = grammar.checked(grammar.grammar_of(task.chat, layout, adds_space), task.chat)
            # A grammar ends its answers itself, and their strings may hold anything.
            layout = replace(layout, grammar=written, stop=[])
        return tokens, layout

    def _begin_grammar(self) -> None:
        self._calls.begin(Stage.SCHEMA)
        child.limit_cpu(limits.SCHEMA_CPU_S)

    def _encode(
        self, text: str, head: list[int], most: int, truncation: Truncation | None
    ) -> list[int] | None:
        added = len(head)
        read = max(most, limits.MAX_PROMPT_TOKENS) if truncation else most
        if (tokens := self._tokenizer.encode(text, read - added)) is None:
            return None
        tokens = truncation.cut(tokens, added) if truncation else tokens
        return head + tokens if added + len(tokens) <= most else None

    def _texts(self, task: EncodeTexts) -> list[list[int] | None]:
        # Never what goes after a text: a prompt that has ended has no sequel.
        head = self._tokenizer.framing()[0] if task.opened else []
        texts = self._tokenizer.controls.hide(task.texts) if task.plain else task.texts
        encoded: list[list[int] | None] = []
        total_tokens = 0
        for text in texts:
            tokens = self._encode(text, head, task.max_tokens, task.truncation)
            if tokens is None:
                return [*encoded, None]
            encoded.append(tokens)
            total_tokens += len(tokens)
            if total_tokens > task.max_total_tokens:
                break
        return encoded


def _load(path: str, offset_bytes: str, size_bytes: str, adds_space: str) -> Tokenizer:
    with Path(path).open("rb") as file:
        file.seek(int(offset_bytes))
        return Tokenizer(file.read(int(size_bytes)), adds_space == str(True))


def _warm_up() -> None:
    """What the libraries set up on first use, so that no fork has to."""
    pre_tokenizers.ByteLevel().pre_tokenize_str("a")
    templates.render("{{ messages }}", [], {})


if __name__ == "__main__":
    confined.limit_memory(limits.TOKENIZER_MEMORY_BYTES)
    loaded = _load(*sys.argv[1:])
    _warm_up()
    ctypes.CDLL(None).malloc_trim(0)  # parsing leaves a quarter of the heap free
    gc.freeze()  # or each fork's collector would write to, and so copy, every page of objects
    forks.serve(lambda channel, _: TenantProcess(loaded, channel).serve())
