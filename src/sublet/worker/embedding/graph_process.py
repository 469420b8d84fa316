"""The confined process that holds a tenant's ONNX graph, and the handle on it.

It maps its files, gives up the right to open anything, and only then reads the graph. So whatever
path the graph names for its external data, it reaches nothing but those files.
"""

import contextlib
import mmap
import os
import signal
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from sublet import limits
from sublet.engine.step import Texts
from sublet.errors import InvalidInput
from sublet.loader.graphs import Readout
from sublet.sandbox import child, privileges
from sublet.sandbox.child import Child, Lost

LOAD_COPIES = 4  # of the weights: as read, as parsed, as tensors and as packed for the kernels
STACK_BYTES = 16 * limits.MIB  # of each thread

Reply = TypeVar("Reply")


class Setup(msgspec.Struct):
    parts: dict[str, tuple[int, int, int]]  # by name: a descriptor, an offset and a size
    threads: int
    is_trial: bool  # so its limits count its threads' own time, however busy the machine is


class Signature(msgspec.Struct):
    ranks: dict[str, int]  # of its outputs
    fixed_tokens: int  # the length that its inputs must be padded to, or 0


class Run(msgspec.Struct):
    texts: Texts
    readout: Readout


class GraphFailed(InvalidInput):
    def __init__(self, cause: str) -> None:
        super().__init__(f"The ONNX graph failed: {cause}.", code="graph_failed")


class GraphLost(GraphFailed):
    def __init__(self) -> None:
        super().__init__("it crashed, or needs more time or memory than it may have")


class GraphProcess:
    """Each request has one reply. The process ends by itself if that takes too long."""

    def __init__(
        self, parts: dict[str, tuple[Path, int, int]], threads: int, is_trial: bool = False
    ) -> None:
        with contextlib.ExitStack() as stack:
            opened = {
                name: (stack.enter_context(path.open("rb")).fileno(), offset, size)
                for name, (path, offset, size) in parts.items()
            }
            self._child = Child(__name__, files=[part[0] for part in opened.values()])
        self.pid = self._child.pid
        try:
            self.send(Setup(opened, threads, is_trial), limits.GRAPH_LOAD_S)
            self.signature = self.receive(Signature)
        except BaseException:
            self.close()
            raise

    def send(self, request: Setup | Run, limit_s: float) -> None:
        self._child.send((request, limit_s))

    def has_replied(self, timeout_s: float) -> bool:
        return self._child.has_news(timeout_s)

    def receive(self, type: type[Reply]) -> Reply:
        try:
            # Its own timer comes first, unless the graph has taken the process over.
            reply: Reply | str = self._child.receive(type | str, limits.GRAPH_LOAD_S)
        except Lost:
            raise GraphLost from None
        if isinstance(reply, str):
            raise GraphFailed(reply)
        return reply

    def close(self) -> None:
        """Returns once its memory is free."""
        self._child.close()


def _serve() -> None:
    from sublet.cpu_backend.onnx_session import Session  # here, as the handle's side does without

    channel = child.connect()
    setup, limit_s = channel.receive(tuple[Setup, float])
    parts = {
        name: np.frombuffer(mmap.mmap(file, 0, access=mmap.ACCESS_READ), np.uint8, size, offset)
        for name, (file, offset, size) in setup.parts.items()
    }
    for file, _, _ in setup.parts.values():
        os.close(file)
    size_bytes = sum(part.size for part in parts.values())
    privileges.confine(LOAD_COPIES * size_bytes + setup.threads * STACK_BYTES)
    # The timer's signal has no handler, so it ends the process even inside native code.
    timer, factor = (
        (signal.ITIMER_PROF, setup.threads) if setup.is_trial else (signal.ITIMER_REAL, 1)
    )
    signal.setitimer(timer, factor * limit_s)
    try:
        session = Session(parts, setup.threads)
    except Exception as error:
        channel.send(_cause(error))
        return
    parts.clear()
    privileges.forbid_children()
    reply: object = Signature(session.ranks, session.fixed_tokens)
    while True:
        signal.setitimer(timer, 0)
        channel.send(reply)
        run, limit_s = channel.receive(tuple[Run, float])
        signal.setitimer(timer, factor * limit_s)
        try:
            reply = [session.embed(run.texts, run.readout).tobytes()]
        except Exception as error:
            reply = _cause(error)


def _cause(error: Exception) -> str:
    text = " ".join(str(error).split()).split(" : ", 3)[-1]
    if "external" in text.lower():  # in its own words, it would tell which paths exist
        return "its external data must be in the files beside it, named model.onnx_data or the like"
    return text[: child.MAX_CAUSE_CHARS].removesuffix(".") or type(error).__name__


if __name__ == "__main__":
    _serve()
