"""The confined process that keeps one tenant's grammars, and says which tokens each allows next.

Grammars come back to the same few masks, and a mask costs more to send than to compute. So each
gets a key, and comes with it only the first time. A key that comes with another mask is reused.
"""

from typing import Any

from sublet import limits
from sublet.sandbox import confined
from sublet.text.grammar_process import Matcher

KEPT_MASKS = 256

Keyed = tuple[int, bytes | None]  # a key, and its mask if that is new
Reply = list[Keyed] | str  # for the next token and on along a draft, or why there is no mask


class Grammars:
    """A call's choices share a grammar, and each gets a matcher of its own with its first token."""

    def __init__(self) -> None:
        self._setups: dict[int, list[Any]] = {}  # what `Matcher` takes, by the grammars' numbers
        self._matchers: dict[int, Matcher] = {}  # by the answers' numbers
        self._sent: dict[bytes, int] = {}

    def masks(self, setups: list[Any], steps: list[Any], ended: list[int]) -> list[Reply]:
        """A step has an answer's number, its grammar's, its new tokens, and those drafted."""
        for number in ended:
            self._setups.pop(number, None)
            self._matchers.pop(number, None)
        self._setups.update(setups)
        firsts: dict[int, tuple[bytearray | None, str | None]] = {}
        replies: list[Reply] = []
        for answer, grammar, tokens, draft in steps:
            if tokens:
                if answer not in self._matchers:
                    self._matchers[answer] = Matcher(*self._setups[grammar])
                mask, why = self._matchers[answer].advance(tokens)
                masks = list(self._matchers[answer].along(draft, mask))
            else:
                if grammar not in firsts:
                    firsts[grammar] = Matcher(*self._setups[grammar]).advance([])
                mask, why = firsts[grammar]
                masks = [mask] if mask else []
            replies.append([self._keyed(bytes(one)) for one in masks] or str(why))
        return replies

    def _keyed(self, mask: bytes) -> Keyed:
        if mask in self._sent:
            return self._sent[mask], None
        if len(self._sent) == KEPT_MASKS:
            self._sent.clear()
        key = self._sent[mask] = len(self._sent)
        return key, mask


if __name__ == "__main__":
    confined.serve(Grammars().masks, limits.GRAMMAR_MEMORY_BYTES, limits.MASK_CPU_S, 0)
