"""Finds each request a worker, and another whenever that one declines it, sends it away or dies."""

import logging
import time
from collections.abc import Callable, Iterable

from sublet.allocator.placement.moves import Moves
from sublet.allocator.placement.quarantine import MOST_CRASHES, TRIAL_TOKENS, CrashQuarantine
from sublet.allocator.placement.router import ANY_POOL, Need, Placement
from sublet.errors import SubletError, Unavailable
from sublet.platform.calls.stream import Stream
from sublet.protocol.events import Declined, Event, LoadReport, OnTrial, Outcome
from sublet.protocol.requests import Abort, Add, Command, Offer, Recall

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, send: Callable[[str, Command], None], wait_s: float) -> None:
        """`wait_s` is how long a request is held while no worker can run it."""
        self.placement = Placement()
        self._moves: Moves[Stream] = Moves(self.placement)
        self.streams: dict[str, Stream] = {}
        self.pending: dict[str, Stream] = {}  # those that wait for a worker to exist
        self.failovers = 0
        self.heard: set[str] = set()  # workers that did work for us since `Demand` last looked
        self._send = send
        self._wait_s = wait_s
        self._quarantine = CrashQuarantine()

    def start(self, streams: Iterable[Stream]) -> None:
        """Each ends with a `Finish`, whatever becomes of the workers."""
        for stream in streams:
            self.streams[stream.id] = stream
            self._place(stream)

    def cancel(self, streams: Iterable[Stream]) -> None:
        for stream in streams:
            if stream.id in self.streams and not stream.is_cancelled:
                stream.is_cancelled = True
                if stream.worker:
                    self._send(stream.worker, Abort(stream.id))
                else:
                    self._end(stream)

    def receive(self, worker: str, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, LoadReport):
                self.placement.update(worker, event)
                for stream in list(self.pending.values()):
                    self._place(stream)
                for stream, holder in self._moves.recalls(worker):
                    if stream.worker == holder:
                        stream.search = None
                        self._send(holder, Recall(stream.id))
                continue
            stream = self.streams[event.id]
            if isinstance(event, OnTrial):
                stream.trial_end = len(stream.tokens) + TRIAL_TOKENS
            elif isinstance(event, Declined):
                if stream.search:
                    stream.search.declined(worker, event.harm_s)
                self._place(stream)
            else:
                self._deliver(stream, worker, event)

    def lost(self, worker: str, has_crashed: bool) -> None:
        self.placement.update(worker, None)
        orphans = [stream for stream in self.streams.values() if stream.worker == worker]
        if has_crashed and orphans:
            log.warning("Worker %s was lost. Its %d requests go elsewhere.", worker, len(orphans))
            tried = {one.input.need.version for one in orphans if len(one.tokens) < one.trial_end}
            present = {one.input.need.version for one in orphans}
            self._quarantine.crashed(present, tried, time.monotonic())
        self.failovers += len(orphans)
        for stream in orphans:
            stream.crashes, stream.search = stream.crashes + has_crashed, None
            stream.failovers += 1
            self._place(stream)

    def review(self) -> None:
        """Refuse those that have waited too long for a worker."""
        for stream in list(self.pending.values()):
            if time.monotonic() - stream.pending_s > self._wait_s:
                self._end(stream, _no_worker(stream.input.need))

    def _place(self, stream: Stream) -> None:
        now_s = time.monotonic()
        stream.worker, stream.trial_end = None, 0
        if stream.is_cancelled:
            self._end(stream)
        elif left_s := self._quarantine.quarantine_left_s(stream.input.need.version, now_s):
            self._end(stream, _quarantined(left_s))
        elif stream.crashes >= MOST_CRASHES:
            self._end(stream, Unavailable("Workers kept stopping in mid-answer. Try again."))
        else:
            self._offer(stream, now_s)

    def _offer(self, stream: Stream, now_s: float) -> None:
        input = stream.input
        candidate = stream.search.next() if stream.search else None
        if candidate is None:
            stream.search = self.placement.search(input.need)
            candidate = stream.search.next()
        if candidate is None:
            if stream.id not in self.pending:
                self.pending[stream.id], stream.pending_s = stream, now_s
            return
        self.pending.pop(stream.id, None)
        stream.move(candidate.worker)
        if candidate.is_final and not stream.tokens:
            self._moves.queued(stream, candidate.worker, input.need)
        offer = Offer(
            stream.id,
            stream.choice,
            generated=stream.tokens.tolist(),
            waited_s=now_s - stream.arrival_s,
            may_decline=not candidate.is_final,
            may_evict=candidate.may_evict,
            is_suspect=self._quarantine.is_suspect(input.need.version, stream.crashes),
        )
        self._send(candidate.worker, Add(input.id, input.encoded, [offer], input.trace_parent))

    def _end(self, stream: Stream, error: SubletError | None = None) -> None:
        self.pending.pop(stream.id, None)
        self._moves.forget(stream)
        del self.streams[stream.id]
        stream.end(error)

    def _deliver(self, stream: Stream, worker: str, event: Outcome) -> None:
        stream.served_by, stream.search = worker, None
        self._moves.forget(stream)
        self.heard.add(worker)
        if event.finish:
            del self.streams[stream.id]
            if event.finish.reason in ("stop", "length"):
                self._quarantine.finished(stream.input.need.version, time.monotonic())
        stream.take(event)


def _quarantined(left_s: float) -> Unavailable:
    return Unavailable(
        "This model crashed a worker that ran nothing else, so your calls to it are refused for "
        f"{left_s:.0f} s more. Deploy another version, or tell the operator.",
        code="quarantined",
        retry_after_s=left_s,
    )


def _no_worker(need: Need) -> Unavailable:
    if need.pools == ANY_POOL:
        return Unavailable("No worker is running. Try again shortly.", code="no_worker")
    message = f"This model needs a {' or '.join(need.pools)} worker, and none is running."
    return Unavailable(message, code="no_worker")
