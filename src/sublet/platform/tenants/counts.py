"""What rate limits count: the use of each allowance a minute, and the calls that are running.

An allowance is a leaky bucket. It holds a minute's worth, and drains evenly.
"""

import time
from collections import defaultdict
from typing import NamedTuple, Protocol


class Taken(NamedTuple):
    granted: bool
    used: float  # with the amount, if that was granted


class Counts(Protocol):
    async def take(self, name: str, amount: int, per_minute: int) -> Taken:
        """Use `amount` of an allowance, if that much is left."""

    def add(self, name: str, amount: int, per_minute: int) -> None:
        """Count what has been used already, even past the limit."""

    async def enter(self, name: str, id: str, limit: int) -> bool:
        """Take one of `limit` places, if one is free."""

    def leave(self, name: str, id: str) -> None:
        """Free the place, if `id` has one."""

    async def run(self) -> None:
        """The background work, for as long as the gateway serves."""


class LocalCounts:
    """Of this process alone."""

    def __init__(self) -> None:
        self.places: dict[str, set[str]] = defaultdict(set)
        self._buckets: dict[str, tuple[float, float]] = {}  # what was used, and when

    async def take(self, name: str, amount: int, per_minute: int) -> Taken:
        used = self._used(name, per_minute)
        if used + amount > per_minute:
            return Taken(False, used)
        self.add(name, amount, per_minute)
        return Taken(True, used + amount)

    def add(self, name: str, amount: int, per_minute: int) -> None:
        self._buckets[name] = self._used(name, per_minute) + amount, time.monotonic()

    async def enter(self, name: str, id: str, limit: int) -> bool:
        if len(self.places.get(name, ())) >= limit:
            return False
        self.places[name].add(id)
        return True

    def leave(self, name: str, id: str) -> None:
        self.places[name].discard(id)
        if not self.places[name]:
            del self.places[name]

    async def run(self) -> None:
        pass

    def _used(self, name: str, per_minute: int) -> float:
        used, at = self._buckets.get(name, (0.0, time.monotonic()))
        return max(0.0, used - (time.monotonic() - at) * per_minute / 60)
