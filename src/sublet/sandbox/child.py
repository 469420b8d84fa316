"""The one way to start a child process for a tenant's work, and to exchange messages with it.

A child has no credentials, and one socket to its parent, over which MessagePack travels. Until it
calls `connect`, what it prints goes there too, so that the parent can say why it did not start.
"""

import contextlib
import functools
import logging
import os
import resource
import signal
import socket
import subprocess
import sys
from collections.abc import Collection
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from sublet.errors import SubletError
from sublet.limits import MIB

INHERITED_VARIABLES = ("PYTHON", "LD_", "TZ")  # none is a credential
STARTED = b"\0"
START_TIMEOUT_S = 120.0
MAX_REPLY_BYTES = 64 * MIB
MAX_CAUSE_CHARS = 500
STDIN, STDOUT, STDERR = range(3)

log = logging.getLogger(__name__)
_decoder = functools.cache(msgspec.msgpack.Decoder)


class Lost(Exception):
    """The other side has ended, has not spoken in time, or has sent what it should not."""


class NotStarted(SubletError):
    """The server's fault, and not the tenant's: the child had been given no work yet."""

    def __init__(self, module: str, cause: str) -> None:
        cause = cause[:MAX_CAUSE_CHARS].removesuffix(".")
        message = f"The server could not start {module}: {cause}. Tell the operator."
        super().__init__(message, code="process_not_started")


class Channel:
    """One end of a socket, which it owns."""

    def __init__(self, descriptor: int, max_bytes: int | None = None) -> None:
        self._connection = Connection(descriptor)
        self._max_bytes = max_bytes

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # `receive` will find that the other side has ended
            self._connection.send_bytes(msgspec.msgpack.encode(message))

    def has_news(self, timeout_s: float) -> bool:
        """Whether a message has come, or the other side has ended."""
        return self._connection.poll(timeout_s)

    def receive(self, type: Any, timeout_s: float | None = None) -> Any:
        with contextlib.suppress(OSError, EOFError, msgspec.DecodeError):
            if timeout_s is None or self.has_news(timeout_s):
                data = self._connection.recv_bytes(self._max_bytes)
                return _decoder(type).decode(data)
        raise Lost

    def close(self) -> None:
        self._connection.close()

    def as_socket(self) -> socket.socket:
        """A copy, for the caller to close."""
        return socket.socket(fileno=os.dup(self._connection.fileno()))


class Child(Channel):
    """Runs a module that calls `connect`. Making one does not wait for that, but sending does."""

    def __init__(
        self,
        module: str,
        *arguments: str,
        files: Collection[int] = (),
        logs: bool = False,
    ) -> None:
        """It gets `files` open. `logs` lets it write to our stderr."""
        self.module, self._has_started = module, False
        inherited = {k: v for k, v in os.environ.items() if k.startswith(INHERITED_VARIABLES)}
        ours, theirs = socket.socketpair()
        with ours, theirs:
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, *arguments],
                    env=inherited | {"OPENBLAS_NUM_THREADS": "1"},
                    pass_fds=tuple(files),
                    stdin=theirs.fileno(),
                    stdout=STDERR if logs else subprocess.DEVNULL,
                    stderr=theirs.fileno(),
                    process_group=0,  # a terminal's Ctrl-C must not end what is draining
                )
            except OSError as error:
                raise NotStarted(module, str(error.strerror)) from error
            super().__init__(ours.detach(), MAX_REPLY_BYTES)
        self.pid = self._process.pid

    @property
    def returncode(self) -> int | None:
        return self._process.poll()

    def wait_until_started(self) -> None:
        printed = b""
        while not self._has_started:
            more = b""
            if self.has_news(START_TIMEOUT_S):
                more = os.read(self._connection.fileno(), MIB)
            if not more:
                self.close()
                words = printed.decode(errors="replace").strip()
                words = words or f"it ended with status {self.returncode}"
                log.error("%s did not start: %s", self.module, words)
                raise NotStarted(self.module, words.splitlines()[-1])
            printed += more
            self._has_started = more.endswith(STARTED)

    def send(self, message: object) -> None:
        self.wait_until_started()
        super().send(message)

    def close(self) -> None:
        """Returns once its memory is free."""
        self._process.kill()
        self._process.wait()
        super().close()


def connect() -> Channel:
    """The child's side, once it has its libraries. It then speaks only when it is spoken to."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(STDOUT, STDERR)
    try:
        os.write(STDIN, STARTED)
    except ConnectionError:  # the parent has died
        sys.exit()
    # A copy, so that the socket stays open until the process has its exit status.
    return Channel(os.dup(STDIN))


def limit_cpu(seconds: float) -> None:
    """The timer's signal has no handler, so it ends the process even in native code. 0 stops it."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def cause_of(error: Exception) -> str:
    """Worded to follow a colon."""
    return str(error)[:MAX_CAUSE_CHARS].removesuffix(".") or type(error).__name__
