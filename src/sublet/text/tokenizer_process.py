"""The confined process that holds one tokenizer.

Loading a tokenizer keeps Python's lock for a tenth of a second or more, which would stall every
stream of a gateway. And a tenant's tokenizer can take any time and memory over a short text.
"""

import contextlib
import ctypes
import sys
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer, normalizers

from sublet import limits
from sublet.sandbox import confined

PIECE_CHARS = 1 << 15
# Cutting a text in two costs it far fewer tokens than this.
CUT_TOKENS = 64


def load(path: str, offset_bytes: str, size_bytes: str, removed: str) -> Tokenizer:
    with Path(path).open("rb") as file:
        file.seek(int(offset_bytes))
        tokenizer = Tokenizer.from_buffer(file.read(int(size_bytes)))
    own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(removed, ""), *own])
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)  # parsing leaves a quarter of the heap free
    return tokenizer


def encode(tokenizer: Tokenizer, text: str, framed: bool, max_tokens: int) -> list[int] | None:
    """None for too many tokens. A long text is counted in pieces first, to find that out early."""
    if len(text) > max(PIECE_CHARS, 4 * max_tokens):
        count = 0
        for start in range(0, len(text), PIECE_CHARS):
            count += len(tokenizer.encode(text[start : start + PIECE_CHARS])) - CUT_TOKENS
            if count > max_tokens:
                return None
    encoding = tokenizer.encode(text, add_special_tokens=framed)
    return encoding.ids if len(encoding) <= max_tokens else None


def encode_all(
    tokenizer: Tokenizer, texts: list[str], framed: bool, max_tokens: int
) -> list[list[int] | None]:
    return [encode(tokenizer, text, framed, max_tokens) for text in texts]


if __name__ == "__main__":
    seconds = limits.TOKENIZER_CPU_S, limits.TOKENIZER_CPU_S_PER_MIB
    confined.serve(
        partial(encode_all, load(*sys.argv[1:])), limits.TOKENIZER_MEMORY_BYTES, *seconds
    )
