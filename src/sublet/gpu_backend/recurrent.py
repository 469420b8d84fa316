"""A cache group's recurrent states, and the short convolution that continues from them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sublet.engine.cache import CacheGroup, Span
from sublet.gpu_backend.blocks import Blocks, Table
from sublet.gpu_backend.kernels import states as kernels
from sublet.gpu_backend.weights import require
from sublet.models.spec import Recurrent

COLUMNS = 1024  # that one program copies


class StateMetadata(NamedTuple):
    """A layer's inputs are numbered: zeros, the batch's rows, then those of the states before."""

    taps: Tensor  # for each row, the inputs that it sees
    before: Table
    kept: Tensor  # the inputs that the snapshots keep
    snapshots: Table
    group: "StateGroup"


class StateGroup:
    def __init__(self, group: CacheGroup, state: Recurrent, blocks: Blocks) -> None:
        self._group, self._state, self._blocks, self._runtime = group, state, blocks, blocks.runtime
        self._state_blocks = group.own.stop - group.own.start
        self._runtime.compile("states", self._copy_nothing)

    def metadata(self, spans: Sequence[Span]) -> StateMetadata:
        count, row, unread = self._state.rows, 1, 1 + sum(span.rows for span in spans)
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
        width, count = self._state.width, self._state.rows
        require(gated.shape == (len(metadata.taps), 3 * width), "the rows do not fit the state")
        room = self._state_blocks * self._group.per_block
        require(0 <= layer < room // count, "no such layer")
        b, c, x = gated.chunk(3, dim=1)
        addresses = metadata.before.addresses()
        before = self._runtime.empty(len(addresses) // self._state_blocks * count, width)
        self._copy(before, addresses, layer, saves=False)
        inputs = torch.cat([x.new_zeros(1, width), b * x, before])
        self._copy(inputs[metadata.kept], metadata.snapshots.addresses(), layer, saves=True)
        return c * ((inputs[metadata.taps] * weight.transpose(1, 2)).sum(dim=1) + bias)

    def _copy(self, rows: Tensor, addresses: Tensor, layer: int, saves: bool) -> None:
        width, count = self._state.width, self._state.rows
        sizes = (count, width, self._group.per_block, self._state_blocks)
        grid = (len(rows), -(-width // COLUMNS))
        kernels.copy_states[grid](rows, addresses, layer, *sizes, saves, COLUMNS)

    def _copy_nothing(self) -> None:
        rows, addresses = self._runtime.empty(0, self._state.width), self._runtime.send([])
        for saves in (False, True):
            self._copy(rows, addresses, 0, saves)
