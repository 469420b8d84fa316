"""A cache group's recurrent states, and the mixers that continue from them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sublet.engine.cache import CacheGroup, Span
from sublet.gpu_backend.blocks import Blocks, Table
from sublet.gpu_backend.kernels import states as kernels
from sublet.gpu_backend.weights import require
from sublet.models.spec import DeltaRule, ShortConv

COLUMNS = 1024  # that one program copies
DELTA_COLUMNS = 32  # of a head's matrix, that one program keeps in registers


class StateMetadata(NamedTuple):
    """A layer's inputs are numbered: zeros, the batch's rows, then those of the states before."""

    taps: Tensor  # for each row, the inputs that it sees
    before: Table
    kept: Tensor  # the inputs that the snapshots keep
    snapshots: Table
    group: "StateGroup"
    # For the delta rule, where -1 is none:
    sequences: Tensor | None = None  # each one's first row, its rows, and its state among `before`
    saves: Tensor | None = None  # for each row, the snapshot that follows it


class StateGroup:
    def __init__(self, group: CacheGroup, mixer: ShortConv | DeltaRule, blocks: Blocks) -> None:
        self._group, self._blocks, self._runtime = group, blocks, blocks.runtime
        self._state, self._kept = mixer.cache, mixer.taps - 1
        self._state_blocks = group.own.stop - group.own.start
        self._runtime.compile("states", self._copy_nothing)

    def metadata(self, spans: Sequence[Span]) -> StateMetadata:
        count, row, unread = self._kept, 1, 1 + sum(span.rows for span in spans)
        taps, before, kept, snapshots = list[list[int]](), list[int](), list[int](), list[int]()
        for span in spans:
            states, inputs = dict(self._group.states(span)), [0] * count
            fits = all(len(blocks) == self._state_blocks for blocks in states.values())
            require(fits, "a state has too few blocks")
            first = states.pop(span.start, None)
            if span.start:
                require(first, "a sequence has no state to start from")
                before += first or []
                inputs, unread = [*range(unread, unread + count)], unread + count
            inputs += range(row, row := row + span.rows)
            taps += [inputs[at : at + count + 1] for at in range(span.rows)]
            for position, blocks in states.items():
                require(0 < position - span.start <= span.rows, "a state lies outside the step")
                kept += inputs[position - span.start :][:count]
                snapshots += blocks
        send, memory = self._runtime.send, self._blocks
        seen = send(np.reshape(taps, (-1, count + 1)))
        return StateMetadata(
            seen, Table(memory, before), send(kept), Table(memory, snapshots), self
        )

    def convolve(
        self, gated: Tensor, weight: Tensor, bias: Tensor, layer: int, metadata: StateMetadata
    ) -> Tensor:
        """`weight` is [row, column, tap], with one row or all, and `bias` is [row, column]."""
        width = self._state.width
        require(gated.shape == (len(metadata.taps), 3 * width), "the rows do not fit the state")
        b, c, x = gated.chunk(3, dim=1)
        inputs = torch.cat([x.new_zeros(1, width), b * x, self._read(layer, metadata)])
        self._copy(inputs[metadata.kept], metadata.snapshots.addresses(), layer, saves=True)
        return c * ((inputs[metadata.taps] * weight.transpose(1, 2)).sum(dim=1) + bias)

    def _read(self, layer: int, metadata: StateMetadata) -> Tensor:
        """The layer's rows of each state that a sequence starts from."""
        width, count = self._state.width, self._state.rows
        require(0 <= layer < self._state_blocks * self._group.per_block // count, "no such layer")
        addresses = metadata.before.addresses()
        before = self._runtime.empty(len(addresses) // self._state_blocks * count, width)
        self._copy(before, addresses, layer, saves=False)
        return before

    def _copy(self, rows: Tensor, addresses: Tensor, layer: int, saves: bool) -> None:
        width, count = self._state.width, self._state.rows
        sizes = (count, width, self._group.per_block, self._state_blocks)
        grid = (len(rows), -(-width // COLUMNS))
        kernels.copy_states[grid](rows, addresses, layer, *sizes, saves, COLUMNS)

    def _copy_nothing(self) -> None:
        rows, addresses = self._runtime.empty(0, self._state.width), self._runtime.send([])
        for saves in (False, True):
            self._copy(rows, addresses, 0, saves)


class DeltaGroup(StateGroup):
    def __init__(self, group: CacheGroup, mixer: DeltaRule, blocks: Blocks) -> None:
        super().__init__(group, mixer, blocks)
        self._rule = mixer
        self._runtime.compile(mixer, self._run_nothing)

    def metadata(self, spans: Sequence[Span]) -> StateMetadata:
        metadata, resumed, saved = super().metadata(spans), itertools.count(), itertools.count()
        sequences, saves = list[tuple[int, int, int]](), list[int]()
        for span in spans:
            sequences.append((len(saves), span.rows, next(resumed) if span.start else -1))
            snapshots = {at: next(saved) for at in span.states if at != span.start}
            saves += [snapshots.get(span.start + row + 1, -1) for row in range(span.rows)]
        send = self._runtime.send
        return metadata._replace(sequences=send(sequences), saves=send(saves))

    def delta_rule(
        self,
        x: Tensor,
        weight: Tensor,
        decays: Tensor,
        betas: Tensor,
        layer: int,
        metadata: StateMetadata,
    ) -> Tensor:
        """`weight` is as in `convolve`. `decays` and `betas` are [row, head]."""
        rule, (width, rows) = self._rule, self._state
        require(x.shape == (len(metadata.taps), rule.channels), "the rows do not fit the state")
        before = self._read(layer, metadata)
        after = self._runtime.empty(len(metadata.kept) // self._kept * rows, width)
        inputs = torch.cat([x.new_zeros(1, rule.channels), x, self._inputs(before).flatten(0, 1)])
        self._inputs(after).copy_(inputs[metadata.kept].view(-1, self._kept, rule.channels))
        mixed = functional.silu((inputs[metadata.taps] * weight.transpose(1, 2)).sum(dim=1))
        out = self._runtime.empty(len(x), rule.heads * width)
        self._run(metadata, mixed, decays, betas, before, after, out)
        self._copy(after, metadata.snapshots.addresses(), layer, saves=True)
        return out

    def _inputs(self, states: Tensor) -> Tensor:
        """A view of the convolution's kept inputs, as [state, input, channel]."""
        rule, (width, rows) = self._rule, self._state
        kept = states.view(-1, rows * width)[:, rule.heads * rule.key_size * width :]
        return kept.view(len(kept), self._kept, kept.shape[1] // self._kept)[..., : rule.channels]

    def _run(self, metadata: StateMetadata, *tensors: Tensor) -> None:
        rule, (width, rows) = self._rule, self._state
        assert metadata.sequences is not None
        sizes = (rule.key_heads, rule.heads, rule.key_size, width, rows * width)
        tile = (1 << (rule.key_size - 1).bit_length(), DELTA_COLUMNS)
        kernels.delta_rule[len(metadata.sequences), rule.heads, -(-width // DELTA_COLUMNS)](
            metadata.sequences,
            metadata.saves,
            *(one.contiguous() for one in tensors),
            *sizes,
            *tile,
        )

    def _run_nothing(self) -> None:
        self._run(self.metadata([]), *[self._runtime.empty(0, 1)] * 6)
