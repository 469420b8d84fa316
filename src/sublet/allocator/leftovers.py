"""How much of a device goes to deferred requests, so that they do not make the next calls late."""

import math
from collections import Counter, deque
from functools import reduce
from statistics import median

from sublet.allocator.feasibility import Capacity, Round
from sublet.allocator.policy import MARGIN, SHORTLIST
from sublet.allocator.queues import LATE_S
from sublet.allocator.request import Request
from sublet.allocator.residency.memory import Item
from sublet.protocol.slo import Tier


class Leftovers:
    def __init__(self, capacity: Capacity) -> None:
        # While an aged request waits for room, only these runners take other calls of its tier.
        self.open: dict[Tier, set[Item]] = {}
        self._capacity = capacity
        self._arrival_s = -math.inf
        self._slacks_s: deque[float] = deque(maxlen=SHORTLIST)  # of the last calls, as they came

    def note_arrival(self, request: Request, now_s: float) -> None:
        self._arrival_s = now_s
        # `priority` waits for no step, and one that can earn nothing may as well.
        if request.tier == "default" and request.futile_s > now_s and request.density:
            self._slacks_s.append(request.futile_s - now_s)

    def step_s(self, request: Request, now_s: float) -> float:
        """How long a step of such work may be: the next call to come must wait for its end."""
        if not (self._slacks_s and self._expects_calls(now_s)):
            return math.inf
        answers_s = sum(r.token_s for r in self._capacity.running if r.is_decoding)
        least_s = answers_s + request.instance.latency.short_step_s
        return max(least_s, median(self._slacks_s) / MARGIN)

    def leaves_room(self, request: Request, now_s: float) -> bool:
        """Whether a deferred request may start. An answer that has begun cannot be put out again.

        So a tenant's late ones take no more room than they leave free: always if they need another
        runner, with its weights and its passes, and else while calls keep coming.
        """
        if request.tier != "default":
            return True
        running, tenant = self._capacity.running, request.instance.tenant
        if not (own := [r for r in running if r.instance.tenant == tenant and r.tier != "flex"]):
            return True
        if not (request.is_aged or self.is_open(request)):
            return False
        late = [r for r in own if not r.is_admitted]
        flex = [r for r in running if r.tier == "flex"]
        staying = [*(r for r in running if r.tier != "flex"), request]
        if self.is_apart(request):
            if reduce(Round.plus, staying, Round()).excess_s:
                return False
            late.append(request)
        elif not (late and self._expects_calls(now_s)):
            return True
        return self._capacity.shortfall(staying, flex, late) <= 0

    def is_apart(self, request: Request) -> bool:
        """Whether the device is busy with other runners than its own."""
        running, runner = self._capacity.running, request.instance.runner
        return bool(running) and all(r.instance.runner is not runner for r in running)

    def make_way(self, aged: Request) -> None:
        """Or it might never fit. For another runner it is enough that the smallest batch drains."""
        batches = Counter(r.instance.runner for r in self._capacity.running).most_common()
        others = {runner for runner, _ in batches[:-1]} if self.is_apart(aged) else set()
        self.open.setdefault(aged.tier, others)

    def is_open(self, request: Request) -> bool:
        return request.tier not in self.open or request.instance.runner in self.open[request.tier]

    def _expects_calls(self, now_s: float) -> bool:
        return now_s <= self._arrival_s + LATE_S
