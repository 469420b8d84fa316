"""The scheduler of our own engine, which plans each step. docs/scheduling.md has the design.

Requests are offered a place in the queue policy's order, and the first to be ready chooses the
runner. Later tiers and tenants only join a step that stays short, and only while nobody before
them could use the whole device.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence

from sublet.allocator import feasibility
from sublet.allocator.admission import ACCEPT, Decision
from sublet.allocator.base_scheduler import BaseScheduler
from sublet.allocator.batch_builder import JOIN_FACTOR, BatchBuilder
from sublet.allocator.cache.manager import KVCacheManager
from sublet.allocator.cache.swap import Swap, Transfer
from sublet.allocator.fairness import GUARANTEED_SHARES
from sublet.allocator.placement.trials import CrashTrials
from sublet.allocator.policy import oldest_first
from sublet.allocator.request import Request
from sublet.allocator.residency.instances import Instances
from sublet.allocator.residency.memory import Item, Memory
from sublet.allocator.slo_tracker import STALL_S, TBT_S
from sublet.allocator.step_plan import StepPlan
from sublet.protocol.events import LoadReport
from sublet.protocol.slo import TIERS, Tier

OWED_STEP_S, MOST_OWED_S = 0.05, 0.25
# A tenant whose streams add this much to a pass (about four of them) has a use for its whole share.
BACKLOG_PASSES = 1 / 3
ERROR_STEPS = 1000


class Scheduler(BaseScheduler):
    def __init__(
        self, memory: Memory, instances: Instances, swap: Swap, holds_prompts: bool = True
    ) -> None:
        """`holds_prompts` is False for a GPU's memory, as queued prompts are in the host's."""
        self.kv = KVCacheManager(memory, swap)
        super().__init__(self.kv, self.kv if holds_prompts else None)
        self.trials = CrashTrials()
        self.parked: StepPlan | None = None  # a pass that gave way to `priority`
        self.preempted: list[Request] = []  # by the last plan
        self.wake_s = math.inf  # when to plan again, if nothing happens before
        self.errors: deque[float] = deque(maxlen=ERROR_STEPS)
        self._memory = memory
        self._instances = instances
        self._swap = swap
        self._owed_s = self.shares.owed_s
        self._undisturbed_until_s = 0.0
        self._is_planned_ahead = False
        self._next: StepPlan | None = None  # filled during the last pass

    def add(
        self, request: Request, weight: float, now_s: float, decision: Decision = ACCEPT
    ) -> None:
        super().add(request, weight, now_s, decision)
        self._instances.enter(request.instance, now_s)
        self._is_planned_ahead &= decision.verdict == "accept"  # it may deserve another's place
        self._next = None

    def remove(self, request: Request, is_complete: bool, now_s: float) -> None:
        if request.blocks:
            self.kv.stop(request, now_s)
        super().remove(request, is_complete, now_s)
        self.trials.suspects.pop(request, None)
        self._instances.leave(request.instance, now_s)

    def report(self, device: str) -> LoadReport:
        loaded = (item.name for item in self._memory.pools if not item.requires)
        return feasibility.report(device, list(self.queues), loaded, self.kv.max_running)

    def plan_ahead(self, running: StepPlan, began_s: float) -> None:
        """While a GPU runs a pass: plan the next one, as far as that needs none of its tokens.

        The pass's work still counts as to do, from when it began. A place that it frees is given a
        step later. If it only decodes, for all that run, the next batch can be filled too.
        """
        self._review(began_s)
        work = running.work
        is_steady = len(work) == len(self.kv.running) and all(r.is_decoding for r in work)
        if is_steady and not (self._is_planned_ahead or self.trials.suspects):
            self._next = self._fill(list(TIERS), began_s, is_ahead=True)
        self._is_planned_ahead = True

    def plan(self, now_s: float) -> StepPlan | None:
        """A new batch, or the parked one to go on with. Nothing waits for a fuller batch."""
        self.wake_s, self._undisturbed_until_s = math.inf, now_s
        self.preempted = []
        if not self._is_planned_ahead:
            self._review(now_s)
        ahead, self._next, self._is_planned_ahead = self._next, None, False
        if batch := self._confirm(ahead, now_s) or self._choose(now_s):
            for request in batch.work:
                request.is_in_pass = True
        self._swap.save(now_s)
        return batch

    def interrupts(self, batch: StepPlan, now_s: float) -> bool:
        """Asked wherever a pass yields."""
        lanes = self.queues.lanes["priority"]
        if not lanes or batch.tier == "priority":
            return False
        has_work = any(not r.is_in_pass for lane in lanes.values() for r in lane)
        return has_work and now_s >= self._undisturbed_until_s

    def park(self, batch: StepPlan) -> None:
        self.parked, self._owed_s[batch.tier] = batch, 0.0
        self.counters["parked_passes"] += 1

    def abandon(self, batch: StepPlan) -> None:
        """Nothing of this pass counts. Its requests compute the same tokens again."""
        for request in batch.work:
            request.is_in_pass = False
        self._next = None
        if batch is self.parked:
            self.parked = None

    def evict(self, item: Item, now_s: float) -> list[Request]:
        """It has died, or changed on disk. Gives the requests that must now start again."""
        victims = [request for request in self.kv.running if item in request.instance.items]
        if self.parked and not self.parked.work.keys().isdisjoint(victims):
            self.abandon(self.parked)
        for request in victims:
            self.kv.stop(request, now_s)
        self._instances.forget_kv(item)
        if not item.pins:  # a copy of KV may hold it until a later step
            self._memory.unload(item)
        return victims

    def finished(self, batch: StepPlan, seconds: float) -> None:
        """Learn from a pass and charge for it. Then `commit` each of its requests."""
        assert batch.runner
        latency, counts = batch.runner.timing, batch.counts()
        predicted_s = latency.learn(counts, seconds)
        self.errors.append(abs(predicted_s - seconds) / seconds)
        self.counters["steps"] += 1
        self.counters["slices"] += len(batch.work)
        self.counters["rows"] += batch.rows
        # A runner with no KV is a tenant's own graph, which can take what time it likes.
        charged_s = predicted_s if batch.runner.kv.has_kv else seconds
        scale = charged_s / sum(batch.charges_s.values())  # spreads the pass's fixed cost
        received_s = dict.fromkeys(TIERS, 0.0)
        for (tier, tenant), charge_s in batch.charges_s.items():
            self.shares.charge(tier, tenant, charge_s * scale)
            received_s[tier] += charge_s * scale
        for tier, share in GUARANTEED_SHARES.items():
            if self.parked and self.parked.tier == tier and not self._is_backlogged(batch):
                share = JOIN_FACTOR  # it would have joined this step, had it not been parked
            owed_s = self._owed_s[tier] + share * seconds - received_s[tier]
            most_s = MOST_OWED_S if self.queues.lanes[tier] else 0.0
            self._owed_s[tier] = min(max(0.0, owed_s), most_s)

    def commit(self, request: Request, rows: int, tokens: Sequence[int], now_s: float) -> None:
        request.is_in_pass = False
        super().commit(request, rows, tokens, now_s)
        self.kv.commit(request)

    def transferred(self, transfer: Transfer, seconds: float | None, now_s: float) -> None:
        self._swap.ended(transfer, seconds, now_s)
        self.kv.restored(transfer, seconds is None, now_s)

    def _confirm(self, ahead: StepPlan | None, now_s: float) -> StepPlan | None:
        """The batch that was filled ahead, less those that have ended, unless it is outdated."""
        if not ahead or self.parked or self._owed_tier() not in (None, ahead.tier):
            return None
        if not all(request.blocks for request in ahead.work):
            ahead = ahead.less_the_stopped()
        can_run = all(r.is_ready and self.kv.grow(r, now_s) for r in ahead.work)
        if not (ahead.work and can_run):
            return None
        self.counters["steps_planned_ahead"] += 1
        return ahead

    def _choose(self, now_s: float) -> StepPlan | None:
        if not self.parked and (suspect := self.trials.current(now_s)):
            batch = self._try_alone(suspect, now_s)
            # One that is over its cap needs the others to go on and end.
            if batch or self.wake_s < math.inf or (suspect.blocks and not suspect.is_ready):
                return batch
        if self.parked:
            batch = self._fill(["priority"], now_s) if not self._is_parked_due() else None
            if batch is None and self.parked:
                batch, self.parked = self.parked, None
                self._undisturbed_until_s += self._owed_s[batch.tier]
            return batch
        owed = self._owed_tier()
        batch = self._fill(sorted(TIERS, key=lambda tier: tier != owed), now_s)
        if batch and batch.tier == owed:
            self._undisturbed_until_s = math.inf
        return batch

    def _owed_tier(self) -> Tier | None:
        return next((tier for tier, s in self._owed_s.items() if s >= OWED_STEP_S), None)

    def _try_alone(self, suspect: Request, now_s: float) -> StepPlan | None:
        if now_s < self.trials.begins_s:
            self.wake_s = self.trials.begins_s
            return None
        builder = BatchBuilder(self.kv, self.shares.tenants, now_s, is_trial=True)
        builder.offer(suspect.tier, oldest_first([suspect], now_s), math.inf)
        self._undisturbed_until_s = math.inf
        return self._conclude(builder, now_s)

    def _eligible(self, requests: list[Request]) -> list[Request]:
        suspects = self.trials.suspects
        return [r for r in requests if r not in suspects] if suspects else requests

    def _is_parked_due(self) -> bool:
        assert self.parked
        lanes = self.queues.lanes["priority"].values()
        has_prompt = any(not request.is_decoding for lane in lanes for request in lane)
        return self._owed_s[self.parked.tier] >= (OWED_STEP_S if has_prompt else OWED_STEP_S / 5)

    def _groups(self, tiers: list[Tier], batch: StepPlan) -> Iterator[tuple[Tier, list[str]]]:
        for tier in tiers:
            for tenants in self.shares.tenants[tier].groups(self.queues.lanes[tier]):
                yield tier, tenants
                # One tenant's blocked requests may have filled the policy's shortlist.
                if len(tenants) > 1 and not batch.work:
                    yield from ((tier, [tenant]) for tenant in tenants)

    def _fill(self, tiers: list[Tier], now_s: float, is_ahead: bool = False) -> StepPlan | None:
        leftovers, shares = self.admission.leftovers, self.shares.tenants
        builder = BatchBuilder(
            self.kv, shares, now_s, is_ahead=is_ahead, leaves_room=leftovers.leaves_room
        )
        batch = builder.batch
        for tier, tenants in self._groups(tiers, batch):
            lanes = self.queues.lanes[tier]
            requests = [request for tenant in tenants for request in lanes[tenant]]
            if len(tenants) < len(lanes) and not batch.work:
                requests += self._pressing(tier, set(tenants), now_s)
            ranking = self._rank(tier, self._eligible(requests), now_s)
            most_s = self._owed_s[tier] if tier == tiers[0] != "priority" else math.inf
            leftover_s = leftovers.step_s(requests[0], now_s)
            if tier == "flex":
                most_s = min(most_s, leftover_s)
            if max(leftover_s, batch.patience_s) < math.inf:  # timely calls keep coming
                batch.patience_s = 0.0
            ranking = ranking._replace(spare_s=min(ranking.spare_s, leftover_s))
            if builder.offer(tier, ranking, most_s):
                shares[tier].advance(tenants)
                if batch.is_full or self._is_backlogged(batch):
                    break
        return self._conclude(builder, now_s)

    def _pressing(self, tier: Tier, leaders: set[str], now_s: float) -> list[Request]:
        """Other tenants' answers that must not wait for their turn: none is faster than default."""
        return [
            r
            for r in self.kv.running
            if r.is_decoding
            and r.tier == tier != "flex"
            and r.instance.tenant not in leaders
            and now_s >= r.served_s + (TBT_S if r.is_admitted else STALL_S)
        ]

    def _conclude(self, builder: BatchBuilder, now_s: float) -> StepPlan | None:
        for request, load_s in builder.loads_s:
            self.shares.charge(request.tier, request.instance.tenant, load_s)
        self.preempted += builder.victims
        self.counters["preemptions"] += len(builder.victims)
        if self.parked and any(victim.is_in_pass for victim in builder.victims):
            self.abandon(self.parked)
        batch = builder.batch
        if batch.work:
            self.wake_s = builder.wait_until_s()
        elif builder.has_refusal:
            self.wake_s = now_s
        is_ready = batch.work and self.wake_s == math.inf and not builder.needs_victims
        return batch if is_ready else None

    def _is_backlogged(self, batch: StepPlan) -> bool:
        """Whether a tenant in the batch could use the device well by itself."""
        assert batch.runner
        has_prompt = any(not request.is_decoding for request in batch.work)
        return (
            has_prompt
            or max(batch.charges_s.values()) >= BACKLOG_PASSES * batch.runner.timing.pass_s
        )
