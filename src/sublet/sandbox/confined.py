"""A function that tenants can make run long or crash, called in a child process."""

import contextlib
import resource
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from sublet import limits
from sublet.errors import InvalidInput
from sublet.sandbox import child
from sublet.sandbox.child import Channel, Child, Lost
from sublet.sandbox.forks import ForkServer


class Failed(Exception):
    """It reads as the cause, worded to follow a colon. `stage` is the last that the child began."""

    def __init__(self, cause: str, stage: str | None) -> None:
        super().__init__(cause)
        self.stage = stage


class Exhausted(Failed):
    """The child has ended."""


class Began(msgspec.Struct, tag=True):
    stage: str


class Ended(msgspec.Struct, tag=True):
    value: Any = None
    cause: str | None = None  # of a failure
    refusal: tuple[str, str | None, str] | None = None  # a message, a parameter and a code
    is_bloated: bool = False


class Confined:
    """Its child starts with the first call, and ends when this is dropped."""

    def __init__(self, source: str | ForkServer) -> None:
        """A module that calls `serve`, or a server whose forks run `Calls.serve`."""
        self._start: Callable[[], Channel] = (
            (lambda: Child(source)) if isinstance(source, str) else source.fork
        )
        self._process: Channel | None = None
        self._lock = threading.Lock()

    def ask(self, *arguments: Any) -> Any:
        """Any number of threads may ask, and are answered one at a time."""
        request, stage = msgspec.msgpack.encode(arguments), None
        with self._lock:
            try:
                process = self._running()
                process.send(request)
                while isinstance(news := process.receive(Began | Ended), Began):
                    stage = news.stage
            except BaseException as error:
                self._stop()
                if isinstance(error, Lost):
                    cause = "it needs more time or memory than it may have"
                    raise Exhausted(cause, stage) from None
                raise
            if news.is_bloated:
                self._stop()
        if news.refusal:
            message, param, code = news.refusal
            raise InvalidInput(message, param=param, code=code)
        if news.cause is not None:
            raise Failed(news.cause, stage)
        return news.value

    def _running(self) -> Channel:
        if self._process is None or self._process.has_news(0):  # it ended while it was idle
            self._stop()
            self._process = self._start()
            self._end = weakref.finalize(self, self._process.close)
        return self._process

    def _stop(self) -> None:
        if self._process is not None:
            self._end()
            self._process = None


class Calls:
    """The child's side. It ends with its parent, or when one call passes a limit."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def serve(
        self,
        answer: Callable[..., Any],
        cpu_s: float,
        cpu_s_per_mib: float,
        kept_bytes: int | None = None,
    ) -> None:
        """One that has grown by more than `kept_bytes` is replaced, to give the memory back."""
        start_bytes = _peak_bytes()
        with contextlib.suppress(Lost):
            while True:
                request = self._channel.receive(bytes)
                child.limit_cpu(cpu_s + cpu_s_per_mib * len(request) / limits.MIB)
                try:
                    news = Ended(answer(*msgspec.msgpack.decode(request)))
                except InvalidInput as error:
                    news = Ended(refusal=(error.message, error.param, error.code))
                except Exception as error:
                    news = Ended(cause=child.cause_of(error))
                child.limit_cpu(0)
                if kept_bytes is not None:
                    news.is_bloated = _peak_bytes() > start_bytes + kept_bytes
                self._channel.send(news)

    def begin(self, stage: str) -> None:
        """Tell the parent what to blame if this call fails from here on."""
        self._channel.send(Began(stage))


def serve(
    answer: Callable[..., Any], memory_bytes: int, cpu_s: float, cpu_s_per_mib: float
) -> None:
    limit_memory(memory_bytes)
    Calls(child.connect()).serve(answer, cpu_s, cpu_s_per_mib)


def limit_memory(size_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (size_bytes, size_bytes))


@contextlib.contextmanager
def within(cpu_s: float, more_bytes: int) -> Iterator[None]:
    """Tighter limits for a part of this process's work. Passing one may end the process."""
    left_s, _ = signal.getitimer(signal.ITIMER_PROF)
    soft_bytes, hard_bytes = resource.getrlimit(resource.RLIMIT_AS)
    used_bytes = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
    most_bytes = used_bytes + more_bytes
    if soft_bytes != resource.RLIM_INFINITY:
        most_bytes = min(most_bytes, soft_bytes)
    resource.setrlimit(resource.RLIMIT_AS, (most_bytes, hard_bytes))
    child.limit_cpu(min(cpu_s, left_s or cpu_s))
    try:
        yield
    finally:
        child.limit_cpu(left_s)
        resource.setrlimit(resource.RLIMIT_AS, (soft_bytes, hard_bytes))


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * limits.KIB
