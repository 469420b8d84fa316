"""From tokens to text, by a table in the tokenizer's artifact, so no tokenizer has to be loaded."""

import bisect
import codecs
from collections.abc import Callable
from itertools import compress

import msgspec

from sublet.loader.packed import ArrayRef, PackedFile

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TokenizerIndex(msgspec.Struct, frozen=True, kw_only=True):
    definition: ArrayRef  # tokenizer.json
    spellings: ArrayRef  # every token's bytes, end to end
    bounds: ArrayRef  # where each token starts in those, and where the last one ends
    controls: ArrayRef  # 1 for each control token
    adds_space: bool  # encoding puts a space before a text, so decoding takes one away


class Vocabulary:
    def __init__(self, file: PackedFile) -> None:
        index = file.index(TokenizerIndex)
        self.adds_space = index.adds_space
        # Copied, as an answer under way must not read a file that has changed.
        self._spellings = file.array(index.spellings).copy().data
        self._bounds = file.array(index.bounds).copy().data
        self._controls = file.array(index.controls).copy().data

    def spelling(self, token: int) -> bytes:
        """A model may have more rows than its tokenizer has tokens. Those spell nothing."""
        if token >= len(self._controls):
            return b""
        return bytes(self._spellings[self._bounds[token] : self._bounds[token + 1]])

    def is_control(self, token: int) -> bool:
        return token < len(self._controls) and bool(self._controls[token])

    def find(self, spelling: bytes) -> int | None:
        """The last token that spells this. Added ones come last."""
        spellings, end = bytes(self._spellings), len(self._spellings)
        while (start := spellings.rfind(spelling, 0, end)) >= 0:
            token = bisect.bisect_right(self._bounds, start) - 1
            if self.spelling(token) == spelling:
                return token
            end = start
        return None


class Detokenizer:
    """One answer's text, token by token, up to the first stop string.

    A control token is in the text if `spells` says so. Else only a stop string that names it
    sees it.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        stop: list[str],
        continues_text: bool,
        spells: Callable[[int], bool] = lambda _: False,
    ) -> None:
        self.matched: str | None = None  # the stop string that ended it
        self.may_stop = True  # while it may not, a stop string is text
        self.offset = 0  # characters of the text so far, held back or not
        self._vocabulary = vocabulary
        self._stop = stop
        self._longest_stop = max(map(len, stop), default=0)
        self._spells = spells
        self._drops_space = vocabulary.adds_space and not continues_text
        self._utf8 = Utf8Decoder("replace")
        self._held = ""
        self._is_shown: list[bool] = []  # for each character of that

    def push(self, token: int) -> str:
        """The text that became final: never part of a character or of a stop string."""
        if self.matched or (self._vocabulary.is_control(token) and not self._spells(token)):
            return self.skip(token)
        spelling = self._vocabulary.spelling(token)
        if self._drops_space and spelling:
            spelling, self._drops_space = spelling.removeprefix(b" "), False
        return self._release(self._utf8.decode(spelling))

    def skip(self, token: int) -> str:
        """As `push`, for a token that is left out of the text, such as one that ends it."""
        if self.matched or not self._stop:
            return ""
        spelling = self._vocabulary.spelling(token).decode(errors="replace")
        is_named = any(spelling in stop or spelling.startswith(stop) for stop in self._stop)
        return self._release(spelling, is_shown=False) if is_named else ""

    def flush(self) -> str:
        """What was held back, now that the answer has ended."""
        if self.matched:
            return ""
        return self._release(self._utf8.decode(b"", final=True)) + self._take(len(self._held))

    def _release(self, decoded: str, is_shown: bool = True) -> str:
        self.offset += len(decoded) * is_shown
        if not self._stop:
            return decoded
        old_chars = len(self._held)
        text = self._held = self._held + decoded
        self._is_shown += [is_shown] * len(decoded)
        starts = ((text.find(stop, max(0, old_chars - len(stop) + 1)), stop) for stop in self._stop)
        if self.may_stop and (found := [match for match in starts if match[0] >= 0]):
            start, self.matched = min(found)
            before = self._take(start)
            self._held = ""
            return before
        safe = max(0, len(text) - self._longest_stop)
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self._stop):
            safe += 1
        return self._take(safe)

    def _take(self, count: int) -> str:
        text = "".join(compress(self._held[:count], self._is_shown))
        self._held, self._is_shown = self._held[count:], self._is_shown[count:]
        return text
