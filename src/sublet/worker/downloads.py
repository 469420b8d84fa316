"""Keeps requests from the engine until their files are on this machine."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from sublet.engine.request_state import Arrival, Session
from sublet.errors import SubletError, Unavailable
from sublet.protocol.requests import Target
from sublet.store import bucket
from sublet.store.artifacts import Store
from sublet.store.pools import Pool

THREADS, TENANT_THREADS, WAIT_S = 8, 2, 60.0
TRIM_EVERY_S = 600.0


@dataclass
class Download:
    fetch: Future[list[Path]]
    since_s: float
    waiting: dict[tuple[Session, str], tuple[Arrival, float]] = field(default_factory=dict)


class Downloads:
    def __init__(
        self,
        artifacts: Store,
        post: Callable[[Callable[[], object]], None],
        admit: Callable[[Arrival], None],
        refuse: Callable[[Arrival, SubletError], None],
    ) -> None:
        self._artifacts = artifacts
        self._post = post
        self._admit = admit
        self._refuse = refuse
        self._threads = Pool(
            "The store of models",
            threads=THREADS,
            share=TENANT_THREADS,
            wait_s=WAIT_S,
            code=bucket.OUTAGE,
        )
        self._running: dict[Target, Download] = {}
        self._trim_s = 0.0

    def hold(self, arrival: Arrival) -> bool:
        """False if there is nothing to wait for."""
        target, artifacts, now_s = arrival.input.target, self._artifacts, time.monotonic()
        if target not in self._running:
            if not (missing := [one for one in target.artifacts if not artifacts.has(one)]):
                return False
            tenant_id = arrival.input.tenant.id
            fetch = self._threads.submit(tenant_id, lambda: [*map(artifacts.path, missing)])
            self._running[target] = Download(fetch, now_s)
            fetch.add_done_callback(lambda _: self._post(partial(self._fetched, target)))
        self._running[target].waiting[arrival.session, arrival.offer.id] = arrival, now_s
        return True

    def cancel(self, session: Session, id: str) -> bool:
        """Whether it was waiting here."""
        return any(one.waiting.pop((session, id), None) for one in self._running.values())

    def hang_up(self, session: Session) -> None:
        for download in self._running.values():
            for key in [key for key in download.waiting if key[0] is session]:
                del download.waiting[key]

    def review(self, now_s: float) -> None:
        for download in self._running.values():
            if now_s > download.since_s + WAIT_S:
                download.fetch.cancel()  # which spares one that has begun
        if now_s >= self._trim_s:
            self._trim_s = now_s + TRIM_EVERY_S
            self._threads.submit("", self._trim)

    def _trim(self) -> None:
        with contextlib.suppress(Unavailable):
            self._artifacts.trim()

    def _fetched(self, target: Target) -> None:
        download = self._running.pop(target)
        fetch = download.fetch
        error = self._threads.refusal() if fetch.cancelled() else fetch.exception()
        if not isinstance(error, SubletError | None):
            error = Unavailable(f"The model could not be fetched: {error}.")
        for arrival, since_s in download.waiting.values():
            if error is None:
                waited_s = arrival.offer.waited_s + time.monotonic() - since_s
                self._admit(arrival._replace(offer=replace(arrival.offer, waited_s=waited_s)))
            else:
                self._refuse(arrival, error)
