"""Keeps what a caller writes from becoming a control token."""

import bisect
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

# A tokenizer looks for control tokens first and normalises afterwards. So these noncharacters,
# which our normaliser removes, hide a control token's spelling and leave no trace in the tokens.
BREAK = "\ufdd0\ufdef"

REMOVAL = re.compile(r"""replace\(\s*["']([^"'\s]{1,64})["']\s*,\s*(?:""|'')\s*\)""")


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    if isinstance(value, dict):
        return {change(key): _each_text(item, change) for key, item in value.items()}
    return change(value) if isinstance(value, str) else value


def kept_apart(value: Any, template: str) -> Any:
    """A template that deletes a word, as SmolLM3's does "/think", would join what is around it."""
    if not (words := _removed(template)):
        return value
    return _each_text(value, functools.partial(words.sub, BREAK))


@functools.lru_cache(16)
def _removed(template: str) -> re.Pattern[str] | None:
    words = "|".join(map(re.escape, sorted(set(REMOVAL.findall(template)))))
    return re.compile(rf"(?<=\S)(?=(?:{words})\S)") if words else None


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
        return _each_text(value, functools.partial(self._starts.sub, self._broken))

    def found_in(self, text: str) -> set[str]:
        return {found for start in self._starts.finditer(text) if (found := self._at(start))}

    def _broken(self, start: re.Match[str]) -> str:
        return start[0] + BREAK if self._at(start) else start[0]

    def _at(self, start: re.Match[str]) -> str | None:
        text = start.string[start.start() : start.start() + self._longest_chars]
        nearest = self._spellings[bisect.bisect_right(self._spellings, text) - 1]
        return nearest if text.startswith(nearest) else None
