"""Threads for the calls to one outside service, so that if it hangs, only those who need it wait.

Nothing that may hang belongs in asyncio's default pool, which everybody's calls share.
"""

import asyncio
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, ParamSpec, TypeVar

from sublet.errors import Unavailable

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Task = tuple[Future[Any], Callable[[], object]]

IDLE_S = 10.0  # a thread with no work for this long ends


class Pool:
    """Tenants take turns, and one has at most `share` of the threads.

    The work itself must have timeouts, as no thread can be stopped. None delays the process's exit.
    """

    def __init__(self, service: str, *, threads: int, share: int, wait_s: float, code: str) -> None:
        """`service` begins a sentence, and `code` is that of the refusal after `wait_s`."""
        self.wait_s = wait_s
        self._service, self._code = service, code
        self._most_threads, self._share = threads, share
        self._changed = threading.Condition()
        self._waiting: dict[str, deque[Task]] = {}  # by tenant, the next to be served first
        self._running: Counter[str] = Counter()
        self._threads = 0

    async def run(
        self,
        tenant_id: str,
        work: Callable[Arguments, Result],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Work that is refused, or whose caller is cancelled while it waits, never starts."""
        future = self.submit(tenant_id, partial(work, *args, **kwargs))
        deadline = asyncio.get_running_loop().call_later(self.wait_s, future.cancel)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise self.refusal() from None
        finally:
            deadline.cancel()

    def submit(self, tenant_id: str, work: Callable[[], Result]) -> Future[Result]:
        """For a caller with no event loop, which cancels the future itself after `wait_s`."""
        future: Future[Result] = Future()
        with self._changed:
            waiting = self._waiting.setdefault(tenant_id, deque())
            while waiting and waiting[0][0].cancelled():
                waiting.popleft()
            waiting.append((future, work))
            wanted = self._running.copy()
            wanted.update({tenant: len(tasks) for tenant, tasks in self._waiting.items()})
            useful_threads = sum(min(count, self._share) for count in wanted.values())
            if self._threads < min(useful_threads, self._most_threads):
                threading.Thread(target=self._serve, name=self._service, daemon=True).start()
                self._threads += 1
            self._changed.notify()
        return future

    def refusal(self) -> Unavailable:
        message = f"{self._service} is busy or does not answer. Try again shortly."
        return Unavailable(message, code=self._code)

    def _serve(self) -> None:
        while taken := self._take():
            tenant_id = taken[0]
            _perform(*taken[1])
            del taken  # or an idle thread would keep the result
            with self._changed:
                self._running -= Counter([tenant_id])

    def _take(self) -> tuple[str, Task] | None:
        with self._changed:
            if not (due := self._changed.wait_for(self._due, IDLE_S)):
                self._threads -= 1
                return None
            tenant_id = min(due, key=self._running.__getitem__)
            waiting = self._waiting.pop(tenant_id)
            task = waiting.popleft()
            if waiting:
                self._waiting[tenant_id] = waiting
            self._running[tenant_id] += 1
            return tenant_id, task

    def _due(self) -> list[str]:
        return [tenant for tenant in self._waiting if self._running[tenant] < self._share]


def _perform(future: Future[Any], work: Callable[[], object]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
