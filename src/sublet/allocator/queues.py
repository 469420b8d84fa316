"""Every unfinished request by tier and tenant, how long it may wait, and how a late one ages."""

import math
from collections.abc import Callable, Iterator

from sublet import limits
from sublet.allocator.quota import Lender, QueueQuota
from sublet.allocator.request import Request
from sublet.allocator.slo_tracker import cannot_be_on_time
from sublet.errors import Overloaded
from sublet.protocol.slo import TIERS, Tier

# Requests too late to earn anything get at least this share of the device, oldest first.
AGING_SHARE = 0.05
MOST_AGING_GAP_S = 240.0
LATE_S = 5.0  # after its arrival, at the soonest
RETRY_AFTER_RANGE_S = (1.0, 60.0)


class Lane(dict[Request, None]):
    """One tenant's requests of one tier, oldest first."""

    next_aging_s = 0.0
    timely_s = -math.inf  # when it last had an answer under way and on time


class Queues:
    def __init__(self, lender: Lender | None) -> None:
        self.lanes: dict[Tier, dict[str, Lane]] = {tier: {} for tier in TIERS}
        self._count = 0
        self._quota = QueueQuota(lender)
        self._strict: dict[Request, None] = {}

    def __iter__(self) -> Iterator[Request]:
        return (r for lanes in self.lanes.values() for lane in lanes.values() for r in lane)

    def __len__(self) -> int:
        return self._count

    def add(self, request: Request, now_s: float) -> None:
        tenant = request.instance.tenant
        if cause := self._quota.take(request, self, now_s):
            raise self._overloaded(tenant, cause)
        self._count += 1
        self.lanes[request.tier].setdefault(tenant, Lane())[request] = None
        if request.slo.strict:
            self._strict[request] = None

    def remove(self, request: Request) -> None:
        tenant, lanes = request.instance.tenant, self.lanes[request.tier]
        self._strict.pop(request, None)
        del lanes[tenant][request]
        if not lanes[tenant]:
            del lanes[tenant]
        self._count -= 1
        self._quota.give_back(request)

    def overdue(self, now_s: float) -> list[tuple[Request, Overloaded]]:
        """Those to refuse. Only a request that has given no output yet can be."""
        causes = {
            request: "This request could not meet its SLO, which is strict."
            for request in self._strict
            if cannot_be_on_time(request, now_s)
        }
        for tier, lanes in self.lanes.items():
            wait_s = limits.MAX_FLEX_WAIT_S if tier == "flex" else limits.MAX_WAIT_S
            for lane in lanes.values():
                for request in lane:
                    if now_s - request.arrival_s < wait_s:
                        break
                    if not request.reached and not request.output_tokens:
                        causes[request] = f"This request waited {wait_s:.0f} s for its turn."
        return [
            (r, self._overloaded(r.instance.tenant, why))
            for r, why in causes.items()
            if not r.is_in_pass
        ]

    def age(self, now_s: float, own_passes_s: Callable[[Request], float]) -> list[Request]:
        """Now and then, each lane's oldest request that still waits, so that none starves."""
        aged = []
        for lanes in (self.lanes["priority"], self.lanes["default"]):
            for lane in lanes.values():
                if now_s < lane.next_aging_s:
                    continue
                oldest = next((r for r in lane if not (r.is_admitted or r.output_tokens)), None)
                if not oldest or oldest.is_aged or now_s <= oldest.futile_s:
                    continue
                # Others must make way for a runner's passes, so its calls earn those first.
                share, passes_s = AGING_SHARE / len(lanes), own_passes_s(oldest)
                wait_s = min(max(LATE_S, passes_s / share), MOST_AGING_GAP_S)
                if now_s > oldest.arrival_s + wait_s:
                    oldest.is_aged = True
                    aged.append(oldest)
                    gap_s = (oldest.rest_s + passes_s) / share
                    lane.next_aging_s = now_s + min(gap_s, MOST_AGING_GAP_S)
        return aged

    def count_above_flex(self) -> int:
        return self._count - sum(map(len, self.lanes["flex"].values()))

    def _overloaded(self, tenant: str, cause: str) -> Overloaded:
        backlog_s = sum(r.rest_s for lanes in self.lanes.values() for r in lanes.get(tenant, ()))
        retry_s = min(max(backlog_s / 4, RETRY_AFTER_RANGE_S[0]), RETRY_AFTER_RANGE_S[1])
        return Overloaded(f"{cause} Try again later.", retry_after_s=retry_s)
