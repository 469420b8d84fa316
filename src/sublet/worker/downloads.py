"""Keeps requests from the engine until their files are on this machine."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from sublet import limits
from sublet.engine.request_state import Arrival, Session
from sublet.errors import Overloaded, SubletError, Unavailable
from sublet.protocol.requests import Target
from sublet.store import bucket
from sublet.store.artifacts import Store
from sublet.store.pools import Pool

THREADS, TENANT_THREADS, WAIT_S = 8, 2, 60.0
TRIM_EVERY_S, RETRY_S = 600.0, 5.0


@dataclass
class Download:
    fetch: Future[list[Path]]
    since_s: float
    waiting: dict[tuple[Session, str], tuple[Arrival, float]] = field(default_factory=dict)
    # By tenant, of all that have waited for it.
    choices: Counter[str] = field(default_factory=Counter)
    prompts_bytes: Counter[str] = field(default_factory=Counter)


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
        tenant_id = arrival.input.tenant.id
        if target not in self._running:
            if not (missing := [one for one in target.artifacts if not artifacts.has(one)]):
                return False
            fetch = self._threads.submit(tenant_id, lambda: [*map(artifacts.path, missing)])
            self._running[target] = Download(fetch, now_s)
            fetch.add_done_callback(lambda _: self._post(partial(self._fetched, target)))
        download, offer = self._running[target], arrival.offer
        if offer.generated or self._has_room(tenant_id):  # a stream that has begun must go on
            download.waiting[arrival.session, offer.id] = arrival, now_s
            download.choices[tenant_id] += 1
            download.prompts_bytes[tenant_id] += 0 if offer.choice else arrival.prompt.size_bytes
        else:
            message = "You have too many requests that wait for a download. Try again later."
            self._refuse(arrival, Overloaded(message, retry_after_s=RETRY_S))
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

    def _has_room(self, tenant_id: str) -> bool:
        """For about as much as the engine's queue would take."""
        downloads = self._running.values()
        choices = sum(download.choices[tenant_id] for download in downloads)
        size_bytes = sum(download.prompts_bytes[tenant_id] for download in downloads)
        most_bytes = limits.MAX_QUEUED_BYTES_PER_TENANT
        return choices < limits.MAX_QUEUED_PER_TENANT and size_bytes < most_bytes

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
