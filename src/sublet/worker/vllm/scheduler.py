"""Who is in flight at vLLM. The others wait here, where tiers and tenants' shares count."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from sublet.allocator.request import Request
from sublet.allocator.slo_tracker import SloTracker
from sublet.allocator.slots import Slots
from sublet.errors import SubletError, Unavailable
from sublet.protocol.slo import Tier
from sublet.settings import Settings
from sublet.store.artifacts import Artifacts
from sublet.vllm_backend.completions import Chunk
from sublet.vllm_backend.export import Exports
from sublet.vllm_backend.server import Crashed
from sublet.vllm_backend.setup import MODEL_NAME
from sublet.worker.request_table import RequestTable, Session
from sublet.worker.timeline import Timeline, Tokens
from sublet.worker.vllm.adapters import LoadedAdapter, LoadedAdapters, read_needs
from sublet.worker.vllm.background import BackgroundLoop
from sublet.worker.vllm.hosts import Host, Hosts, Key
from sublet.worker.vllm.request_state import VllmRequestState

# True where flex takes only the slots that it is guaranteed.
ORDER: tuple[tuple[Tier, bool], ...] = (
    ("priority", False),
    ("flex", True),
    ("default", False),
    ("flex", False),
)
CHARGE_EVERY_S = 0.005
RECORD_EVERY_S = 0.05
MOST_CRASHES = 2  # of vLLM under one request. Each costs its other callers a start

log = logging.getLogger(__name__)


class VllmScheduler:
    def __init__(
        self,
        artifacts: Artifacts,
        settings: Settings,
        post: Callable[[Callable[[], object]], None],
        timeline: Timeline,
    ) -> None:
        self.slots, self.seats = Slots(), LoadedAdapters()
        self.answers = RequestTable(self.remove, timeline)
        self.has_news = False  # since the last plan
        self._artifacts, self._post = artifacts, post
        self._errands = BackgroundLoop(lambda work: post(partial(self._note, work)))
        self.hosts = Hosts(settings, Exports(artifacts), self._errands, self._of_key, self._fail)
        self._open: dict[Request, VllmRequestState] = {}
        self._promises = SloTracker()
        self._timeline = timeline
        self._unrecorded: dict[Request, Tokens] = {}
        self._charged_s = self._recorded_s = time.monotonic()

    def add(self, session: Session, answer: VllmRequestState, now_s: float) -> None:
        request, seat, tenant = answer.request, answer.seat, answer.command.tenant
        self.slots.queues.add(request)
        self.slots.shares[request.tier].weights[tenant.id] = tenant.weight
        self._promises.make(request, now_s)
        self._open[request], self.has_news = answer, True
        self.answers.open(session, answer)
        if not seat.needs and not seat.instance.requests:
            self._errands.start(self._read(seat), partial(self._was_read, seat))
        seat.instance.requests += 1

    def remove(self, request: Request, is_complete: bool, now_s: float) -> None:
        self._withdraw(self._open.pop(request))
        self.slots.queues.remove(request)
        self._promises.settle(request, is_complete, now_s)
        request.instance.requests -= 1
        request.instance.idle_since_s = now_s

    def forget(self, tenant: str) -> None:
        """It has been deleted."""
        self.slots.device_s.pop(tenant, None)
        self._promises.workflows.forget(tenant)

    def plan(self, now_s: float) -> None:
        self._charge(now_s)
        hosts, self.has_news = self.hosts, False
        hosts.follow_up()
        for leaving in hosts.leaving:
            for request in [r for r, can_resume in leaving.room.inside.items() if can_resume]:
                self._preempt(request)
        full: set[Host] = set()
        for tier, is_guaranteed in ORDER:
            unready: set[LoadedAdapter] = set()
            for request in self.slots.waiting(tier):
                if (answer := self._open.get(request)) and answer.seat not in unready:
                    try:
                        if not self._offer(answer, is_guaranteed, full, now_s):
                            unready.add(answer.seat)
                    except SubletError as error:
                        self._fail(answer, error)

    def record(self, now_s: float) -> None:
        """vLLM's own passes cannot be seen, so what it returned in a while counts as one."""
        is_due = self._unrecorded and now_s >= self._recorded_s + RECORD_EVERY_S
        if is_due or not self.slots.rooms:
            self._timeline.add("pass", self._recorded_s, now_s, self._unrecorded.values())
            self._unrecorded, self._recorded_s = {}, now_s

    def is_starting_for(self, request: Request) -> bool:
        key = self.hosts.key_for(self._open[request])
        return any(host.key == key and host.state == "starting" for host in self.hosts.values())

    def _offer(
        self, answer: VllmRequestState, is_guaranteed: bool, full: set[Host], now_s: float
    ) -> bool:
        """Once one has to wait for a server, later ones do too, or a large one could starve."""
        if not answer.seat.needs or not self.seats.count(answer.seat):
            return False
        host = self.hosts.prepare(answer)
        if not host or host in full or (is_guaranteed and host.room.spare_flex <= 0):
            return False
        if (victims := self.slots.displaced_by(answer.request, host.room)) is None:
            full.update(() if is_guaranteed else (host,))
            return False
        is_adapter = answer.seat.target.variant and not host.key.merged
        model = answer.seat.adapter if is_adapter else MODEL_NAME
        body = answer.body(model, host.server.max_tokens, now_s)
        for request in victims:
            self._preempt(request)
        self.slots.enter(answer.request, host.room)
        host.room.inside[answer.request] = answer.can_resume
        ended = partial(self._ended, answer, answer.streams, host)
        answer.stream = self._errands.start(self._listen(answer, answer.streams, host, body), ended)
        return True

    async def _listen(self, answer: VllmRequestState, number: int, host: Host, body: Any) -> None:
        async with contextlib.aclosing(host.server.complete(body)) as chunks:
            async for chunk in chunks:
                self._post(partial(self._heard, answer, number, host, chunk))

    def _heard(self, answer: VllmRequestState, number: int, host: Host, chunk: Chunk) -> None:
        if number != answer.streams:
            return
        request, now_s = answer.request, time.monotonic()
        self.has_news |= not request.computed
        read_tokens = 0 if request.computed else len(request.tokens)
        if not request.reached:
            # vLLM tells only at the end, which an answer that we cut short never hears.
            request.cached_tokens = host.room.likely_cached(request)
            read_tokens -= request.cached_tokens
            host.room.remember(request)
        try:
            outputs = list(answer.take(chunk, now_s))
        except SubletError as error:
            self._fail(answer, error)
            return
        _, read, generated = self._unrecorded.get(request, (request, 0, 0))
        generated += sum(output.token is not None for output in outputs)
        self._unrecorded[request] = request, read + read_tokens, generated
        host.room.inside[request] = answer.can_resume
        for output in outputs:
            if output.finish:
                host.room.remember(request)
            self.answers.emit(request, output)

    def _ended(
        self, answer: VllmRequestState, number: int, host: Host, error: BaseException | None
    ) -> None:
        if isinstance(error, Crashed):
            self.hosts.crashed(host)
        elif number == answer.streams:
            self._fail(answer, error or Unavailable("vLLM ended this answer early. Send it again."))

    def _preempt(self, request: Request) -> None:
        self.hosts.counters["preemptions"] += 1
        now_s = time.monotonic()
        self._timeline.mark("preemption", now_s, now_s, [request])
        self._withdraw(self._open[request])

    def _withdraw(self, answer: VllmRequestState) -> None:
        self._charge(time.monotonic())
        self.slots.leave(answer.request)
        if answer.stream:
            answer.stream.cancel()
        answer.stream, answer.streams, self.has_news = None, answer.streams + 1, True

    def _fail(self, answer: VllmRequestState, error: BaseException) -> None:
        if isinstance(error, Crashed):
            self._withdraw(answer)
            answer.crashes += 1
            if answer.crashes < MOST_CRASHES:
                return
            error = Unavailable("vLLM kept stopping in mid-answer. Try again.")
        if not isinstance(error, SubletError):
            log.error("Request %s failed", answer.request.id, exc_info=error)
            error = SubletError("The vLLM worker failed. Its log has the cause.")
        self.answers.end(answer.request, "error", error)

    def _charge(self, now_s: float) -> None:
        if now_s < self._charged_s + CHARGE_EVERY_S:
            return
        starting = (host for host in self.hosts.values() if host.state == "starting")
        firsts = [one.request for host in starting for one in self._of_key(host.key)[:1]]
        self.slots.charge(now_s - self._charged_s, firsts)
        self._charged_s = now_s

    def _of_key(self, key: Key) -> list[VllmRequestState]:
        return [one for one in self._open.values() if self.hosts.key_for(one) == key]

    async def _read(self, seat: LoadedAdapter) -> None:
        seat.needs = await asyncio.to_thread(read_needs, seat.target, self._artifacts)

    def _was_read(self, seat: LoadedAdapter, error: BaseException | None) -> None:
        for answer in list(self._open.values()):
            if error and answer.seat is seat:
                self._fail(answer, error)

    def _note(self, work: Callable[[], object]) -> None:
        work()
        self.has_news = True
