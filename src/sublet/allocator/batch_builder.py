"""One step's planning: requests are offered a place in turn, and get their memory as they join."""

import math
from collections.abc import Callable, Iterable

from sublet.allocator import preemption
from sublet.allocator.cache.manager import KVCacheManager
from sublet.allocator.fairness import FairShares
from sublet.allocator.policy import Ranking
from sublet.allocator.prediction.latency import SAFETY
from sublet.allocator.request import Request
from sublet.allocator.residency.memory import Item
from sublet.allocator.slo_tracker import cannot_be_on_time, is_stalled
from sublet.allocator.step_plan import StepPlan
from sublet.protocol.slo import RANKS, TIERS, Tier

# Later tiers and tenants may make a step this many times as long.
JOIN_FACTOR = 2
MAX_LOADING = 16
LOAD_GRACE_S = 0.005


class BatchBuilder:
    def __init__(
        self,
        kv: KVCacheManager,
        shares: dict[Tier, FairShares] | None,
        now_s: float,
        is_trial: bool = False,
        is_ahead: bool = False,
        leaves_room: Callable[[Request, float], bool] = lambda request, now_s: True,
    ) -> None:
        """Without `shares`, nobody is promised anything, or preempted for another's start.

        A batch that `is_ahead` follows the pass that is running, so it may have the same requests.
        """
        self.batch = StepPlan(patience_s=kv.patience_s)
        self.loads_s: list[tuple[Request, float]] = []  # that starts have caused
        self.victims: list[Request] = []
        self.has_refusal = False  # a strict request has turned out to be late
        self.needs_victims = False  # which cannot be stopped while their pass runs
        self._kv = kv
        self._shares = shares
        self._now_s = now_s
        self._is_trial = is_trial
        self._is_ahead = is_ahead
        self._leaves_room = leaves_room
        self._crowded: set[tuple[str, Item]] = set()  # tenants and runners with no room for more
        self._loading: list[Request] = []
        # Nobody behind a request may take what it waits for, or it could wait for ever.
        self._closed_rank = len(TIERS)
        self._capped: set[str] = set()

    def offer(self, tier: Tier, ranking: Ranking, most_s: float) -> bool:
        """Whether any joined. The first group to do so leads, in a step of at most `most_s`."""
        batch, before = self.batch, len(self.batch.work)
        if batch.runner:
            latency = batch.runner.timing
            join_s = latency.short_step_s if batch.tier == "priority" else latency.usual_step_s
            most_s = min(batch.budget_s, max(join_s, JOIN_FACTOR * batch.seconds))
        else:
            batch.tier = tier
        batch.budget_s = min(most_s, ranking.budget_s)
        self._place_each(ranking.order, ranking.spare_s)
        if len(batch.work) == before:
            self._place_each(ranking.held, ranking.spare_s)
        return len(batch.work) > before

    def wait_until_s(self) -> float:
        """Waiting for a short copy or load costs less than a whole step would cost its request."""
        # Once one has overrun its prediction, nobody knows how long it will take.
        ends_s = (request.ready_s + LOAD_GRACE_S for request in self._loading)
        end_s = min((end_s for end_s in ends_s if end_s > self._now_s), default=math.inf)
        share = len(self._loading) / (len(self._loading) + len(self.batch.work))
        return end_s if end_s - self._now_s < share * self.batch.seconds else math.inf

    def _place_each(self, requests: Iterable[Request], spare_s: float) -> None:
        batch = self.batch
        for request in requests:
            if (request.is_in_pass and not self._is_ahead) or request in batch.work:
                continue
            if request.is_admitted or is_stalled(request, self._now_s):
                self._place(request)
            else:
                budget_s, batch.budget_s = batch.budget_s, min(batch.budget_s, spare_s)
                self._place(request)
                batch.budget_s = budget_s
            if batch.is_full:
                break

    def _place(self, request: Request) -> None:
        batch = self.batch
        if not request.blocks and not self._start(request):
            return
        if request.slo.strict and cannot_be_on_time(request, self._now_s):
            self.has_refusal = True
        elif not request.is_ready:
            self._loading.append(request)
        elif (rows := batch.rows_for(request)) and self._grow(request):
            batch.add(request, rows)
            if rows == request.pending > 1 and self._is_promised(request):
                # Its first token comes at the step's end, which must stay on time.
                batch.budget_s = min(batch.budget_s, SAFETY * (request.due_s - self._now_s))

    def _is_promised(self, request: Request) -> bool:
        is_timely = request.is_admitted and not request.is_aged
        return is_timely and request.tier != "flex" and self._shares is not None

    def _start(self, request: Request) -> bool:
        instance, kv, now_s = request.instance, self._kv, self._now_s
        if RANKS[request.tier] >= self._closed_rank or instance.tenant in self._capped:
            return False
        # A warm one takes memory only to use it at once. A cold one starts loading meanwhile.
        may_load = len(self._loading) < MAX_LOADING
        if not request.is_admitted and instance.runner.state != "ready":
            # No model or process is loaded for it while others have work.
            may_load = not self._loading and not self.batch.work
        if not (self.batch.rows_for(request) if instance.is_loaded else may_load):
            return False
        self.batch.is_full = False
        if not (request.is_admitted or request.is_streaming) and (
            (instance.tenant, instance.runner) in self._crowded
            or not self._leaves_room(request, now_s)
        ):
            self._crowded.add((instance.tenant, instance.runner))
            return False
        load_s = sum(item.load_s for item in instance.items if item.state == "absent")
        obstacle = kv.start(request, now_s)
        if obstacle == "memory" and self._shares:
            shares = self._shares[request.tier]
            if self._is_trial:
                victims = preemption.for_trial(request, kv)
            else:
                victims = preemption.for_start(request, kv, shares, now_s)
            if self._preempt(victims):
                obstacle = kv.start(request, now_s)
        if obstacle == "memory":
            self._closed_rank = RANKS[request.tier]
        elif obstacle == "cap":
            self._capped.add(instance.tenant)
        elif obstacle is None:
            self.loads_s.append((request, load_s))
        return obstacle is None

    def _grow(self, request: Request) -> bool:
        kv = self._kv
        if kv.grow(request, self._now_s):
            return True
        self._closed_rank = min(self._closed_rank, RANKS[request.tier])
        choose = preemption.for_trial if self._is_trial else preemption.for_growth
        victims = choose(request, kv)
        return self._preempt(victims) and kv.grow(request, self._now_s)

    def _preempt(self, victims: list[Request]) -> bool:
        if not victims or any(victim in self.batch.work for victim in victims):
            return False
        if self._is_ahead:
            self.needs_victims = True
            return False
        for victim in victims:
            self._kv.stop(victim, self._now_s)
        self.victims += victims
        return True
