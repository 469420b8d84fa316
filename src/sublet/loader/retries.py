"""How long a download waits for a server that is busy, broken or silent."""

import contextlib
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from sublet import limits

STATUSES = (408, 429, 500, 502, 503, 504)  # of replies that are worth another try
SECONDS = re.compile(r"\d{1,9}(\.\d+)?", re.ASCII)
SPENT = re.compile(r"\br=0; *t=(\d+)")


class Deadlines(NamedTuple):
    silence_s: float  # on one connection
    stall_s: float  # for each MiB of a file, or the whole of a smaller one
    asked_s: float  # of waiting as Retry-After asks, for one file. It is no part of a stall
    delays_s: tuple[float, ...]  # after each failure in a row


class Stalled(Exception):
    pass


class Retries:
    """Of one file. A download that gets further is never given up, however often it breaks."""

    def __init__(self, deadlines: Deadlines) -> None:
        self._deadlines = deadlines
        self._stall_at_s = time.monotonic() + deadlines.stall_s
        self._askable_s = deadlines.asked_s
        self._delays_s = iter(deadlines.delays_s)
        self._furthest_bytes = self._renewed_bytes = 0

    def reached(self, size_bytes: int) -> None:
        if size_bytes > self._furthest_bytes:
            self._furthest_bytes, self._delays_s = size_bytes, iter(self._deadlines.delays_s)
        if size_bytes >= self._renewed_bytes + limits.MIB:
            self._renewed_bytes = size_bytes
            self._stall_at_s = time.monotonic() + self._deadlines.stall_s
        elif time.monotonic() > self._stall_at_s:
            raise Stalled

    def wait(self, asked_s: float = 0.0) -> bool:
        """After a failure. Gives whether to try again."""
        self._askable_s -= asked_s
        self._stall_at_s += asked_s
        delay_s = next(self._delays_s, None)
        if delay_s is None or self._askable_s < 0:
            return False
        delay_s = max(delay_s, asked_s)
        if time.monotonic() + delay_s > self._stall_at_s:
            return False
        time.sleep(delay_s)
        return True


def retry_after_s(headers: Mapping[str, str]) -> float:
    """In seconds or as a date. The hub gives the end of a rate limit as RateLimit's `t` instead."""
    text = headers.get("Retry-After", "")
    if not text and (spent := SPENT.search(headers.get("RateLimit", ""))):
        text = spent[1]
    if SECONDS.fullmatch(text):
        return float(text)
    with contextlib.suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(text).timestamp() - time.time(), 0.0)
    return 0.0
