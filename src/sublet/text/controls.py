"""Keeps what a caller writes from becoming a control token."""

import bisect
import re
from collections.abc import Iterable
from typing import Any

# A tokenizer looks for control tokens first and normalises afterwards. So these noncharacters,
# which our normaliser removes, hide a control token's spelling and leave no trace in the tokens.
BREAK = "\ufdd0\ufdef"


class Controls:
    """One pass over a text, however many spellings there are and whatever they hold."""

    def __init__(self, spellings: Iterable[str]) -> None:
        # None starts with another, so only the one that sorts just before a text can start it.
        self._spellings: list[str] = []
        for spelling in sorted(each for each in spellings if len(each) > 1):
            if not self._spellings or not spelling.startswith(self._spellings[-1]):
                self._spellings.append(spelling)
        self._longest_chars = max(map(len, self._spellings), default=0)
        first, second = (re.escape("".join({s[at] for s in self._spellings})) for at in (0, 1))
        self._starts = re.compile(f"[{first}](?=[{second}])" if first else "(?!)")

    def hide(self, value: Any) -> Any:
        """JSON data whose strings spell none of them."""
        if isinstance(value, list):
            return [self.hide(item) for item in value]
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return self._starts.sub(self._broken, value) if isinstance(value, str) else value

    def found_in(self, text: str) -> set[str]:
        return {found for start in self._starts.finditer(text) if (found := self._at(start))}

    def _broken(self, start: re.Match[str]) -> str:
        return start[0] + BREAK if self._at(start) else start[0]

    def _at(self, start: re.Match[str]) -> str | None:
        text = start.string[start.start() : start.start() + self._longest_chars]
        nearest = self._spellings[bisect.bisect_right(self._spellings, text) - 1]
        return nearest if text.startswith(nearest) else None
