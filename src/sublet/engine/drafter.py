"""Guesses how an answer goes on, from where its last tokens have stood before.

It looks in the request's own tokens and in its function's earlier answers. A guess never changes an
answer: a drafted token is kept only if it is the one that is drawn at its position.
"""

from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np

from sublet import limits
from sublet.allocator.cache.history import END
from sublet.allocator.speculation import Proposal

LONGEST_MATCH = 8  # a longer one says little more
VOTERS = 8  # of the longest matches in a text, the latest
# Until a request shows otherwise, a match of n tokens goes on n times in n + PRIOR_MISSES. That
# belief weighs as much as PRIOR_TRIALS of the request's own guesses.
PRIOR_MISSES, PRIOR_TRIALS = 3, 4

Evidence = tuple[int, bool]  # a match's length, and whether all such matches go on alike


class Drafter:
    def __init__(self, tokens: Sequence[int]) -> None:
        self._text = array("i", tokens)
        self._trials, self._hits = Counter[Evidence](), Counter[Evidence]()
        self._guesses: list[tuple[int, Evidence]] = []

    def __len__(self) -> int:
        return len(self._text)

    def extend(self, tokens: Sequence[int]) -> None:
        """The answer went on so, which also judges the guesses that were never computed."""
        self._text.extend(tokens)
        for token, (guess, evidence) in zip(tokens, self._guesses, strict=False):
            self._trials[evidence] += 1
            if token != guess:
                break
            self._hits[evidence] += 1
        self._guesses = []

    def propose(self, history: "array[int] | None") -> Proposal:
        tail = self._text[-LONGEST_MATCH:]
        found = [_longest_matches(text, tail) for text in (self._text, history) if text]
        length = max(length for length, _ in found)
        sequels = [one for own_length, some in found if own_length == length for one in some]
        proposal, chance, self._guesses = Proposal([], []), 1.0, []
        for at in range(limits.MAX_DRAFT_TOKENS):
            votes = [one[at] for one in sequels if at < len(one) and one[at] != END]
            if not votes:
                break
            token = max(votes, key=votes.count)  # in a tie, the request's own and the latest
            sequels = [one for one in sequels if at < len(one) and one[at] == token]
            evidence = min(length + at, LONGEST_MATCH), len(sequels) == len(votes)
            chance *= self._hit_rate(evidence)
            self._guesses.append((token, evidence))
            proposal.tokens.append(token)
            proposal.chances.append(chance)
        return proposal

    def _hit_rate(self, evidence: Evidence) -> float:
        length, is_unanimous = evidence
        prior = length / (length + PRIOR_MISSES) / (1 if is_unanimous else 2)
        hits = self._hits[evidence] + prior * PRIOR_TRIALS
        return hits / (self._trials[evidence] + PRIOR_TRIALS)


def _longest_matches(text: "array[int]", tail: "array[int]") -> tuple[int, list["array[int]"]]:
    """How much of the tail's end the text has, and what follows it there, the latest first.

    A scan takes microseconds, where an index would take milliseconds and many times the memory.
    """
    tokens = np.frombuffer(text, np.int32)
    ends = np.flatnonzero(tokens[:-1] == tail[-1])
    if not len(ends):
        return 0, []
    length = 1
    while length < len(tail):
        inside = ends[ends >= length]
        longer = inside[tokens[inside - length] == tail[-1 - length]]
        if not len(longer):
            break
        ends, length = longer, length + 1
    latest = ends[::-1][:VOTERS].tolist()
    return length, [text[end + 1 : end + 1 + limits.MAX_DRAFT_TOKENS] for end in latest]
