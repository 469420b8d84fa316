"""How other threads reach a worker's loop, which alone may touch its state."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from sublet.protocol.wire import QUERY_TIMEOUT_S

Value = TypeVar("Value")


class Inbox:
    def __init__(self) -> None:
        self._work: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def post(self, work: Callable[[], object]) -> None:
        """Have the loop do this when it next listens."""
        self._work.put(work)

    def later(self, handler: Callable[..., object]) -> Callable[..., None]:
        """A callback for another thread, which posts the handler with its arguments."""
        return lambda *arguments: self.post(partial(handler, *arguments))

    def ask(
        self, question: Callable[[], Value], timeout_s: float | None = QUERY_TIMEOUT_S
    ) -> Value:
        reply: Future[Value] = Future()
        self.post(lambda: reply.set_result(question()))
        return reply.result(timeout_s)

    def drain(self) -> None:
        """Do what has been posted."""
        for _ in range(self._work.qsize()):
            self._work.get()()

    def wait(self, timeout_s: float) -> None:
        """Do the next thing that is posted, if that is soon enough."""
        with contextlib.suppress(Empty):
            self._work.get(timeout=max(0, timeout_s))()
