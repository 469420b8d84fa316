"""What a worker needs of an engine, whether that plans its own steps or hands requests to vLLM.

Every engine has the same admission control and queue policy, in its scheduler, and the same table
of requests, through which its outputs go.
"""

import time
from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Any

from sublet.allocator.admission import Decision
from sublet.allocator.base_scheduler import BaseScheduler
from sublet.allocator.request import Request
from sublet.engine.inbox import Inbox
from sublet.engine.request_state import Arrival, RequestState
from sublet.engine.request_table import RequestTable
from sublet.engine.timeline import Timeline
from sublet.protocol.control import Status
from sublet.protocol.events import LoadReport
from sublet.protocol.requests import Input


class EngineCore(ABC):
    """All but `inbox` belongs to the worker's loop."""

    def __init__(self, scheduler: BaseScheduler) -> None:
        self.inbox = Inbox()
        self.timeline = Timeline()
        self.scheduler = scheduler
        self.requests = RequestTable(scheduler, self.timeline, self._remove)

    def add(self, arrival: Arrival) -> Decision:
        """Queue a request unless the decision is to decline it, or raise a refusal."""
        now_s, offer = time.monotonic(), arrival.offer
        state = self._prepare(arrival, now_s)
        admission = self.scheduler.admission
        decision = admission.decide(state.request, now_s, offer.may_decline, offer.may_evict)
        if decision.verdict != "decline":
            self.scheduler.add(state.request, arrival.input.tenant.weight, now_s, decision)
            self.requests.open(state)
            self._added(state)
            for victim in decision.victims:
                self.scheduler.counters["sent_away"] += 1
                self.requests.send_away(victim)
        return decision

    def abort(self, request: Request) -> None:
        self.requests.cancel(request)

    def recall(self, request: Request) -> None:
        if self.scheduler.is_only_queued(request):
            self.scheduler.counters["recalled"] += 1
            self.requests.send_away(request)

    def listen(self) -> None:
        """Do what has been posted, and send the events that are due."""
        self.inbox.drain()
        self.requests.send(time.monotonic())

    def wait(self, timeout_s: float) -> None:
        self.requests.send()
        self.inbox.wait(timeout_s)

    def profile(self, digest: str) -> Future[bool] | None:
        """Time a model's passes, if this engine needs that."""
        return None

    def reserve(self, size_bytes: int) -> bool:
        """Lend memory to a job. Only an engine that keeps a budget has to make room."""
        return True

    def unreserve(self, size_bytes: int) -> None:
        return None

    @abstractmethod
    def step(self) -> float:
        """Do the next piece of work. With none, gives the time at which to ask again, else 0."""

    @abstractmethod
    def has_files(self, input: Input) -> bool:
        """True if that is known without a look at the disk."""

    @abstractmethod
    def load(self) -> LoadReport: ...

    @abstractmethod
    def status(self, targets: list[str] | None) -> Status: ...

    @abstractmethod
    def release(self, targets: list[str], tenant: str | None) -> None:
        """These have been deleted. Free them once their running requests end."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _prepare(self, arrival: Arrival, now_s: float) -> RequestState[Any, Any]:
        """The request as this engine would run it, or the reason why it never could."""

    @abstractmethod
    def _added(self, state: RequestState[Any, Any]) -> None: ...

    def _remove(self, request: Request, is_complete: bool, now_s: float) -> None:
        self.scheduler.remove(request, is_complete, now_s)
