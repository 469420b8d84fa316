"""Keeps requests from the step loop until their files are on this machine."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from sublet.errors import SubletError, Unavailable
from sublet.protocol.messages import Generate, Target
from sublet.store.artifacts import Store
from sublet.worker.request_table import Session

THREADS = 8
TRIM_EVERY_S = 600.0


class Downloads:
    def __init__(
        self,
        artifacts: Store,
        post: Callable[[Callable[[], object]], None],
        accept: Callable[[Session, Generate], None],
        refuse: Callable[[Session, Generate, SubletError], None],
    ) -> None:
        self._artifacts = artifacts
        self._post = post
        self._accept = accept
        self._refuse = refuse
        self._threads = ThreadPoolExecutor(THREADS, "downloads")
        self._waiting: dict[Target, dict[tuple[Session, str], tuple[Generate, float]]] = {}
        self._trim_s = 0.0

    def hold(self, session: Session, command: Generate) -> bool:
        """False if there is nothing to wait for."""
        target = command.target
        if target not in self._waiting:
            digests = filter(None, (target.model, target.variant, target.tokenizer))
            if not (missing := [digest for digest in digests if not self._artifacts.has(digest)]):
                return False
            self._waiting[target] = {}
            fetch = self._threads.submit(list, map(self._artifacts.path, missing))
            fetch.add_done_callback(lambda _: self._post(partial(self._fetched, target, fetch)))
        self._waiting[target][session, command.id] = command, time.monotonic()
        return True

    def cancel(self, session: Session, id: str) -> bool:
        """Whether it was waiting here."""
        return any(waiting.pop((session, id), None) for waiting in self._waiting.values())

    def hang_up(self, session: Session) -> None:
        for waiting in self._waiting.values():
            for key in [key for key in waiting if key[0] is session]:
                del waiting[key]

    def review(self, now_s: float) -> None:
        if now_s >= self._trim_s:
            self._trim_s = now_s + TRIM_EVERY_S
            self._threads.submit(self._trim)

    def _trim(self) -> None:
        with contextlib.suppress(Unavailable):
            self._artifacts.trim()

    def _fetched(self, target: Target, fetch: Future[list[Path]]) -> None:
        error = fetch.exception()
        if not isinstance(error, SubletError | None):
            error = Unavailable(f"The model could not be fetched: {error}.")
        for (session, _), (command, since_s) in self._waiting.pop(target).items():
            if error is None:
                waited_s = command.waited_s + time.monotonic() - since_s
                self._accept(session, replace(command, waited_s=waited_s))
            else:
                self._refuse(session, command, error)
