"""The answers under way, and the gateways that they go to."""

import math
import time
from collections.abc import Callable
from queue import SimpleQueue

from sublet.allocator.request import Request
from sublet.errors import SubletError
from sublet.protocol.messages import Message, Output, Reason
from sublet.worker.request_state import RequestState
from sublet.worker.timeline import Timeline

# A message costs the worker and its gateway about a millisecond, on cores that the passes could
# use. So a token in mid-answer waits for later ones, if they will come within this long.
HOLD_S = 0.02


class Session:
    """One gateway's requests, and the outputs on their way to it."""

    def __init__(self) -> None:
        self.requests: dict[str, Request] = {}
        self.outbox: SimpleQueue[Message | None] = SimpleQueue()


class RequestTable(dict[Request, RequestState]):
    def __init__(self, remove: Callable[[Request, bool, float], None], timeline: Timeline) -> None:
        """`remove` takes an ended request from its scheduler."""
        self._remove = remove
        self._timeline = timeline
        self._sessions: dict[Request, Session] = {}
        self._leaving: set[Request] = set()
        self._unsent: dict[Session, list[Output]] = {}
        self._send_by_s = math.inf

    def open(self, session: Session, answer: RequestState) -> None:
        request = answer.request
        self[request] = answer
        self._sessions[request] = session
        session.requests[request.id] = request

    def emit(self, request: Request, output: Output) -> None:
        """An output with a `finish` or a `harm_s` is the request's last."""
        output.is_late = not request.is_on_time
        if output.start:
            output.cached_tokens = request.cached_tokens
            if output.start.cold:
                self._mark_cold_start(request)
        is_middle = output.token is not None and not (output.start or output.finish)
        self.tell(self._sessions[request], output, is_middle and not self[request].is_urgent)
        if output.finish or output.harm_s is not None:
            del self[request], self._sessions.pop(request).requests[request.id]
            self._leaving.discard(request)
            is_complete = bool(output.finish and output.finish.reason in ("stop", "length"))
            self._remove(request, is_complete, time.monotonic())

    def end(self, request: Request, reason: Reason, error: SubletError | None = None) -> None:
        self.emit(request, Output(id=request.id, finish=self[request].finish(reason, error)))

    def cancel(self, request: Request) -> None:
        self[request].is_cancelled = True
        self.let_go(request)

    def send_away(self, request: Request) -> None:
        now_s = time.monotonic()
        self._timeline.mark("preemption", now_s, now_s, [request])
        self._leaving.add(request)
        self.let_go(request)

    def let_go(self, request: Request) -> None:
        """If it is to go. One that is in a pass keeps its memory until the pass has ended."""
        if request.is_in_pass or request not in self:
            return
        if self[request].is_cancelled:
            self.end(request, "cancelled")
        elif request in self._leaving:
            self.emit(request, Output(id=request.id, harm_s=0.0))

    def tell(self, session: Session, output: Output, may_wait: bool = False) -> None:
        self._unsent.setdefault(session, []).append(output)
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
            session, outputs = self._unsent.popitem()
            session.outbox.put(outputs)

    def _mark_cold_start(self, request: Request) -> None:
        """Once for all the requests that waited for it."""
        instance = request.instance
        if request.arrival_s > instance.warmed_s:
            instance.warmed_s = time.monotonic()
            self._timeline.mark("cold_start", request.arrival_s, instance.warmed_s, [request])
