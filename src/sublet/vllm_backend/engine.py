"""vLLM as an engine. Requests wait here, under Sublet's queue policy, until it has a slot."""

import contextlib
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from sublet import system
from sublet.allocator import feasibility
from sublet.allocator.request import Request
from sublet.allocator.slots import SlotScheduler
from sublet.engine.core import EngineCore
from sublet.engine.generation import GenerationState
from sublet.engine.request_state import Arrival, RequestState
from sublet.errors import SubletError, Unavailable
from sublet.protocol.control import InstanceStatus, Status
from sublet.protocol.events import LoadReport
from sublet.protocol.requests import Generate, Input
from sublet.protocol.slo import Tier
from sublet.settings import Settings
from sublet.store.artifacts import Artifacts
from sublet.vllm_backend.adapters import LoadedAdapters
from sublet.vllm_backend.background import BackgroundLoop
from sublet.vllm_backend.completions import Chunk
from sublet.vllm_backend.export import Exports
from sublet.vllm_backend.flight import Flight, can_resume
from sublet.vllm_backend.hosts import Host, Hosts, Key
from sublet.vllm_backend.meter import StepMeter
from sublet.vllm_backend.server import Crashed
from sublet.vllm_backend.setup import MODEL_NAME, Setup

DEVICE = "vllm"
REVIEW_EVERY_S = 0.25
CHARGE_EVERY_S = 0.005
MOST_CRASHES = 2  # of vLLM under one request. Each costs its other callers a start

log = logging.getLogger(__name__)


