"""The worker's handles on the processes of process.py."""

import contextlib
import itertools
import os
import signal
from pathlib import Path
from typing import Any, cast

import msgspec
import psutil

from sublet.engine.step import RunnerPass, Sampled, Slice
from sublet.errors import Unavailable
from sublet.limits import MIB
from sublet.sandbox.child import Lost
from sublet.sandbox.forks import ForkServer
from sublet.worker.isolation import process

# What each is charged in the memory budget, beside weights and KV.
TEMPLATE_BYTES = 32 * MIB
PROCESS_BYTES = 24 * MIB
# An instance that says nothing for this long is killed: the device is waiting for it.
REPLY_TIMEOUT_S = 20.0
EXIT_TIMEOUT_S = 1.0


class RunnerLost(Unavailable):
    def __init__(self) -> None:
        super().__init__("The function's process crashed.", code="instance_crashed")


class Template(ForkServer):
    def __init__(self) -> None:
        super().__init__(process.__name__, logs=True)
        self._child.wait_until_started()


class IsolatedRunner:
    """An instance in its own process. That ends when this side's end of the channel closes."""

    def __init__(self, template: Template, setup: process.Setup, paths: list[Path]) -> None:
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(path.open("rb")) for path in paths]
            self._fork = template.fork([file.fileno() for file in files])
        self._ids = itertools.count()
        self._unfinished: set[int] = set()
        self.pid = self._fork.pid
        self._ask(setup, str)

    def run(self, slices: list[Slice]) -> RunnerPass[list[Sampled]]:
        if any(one.masks is not None for one in slices):
            yield "masks"
        id = next(self._ids)
        step = process.Step(id, slices, list(self._unfinished))
        self._unfinished.add(id)
        try:
            while (reply := self._ask(step, process.Reply)) == "unfinished":
                yield None
                step = process.Step(id, None)
        finally:
            self._unfinished.remove(id)
        if reply == "failed":
            raise RuntimeError("A pass raised in its isolated process.")
        return cast(list[Sampled], reply)

    def release(self, blocks: list[int]) -> None:
        self._fork.send(process.ReleaseBlocks(blocks))

    def close(self) -> None:
        """Returns once its memory is free."""
        self._fork.close()
        with contextlib.suppress(psutil.Error):
            psutil.Process(self.pid).wait(EXIT_TIMEOUT_S)

    def _ask(self, message: msgspec.Struct, reply: Any) -> Any:
        self._fork.send(message)
        with contextlib.suppress(Lost, ProcessLookupError):
            if self._fork.has_news(REPLY_TIMEOUT_S):
                return self._fork.receive(reply)
            os.kill(self.pid, signal.SIGKILL)
        raise RunnerLost
