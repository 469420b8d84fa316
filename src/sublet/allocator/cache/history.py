"""The latest answers of each scope, which its later requests draft from."""

from array import array
from collections.abc import Sequence

from sublet import limits

END = -1  # follows each answer, and equals no token
TOKEN_BYTES = 4


class Histories:
    def __init__(self) -> None:
        self.size_bytes = 0
        self._texts: dict[bytes, array[int]] = {}  # the least recently added to first

    def of(self, scope: bytes) -> "array[int] | None":
        return self._texts.get(scope)

    def add(self, scope: bytes, answer: Sequence[int], room_bytes: int) -> None:
        """It takes at most that much more memory. The scope's oldest tokens make way."""
        text = self._texts.get(scope, array("i"))
        most = min(limits.MAX_HISTORY_TOKENS, len(text) + room_bytes // TOKEN_BYTES)
        if most > 0:
            self.forget(scope)
            text = self._texts[scope] = (text + array("i", [*answer, END]))[-most:]
            self.size_bytes += len(text) * TOKEN_BYTES

    def forget(self, scope: bytes) -> None:
        self.size_bytes -= len(self._texts.pop(scope, ())) * TOKEN_BYTES

    def trim_one(self) -> int:
        """Gives the bytes that it frees."""
        before_bytes = self.size_bytes
        self.forget(next(iter(self._texts)))
        return before_bytes - self.size_bytes
