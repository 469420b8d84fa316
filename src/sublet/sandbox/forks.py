"""A child that loads something once, and forks a process for each of those who use it."""

import contextlib
import os
import signal
import socket
import threading
import weakref
from collections.abc import Callable, Collection

from sublet.sandbox import child
from sublet.sandbox.child import Channel, Child, Lost, NotStarted

MAX_FILES = 2


class Fork(Channel):
    """It ends when it next finds this side closed."""

    pid: int


class ForkServer:
    """Runs a module that calls `serve`. Making one never waits, and dropping it ends the child."""

    def __init__(self, module: str, *arguments: str, logs: bool = False) -> None:
        self._module, self._arguments, self._logs = module, arguments, logs
        self._lock = threading.Lock()
        self._start()

    def fork(self, files: Collection[int] = ()) -> Fork:
        with self._lock:
            if self._child.returncode is None:
                with contextlib.suppress(Lost):  # it was ending
                    return self._fork(files)
            self.close()
            self._start()
            try:
                return self._fork(files)
            except Lost:
                raise NotStarted(self._module, "it could not fork") from None

    def close(self) -> None:
        self._end()

    def _start(self) -> None:
        self._child = Child(self._module, *self._arguments, logs=self._logs)
        self._end = weakref.finalize(self, self._child.close)

    def _fork(self, files: Collection[int]) -> Fork:
        self._child.wait_until_started()
        ours, theirs = socket.socketpair()
        fork = Fork(ours.detach(), child.MAX_REPLY_BYTES)
        with theirs, self._child.as_socket() as control, contextlib.suppress(ConnectionError):
            socket.send_fds(control, [b"!"], [theirs.fileno(), *files])
        fork.pid = fork.receive(int, child.START_TIMEOUT_S)
        return fork


def _order(control: socket.socket) -> list[int]:
    """A channel and files, or nothing once the parent has gone."""
    try:
        return socket.recv_fds(control, 1, 1 + MAX_FILES)[1]
    except ConnectionError:
        return []


def serve(run: Callable[[Channel, list[int]], None]) -> None:
    """The child's side, which must have no threads. A fork runs with its channel and its files."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control = child.connect().as_socket()
    os.dup2(child.STDOUT, child.STDIN)  # so that no fork is left with a copy
    while descriptors := _order(control):
        if os.fork() == 0:
            control.close()
            channel = Channel(descriptors[0])
            channel.send(os.getpid())
            with contextlib.suppress(Lost):
                run(channel, descriptors[1:])
            os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
