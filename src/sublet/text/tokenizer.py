"""A stored tokenizer, loaded. Only a confined process may hold one: see prompt_process.py."""

from collections.abc import Iterator
from typing import NamedTuple

import tokenizers
from tokenizers import normalizers

from sublet import limits
from sublet.errors import InvalidInput
from sublet.text.controls import BREAK, Controls

PIECE_CHARS = 1 << 15
# Cutting a text in two costs it far fewer tokens than this, unless the cut is in an added token.
CUT_TOKENS = 64
NO_TOKEN = (1 << 32) - 1


class PairFraming(NamedTuple):
    head: list[int]
    middle: list[int]
    tail: list[int]
    typed_tokens: int | None  # of the middle, that have the type 1. None if the second text has 0


class Tokenizer:
    def __init__(self, definition: bytes, adds_space: bool) -> None:
        tokenizer = self._tokenizer = tokenizers.Tokenizer.from_buffer(definition)
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *own])
        added = tokenizer.get_added_tokens_decoder()
        longest_bytes = max((len(token.content.encode()) for token in added.values()), default=0)
        self._cut_tokens = CUT_TOKENS + longest_bytes
        self.adds_space = adds_space
        self.added = frozenset(added)
        self.controls = Controls(token.content for token in added.values() if token.special)

    def find(self, spelling: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(spelling)
        return token

    def framing(self) -> tuple[list[int], list[int]]:
        """What the tokenizer itself puts before a text, and after it."""
        text = self._tokenizer.encode("", add_special_tokens=False)
        text.pad(1, pad_id=NO_TOKEN)
        tokens = self._tokenizer.post_process(text).ids
        if tokens.count(NO_TOKEN) != 1:
            raise ValueError("its post-processor does not keep a text as it is")
        at = tokens.index(NO_TOKEN)
        return tokens[:at], tokens[at + 1 :]

    def pair_framing(self) -> PairFraming:
        first, second = (self._tokenizer.encode("", add_special_tokens=False) for _ in range(2))
        first.pad(1, pad_id=NO_TOKEN)
        second.pad(1, pad_id=NO_TOKEN - 1)
        pair = self._tokenizer.post_process(first, second)
        tokens, types = pair.ids, pair.type_ids
        if [token for token in tokens if token >= NO_TOKEN - 1] != [NO_TOKEN, NO_TOKEN - 1]:
            raise ValueError("its post-processor does not keep a pair as it is")
        one, two = tokens.index(NO_TOKEN), tokens.index(NO_TOKEN - 1)
        typed_tokens = sum(types[one:two]) if types[two] else None
        return PairFraming(tokens[:one], tokens[one + 1 : two], tokens[two + 1 :], typed_tokens)

    def beginning(self, text: str, max_tokens: int) -> str:
        """As much of it as its first tokens spell."""
        encoding = self._encode(text)
        return text if len(encoding) <= max_tokens else text[: encoding.offsets[max_tokens - 1][1]]

    def encode(self, text: str, max_tokens: int) -> list[int] | None:
        """None for too many tokens. A long text is counted in pieces first, to see that early."""
        if len(text) > max(PIECE_CHARS, 4 * max_tokens):
            count = 0
            for start in range(0, len(text), PIECE_CHARS):
                count += len(self._encode(text[start : start + PIECE_CHARS])) - self._cut_tokens
                if count > max_tokens:
                    return None
        encoding = self._encode(text)
        return encoding.ids if len(encoding) <= max_tokens else None

    def names(self, tokens: list[int]) -> list[str]:
        """As the vocabulary has them. A model's spare rows have none."""
        names = {token: self._tokenizer.id_to_token(token) or "" for token in set(tokens)}
        if sum(len(names[token]) for token in tokens) > limits.MAX_DECODED_CHARS:
            message = f"The tokens' text may have {limits.MAX_DECODED_CHARS:,} characters."
            raise InvalidInput(f"{message} Send fewer at a time.", param="tokens")
        return [names[token] for token in tokens]

    def decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return text

    def tokens_from(self, text: str, start: int) -> Iterator[int]:
        """Those that spell anything but white space in `text[start:]`."""
        encoding = self._encode(text)
        for token, (begin, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if text[max(begin, start) : end].strip():
                yield token

    def _encode(self, text: str) -> tokenizers.Encoding:
        return self._tokenizer.encode(text, add_special_tokens=False)
