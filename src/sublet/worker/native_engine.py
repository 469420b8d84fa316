"""Our own engine: each step is planned, executed and committed."""

import contextlib
import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from sublet.allocator.cache.swap import Swap, Transfer
from sublet.allocator.request import Request
from sublet.allocator.residency.instances import Instances
from sublet.allocator.residency.memory import Memory
from sublet.allocator.scheduler import Scheduler
from sublet.allocator.speculation import Proposal, add_drafts
from sublet.allocator.step_plan import StepPlan
from sublet.engine.core import EngineCore
from sublet.engine.device import Device
from sublet.engine.embedding import DecoderState, GraphState
from sublet.engine.generation import GenerationState
from sublet.engine.request_state import Arrival, RequestState
from sublet.errors import SubletError
from sublet.protocol.control import InstanceStatus, Status
from sublet.protocol.events import LoadReport, OnTrial
from sublet.protocol.requests import Embed, Input
from sublet.settings import Settings
from sublet.store.artifacts import Store
from sublet.worker.copier import Copier
from sublet.worker.executor import ModelExecutor
from sublet.worker.grammar.masks import Masks
from sublet.worker.intake import check_caps, fit
from sublet.worker.model_registry import Loaded, ModelRegistry
from sublet.worker.profiles import Profiler, Profiles
from sublet_client.sizes import parse_size

REVIEW_EVERY_S = 0.5


