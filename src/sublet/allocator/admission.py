"""Admission control, for every engine: the admitted requests can all be on time together.

One that does not fit beside them is declined, if another worker may have room. If it must stay, it
is deferred, and gets what the admitted ones leave. Until its answer has begun, a request keeps its
place in the set only while no better one needs it.
"""

import heapq
from collections import Counter
from itertools import islice
from typing import Literal, NamedTuple

from sublet.allocator.fairness import CREDIT_S, DeviceShares
from sublet.allocator.feasibility import NO_MEMORY_S, Capacity, FeasibilityCheck, victims_for
from sublet.allocator.leftovers import Leftovers
from sublet.allocator.policy import SHORTLIST
from sublet.allocator.queues import Lane, Queues
from sublet.allocator.request import Request
from sublet.allocator.residency.memory import Item
from sublet.allocator.slo_tracker import SloTracker, look_ahead
from sublet.protocol.slo import Tier

REVIEW_EVERY_S = 0.05  # and whenever a request comes or goes
LENDING_S = 10.0  # after its last timely answer, a tenant still lets the others run ahead
PROMISED: tuple[Tier, ...] = ("priority", "default")


class Decision(NamedTuple):
    verdict: Literal["accept", "defer", "decline"]
    harm_s: float = 0.0  # of keeping one that is declined
    victims: tuple[Request, ...] = ()  # who must go elsewhere for one that is accepted


ACCEPT, DEFER = Decision("accept"), Decision("defer")


class AdmissionController:
    """`flex` has no promise, so it is in none of the sets."""

    def __init__(
        self, queues: Queues, capacity: Capacity, shares: DeviceShares, slos: SloTracker
    ) -> None:
        self.runners: Counter[Item] = Counter()  # with their requests
        self.leftovers = Leftovers(capacity)
        self._queues = queues
        self._capacity = capacity
        self._shares = shares
        self._slos = slos
        self._admitted: dict[Request, None] = {}
        self._hopeful: dict[Request, None] = {}  # deferred, but they could still be on time
        self._review_s = 0.0

    def decide(
        self, request: Request, now_s: float, may_decline: bool = False, may_evict: bool = False
    ) -> Decision:
        """For one that is not queued yet."""
        if not may_decline and (request.output_tokens or request.tier == "flex"):
            return ACCEPT  # a resumed stream would freeze
        # With more than can run at once there is no room, and a check would be slow.
        if (count := self._queues.count_above_flex()) >= self._capacity.max_running and may_decline:
            return Decision("decline", float(count))
        if not may_decline and len(self._admitted) >= self._capacity.max_running:
            return DEFER
        leftovers = self.leftovers
        if may_decline and leftovers.open.get(request.tier) and not leftovers.is_open(request):
            return Decision("decline", NO_MEMORY_S)
        request.likely_cached = self._capacity.cached_tokens(request)
        self._slos.promise(request, now_s)
        check = self._check(list(self._admitted), now_s)
        if not check.harm_s(request, counts_load=may_decline):
            return ACCEPT
        if not may_decline:
            return DEFER
        if may_evict and (victims := victims_for(request, check)):
            return Decision("accept", victims=tuple(victims))
        return Decision("decline", check.harm_s(request))

    def add(self, request: Request, decision: Decision, now_s: float) -> None:
        self.runners[request.instance.runner] += 1
        if request.tier != "flex":
            self._file(request, decision.verdict == "accept")
            self._review_s = 0.0
            self.leftovers.note_arrival(request, now_s)

    def remove(self, request: Request) -> None:
        self._admitted.pop(request, None)
        self._hopeful.pop(request, None)
        self._review_s = 0.0
        self.runners[request.instance.runner] -= 1
        if not self.runners[request.instance.runner]:
            del self.runners[request.instance.runner]

    def review(self, now_s: float) -> None:
        """Choose the admitted set anew: the answers under way, and then the best that fit."""
        if now_s < self._review_s:
            return
        self._review_s = now_s + REVIEW_EVERY_S
        self._hopeful |= dict.fromkeys(self._queues.age(now_s, self._own_passes_s))
        for request in list(self._admitted):
            if not request.output_tokens or now_s > request.futile_s:
                self._file(request, False)
            elif request.is_on_time:
                self._queues.lanes[request.tier][request.instance.tenant].timely_s = now_s
        for tier in PROMISED:
            lanes = self._queues.lanes[tier].items()
            self._shares.tenants[tier].note_backlogs(
                {tenant: _backlog_s(lane, now_s) for tenant, lane in lanes}
            )
        self._hopeful = {r: None for r in self._hopeful if now_s < r.futile_s or _is_owed(r)}
        leftovers = self.leftovers
        leftovers.open.clear()
        if not self._hopeful:
            return
        answers, check = list(self._admitted), self._check([], now_s)
        for tier in PROMISED:
            check.extend(r for r in answers if r.tier == tier)
            for request in self._candidates(tier, now_s):
                if leftovers.is_open(request) and check.admit(request):
                    self._file(request, True)
                elif _is_owed(request):
                    leftovers.make_way(request)

    def _own_passes_s(self, request: Request) -> float:
        """Its part of the passes that its answer would add to those of the running ones."""
        runner = request.instance.runner
        passes_s = request.left_tokens * runner.timing.pass_s / self.runners[runner]
        return passes_s if self.leftovers.is_apart(request) else 0.0

    def _check(self, admitted: list[Request], now_s: float) -> FeasibilityCheck:
        check = FeasibilityCheck(self._capacity, now_s)
        check.extend(admitted)
        return check

    def _candidates(self, tier: Tier, now_s: float) -> list[Request]:
        """By their tenants' shares, then the aged, then by goodput for each second of work."""
        if not (hopeful := [request for request in self._hopeful if request.tier == tier]):
            return []
        shares = self._shares.tenants[tier]
        used_s = {tenant: shares.used_s(tenant) for tenant in self._queues.lanes[tier]}
        least_s = min(used_s.values())
        places = {tenant: (s - least_s) // CREDIT_S for tenant, s in used_s.items()}

        def key(request: Request) -> tuple[float, bool, float]:
            return places[request.instance.tenant], not _is_owed(request), -request.density

        best = heapq.nsmallest(SHORTLIST, hopeful, key=key)
        for request in best:
            request.likely_cached = self._capacity.cached_tokens(request)
            look_ahead(request, now_s)
        return best

    def _file(self, request: Request, is_admitted: bool) -> None:
        request.is_admitted = is_admitted
        (self._hopeful if is_admitted else self._admitted).pop(request, None)
        (self._admitted if is_admitted else self._hopeful)[request] = None


def _backlog_s(lane: Lane, now_s: float) -> float:
    """Of its oldest calls, those that wait and can no longer be on time."""
    if now_s > lane.timely_s + LENDING_S:  # it would only ever lend
        return 0.0
    oldest = islice(lane, 2 * SHORTLIST)
    return sum(r.rest_s for r in oldest if not r.output_tokens and now_s > r.futile_s)


def _is_owed(request: Request) -> bool:
    """An aged request is owed its start. From there on it keeps moving, as any answer does."""
    return request.is_aged and not request.output_tokens