class VllmEngine(EngineCore):
    scheduler: SlotScheduler

    def __init__(self, artifacts: Artifacts, settings: Settings) -> None:
        setup = Setup(settings)
        super().__init__(SlotScheduler(setup.max_sequences))
        self._adapters = LoadedAdapters(artifacts)
        self._background = BackgroundLoop(self.inbox.later(self._note))
        self._hosts = Hosts(
            setup,
            settings,
            Exports(artifacts),
            self._background,
            self.scheduler,
            self._of_key,
            self._fail,
        )
        self._flights: dict[Request, Flight] = {}
        self._has_news = False  # since the last plan
        self._charged_s, self._review_s = time.monotonic(), 0.0
        self._meter = StepMeter(self.timeline, self._charged_s)

    def step(self) -> float:
        now_s = time.monotonic()
        self._meter.review(now_s, self.scheduler.rooms)
        if now_s >= self._review_s:
            self._review(now_s)
        if self._has_news:
            self._plan(now_s)
        return 0.0 if self._has_news else self._review_s

    def has_files(self, input: Input) -> bool:
        return (input.tenant.id, input.target.id) in self._adapters

    def release(self, targets: list[str], tenant: str | None) -> None:
        for (owner, target), adapter in self._adapters.items():
            adapter.instance.is_deleted |= target in targets or owner == tenant
        if tenant:
            self.scheduler.forget(tenant)

    def load(self) -> LoadReport:
        up = (h.key.model for h in self._hosts.values() if h.state in ("starting", "awake"))
        slots = self.scheduler.capacity.max_running
        return feasibility.report(DEVICE, list(self.requests), up, slots)

    def status(self, targets: list[str] | None) -> Status:
        hosts, scheduler, gpus_bytes = self._hosts, self.scheduler, self._hosts.setup.gpus_bytes
        awake = [host for host in hosts.values() if host.state == "awake"]
        pids = {one: h.server.pid for h in awake for one, is_in in h.adapters.items() if is_in}
        return Status(
            device=DEVICE,
            isa="cuda" if gpus_bytes else "cpu",
            threads=system.usable_cores(),
            kernels=[DEVICE],
            memory_bytes=sum(gpus_bytes) or hosts.memory_bytes,
            resident_bytes=sum(host.size_bytes for host in awake),
            preloaded_bytes=0,
            reserved_bytes=0,
            kv_bytes=0,
            swap_bytes=0,
            waiting=len(self.requests) - len(scheduler.rooms),
            running=len(scheduler.rooms),
            counters=dict(scheduler.counters),
            latency_error=None,
            length_coverage=scheduler.slos.length_coverage,
            device_s=dict(scheduler.shares.device_s),
            instances=[
                InstanceStatus(
                    *key, "warm" if one in pids else "loading", one.instance.requests, pids.get(one)
                )
                for key, one in self._adapters.items()
                if (targets is None or key[1] in targets) and (one in pids or one.instance.requests)
            ],
            load=self.load().load,
        )

    def close(self) -> None:
        self._hosts.close()

    def _prepare(self, arrival: Arrival, now_s: float) -> RequestState[Any, Any]:
        input, adapter = arrival.input, self._adapters.of(arrival.input)
        assert isinstance(input, Generate)
        if arrival.offer.generated and arrival.offer.may_decline and not can_resume(input):
            raise Unavailable("Our own engine would go on with it, where vLLM must draw it again.")
        awake = [host for host in self._hosts.values() if host.state == "awake"]
        is_warm = any(host.adapters.get(adapter) for host in awake)
        for item in adapter.instance.items:  # admission counts the time to load the absent ones
            item.state = "ready" if is_warm or any(h.model is item for h in awake) else "absent"
        state = GenerationState(
            arrival, adapter.instance, input.max_tokens, lambda: adapter.words, not is_warm, now_s
        )
        state.request.can_resume = can_resume(input)
        return state

    def _added(self, state: RequestState[Any, Any]) -> None:
        assert isinstance(state, GenerationState)
        adapter = self._adapters[state.input.tenant.id, state.input.target.id]
        self._flights[state.request], self._has_news = Flight(state, adapter), True
        adapter.instance.requests += 1

    def _remove(self, request: Request, is_complete: bool, now_s: float) -> None:
        if request.computed:
            self.scheduler.rooms[request].remember(request)
        self._withdraw(self._flights.pop(request))
        self.scheduler.remove(request, is_complete, now_s)
        request.instance.requests -= 1
        request.instance.idle_since_s = now_s

    def _review(self, now_s: float) -> None:
        self._review_s, self._has_news = now_s + REVIEW_EVERY_S, True
        self._adapters.expire(now_s)
        self._hosts.review()

    def _refuse_overdue(self, now_s: float) -> None:
        starting = {host.key for host in self._hosts.values() if host.state == "starting"}
        for request, error in self.scheduler.queues.overdue(now_s):
            # A large model's start is slow, and has a limit of its own.
            if request.slo.strict or self._hosts.key_for(self._flights[request]) not in starting:
                self.requests.fail(request, error)

    def _plan(self, now_s: float) -> None:
        self._charge(now_s)
        self._refuse_overdue(now_s)
        hosts, self._has_news = self._hosts, False
        hosts.follow_up()
        for leaving in hosts.leaving:
            for request in [r for r in leaving.room.inside if r.is_interruptible]:
                self._preempt(request)
        full: set[Host] = set()
        stuck: set[tuple[Key, Tier, bool]] = set()
        for request, is_owed in self.scheduler.waiting(now_s):
            flight = self._flights.get(request)
            if flight and (alike := (hosts.key_for(flight), request.tier, is_owed)) not in stuck:
                try:
                    if not self._offer(flight, is_owed, full, now_s):
                        stuck.add(alike)
                except SubletError as error:
                    self._fail(flight, error)

    def _offer(self, flight: Flight, is_owed: bool, full: set[Host], now_s: float) -> bool:
        """False if the others of its tier need not be offered to its server now.

        Once one has to wait for a slot, later ones do too, or a large one could starve.
        """
        scheduler, request, adapter = self.scheduler, flight.request, flight.adapter
        if not self._adapters.count(adapter):
            return True
        if not (host := self._hosts.prepare(flight)):
            return False
        if not self._hosts.has_loaded(host, adapter) or host in full:
            return True
        if is_owed and not scheduler.is_guaranteed(request, host.room):
            return False
        if (victims := scheduler.displaced_by(request, host.room)) is None:
            full.update(() if is_owed else (host,))
            return not is_owed
        model = adapter.name if adapter.target.variant and not host.key.merged else MODEL_NAME
        body = flight.body(model, host.server.max_tokens, now_s)
        for victim in victims:
            self._preempt(victim)
        scheduler.enter(request, host.room)
        listening = self._listen(flight, flight.streams, host, body)
        ended = partial(self._ended, flight, flight.streams, host)
        flight.stream = self._background.start(listening, ended)
        return True

    async def _listen(self, flight: Flight, number: int, host: Host, body: Any) -> None:
        async with contextlib.aclosing(host.server.complete(body)) as chunks:
            async for chunk in chunks:
                self.inbox.post(partial(self._heard, flight, number, host, chunk))

    def _heard(self, flight: Flight, number: int, host: Host, chunk: Chunk) -> None:
        if number != flight.streams:
            return
        request = flight.request
        try:
            output = flight.output(chunk)
        except SubletError as error:
            self._fail(flight, error)
            return
        if output is None:
            return
        start = request.computed
        if not start:
            # vLLM tells only at the end, which an answer that we cut short never hears.
            start, self._has_news = host.room.likely_cached(request), True
            host.room.remember(request)
        is_told = flight.is_first and chunk.cached_tokens is not None
        self.scheduler.found_cached(request, start, chunk.cached_tokens if is_told else None)
        self._meter.note(request, start, len(output.tokens) if request.max_tokens else 0)
        self.requests.commit(request, request.pending, output, flight.sent_s, time.monotonic())

    def _ended(self, flight: Flight, number: int, host: Host, error: BaseException | None) -> None:
        if isinstance(error, Crashed):
            self._hosts.crashed(host)
        elif number == flight.streams:
            self._fail(flight, error or Unavailable("vLLM ended this answer early. Send it again."))

    def _preempt(self, request: Request) -> None:
        self.scheduler.counters["preemptions"] += 1
        now_s = time.monotonic()
        self.timeline.mark("preemption", now_s, now_s, [request])
        self._withdraw(self._flights[request])

    def _withdraw(self, flight: Flight) -> None:
        self._charge(now_s := time.monotonic())
        self.scheduler.leave(flight.request, now_s)
        flight.waiting_since_s = now_s
        if flight.stream:
            flight.stream.cancel()
        flight.stream, flight.streams, self._has_news = None, flight.streams + 1, True

    def _fail(self, flight: Flight, error: BaseException) -> None:
        if isinstance(error, Crashed):
            self._withdraw(flight)
            flight.state.crashes += 1
            if flight.state.crashes < MOST_CRASHES:
                return
            error = Unavailable("vLLM kept stopping in mid-answer. Try again.")
        if not isinstance(error, SubletError):
            log.error("Request %s failed", flight.request.id, exc_info=error)
            error = SubletError("The vLLM worker failed. Its log has the cause.")
        self.requests.fail(flight.request, error)

    def _charge(self, now_s: float) -> None:
        if now_s < self._charged_s + CHARGE_EVERY_S:
            return
        starting = (host for host in self._hosts.values() if host.state == "starting")
        firsts = [one.request for host in starting for one in self._of_key(host.key)[:1]]
        self.scheduler.charge(now_s - self._charged_s, firsts)
        self._charged_s = now_s

    def _of_key(self, key: Key) -> list[Flight]:
        return [one for one in self._flights.values() if self._hosts.key_for(one) == key]

    def _note(self, work: Callable[[], object]) -> None:
        work()
        self._has_news = True
