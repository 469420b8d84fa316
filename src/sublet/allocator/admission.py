"""Admission control, for every engine: a request is accepted, deferred or declined (LLM-Mesh).

One that would make others late is declined, if another worker may have room. If it must stay and
several models share the device, it is deferred: it gets what the admitted ones leave until it fits.
"""

import math
from collections import Counter
from itertools import islice
from typing import Literal, NamedTuple

from sublet.allocator.feasibility import Capacity, FeasibilityCheck
from sublet.allocator.queues import LATE_S, Queues
from sublet.allocator.request import Request
from sublet.allocator.residency.memory import Item
from sublet.allocator.slo_tracker import promise

RETRY_EVERY_S, RETRIED = 0.05, 4
# One that is late already may take only this share of the room, as it would keep out timely ones.
LATE_MARGIN = 0.5


class Decision(NamedTuple):
    verdict: Literal["accept", "defer", "decline"]
    harm_s: float = 0.0  # of keeping one that is declined
    victims: tuple[Request, ...] = ()  # who must go elsewhere for one that is accepted


ACCEPT, DEFER = Decision("accept"), Decision("defer")


class AdmissionController:
    def __init__(self, queues: Queues, capacity: Capacity) -> None:
        self.runners: Counter[Item] = Counter()  # with their requests
        self._queues = queues
        self._capacity = capacity
        self._deferred: dict[Request, None] = {}
        self._retry_s = 0.0

    def decide(
        self, request: Request, now_s: float, may_decline: bool = False, may_evict: bool = False
    ) -> Decision:
        """For one that is not queued yet."""
        if may_decline:
            promise(request, now_s)
            return self._weigh_offer(request, may_evict, now_s)
        # Between the requests of one model the policy chooses. A resumed stream would freeze.
        has_rivals = any(runner is not request.instance.runner for runner in self.runners)
        if not has_rivals or request.output_tokens or request.tier != "default":
            return ACCEPT
        promise(request, now_s)
        return ACCEPT if self._fits(request, now_s) else DEFER

    def add(self, request: Request, decision: Decision) -> None:
        self.runners[request.instance.runner] += 1
        if decision.verdict == "defer":
            request.is_admitted = False
            self._deferred[request] = None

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
            if self._fits(request, now_s):
                self._admit(request)

    def _weigh_offer(self, request: Request, may_evict: bool, now_s: float) -> Decision:
        if (admitted := self._count_admitted()) >= self._capacity.max_running:
            return Decision("decline", float(admitted))
        check = FeasibilityCheck(self._queues, self._capacity, now_s)
        if not check.harm_s(request, counts_load=True):
            return ACCEPT
        if may_evict and (victims := check.victims(request)):
            return Decision("accept", victims=tuple(victims))
        return Decision("decline", check.harm_s(request))

    def _count_admitted(self) -> int:
        """With more than can run at once there is no room, and a check would be slow."""
        flex = sum(map(len, self._queues.lanes["flex"].values()))
        return len(self._queues) - flex - len(self._deferred)

    def _fits(self, request: Request, now_s: float) -> bool:
        if self._count_admitted() > self._capacity.max_running:
            return False
        can_be_on_time = request.is_on_time and (
            request.output_tokens or now_s < request.first_token_s
        )
        check = FeasibilityCheck(self._queues, self._capacity, now_s)
        return not check.harm_s(request, margin=1.0 if can_be_on_time else LATE_MARGIN)

    def _admit(self, request: Request) -> None:
        request.is_admitted = True
        del self._deferred[request]
