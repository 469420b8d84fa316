"""How long an answer will be, from one function's earlier answers to prompts of about its size.

Short answers end first, and under overload mostly they are served. So one that outgrows its
estimate counts at once, at its new estimate, or long ones would go unnoticed.
"""

import math
from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

LIKELY, BOUND = 0.8, 0.95  # quantiles
HISTORY = 256
# The answers that count are those to the nearest prompts: this share of all, or at least so many.
NEAREST_SHARE, LEAST_NEAREST = 0.2, 5
# With fewer, a function goes by its tenant's answers, and a tenant by the first guess.
LEAST_KNOWN = 16

SIZE = attrgetter("size")


class Estimate(NamedTuple):
    """Of the whole answer, in tokens."""

    median: int
    likely: int
    bound: int


FIRST_GUESS = Estimate(128, 128, 1024)


@dataclass(eq=False, slots=True)
class Sample:
    size: float  # the logarithm of its prompt's tokens
    tokens: int


class Lengths:
    def __init__(self) -> None:
        self.wider: Lengths | None = None  # learns the same, and answers while this knows little
        self._recent: deque[Sample] = deque()
        self._by_size: list[Sample] = []

    def learn(self, prompt_tokens: int, output_tokens: int) -> Sample:
        """Its tokens may be corrected later."""
        sample = Sample(math.log1p(prompt_tokens), output_tokens)
        for lengths in filter(None, (self, self.wider)):
            lengths._recent.append(sample)
            insort(lengths._by_size, sample, key=SIZE)
            if len(lengths._recent) > HISTORY:
                lengths._by_size.remove(lengths._recent.popleft())
        return sample

    def estimate(self, prompt_tokens: int, generated: int, max_tokens: int) -> Estimate:
        """Only answers longer than what has been generated still say anything about this one."""
        known = self.wider if self.wider and len(self._recent) < LEAST_KNOWN else self
        is_known = len(known._recent) >= LEAST_KNOWN
        nearest = known._nearest(math.log1p(prompt_tokens)) if is_known else []
        lengths = sorted([one.tokens for one in nearest if one.tokens > generated])
        if count := len(lengths):
            median, likely = lengths[count // 2], lengths[int(count * LIKELY)]
            # Too few answers do not reach as far as the quantile, so allow for longer ones.
            rank = math.ceil((count + 1) * BOUND)
            bound = lengths[rank - 1] if rank <= count else 2 * lengths[-1]
        else:
            median = likely = max(0 if nearest else FIRST_GUESS.median, generated * 3 // 2 + 1)
            bound = max(FIRST_GUESS.bound, 2 * generated)
        return Estimate(min(median, max_tokens), min(likely, max_tokens), min(bound, max_tokens))

    def _nearest(self, size: float) -> list[Sample]:
        samples = self._by_size
        count = min(len(samples), max(LEAST_NEAREST, int(NEAREST_SHARE * len(samples))))
        first = bisect_left(
            range(len(samples) - count),
            True,
            key=lambda at: size - samples[at].size < samples[at + count].size - size,
        )
        return samples[first : first + count]
