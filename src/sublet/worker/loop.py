"""The step loop: plan, run, commit. All of a worker's state belongs to this one thread."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from statistics import fmean

from sublet.allocator import feasibility
from sublet.allocator.admission import Verdict
from sublet.allocator.cache.swap import Swap, Transfer
from sublet.allocator.residency.instances import Instances
from sublet.allocator.residency.memory import Memory
from sublet.allocator.scheduler import Scheduler
from sublet.engine.device import Device
from sublet.errors import SubletError
from sublet.protocol.messages import Generate, InstanceStatus, LoadReport, Output, Status
from sublet.settings import Settings, parse_size
from sublet.store.artifacts import Store
from sublet.worker.base_loop import WorkerLoop
from sublet.worker.copier import Copier
from sublet.worker.embedding.embedder import EmbeddingAnswer
from sublet.worker.executor import ModelExecutor
from sublet.worker.grammar.masks import Masks
from sublet.worker.intake import check_caps, fit, make_request
from sublet.worker.model_registry import Loaded, ModelRegistry
from sublet.worker.profiles import Profiler, Profiles
from sublet.worker.request_state import RequestState
from sublet.worker.request_table import RequestTable, Session

REVIEW_EVERY_S = 0.5


class Loop(WorkerLoop):
    def __init__(self, device: Device, artifacts: Store, settings: Settings) -> None:
        super().__init__(artifacts)
        self._device = device
        self._artifacts = artifacts
        memory = self._memory = Memory(device.memory_bytes or settings.memory_bytes)
        swap = self._swap = Swap(memory, parse_size(settings.swap), settings.swapping != "no-reuse")
        instances = self._instances = Instances(memory, swap.forget, settings.preload)
        parks = settings.preemption == "layers"
        shares = settings.sharing == "tokens"
        scheduler = self._scheduler = Scheduler(
            memory, instances, swap, settings.policy, parks, shares
        )
        profiles = Profiles(
            Path(settings.data) / "profiles", f"{device.name}-{device.isa}x{device.threads}"
        )
        self._residents = ModelRegistry(
            device,
            artifacts,
            memory,
            profiles,
            self._later(self._loaded),
            self._later(memory.released),
        )
        self._profiler = Profiler(profiles, instances, scheduler.admission)
        self._copier = Copier(
            Path(settings.data), self._later(self._copied), settings.swapping == "blocks"
        )
        self._answers = RequestTable(scheduler.remove, self.timeline)
        self._masks = Masks(artifacts, self._answers, self.post)
        self._passes = ModelExecutor(
            scheduler, memory, self._residents, self._answers, self.timeline
        )
        instances.standby.append(self._residents.template)
        self._review_s = 0.0

    def run(self) -> None:
        while self._answers or not self._is_stopping:
            self._turn()
        self._residents.close()

    def release(self, targets: list[str], tenant: str | None) -> None:
        self._instances.delete(targets, time.monotonic(), tenant)
        if tenant:
            self._scheduler.forget(tenant)

    def profile(self, digest: str) -> Future[bool] | None:
        def want() -> Future[bool] | None:
            with contextlib.suppress(SubletError):
                return self._profiler.want(self._residents.model(digest, None))
            return None

        with contextlib.suppress(SubletError):
            self._artifacts.path(digest)  # any download happens on the caller's thread
        return self.ask(want)

    def reserve(self, size_bytes: int) -> bool:
        return self._scheduler.admission.reserve(size_bytes, time.monotonic())

    def unreserve(self, size_bytes: int) -> None:
        self._memory.reserved_bytes -= size_bytes

    def report(self) -> LoadReport:
        return feasibility.report(self._device.name, list(self._answers), self._memory)

    def status(self, targets: list[str] | None) -> Status:
        wanted = None if targets is None else set(targets)
        memory, scheduler = self._memory, self._scheduler
        running, covered = len(scheduler.admission.running), scheduler.promises.covered
        counters = (
            self._counters + scheduler.counters + self._residents.counters + self._swap.counters
        )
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
            length_coverage=fmean(covered) if covered else None,
            device_s=dict(scheduler.device_s),
            instances=[
                InstanceStatus(
                    one.tenant, one.target, state, one.requests, self._residents.pid(one)
                )
                for one in self._instances.known.values()
                if (wanted is None or one.target in wanted)
                and one.tenant
                and (state := one.state) != "cold"
            ],
            load=self.report().load,
        )

    def _turn(self) -> None:
        self._masks.refresh()
        now_s = time.monotonic()
        if now_s >= self._review_s:
            self._review(now_s)
        for request, error in self._scheduler.queues.overdue(now_s):
            self._answers.end(request, "error", error)
        batch = self._scheduler.plan(now_s)
        if self._scheduler.preempted:
            self.timeline.mark("preemption", now_s, now_s, self._scheduler.preempted)
        self._passes.drop_abandoned(batch)
        self._follow_decisions()
        if self._answers:
            self._profiler.busy_s = now_s
        if batch:
            self._answers.send(now_s + batch.seconds)
            self._passes.run(batch, self._listen)
        elif not self._profiler.advance(self._residents.engine, self._listen, now_s):
            self._wait(min(self._review_s, self._scheduler.wake_s) - now_s)
        self._listen()

    def _review(self, now_s: float) -> None:
        self._review_s = now_s + REVIEW_EVERY_S
        self._instances.review(now_s)
        self._downloads.review(now_s)
        self._profiler.save_corrections(self._memory.pools, now_s)
        if self._swap.is_empty:
            self._copier.discard()

    def _follow_decisions(self) -> None:
        self._residents.follow_decisions()
        while self._memory.is_waiting_for_releases:
            self._wait(REVIEW_EVERY_S)
            self._residents.follow_decisions()
        while announced := self._scheduler.trials.announced:
            if (request := announced.pop()) in self._answers:  # it may have ended during the wait
                self._answers.emit(request, Output(id=request.id, on_trial=True))
        for transfer in self._swap.started:
            self._copier.start(transfer, self._residents.engine(transfer.runner).cache)
        self._swap.started.clear()

    def _has_files(self, command: Generate) -> bool:
        return (command.tenant.id, command.target.id) in self._instances.known

    def _accept(self, session: Session, command: Generate) -> float | None:
        self._profiler.pause()
        now_s, tenant, target = time.monotonic(), command.tenant, command.target
        scheduler, verdict = self._scheduler, Verdict(None, [])
        instance = self._instances.known.get((tenant.id, target.id))
        instance = instance or self._residents.describe(tenant.id, target)
        check_caps(command, instance)
        request = make_request(command, instance, fit(command, instance, self._memory), now_s)
        kind = EmbeddingAnswer if target.embeds else RequestState
        answer = kind(command, request, is_cold=instance.state != "warm")
        if command.may_decline:
            verdict = scheduler.consider(request, command.may_evict, now_s)
        if verdict.harm_s is not None:
            return verdict.harm_s
        scheduler.add(request, tenant.weight, now_s, is_validated=command.may_decline)
        self._answers.open(session, answer)
        self._masks.add(answer)
        if command.is_suspect:
            scheduler.trials.suspects[request] = None
        for victim in verdict.victims:
            self._counters["sent_away"] += 1
            self._answers.send_away(victim)
        if not request.instance.latency.is_profiled:
            self._profiler.want(request.instance.model)
        return None

    def _later(self, handler: Callable[..., None]) -> Callable[..., None]:
        return lambda *arguments: self.post(partial(handler, *arguments))

    def _copied(self, transfer: Transfer, seconds: float | None) -> None:
        self._scheduler.transferred(transfer, seconds, time.monotonic())

    def _loaded(self, loaded: Loaded) -> None:
        item = loaded.item
        waiters = [request for request in self._answers if item in request.instance.items]
        if loaded.error:
            self._profiler.give_up(item)
            for request in waiters:
                self._answers.end(request, "error", loaded.error)
            self._memory.unload(item)
            self._instances.forgo(item)
            return
        self._memory.loaded(item, loaded.ended_s - loaded.started_s)
        for request in waiters:
            answer, since_s = self._answers[request], max(loaded.started_s, request.arrival_s)
            answer.load_s = max(answer.load_s, loaded.ended_s - since_s)
