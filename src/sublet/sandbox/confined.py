"""A child process for what tenants can make run long or crash: a JSON line in, a JSON line out."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import msgspec

from sublet import limits

INHERITED_VARIABLES = ("PYTHON", "LD_", "TZ")  # none is a credential
MAX_CAUSE_CHARS = 500


class Failed(Exception):
    """Its argument is the cause, worded to follow a colon."""


class Exhausted(Failed):
    """The child has ended."""


class Confined:
    """Runs a module that calls `serve`. Making one never waits, and dropping it ends the child."""

    def __init__(self, module: str, *arguments: str) -> None:
        self._command = [sys.executable, "-P", "-m", module, *arguments]
        self._lock = threading.Lock()
        self._start()

    def ask(self, *arguments: Any) -> Any:
        """Any number of threads may ask, and are answered one at a time."""
        with self._lock:
            line = self._exchange(msgspec.json.encode(arguments) + b"\n")
        value, cause = msgspec.json.decode(line)
        if cause is not None:
            raise Failed(cause)
        return value

    def _exchange(self, request: bytes) -> bytes:
        if self._process.poll() is not None:
            self._restart()
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(request)
            self._process.stdin.flush()
        line = self._process.stdout.readline()
        if not line.endswith(b"\n"):
            self._restart()
            raise Exhausted("it needs more time or memory than it may have")
        return line

    def _restart(self) -> None:
        self._end()
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            self._command,
            env=bare_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            process_group=0,  # a terminal's Ctrl-C must not end what is draining
        )
        self._end = weakref.finalize(self, _kill, self._process)


def bare_environment() -> dict[str, str]:
    """For any process that runs something of a tenant's: no credentials, and no BLAS threads."""
    inherited = {k: v for k, v in os.environ.items() if k.startswith(INHERITED_VARIABLES)}
    return inherited | {"OPENBLAS_NUM_THREADS": "1"}


def serve(
    answer: Callable[..., Any], memory_bytes: int, cpu_s: float, cpu_s_per_mib: float
) -> None:
    """The child's side. It ends with its parent, or when one request passes a limit."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    for line in sys.stdin.buffer:
        # The timer's signal has no handler, so it ends the process even inside native code.
        signal.setitimer(signal.ITIMER_PROF, cpu_s + cpu_s_per_mib * len(line) / limits.MIB)
        try:
            reply = msgspec.json.encode([answer(*msgspec.json.decode(line)), None])
        except Exception as error:
            cause = str(error)[:MAX_CAUSE_CHARS].removesuffix(".") or type(error).__name__
            reply = msgspec.json.encode([None, cause])
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(reply + b"\n")
        sys.stdout.buffer.flush()


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with contextlib.suppress(BrokenPipeError), process:  # closes the pipes, and reaps it
        pass
