"""How a pass runs. A short one is padded to one of a few sizes, and replays a CUDA graph.

A long one is launched block by block, and can be parked between any two.
"""

import bisect
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from torch import Tensor

from sublet.engine.ops import Forward, ForwardBatch, ForwardInputs
from sublet.engine.step import Pass, finish
from sublet.gpu_backend.indices import IndexBuffer, Send, Size, padded
from sublet.gpu_backend.kv import PagedKvCache
from sublet.gpu_backend.runtime import Runtime
from sublet.gpu_backend.segments import Segments
from sublet.gpu_backend.tables import Needs, Plan, plan_for
from sublet.gpu_backend.weights import require
from sublet.models.spec import EMBED

GRAPH_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 512)
GRAPH_SEQUENCES = (1, 4, 16, 32, 64, 128, 256)  # and rows of logits
GRAPH_BLOCKS = 1 << 19  # of all its sequences
OTHER_INDICES = 1 << 18
MOST_GRAPHS = 128  # of all models. Each takes a few megabytes
REMEMBERED_S = 60.0

_plan = functools.lru_cache(16)(plan_for)


@dataclass
class Graph:
    replay: Callable[[], Tensor]
    used_s: float = 0.0


@dataclass
class History:
    """A model's. It goes on launching for the shapes of the variants that it has lately served.

    That costs microseconds, and spares it a graph for every mix of them.
    """

    seen_s: dict[Needs, float] = field(default_factory=dict)
    graphs: dict[object, Graph] = field(default_factory=dict)


class Passes:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._buffer = IndexBuffer(runtime, GRAPH_BLOCKS + OTHER_INDICES)
        self._histories = WeakKeyDictionary[PagedKvCache, History]()

    def run(self, model: Forward, cache: PagedKvCache, inputs: ForwardInputs) -> Pass[Tensor]:
        runtime, now_s = self._runtime, time.monotonic()
        runtime.check()
        _check_tokens(inputs, cache.vocab_size)
        history = self._histories.setdefault(cache, History())
        own = {variant.needs: now_s for variant in inputs.variants if variant}
        recent = {one: at_s for one, at_s in history.seen_s.items() if now_s < at_s + REMEMBERED_S}
        needs = frozenset(recent | own if own else ())
        if sizes := _graph_sizes(inputs):
            self._buffer.clear()
            batch = _batch(cache, inputs, *sizes, _plan(needs), self._buffer.add)
            self._buffer.flush()
            if not (graph := history.graphs.get(key := (model, sizes, needs))):
                self._make_room()
                graph = Graph(runtime.capture(lambda: finish(model(batch())).float()))
            logits, graph.used_s, history.graphs[key] = graph.replay(), now_s, graph
            yield  # the worker takes in new calls meanwhile
        else:
            whole = _batch(cache, inputs, *_sizes(inputs), _plan(needs), runtime.send)()
            logits = yield from runtime.paced(model(whole), whole.metadata[0].table.follow_moves)
        history.seen_s = recent | own  # only now, so that a variant that fails does so alone
        return logits

    def _make_room(self) -> None:
        held = [(one.graphs, key) for one in self._histories.values() for key in one.graphs]
        if len(held) >= MOST_GRAPHS:
            graphs, key = min(held, key=lambda entry: entry[0][entry[1]].used_s)
            del graphs[key]


def _sizes(inputs: ForwardInputs) -> tuple[Size, Size]:
    """Of the batch, and of its wanted rows."""
    wanted = [len(rows) for rows in inputs.wanted if rows]
    return Size(len(inputs.tokens), len(inputs.spans)), Size(sum(wanted), len(wanted))


def _graph_sizes(inputs: ForwardInputs) -> tuple[Size, Size] | None:
    (rows, sequences), (wanted, _) = _sizes(inputs)
    states = [state for span in inputs.spans if span.states for state in span.states.values()]
    blocks = sum(map(len, [span.blocks for span in inputs.spans] + states))
    if (
        rows > GRAPH_ROWS[-1]
        or max(sequences, wanted) > GRAPH_SEQUENCES[-1]
        or blocks > GRAPH_BLOCKS
    ):
        return None
    rows = GRAPH_ROWS[bisect.bisect_left(GRAPH_ROWS, rows)]
    sequences, wanted = (
        min(rows, GRAPH_SEQUENCES[bisect.bisect_left(GRAPH_SEQUENCES, count)])
        for count in (sequences, max(sequences, wanted))
    )
    return Size(rows, sequences), Size(wanted, sequences)


def _batch(
    cache: PagedKvCache, inputs: ForwardInputs, size: Size, last: Size, plan: Plan, send: Send
) -> Callable[[], ForwardBatch]:
    """Sends the indices now, and gives what works out the rest on the GPU."""
    tokens, spans, variants, wanted = inputs
    wanted_rows = [row for rows in wanted for row in rows]
    require(max(wanted_rows, default=-1) < len(tokens), "no such row")
    ids, rows = send(padded(tokens, size.rows, 0)), send(padded(wanted_rows, last.rows, 0))
    whole = Segments.of(
        [*zip([one.rows for one in spans], variants, strict=True)], size, plan, send
    )
    final = Segments.of([*zip(map(len, wanted), variants, strict=True)], last, plan, send)
    groups = cache.tables(spans, size, send)
    return lambda: ForwardBatch(ids, whole, [group() for group in groups], rows, final)


def _check_tokens(inputs: ForwardInputs, vocab_size: int) -> None:
    if not inputs.tokens or (min(inputs.tokens) >= 0 and max(inputs.tokens) < vocab_size):
        return
    row = 0
    for span, variant in zip(inputs.spans, inputs.variants, strict=True):
        items = variant.needs.items if variant else ()
        added = (need.outputs for name, need in items if name == EMBED and need.sort != "shrink")
        own = inputs.tokens[row : (row := row + span.rows)]
        fits = min(own) >= 0 and max(own) < max(vocab_size, *added, 0)
        require(fits, "a token lies outside the vocabulary")
