"""What the device did lately, for the operator to watch: a ring of events, read with a cursor."""

import secrets
import time
from collections import deque
from collections.abc import Iterable
from itertools import islice

from sublet import limits
from sublet.allocator.request import Request
from sublet.allocator.residency.instances import Instance
from sublet.protocol.control import EventKind, TimelineEvent, TimelinePage, TimelineWork
from sublet.protocol.slo import Tier

Tokens = tuple[Request, int, int]  # with those that it had read, and those generated


class Timeline:
    def __init__(self) -> None:
        self._events: deque[TimelineEvent] = deque()
        self._rows = 0
        self._count = 0  # of all events ever
        self._run = secrets.token_hex(4)  # tells a cursor from before a restart

    def add(self, kind: EventKind, start_s: float, end_s: float, tokens: Iterable[Tokens]) -> None:
        rows: dict[tuple[Instance, Tier], TimelineWork] = {}
        for request, input_tokens, output_tokens in tokens:
            instance, tier = key = request.instance, request.tier
            if (row := rows.get(key)) is None:
                row = rows[key] = TimelineWork(instance.tenant, instance.target, tier)
            row.requests += 1
            row.input_tokens += input_tokens
            row.output_tokens += output_tokens
        if rows:
            self._events.append(TimelineEvent(kind, start_s, end_s, tuple(rows.values())))
            self._rows, self._count = self._rows + len(rows), self._count + 1
        while self._rows > limits.MAX_TIMELINE_ROWS:
            self._rows -= len(self._events.popleft().work)

    def mark(
        self, kind: EventKind, start_s: float, end_s: float, requests: Iterable[Request]
    ) -> None:
        """An event with no tokens."""
        self.add(kind, start_s, end_s, ((request, 0, 0) for request in requests))

    def read(self, after: str, limit: int) -> TimelinePage:
        """With no cursor, or one whose next event is gone, the newest."""
        run, _, number = after.partition("-")
        unread = self._count - int(number) if run == self._run and number.isdecimal() else -1
        is_known = 0 <= unread <= len(self._events)
        if not is_known:
            unread = min(limit, len(self._events))
        left, now_s = max(0, unread - limit), time.monotonic()
        return TimelinePage(
            events=list(islice(reversed(self._events), left, unread))[::-1],
            has_more=left > 0,
            cursor=f"{self._run}-{self._count - left}",
            missed=bool(after) and not is_known,
            now_s=now_s,
            epoch_s=time.time() - now_s,
        )
