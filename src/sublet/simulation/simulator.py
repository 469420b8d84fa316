"""Runs the real scheduler on the latency model, with a clock that jumps from event to event."""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from sublet import limits
from sublet.allocator.cache.blocks import BlockPool
from sublet.allocator.cache.swap import Swap
from sublet.allocator.prediction.latency import Costs, Latency
from sublet.allocator.request import Prompt, Request
from sublet.allocator.residency.instances import Instance, Instances
from sublet.allocator.residency.memory import Item, Memory
from sublet.allocator.step_plan import StepPlan
from sublet.errors import Overloaded
from sublet.simulation.baselines import GOODPUT, by_policy
from sublet.simulation.workload import Outcome, WorkloadCall

KEEP_ALIVE_S = 60.0
REVIEW_EVERY_S = 0.5
FEW_YIELDS = 8  # enough where `priority` calls are not what is measured, and quicker
NOISE = 0.05  # the deviation of the logarithm of a step's time


class Device(NamedTuple):
    """The defaults are SmolLM2-135M with rank-16 adapters, on two cores."""

    costs: Costs = Costs(8e-3, 0.0, 5.6e-4, 1.5e-4, 2.5e-7, 7e-7, 5e-11, 7e-12)
    memory_bytes: int = 16 << 30
    swap_bytes: int = 4 << 30
    model_bytes: int = 269_000_000
    variant_bytes: int = 9_800_000
    block_bytes: int = 368_640
    yields: int = 60  # in one pass
    name: str = "cpu"  # as a worker reports it
    expert_share: float = 0.0  # of a mixture's experts, that one row uses

    def latency(self) -> Latency:
        return Latency(self.costs, self.expert_share)


def simulate(calls: Iterable[WorkloadCall], device: Device, policy: str = GOODPUT) -> list[Outcome]:
    return Simulation(device, policy).replay(calls)


