"""The one scheduler of a device. docs/scheduling.md has the whole design.

Each step, requests are offered a place by tier (QLLM), then by their tenants' shares, then in the
policy's order (JITServe). The first to be ready chooses the runner. Later groups only ride along,
in a short step, and only while nobody before them could use the whole device.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator

from sublet.allocator.admission import AdmissionController, Verdict
from sublet.allocator.batch_builder import RIDE_FACTOR, BatchBuilder
from sublet.allocator.cache.blocks import BLOCK_TOKENS
from sublet.allocator.cache.manager import KVCacheManager
from sublet.allocator.cache.swap import Swap, Transfer
from sublet.allocator.fairness import FairShares
from sublet.allocator.placement.trials import CrashTrials
from sublet.allocator.policy import POLICIES, PolicyName, oldest_first
from sublet.allocator.queues import Queues
from sublet.allocator.request import Request
from sublet.allocator.residency.instances import Instances
from sublet.allocator.residency.memory import Memory
from sublet.allocator.slo_tracker import SloTracker, look_ahead, note_token, promise
from sublet.allocator.step_plan import StepPlan
from sublet.protocol.slo import TIERS, Tier

# Of the device's time, what a tier is guaranteed while those above it could use it all.
GUARANTEED_SHARES: dict[Tier, float] = {"default": 0.2, "flex": 0.05}
OWED_STEP_S, MOST_OWED_S = 0.05, 0.25
# A tenant whose streams add this much to a pass (about four of them) has a use for its whole share.
BACKLOG_PASSES = 1 / 3
ERROR_STEPS = 1000


class Scheduler:
    def __init__(
        self,
        memory: Memory,
        instances: Instances,
        swap: Swap,
        policy: PolicyName = "goodput",
        parks: bool = True,
        shares_device: bool = True,
    ) -> None:
        """Without `shares_device`, a baseline, a model keeps the device until it has no request."""
        self.queues = Queues()
        self.entry = AdmissionController(self.queues, memory)
        self.trials = CrashTrials()
        self.admission = KVCacheManager(memory, swap)
        self.promises = SloTracker()
        self.parked: StepPlan | None = None  # a pass that gave way to `priority`
        self.preempted: list[Request] = []  # by the last plan
        self.wake_s = math.inf  # when to plan again, if nothing happens before
        self.counters: Counter[str] = Counter()
        self.device_s: dict[str, float] = {}
        self.errors: deque[float] = deque(maxlen=ERROR_STEPS)
        self._instances = instances
        self._swap = swap
        self._policy = POLICIES[policy]
        self._is_baseline = policy != "goodput"  # no tiers and no shares
        self._parks = parks and not self._is_baseline
        self._shares_device = shares_device
        self._shares = {tier: FairShares() for tier in TIERS}
        self._owed_s = dict.fromkeys(GUARANTEED_SHARES, 0.0)
        self._undisturbed_until_s = 0.0

    def consider(self, request: Request, may_evict: bool, now_s: float) -> Verdict:
        """Try on paper a request that another worker could take instead."""
        promise(request, now_s)
        return self.entry.consider(request, may_evict, now_s)

    def add(
        self, request: Request, weight: float, now_s: float, is_validated: bool = False
    ) -> None:
        self.queues.add(request)
        self._shares[request.tier].weights[request.instance.tenant] = weight
        self._instances.enter(request.instance, now_s)
        self.promises.make(request, now_s)
        is_plain = self._is_baseline or not self._shares_device
        self.entry.add(request, is_validated or is_plain, now_s)

    def remove(self, request: Request, is_complete: bool, now_s: float) -> None:
        if request.blocks:
            self.admission.stop(request, now_s)
        self.queues.remove(request)
        self.entry.remove(request)
        self.trials.suspects.pop(request, None)
        self.promises.settle(request, is_complete, now_s)
        self._instances.leave(request.instance, now_s)

    def forget(self, tenant: str) -> None:
        """It has been deleted."""
        self.device_s.pop(tenant, None)
        self.promises.workflows.forget(tenant)

    def plan(self, now_s: float) -> StepPlan | None:
        """A new batch, or the parked one to go on with. Nothing waits for a fuller batch."""
        self.wake_s, self._undisturbed_until_s = math.inf, now_s
        self.preempted = []
        self.queues.age(now_s)
        self.entry.review(now_s)
        if not self.parked and (suspect := self.trials.current(now_s)):
            batch = self._try_alone(suspect, now_s)
            # One that is over its cap needs the others to go on and end.
            if batch or self.wake_s < math.inf or (suspect.blocks and not suspect.is_ready):
                return batch
        owed = next((tier for tier, s in self._owed_s.items() if s >= OWED_STEP_S), None)
        if self.parked:
            batch = self._fill(["priority"], now_s) if not self._is_parked_due() else None
            if batch is None and self.parked:
                batch, self.parked = self.parked, None
                self._undisturbed_until_s += self._owed_s[batch.tier]
        else:
            batch = self._fill(sorted(TIERS, key=lambda tier: tier != owed), now_s)
            if batch and batch.tier == owed:
                self._undisturbed_until_s = math.inf
        self._swap.save(now_s)
        return batch

    def interrupts(self, batch: StepPlan, now_s: float) -> bool:
        """Asked wherever a pass yields."""
        lanes = self.queues.lanes["priority"]
        if not lanes or not self._parks or batch.tier == "priority":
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
        if batch is self.parked:
            self.parked = None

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
            self._charge(tier, tenant, charge_s * scale)
            received_s[tier] += charge_s * scale
        for tier, share in GUARANTEED_SHARES.items():
            if self.parked and self.parked.tier == tier and not self._is_backlogged(batch):
                share = RIDE_FACTOR  # it would have ridden along, had it not been parked
            owed_s = self._owed_s[tier] + share * seconds - received_s[tier]
            most_s = MOST_OWED_S if self.queues.lanes[tier] else 0.0
            self._owed_s[tier] = min(max(0.0, owed_s), most_s)

    def commit(self, request: Request, rows: int, token: int | None, now_s: float) -> None:
        first = request.computed // BLOCK_TOKENS
        if not request.reached:
            request.cached_tokens = min(request.computed, request.prompt_tokens)
        request.is_in_pass = False
        request.computed += rows
        request.reached = max(request.reached, request.computed)
        if request.computed // BLOCK_TOKENS > first:
            for index, key in enumerate(request.keys(request.computed)[first:], first):
                request.instance.runner.kv.publish(request.blocks[index], key)
        if not request.pending:
            note_token(request, now_s)
        if token is not None:
            request.tokens.append(token)
        request.served_s = now_s
        look_ahead(request, now_s)

    def transferred(self, transfer: Transfer, seconds: float | None, now_s: float) -> None:
        self._swap.ended(transfer, seconds, now_s)
        self.admission.restored(transfer, seconds is None, now_s)

    def _try_alone(self, suspect: Request, now_s: float) -> StepPlan | None:
        if now_s < self.trials.begins_s:
            self.wake_s = self.trials.begins_s
            return None
        planning = BatchBuilder(self.admission, self._shares, now_s, is_trial=True)
        planning.offer(suspect.tier, oldest_first([suspect], now_s), math.inf)
        self._undisturbed_until_s = math.inf
        return self._conclude(planning, now_s)

    def _eligible(self, requests: list[Request]) -> list[Request]:
        if suspects := self.trials.suspects:
            requests = [request for request in requests if request not in suspects]
        if not self._shares_device:
            first = next(iter(self.entry.runners), None)
            requests = [request for request in requests if request.instance.runner is first]
        return requests

    def _is_parked_due(self) -> bool:
        assert self.parked
        lanes = self.queues.lanes["priority"].values()
        has_prompt = any(not request.is_decoding for lane in lanes for request in lane)
        return self._owed_s[self.parked.tier] >= (OWED_STEP_S if has_prompt else OWED_STEP_S / 5)

    def _groups(self, tiers: list[Tier], batch: StepPlan) -> Iterator[tuple[Tier, list[str]]]:
        for tier in tiers:
            for tenants in self._shares[tier].groups(self.queues.lanes[tier]):
                yield tier, tenants
                # One tenant's blocked requests may have filled the policy's shortlist.
                if len(tenants) > 1 and not batch.work:
                    yield from ((tier, [tenant]) for tenant in tenants)

    def _fill(self, tiers: list[Tier], now_s: float) -> StepPlan | None:
        planning = BatchBuilder(self.admission, None if self._is_baseline else self._shares, now_s)
        batch = planning.batch
        if self._is_baseline:
            requests = self._eligible(list(self.queues))
            planning.offer("default", self._policy(requests, now_s), math.inf)
        for tier, tenants in () if self._is_baseline else self._groups(tiers, batch):
            lanes = self.queues.lanes[tier]
            requests = self._eligible([request for tenant in tenants for request in lanes[tenant]])
            ranking = (oldest_first if tier == "flex" else self._policy)(requests, now_s)
            most_s = self._owed_s[tier] if tier == tiers[0] != "priority" else math.inf
            if planning.offer(tier, ranking, most_s):
                self._shares[tier].advance(tenants)
                if batch.is_full or self._is_backlogged(batch):
                    break
        return self._conclude(planning, now_s)

    def _conclude(self, planning: BatchBuilder, now_s: float) -> StepPlan | None:
        for request, load_s in planning.loads_s:
            self._charge(request.tier, request.instance.tenant, load_s)
        self.preempted += planning.victims
        self.counters["preemptions"] += len(planning.victims)
        if self.parked and any(victim.is_in_pass for victim in planning.victims):
            self.abandon(self.parked)
        batch = planning.batch
        if batch.work:
            self.wake_s = planning.wait_until_s()
        elif planning.has_refusal:
            self.wake_s = now_s
        if not batch.work or self.wake_s < math.inf:
            return None
        for request in batch.work:
            request.is_in_pass = True
        return batch

    def _is_backlogged(self, batch: StepPlan) -> bool:
        """Whether a tenant in the batch could use the device well by itself."""
        assert batch.runner
        has_prompt = any(not request.is_decoding for request in batch.work)
        return (
            has_prompt
            or max(batch.charges_s.values()) >= BACKLOG_PASSES * batch.runner.timing.pass_s
        )

    def _charge(self, tier: Tier, tenant: str, seconds: float) -> None:
        self._shares[tier].charge(tenant, seconds)
        self.device_s[tenant] = self.device_s.get(tenant, 0.0) + seconds
