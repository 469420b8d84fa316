"""The worker's handles on the processes of process.py."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, cast

import msgspec
import psutil

from sublet.engine.runner import Pass, Result, Slice
from sublet.errors import Unavailable
from sublet.limits import MIB
from sublet.sandbox.confined import bare_environment
from sublet.worker.isolation import process

# What each is charged in the memory budget, beside weights and KV.
TEMPLATE_BYTES = 32 * MIB
PROCESS_BYTES = 24 * MIB
# An instance that says nothing for this long is killed: the device is waiting for it.
REPLY_TIMEOUT_S = 20.0
EXIT_TIMEOUT_S = 1.0
MAX_REPLY_BYTES = 64 * MIB


class RunnerLost(Unavailable):
    def __init__(self) -> None:
        super().__init__("The function's process crashed.", code="instance_crashed")


class Template:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._start()

    def fork(self, descriptors: list[int]) -> None:
        with self._lock:
            if self._process.poll() is not None:
                self.close()
                self._start()
            socket.send_fds(self._control, [b"!"], descriptors)

    def close(self) -> None:
        self._control.close()
        self._process.kill()
        self._process.wait()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", process.__name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=bare_environment(),
                stdin=subprocess.DEVNULL,
                process_group=0,  # a terminal's Ctrl-C must not end what is draining
            )
        self._control.recv(1)


class IsolatedRunner:
    """An instance in its own process. That ends when this side's end of the channel closes."""

    def __init__(self, template: Template, setup: process.Setup, paths: list[Path]) -> None:
        ours, theirs = socket.socketpair()
        self._channel = Connection(ours.detach())
        with theirs, contextlib.ExitStack() as stack:
            files = [stack.enter_context(path.open("rb")) for path in paths]
            template.fork([theirs.fileno(), *(file.fileno() for file in files)])
        self._ids = itertools.count()
        self._unfinished: set[int] = set()
        self.pid: int | None = None
        self.pid = self._ask(setup, int)

    def run(self, slices: list[Slice]) -> Pass[list[Result]]:
        id = next(self._ids)
        step = process.Step(id, slices, list(self._unfinished))
        self._unfinished.add(id)
        try:
            while (reply := self._ask(step, process.Reply)) == "unfinished":
                yield
                step = process.Step(id, None)
        finally:
            self._unfinished.remove(id)
        if reply == "failed":
            raise RuntimeError("A pass raised in its isolated process.")
        return cast(list[Result], reply)

    def release(self, blocks: list[int]) -> None:
        with contextlib.suppress(OSError):  # the next step will find that it has died
            self._channel.send_bytes(msgspec.msgpack.encode(process.ReleaseBlocks(blocks)))

    def close(self) -> None:
        """Returns once its memory is free."""
        self._channel.close()
        with contextlib.suppress(psutil.Error):
            if self.pid:
                psutil.Process(self.pid).wait(EXIT_TIMEOUT_S)

    def _ask(self, message: msgspec.Struct, reply: Any) -> Any:
        with contextlib.suppress(OSError, EOFError, msgspec.DecodeError):
            self._channel.send_bytes(msgspec.msgpack.encode(message))
            if self._channel.poll(REPLY_TIMEOUT_S):
                return msgspec.msgpack.decode(self._channel.recv_bytes(MAX_REPLY_BYTES), type=reply)
            if self.pid:
                os.kill(self.pid, signal.SIGKILL)
        raise RunnerLost
