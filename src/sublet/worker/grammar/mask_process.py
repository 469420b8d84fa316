"""The confined process that keeps one tenant's grammars, and says which tokens each allows next.

Grammars come back to the same few masks, and a mask costs more to send than to compute. So each
gets a key, and comes with it only the first time. A key that comes with another mask is reused.
"""

from typing import Any

from sublet import limits
from sublet.sandbox import confined
from sublet.text.grammar_process import Matcher

KEPT_MASKS = 256

Reply = tuple[int, bytes | None] | str  # a key and its mask if that is new, or why there is none


class Grammars:
    def __init__(self) -> None:
        self._matchers: dict[int, Matcher] = {}  # by the answers' numbers
        self._sent: dict[bytes, int] = {}

    def masks(self, steps: list[Any], ended: list[int]) -> list[Reply]:
        """A step has an answer's number, its new tokens and at first what `Matcher` takes."""
        matchers = self._matchers
        for number in ended:
            matchers.pop(number, None)
        matchers.update((number, Matcher(*setup)) for number, _, setup in steps if setup)
        replies = (matchers[number].advance(tokens) for number, tokens, _ in steps)
        return [self._keyed(bytes(mask)) if mask else str(why) for mask, why in replies]

    def _keyed(self, mask: bytes) -> Reply:
        if mask in self._sent:
            return self._sent[mask], None
        if len(self._sent) == KEPT_MASKS:
            self._sent.clear()
        key = self._sent[mask] = len(self._sent)
        return key, mask


if __name__ == "__main__":
    confined.serve(Grammars().masks, limits.GRAMMAR_MEMORY_BYTES, limits.MASK_CPU_S, 0)
