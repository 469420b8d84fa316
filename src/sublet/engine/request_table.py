"""The requests under way, and the way that their events go to their gateways."""

import math
import time
from collections.abc import Callable
from typing import Any

from sublet.allocator.base_scheduler import BaseScheduler
from sublet.allocator.request import Request
from sublet.engine.request_state import RequestState, Session
from sublet.engine.timeline import Timeline
from sublet.errors import SubletError
from sublet.protocol.events import Aborted, Declined, Generated, RequestEvent, is_last

# A message costs the worker and its gateway about a millisecond, on cores that the passes could
# use. So a token in mid-answer waits for later ones, if they will come within this long.
HOLD_S = 0.02


class RequestTable(dict[Request, RequestState[Any, Any]]):
    def __init__(
        self,
        scheduler: BaseScheduler,
        timeline: Timeline,
        remove: Callable[[Request, bool, float], None],
    ) -> None:
        """`remove` takes an ended request from its engine."""
        self._scheduler = scheduler
        self._timeline = timeline
        self._remove = remove
        self._unsent: dict[Session, list[RequestEvent]] = {}
        self._send_by_s = math.inf

    def open(self, state: RequestState[Any, Any]) -> None:
        request = state.session.requests[state.request.id] = state.request
        self[request] = state

    def commit(
        self, request: Request, rows: int, output: object, began_s: float, now_s: float
    ) -> None:
        """A step's output for it counts from here on."""
        state = self[request]
        state.began_s = state.began_s or began_s
        self._scheduler.commit(request, rows, state.accept(output), now_s)
        if event := state.event(now_s):
            if not isinstance(event, Aborted) and event.start and event.start.cold:
                self._mark_cold_start(request)
            self.emit(request, event)
        self.let_go(request)

    def emit(self, request: Request, event: RequestEvent) -> None:
        state = self[request]
        is_middle = isinstance(event, Generated) and not (event.start or event.finish)
        self.tell(state.session, event, may_wait=is_middle and not state.is_urgent)
        if is_last(event):
            del self[request], state.session.requests[request.id]
            self._remove(request, not isinstance(event, Aborted | Declined), time.monotonic())

    def fail(self, request: Request, error: SubletError) -> None:
        self.emit(request, Aborted(request.id, self[request].finish("error", error)))

    def cancel(self, request: Request) -> None:
        self[request].is_cancelled = True
        self.let_go(request)

    def send_away(self, request: Request) -> None:
        now_s = time.monotonic()
        self._timeline.mark("preemption", now_s, now_s, [request])
        self[request].is_leaving = True
        self.let_go(request)

    def let_go(self, request: Request) -> None:
        """If it is to go. One that is in a pass keeps its memory until the pass has ended."""
        if request.is_in_pass or not (state := self.get(request)):
            return
        if state.is_cancelled:
            self.emit(request, Aborted(request.id, state.finish("cancelled")))
        elif state.is_leaving:
            self.emit(request, Declined(request.id, 0.0))

    def tell(self, session: Session, event: RequestEvent, may_wait: bool = False) -> None:
        self._unsent.setdefault(session, []).append(event)
        if not may_wait:
            self._send_by_s = 0.0
        elif self._send_by_s == math.inf:
            self._send_by_s = time.monotonic() + HOLD_S

    def send(self, next_s: float = math.inf) -> None:
        """Unless all that is unsent can wait until `next_s`, the next chance."""
        if next_s < self._send_by_s:
            return
        self._send_by_s = math.inf
        while self._unsent:
            session, events = self._unsent.popitem()
            session.outbox.put(events)

    def _mark_cold_start(self, request: Request) -> None:
        """Once for all the requests that waited for it."""
        instance = request.instance
        if request.arrival_s > instance.warmed_s:
            instance.warmed_s = time.monotonic()
            self._timeline.mark("cold_start", request.arrival_s, instance.warmed_s, [request])
