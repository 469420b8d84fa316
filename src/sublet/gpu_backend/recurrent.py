"""A cache group's recurrent states, and the mixers that continue from them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2  # type: ignore[import-untyped]

from sublet.engine.cache import CacheGroup, Span
from sublet.gpu_backend.blocks import BlockTable
from sublet.gpu_backend.indices import Send, Size, padded
from sublet.gpu_backend.kernels import states as kernels
from sublet.gpu_backend.runtime import Runtime
from sublet.gpu_backend.weights import require
from sublet.models.spec import DeltaRule, ShortConv

ROWS, COLUMNS = 8, 128  # that one program convolves
DELTA_COLUMNS = 32  # of a head's matrix, that one program keeps in registers


class StateMetadata(NamedTuple):
    places: Tensor
    sequences: Tensor
    table: BlockTable
    group: "StateGroup"


class StateGroup:
    def __init__(self, runtime: Runtime, group: CacheGroup, mixer: ShortConv | DeltaRule) -> None:
        self._runtime, self._group, self._mixer = runtime, group, mixer
        self._channels = mixer.channels if isinstance(mixer, DeltaRule) else mixer.width
        runtime.compile(mixer, self._run_nothing)

    def tables(
        self, spans: Sequence[Span], table: BlockTable, size: Size, send: Send
    ) -> Callable[[], StateMetadata]:
        own, places, sequences = self._group.own, list[tuple[int, int, int]](), []
        for span, firsts in zip(spans, table.states, strict=True):
            fits = all(
                len(blocks) >= own.stop and min(blocks) >= 0 for blocks in span.states.values()
            )
            require(fits, "a state has too few blocks")
            states = {at - span.start: first + own.start for at, first in firsts.items()}
            require(not span.start or 0 in states, "a sequence has no state to start from")
            require(all(0 <= at <= span.rows for at in states), "a state lies outside the step")
            first, before = len(places), states[0] if span.start else -1
            sequences.append((first, span.rows))
            places += [(first, before, states.get(row + 1, -1)) for row in range(span.rows)]
        sent = (
            send(padded(places, size.rows, (len(places), -1, -1))),
            send(padded(sequences, size.sequences, (0, 0))),
        )
        return partial(StateMetadata, *sent, table, self)

    def convolve(self, x: Tensor, weight: Tensor, layer: int, metadata: StateMetadata) -> Tensor:
        """Of the first columns of `x`. `weight` is [row, column and tap], with one row or all."""
        (width, rows), channels, taps = self._mixer.cache, self._channels, self._mixer.taps
        blocks, per_block = self._group.own.stop - self._group.own.start, self._group.per_block
        fits = len(x) == len(metadata.places) and x.shape[1] >= channels
        require(fits and weight.shape[1] == channels * taps, "the rows do not fit the state")
        require(0 <= layer < blocks * per_block // rows, "no such layer")
        out = self._runtime.empty(len(x), channels)
        kept_row = (layer + 1) * rows - (taps - 1) * cdiv(channels, width)
        kernels.convolve[cdiv(len(x), ROWS), cdiv(channels, COLUMNS)](
            *(x.contiguous(), weight, metadata.places, metadata.table.addresses, out, *x.shape),
            *(weight.shape[1] * (len(weight) > 1), kept_row, per_block),
            *(channels, width, taps, ROWS, COLUMNS),
        )
        return out

    def delta_rule(
        self,
        x: Tensor,
        weight: Tensor,
        decays: Tensor,
        betas: Tensor,
        layer: int,
        metadata: StateMetadata,
    ) -> Tensor:
        """`x` and `weight` are as in `convolve`. `decays` and `betas` are [row, head]."""
        rule, (width, rows) = self._mixer, self._mixer.cache
        assert isinstance(rule, DeltaRule)
        mixed = functional.silu(self.convolve(x, weight, layer, metadata), inplace=True)
        out = x.new_zeros(len(x), rule.heads * width)  # spare rows are in no sequence
        places, sequences, table, _ = metadata
        kernels.delta_rule[len(sequences), rule.heads, cdiv(width, DELTA_COLUMNS)](
            *(sequences, places, table.addresses, mixed, decays.contiguous(), betas.contiguous()),
            *(out, layer * rows, self._group.per_block, rule.key_heads, rule.heads, rule.key_size),
            *(width, next_power_of_2(rule.key_size), DELTA_COLUMNS),
        )
        return out

    def _run_nothing(self) -> None:
        runtime = self._runtime
        metadata = self.tables([], BlockTable.empty(runtime), Size(0, 0), runtime.send)()
        x, weight = (
            runtime.empty(0, self._channels),
            runtime.empty(1, self._channels * self._mixer.taps),
        )
        if isinstance(self._mixer, DeltaRule):
            self.delta_rule(x, weight, x, x, 0, metadata)
        else:
            self.convolve(x, weight, 0, metadata)
