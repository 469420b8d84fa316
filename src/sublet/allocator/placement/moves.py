"""Calls that had to queue on a busy worker move to one that has since found room."""

from collections import Counter
from itertools import islice
from typing import Generic, TypeVar

from sublet.allocator.placement.router import POOLS, Need, Placement

MOST_MOVES = 2  # of one call, which loses its place in the queue each time
LOOKED_AT = 64  # of the oldest, for each report

Call = TypeVar("Call")


class Moves(Generic[Call]):
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._queued: dict[Call, tuple[str, Need]] = {}
        self._moves: Counter[Call] = Counter()

    def queued(self, call: Call, worker: str, need: Need) -> None:
        """It went there as no other worker had room."""
        self._queued.pop(call, None)
        if self._moves[call] < MOST_MOVES:
            self._queued[call] = worker, need

    def forget(self, call: Call) -> None:
        """It has begun, or ended."""
        self._queued.pop(call, None)
        self._moves.pop(call, None)

    def recalls(self, roomy: str) -> list[tuple[Call, str]]:
        """After a worker's report: which calls to ask back, and from whom."""
        reports = self._placement.reports
        if not self._queued or not (report := reports.get(roomy)) or report.spare <= 0:
            return []
        movable = (
            (call, worker)
            for call, (worker, need) in islice(self._queued.items(), LOOKED_AT)
            if POOLS[report.device] in need.pools
            and (worker not in reports or reports[worker].spare <= 0)
        )
        chosen = list(islice(movable, report.spare))
        for call, _ in chosen:
            del self._queued[call]
            self._moves[call] += 1
        return chosen