class NativeEngine(EngineCore):
    scheduler: Scheduler

    def __init__(
        self,
        device: Device,
        artifacts: Store,
        settings: Settings,
        scheduler: type[Scheduler] = Scheduler,
    ) -> None:
        self._device = device
        memory = self._memory = Memory(device.memory_bytes or settings.memory_bytes)
        swap = self._swap = Swap(memory, parse_size(settings.swap), settings.swapping != "no-reuse")
        instances = self._instances = Instances(memory, swap.forget, settings.preload)
        super().__init__(scheduler(memory, instances, swap, device.memory_bytes is None))
        data, later = Path(settings.data), self.inbox.later
        profiles = self._profiles = Profiles(
            data / "profiles", f"{device.name}-{device.isa}x{device.threads}"
        )
        self._registry = ModelRegistry(
            device, artifacts, memory, profiles, later(self._loaded), later(memory.released)
        )
        self._profiler = Profiler(profiles, instances, self.scheduler.kv)
        self._copier = Copier(data, later(self._copied), settings.swapping == "blocks")
        self._masks = Masks(artifacts, self.requests, self.inbox.post)
        self._executor = ModelExecutor(
            self.scheduler, self._registry, self.requests, self.timeline, self._masks
        )
        self._speculates = settings.speculation == "on"
        instances.standby.append(self._registry.template)
        self._review_s = 0.0

    def step(self) -> float:
        scheduler = self.scheduler
        self._masks.refresh()
        now_s = time.monotonic()
        if now_s >= self._review_s:
            self._review(now_s)
        for request, error in scheduler.queues.overdue(now_s):
            self.requests.fail(request, error)
        plan = scheduler.plan(now_s)
        if scheduler.preempted:
            self.timeline.mark("preemption", now_s, now_s, scheduler.preempted)
        if plan and self._speculates and not self._executor.has_begun(plan):
            add_drafts(plan, self._propose, scheduler.kv, now_s)
        self._executor.drop_abandoned(plan)
        self._follow_decisions()
        if self.requests:
            self._profiler.busy_s = now_s
        if plan:
            self.requests.send(now_s + plan.seconds)
            self._executor.run(plan, partial(self._meanwhile, plan, now_s))
        elif not self._profiler.advance(self._registry.model_runner, self.listen, now_s):
            return min(self._review_s, scheduler.wake_s)
        return 0.0

    def has_files(self, input: Input) -> bool:
        instance = self._instances.known.get((input.tenant.id, input.target.id))
        return instance is not None and instance.is_loaded

    def release(self, targets: list[str], tenant: str | None) -> None:
        self._instances.delete(targets, time.monotonic(), tenant)
        if tenant:
            self.scheduler.forget(tenant)

    def profile(self, digest: str) -> Future[bool] | None:
        with contextlib.suppress(SubletError):
            return self._profiler.want(self._registry.model(digest, None))
        return None

    def reserve(self, size_bytes: int) -> bool:
        return self.scheduler.kv.reserve(size_bytes, time.monotonic())

    def unreserve(self, size_bytes: int) -> None:
        self.scheduler.kv.unreserve(size_bytes)

    def load(self) -> LoadReport:
        return self.scheduler.report(self._device.name)

    def close(self) -> None:
        self._registry.close()

    def status(self, targets: list[str] | None) -> Status:
        wanted = None if targets is None else set(targets)
        memory, scheduler = self._memory, self.scheduler
        running = len(scheduler.kv.running)
        counters = scheduler.counters + self._registry.counters + self._swap.counters
        return Status(
            device=self._device.name,
            isa=self._device.isa,
            threads=self._device.threads,
            kernels=self._device.kernels(),
            memory_bytes=memory.capacity_bytes,
            resident_bytes=memory.resident_bytes,
            preloaded_bytes=sum(item.size_bytes for item in memory.resident if not item.keepers),
            reserved_bytes=memory.reserved_bytes,
            kv_bytes=memory.kv_bytes,
            swap_bytes=self._swap.used_bytes,
            waiting=max(0, len(scheduler.queues) - running),
            running=running,
            counters=dict(counters, swap_copies=self._copier.copies),
            latency_error=fmean(scheduler.errors) if scheduler.errors else None,
            length_coverage=scheduler.slos.length_coverage,
            device_s=dict(scheduler.shares.device_s),
            instances=[
                InstanceStatus(one.tenant, one.target, state, one.requests, self._registry.pid(one))
                for one in self._instances.known.values()
                if (wanted is None or one.target in wanted)
                and one.tenant
                and (state := one.state) != "cold"
            ],
            load=self.load().load,
            profiles=self._profiles.export(self._device.name, memory.capacity_bytes),
        )

    def _prepare(self, arrival: Arrival, now_s: float) -> RequestState[Any, Any]:
        self._profiler.pause()
        tenant_id, target = arrival.input.tenant.id, arrival.input.target
        instance = self._instances.known.get((tenant_id, target.id))
        instance = instance or self._registry.describe(tenant_id, target)
        check_caps(arrival.input, instance)
        max_tokens, is_cold = fit(arrival, instance, self._memory), instance.state != "warm"
        if isinstance(arrival.input, Embed):
            return (GraphState if target.embeds else DecoderState)(
                arrival, instance, is_cold, now_s
            )
        vocabularies = partial(self._registry.vocabularies, instance)
        return GenerationState(arrival, instance, max_tokens, vocabularies, is_cold, now_s)

    def _added(self, state: RequestState[Any, Any]) -> None:
        request = state.request
        if isinstance(state, GenerationState):
            self._masks.add(state)
        if state.offer.is_suspect:
            self.scheduler.trials.suspects[request] = None
        if not request.instance.latency.is_profiled:
            self._profiler.want(request.instance.model)

    def _meanwhile(self, running: StepPlan, began_s: float) -> None:
        self.listen()
        if self._device.name == "cuda":  # on a CPU it would take the pass's own cores
            self.scheduler.plan_ahead(running, began_s)

    def _propose(self, request: Request) -> Proposal:
        state = self.requests[request]
        assert isinstance(state, GenerationState)
        return state.propose(self._memory.histories.of(request.instance.scope))

    def _remove(self, request: Request, is_complete: bool, now_s: float) -> None:
        if is_complete and request.output and self._speculates:
            self._memory.remember(request.instance.scope, request.output)
        super()._remove(request, is_complete, now_s)

    def _review(self, now_s: float) -> None:
        self._review_s = now_s + REVIEW_EVERY_S
        self._instances.review(now_s)
        self._profiler.save_corrections(self._memory.pools, now_s)
        if self._swap.is_empty:
            self._copier.discard()

    def _follow_decisions(self) -> None:
        self._registry.follow_decisions()
        while self._memory.is_waiting_for_releases:
            self.wait(REVIEW_EVERY_S)
            self._registry.follow_decisions()
        while announced := self.scheduler.trials.announced:
            if (request := announced.pop()) in self.requests:  # it may have ended during the wait
                self.requests.emit(request, OnTrial(request.id))
        for transfer in self._swap.started:
            self._copier.start(transfer, self._registry.model_runner(transfer.runner).cache)
        self._swap.started.clear()

    def _copied(self, transfer: Transfer, seconds: float | None) -> None:
        self.scheduler.transferred(transfer, seconds, time.monotonic())

    def _loaded(self, loaded: Loaded) -> None:
        item = loaded.item
        waiters = [request for request in self.requests if item in request.instance.items]
        if loaded.error:
            self._profiler.give_up(item)
            for request in waiters:
                self.requests.fail(request, loaded.error)
            self._memory.unload(item)
            self._instances.forgo(item)
            return
        self._memory.loaded(item, loaded.ended_s - loaded.started_s)
        for request in waiters:
            state, since_s = self.requests[request], max(loaded.started_s, request.arrival_s)
            state.load_s = max(state.load_s, loaded.ended_s - since_s)
