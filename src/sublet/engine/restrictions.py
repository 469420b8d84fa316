"""A caller's allowed tokens, bad words and least length, as masks for the sampler.

A mask follows from the answer so far alone, so a draft, a preemption or a move needs no state.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from sublet.engine.sampler import SamplingMetadata
from sublet.protocol.sampling import Restrictions


class TokenFilter:
    def __init__(self, restrictions: Restrictions, end_tokens: list[int]) -> None:
        self._min_tokens, self._end_tokens = restrictions.min_tokens, end_tokens
        self._only_delays = restrictions.allowed is None and not restrictions.bad_tokens
        self._banned, size = restrictions.bad_tokens, restrictions.vocab_size
        allowed = restrictions.allowed or ((1 << size) - 1).to_bytes(size // 8 + 1, "little")
        self._mask = _without(allowed, self._banned.get((), []))
        self._lengths = set(map(len, self._banned)) - {0}

    def apply(
        self, draw: SamplingMetadata, answer: list[int], drafted: Sequence[int]
    ) -> SamplingMetadata:
        is_short = len(answer) + len(drafted) < self._min_tokens
        if self._only_delays and not is_short:
            return draw
        tail = (*answer[-max(self._lengths, default=1) :], *drafted)
        banned = [token for n in self._lengths for token in self._banned.get(tail[-n:], ())]
        shunned = self._end_tokens if is_short else []
        return replace(draw, mask=_without(self._mask, banned), shunned=shunned)


def narrowed(draw: SamplingMetadata, of_grammar: bytes | None) -> SamplingMetadata | None:
    """With the mask that a back end applies. None if that would leave no token."""
    if (mask := draw.mask) is None:
        return draw if of_grammar is None else replace(draw, mask=of_grammar)
    if of_grammar is not None:
        both = int.from_bytes(mask, "little") & int.from_bytes(of_grammar, "little")
        mask = both.to_bytes(len(mask), "little")
    for choice in (_without(mask, draw.shunned), mask):
        if choice != bytes(len(choice)):
            return replace(draw, mask=choice)
    return None


def _without(mask: bytes, tokens: Iterable[int]) -> bytes:
    bits = bytearray(mask)
    for token in tokens:
        if token // 8 < len(bits):
            bits[token // 8] &= ~(1 << token % 8)
    return bytes(bits)
