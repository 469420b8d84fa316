"""How long an answer will be, from one function's earlier answers to prompts of about its size."""

import math
from bisect import bisect_right, insort
from collections import defaultdict, deque
from typing import NamedTuple

QUANTILE = 0.95
HISTORY = 256
LEAST_SAMPLES = 8
ANY_SIZE = -1


class Estimate(NamedTuple):
    """Of the whole answer, in tokens."""

    median: int
    bound: int


FIRST_GUESS = Estimate(128, 1024)


class Lengths:
    def __init__(self) -> None:
        self._recent: defaultdict[int, deque[int]] = defaultdict(deque)
        self._sorted: defaultdict[int, list[int]] = defaultdict(list)

    def learn(self, prompt_tokens: int, output_tokens: int) -> None:
        for size in (prompt_tokens.bit_length(), ANY_SIZE):
            self._recent[size].append(output_tokens)
            insort(self._sorted[size], output_tokens)
            if len(self._recent[size]) > HISTORY:
                self._sorted[size].remove(self._recent[size].popleft())

    def estimate(self, prompt_tokens: int, generated: int, max_tokens: int) -> Estimate:
        """Only answers longer than what has been generated still say anything about this one."""
        median, bound = FIRST_GUESS
        median, bound = max(median, generated + generated // 2), max(bound, 2 * generated)
        for size in (prompt_tokens.bit_length(), ANY_SIZE):
            lengths = self._sorted.get(size, [])
            first = bisect_right(lengths, generated)
            if (count := len(lengths) - first) >= LEAST_SAMPLES:
                median = lengths[first + count // 2]
                # Too few answers do not reach as far as the quantile, so allow for longer ones.
                rank = math.ceil((count + 1) * QUANTILE)
                bound = lengths[first + rank - 1] if rank <= count else 2 * lengths[-1]
                break
        return Estimate(min(median, max_tokens), min(bound, max_tokens))
