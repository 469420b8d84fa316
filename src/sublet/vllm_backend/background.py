"""The thread that waits on vLLM and on the disk, so that the worker's loop never does."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any


class BackgroundLoop:
    def __init__(self, post: Callable[[Callable[[], object]], None]) -> None:
        self._post = post
        self._events = asyncio.new_event_loop()
        self._events.set_exception_handler(_report)
        threading.Thread(target=self._events.run_forever, name="vllm", daemon=True).start()

    def start(
        self, work: Coroutine[Any, Any, None], then: Callable[[BaseException | None], object]
    ) -> Future[None]:
        """`then` gets its error, if any, in the loop's thread. Not if it was cancelled."""

        def report(done: Future[None]) -> None:
            if not done.cancelled():
                self._post(partial(then, done.exception()))

        future = asyncio.run_coroutine_threadsafe(work, self._events)
        future.add_done_callback(report)
        return future


def _report(events: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """anyio wakes a read on a Unix socket that was just cancelled, which does no harm."""
    if not isinstance(context.get("exception"), asyncio.InvalidStateError):
        events.default_exception_handler(context)
