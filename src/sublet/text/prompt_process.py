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
from sublet.text.layout import Layout
from sublet.text.prompt_tasks import EncodeChat, EncodeTexts, GetFraming, Stage
from sublet.text.tokenizer import Tokenizer

KEPT_BYTES = 32 * limits.MIB  # the most that an idle fork has grown by
TASKS = msgspec.json.Decoder(EncodeChat | EncodeTexts | GetFraming)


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
        return self._chat(task) if isinstance(task, EncodeChat) else self._texts(task)

    def _chat(self, task: EncodeChat) -> tuple[list[int] | None, Layout]:
        prompt, layout = chat_prompt.render(task.chat, task.text, self._tokenizer)
        self._calls.begin(Stage.TOKENIZER)
        tokens = self._tokenizer.encode(prompt, task.max_tokens)
        if tokens and layout.grammar:
            self._calls.begin(Stage.SCHEMA)
            child.limit_cpu(limits.SCHEMA_CPU_S)
            layout = replace(layout, grammar=grammar.checked(layout.grammar, task.chat))
        return tokens, layout

    def _texts(self, task: EncodeTexts) -> list[list[int] | None]:
        head, tail = self._tokenizer.framing()
        head, tail = head if task.opened else [], tail if task.closed else []
        texts = self._tokenizer.controls.hide(task.texts) if task.plain else task.texts
        encoded: list[list[int] | None] = []
        total_tokens = 0
        for text in texts:
            tokens = self._tokenizer.encode(text, task.max_tokens - len(head) - len(tail))
            if tokens is None:
                return [*encoded, None]
            encoded.append(head + tokens + tail)
            total_tokens += len(head) + len(tokens) + len(tail)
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