class Simulation:
    def __init__(self, device: Device, policy: str = GOODPUT) -> None:
        self.now_s = 0.0
        self.outcomes: list[Outcome] = []
        self.memory = Memory(device.memory_bytes)
        self.swap = Swap(self.memory, device.swap_bytes)
        self.instances = Instances(self.memory, self.swap.forget)
        self.scheduler = by_policy(policy)(self.memory, self.instances, self.swap)
        self.live: dict[Request, tuple[Outcome, list[float], tuple[WorkloadCall, ...]]] = {}
        self._device, self._random = device, random.Random(0)
        pool = BlockPool(device.block_bytes, device.memory_bytes)
        self._model = Item(
            "model", "model", device.model_bytes, pool=pool, latency=device.latency()
        )
        self._truths = {self._model: device.latency()}  # the scheduler's own only learn these
        self._variants: dict[tuple[str, str], Item] = {}
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self._passes: dict[StepPlan, tuple[float, int]] = {}  # each one's time, and its yields left
        self._review_s = self._copier_free_s = 0.0

    def replay(self, calls: Iterable[WorkloadCall], until_s: float = math.inf) -> list[Outcome]:
        """What is unfinished at `until_s` has the tokens that it had by then."""
        for call in calls:
            self.at(call.arrival_s, partial(self.send, call, call.then))
        while self.step() and self.now_s < until_s:
            pass
        return self.outcomes + [outcome for outcome, _, _ in self.live.values()]

    def at(self, time_s: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time_s, next(self._numbers), event))

    def has_room_for(self, call: WorkloadCall) -> bool:
        """A worker refuses a call that could never end."""
        tokens = call.prompt_tokens + call.output_tokens
        return tokens <= min(self._room_tokens(self._instance(call)), limits.MAX_POSITIONS)

    def request_for(self, call: WorkloadCall, generated: int = 0) -> Request:
        number, instance = next(self._numbers), self._instance(call)
        return Request(
            str(number),
            instance,
            Prompt([number] * call.prompt_tokens),
            min(call.max_tokens, self._room_tokens(instance) - call.prompt_tokens),
            self.now_s,
            call.tier,
            call.slo,
            call.workflow,
            output=[0] * generated,
        )

    def send(self, call: WorkloadCall, later: tuple[WorkloadCall, ...] = ()) -> None:
        times_s: list[float] = []
        outcome = Outcome(call, self.now_s, times_s)
        if not self.has_room_for(call):
            self.outcomes.append(outcome)
            return
        request = self.request_for(call)
        try:
            decision = self.scheduler.admission.decide(request, self.now_s)
            self.scheduler.add(request, 1.0, self.now_s, decision)
            self.live[request] = outcome, times_s, later
        except Overloaded:
            self.outcomes.append(outcome)

    def end(self, request: Request) -> None:
        outcome, _, later = self.live.pop(request)
        self.outcomes.append(outcome)
        self.scheduler.remove(request, outcome.complete, self.now_s)
        if later and outcome.complete:
            self.at(self.now_s + later[0].arrival_s, partial(self.send, later[0], later[1:]))

    def step(self, until_s: float = math.inf) -> bool:
        """One turn of a worker's loop. False when nothing is left to happen."""
        self._advance(self.now_s)
        if self.now_s >= self._review_s:
            self.instances.review(self.now_s)
            self._review_s = self.now_s + REVIEW_EVERY_S
        for request, _ in self.scheduler.queues.overdue(self.now_s):
            self.end(request)
        batch = self.scheduler.plan(self.now_s)
        self._follow_decisions()
        if batch:
            self._run(batch)
        elif self._events or self.live or until_s < math.inf:
            next_s = self._events[0][0] if self._events else math.inf
            if self.live or min(next_s, until_s) == math.inf:
                next_s = min(next_s, self._review_s)
            self._advance(min(next_s, self.scheduler.wake_s, until_s))
        return bool(self._events or self.live)

    def _run(self, batch: StepPlan) -> None:
        assert batch.runner
        yields, truth = self._device.yields, self._truths[batch.runner]
        whole_s = truth.predict_s(batch.counts()) * self._random.lognormvariate(0, NOISE)
        whole_s, left = self._passes.pop(batch, (whole_s, yields))
        if self._device.name == "cuda":
            self.scheduler.plan_ahead(batch, self.now_s)
        while left := left - 1:
            self._advance(self.now_s + whole_s / yields)
            if self.scheduler.interrupts(batch, self.now_s):
                self._passes = {batch: (whole_s, left)}
                self.scheduler.park(batch)
                return
        self._advance(self.now_s + whole_s / yields)
        self.scheduler.finished(batch, whole_s)
        for request, rows in batch.work.items():
            outcome, times_s, _ = self.live[request]
            draws = rows == request.pending
            self.scheduler.commit(request, rows, [0] if draws else [], self.now_s)
            if draws:
                times_s.append(self.now_s)
            if outcome.complete:
                self.end(request)

    def _advance(self, time_s: float) -> None:
        while self._events and self._events[0][0] <= time_s:
            event_s, _, event = heapq.heappop(self._events)
            self.now_s = max(self.now_s, event_s)
            event()
        self.now_s = max(self.now_s, time_s)

    def _follow_decisions(self) -> None:
        for _, size_bytes in self.memory.unloads:
            self.memory.released(size_bytes)
        self.memory.settle()
        for item in self.memory.loads:
            self.at(self.now_s + item.load_s, partial(self.memory.loaded, item, item.load_s))
        for transfer in self.swap.started:
            seconds = self.swap.copy_s(transfer.size_bytes, len(transfer.runs))
            end_s = self._copier_free_s = max(self._copier_free_s, self.now_s) + seconds
            self.at(end_s, partial(self.scheduler.transferred, transfer, seconds, end_s))
        for pool in self.memory.pools.values():
            pool.released.clear()
        for decisions in (self.memory.loads, self.memory.unloads, self.swap.started):
            decisions.clear()

    def _room_tokens(self, instance: Instance) -> int:
        pool = instance.runner.kv
        blocks = (self.memory.capacity_bytes - instance.size_bytes) // pool.block_bytes
        return pool.layout.room_tokens(blocks)

    def _instance(self, call: WorkloadCall) -> Instance:
        key, size_bytes = (call.tenant, call.function), self._device.variant_bytes
        variant = Item(
            "variant", call.function, size_bytes, call.tenant, multiplies=size_bytes // 2
        )
        items: tuple[Item, ...] = (self._model,)
        if call.function:  # or else it calls the bare backbone
            items += (self._variants.setdefault(key, variant),)
        return self.instances.known.get(key) or Instance(*key, items, self._model, KEEP_ALIVE_S)
