"""The runner of an ONNX graph. A request is a few texts, and runs whole."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from sublet import limits
from sublet.engine.step import Pass, Pooled, Texts
from sublet.errors import SubletError
from sublet.loader.graphs import Graph
from sublet.loader.heads import Head
from sublet.loader.packed import PackedFile
from sublet.worker.embedding.graph_process import GraphFailed, GraphLost, GraphProcess, Run
from sublet.worker.isolation.process import TURN_S
from sublet.worker.isolation.runner import RunnerLost

RUN_TOKENS = 512  # with padding. A larger run is no faster, and falls out of the caches
# A run's fixed cost is about that of this many tokens, so more padding is worth another run.
MOST_PADDING_TOKENS = 24
TOKEN_BYTES = 1024  # what a token is charged in the memory budget, for its share of a vector


@dataclass
class Awaited:
    due_s: float
    reply: bytes | SubletError | None = None


class Embedder:
    def __init__(self, path: Path, threads: int) -> None:
        graph = self._graph = PackedFile.open(path).verify().index(Graph)  # these pages are let go
        self._head = Head.load(PackedFile.open(path), graph.readout)
        parts = {name: (path, ref.offset_bytes, ref.length) for name, ref in graph.parts.items()}
        self._process = GraphProcess(parts, threads)
        self._awaited: Awaited | None = None
        self.pid = self._process.pid

    def run(self, requests: list[Texts]) -> Pass[list[Pooled]]:
        texts = [text for request in requests for text in request]
        vectors = np.empty((len(texts), self._graph.dimensions), np.float32)
        for run in _runs([len(text.tokens) for text in texts], self._graph.batches):
            reply = yield from self._embed([texts[index] for index in run])
            pooled = np.frombuffer(reply, np.float32)
            if pooled.size != len(run) * (self._graph.pooled_size or self._graph.dimensions):
                raise GraphFailed("the size of its vectors has changed")
            vectors[run] = self._head.apply(pooled.reshape(len(run), -1))
        each = np.split(vectors, list(accumulate(map(len, requests)))[:-1])
        return [Pooled(rows.tobytes(), bool(np.isfinite(rows).all())) for rows in each]

    def release(self, blocks: list[int]) -> None:
        """It keeps nothing in them."""

    def close(self) -> None:
        self._process.close()

    def _embed(self, texts: Texts) -> Pass[bytes]:
        while self._awaited:  # the run of a pass that was parked
            self._collect(self._awaited)
            yield
        awaited = self._awaited = Awaited(time.monotonic() + 2 * limits.GRAPH_RUN_S)
        self._process.send(Run(texts, self._graph.readout), limits.GRAPH_RUN_S)
        while awaited.reply is None:
            yield
            if awaited.reply is None:
                self._collect(awaited)
        if isinstance(awaited.reply, SubletError):
            raise awaited.reply
        return awaited.reply

    def _collect(self, awaited: Awaited) -> None:
        try:
            if self._process.has_replied(TURN_S):
                [awaited.reply] = self._process.receive(tuple[bytes])
            elif time.monotonic() > awaited.due_s:
                raise GraphLost
            else:
                return
        except GraphLost:
            awaited.reply = RunnerLost()
        except GraphFailed as error:
            awaited.reply = error
        self._awaited = None


def _runs(lengths: list[int], batches: bool) -> Iterator[list[int]]:
    """The texts' indices, in groups of like length."""
    run: list[int] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if run:
            padding += lengths[run[0]] - lengths[index]
            is_full = (len(run) + 1) * lengths[run[0]] > RUN_TOKENS
            if is_full or padding > MOST_PADDING_TOKENS or not batches:
                yield run
                run, padding = [], 0
        run.append(index)
    yield run
