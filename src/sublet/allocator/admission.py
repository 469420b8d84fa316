"""Whether a device takes a request, and with what promise (LLM-Mesh's admission).

One that would make others late is declined, if another worker may have room. If it must stay and
several models share the device, it gets only what the admitted ones leave, until it fits.
"""

import math
from collections import Counter
from itertools import islice
from typing import NamedTuple

from sublet.allocator.cache.manager import MAX_RUNNING
from sublet.allocator.feasibility import FeasibilityCheck
from sublet.allocator.queues import LATE_S, Queues
from sublet.allocator.request import Request
from sublet.allocator.residency.memory import Item, Memory

RETRY_EVERY_S, RETRIED = 0.05, 4
# One that is late already may fill only this share of the pace, as it would keep out timely ones.
LATE_MARGIN = 0.5


class Verdict(NamedTuple):
    harm_s: float | None  # None if it is taken
    victims: list[Request]  # who must go elsewhere for it


class AdmissionController:
    def __init__(self, queues: Queues, memory: Memory) -> None:
        self.runners: Counter[Item] = Counter()  # with their requests
        self._queues = queues
        self._memory = memory
        self._deferred: dict[Request, None] = {}
        self._retry_s = 0.0

    def consider(self, request: Request, may_evict: bool, now_s: float) -> Verdict:
        """For one that may be declined. It must have its promises, and not be queued yet."""
        if (promised := self._count_promised()) >= MAX_RUNNING:
            return Verdict(float(promised), [])
        shadow = FeasibilityCheck(self._queues, self._memory, now_s)
        if not shadow.harm_s(request, counts_load=True):
            return Verdict(None, [])
        if may_evict and (victims := shadow.victims(request)):
            return Verdict(None, victims)
        return Verdict(shadow.harm_s(request), [])

    def add(self, request: Request, is_validated: bool, now_s: float) -> None:
        self.runners[request.instance.runner] += 1
        # Between the requests of one model the goodput policy chooses, and knows better.
        is_promised = is_validated or request.output_tokens > 0  # a resumed stream would freeze
        if not is_promised and len(self.runners) > 1 and request.tier == "default":
            request.is_admitted = False
            self._deferred[request] = None
            self._retry(request, now_s)

    def remove(self, request: Request) -> None:
        self._deferred.pop(request, None)
        self.runners[request.instance.runner] -= 1
        if not self.runners[request.instance.runner]:
            del self.runners[request.instance.runner]

    def review(self, now_s: float) -> None:
        if not self._deferred or now_s < self._retry_s:
            return
        self._retry_s = now_s + RETRY_EVERY_S
        # An aged one brings passes of its own, which the rest of its burst can share. All of its
        # version's late calls would keep timely ones out for as long as an overload lasts.
        bursts_s = {r.instance: r.arrival_s + LATE_S for r in self._deferred if r.is_aged}
        for request in list(self._deferred):
            is_along = request.arrival_s <= bursts_s.get(request.instance, -math.inf)
            if is_along or len(self.runners) == 1:
                self._admit(request)
        newest = islice(reversed(self._deferred), RETRIED)
        for request in dict.fromkeys([*newest, *islice(self._deferred, RETRIED)]):
            self._retry(request, now_s)

    def _count_promised(self) -> int:
        """With more than can run at once there is no room, and a trial on paper would be slow."""
        flex = sum(map(len, self._queues.lanes["flex"].values()))
        return len(self._queues) - flex - len(self._deferred)

    def _retry(self, request: Request, now_s: float) -> None:
        if self._count_promised() > MAX_RUNNING:
            return
        can_be_on_time = request.is_on_time and (
            request.output_tokens or now_s < request.first_token_s
        )
        margin = 1.0 if can_be_on_time else LATE_MARGIN
        if not FeasibilityCheck(self._queues, self._memory, now_s).harm_s(request, margin=margin):
            self._admit(request)

    def _admit(self, request: Request) -> None:
        request.is_admitted = True
        del self._deferred[request]
