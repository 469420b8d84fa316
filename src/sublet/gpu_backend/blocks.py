"""The memory behind a cache's KV blocks, which is taken as they are used and given back after.

The allocator's block numbers are spread thinly over a wide range, so each is mapped to a slot in a
row of slabs. The slots are kept dense: the last block moves into the hole that a released one
leaves. So a cache holds its blocks' bytes and less than one slab more.
"""

import threading
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sublet.allocator.cache.layout import ABSENT, blocks_for
from sublet.engine.cache import Span, used_bytes
from sublet.gpu_backend.indices import Send
from sublet.gpu_backend.runtime import Runtime
from sublet.gpu_backend.weights import require
from sublet.models.spec import Architecture

SLAB_BYTES = 32 << 20
ALIGNMENT_BYTES = 16  # that the kernels count on


def block_bytes(shape: Architecture) -> int:
    used = used_bytes(shape)
    return used + -used % ALIGNMENT_BYTES


def slab_blocks(block_bytes: int) -> int:
    return max(1, SLAB_BYTES // block_bytes)


class Blocks:
    def __init__(self, runtime: Runtime, block_bytes: int, count: int) -> None:
        self.runtime = runtime
        self.block_bytes = block_bytes
        self.moves = 0  # addresses that were read at a lower count may be stale
        # The copier holds it from finding a block's memory until the copy is queued.
        self.lock = threading.RLock()
        self._slab_blocks = slab_blocks(block_bytes)
        self._slabs: list[Tensor] = []
        self._slots: dict[int, int] = {}  # by block
        self._occupants: list[int] = []  # the block in each slot
        self._addresses = np.zeros(count + 1, np.int64)  # 0 without memory. The last is ABSENT's

    @property
    def size_bytes(self) -> int:
        return sum(slab.nbytes for slab in self._slabs)

    def addresses(self, blocks: NDArray[np.int64]) -> NDArray[np.int64]:
        """Blocks that have no memory get some."""
        inside = (blocks >= ABSENT) & (blocks < len(self._addresses) - 1)
        require(inside.all(), "a block lies outside the cache")
        with self.lock:
            for block in blocks[(self._addresses[blocks] == 0) & (blocks != ABSENT)].tolist():
                self.memory(block)
            return self._addresses[blocks]

    def memory(self, block: int) -> Tensor:
        """With the lock held."""
        if block not in self._slots:
            if len(self._occupants) == len(self._slabs) * self._slab_blocks:
                shape = (self._slab_blocks, self.block_bytes)
                self._slabs.append(self.runtime.empty(*shape, dtype=torch.uint8))
            self._occupants.append(block)
            self._settle(block, len(self._occupants) - 1)
        return self._slot(self._slots[block])

    def release(self, blocks: Iterable[int]) -> None:
        with self.lock:
            # A block that is being swapped can be among those that move.
            self.runtime.compute.wait_stream(self.runtime.swaps)
            gone = [block for block in blocks if block in self._slots]
            self._addresses[gone] = 0
            # From the end, so that a block that is about to go is never moved.
            for hole in sorted(map(self._slots.pop, gone), reverse=True):
                last = self._occupants.pop()
                if hole < len(self._occupants):
                    self._slot(hole).copy_(self.memory(last))
                    self._settle(last, hole)
                    self.moves += 1
            needed = -(-len(self._occupants) // self._slab_blocks)
            if needed < len(self._slabs):
                del self._slabs[needed:]
                self.runtime.trim()

    def _settle(self, block: int, slot: int) -> None:
        self._slots[block], self._occupants[slot] = slot, block
        self._addresses[block] = self._slot(slot).data_ptr()

    def _slot(self, slot: int) -> Tensor:
        return self._slabs[slot // self._slab_blocks][slot % self._slab_blocks]


class BlockTable:
    """The addresses of a pass's blocks: each sequence's interleaved tables, then its states."""

    def __init__(self, blocks: Blocks, spans: Sequence[Span], tables: int) -> None:
        self.firsts: list[int] = []  # of each sequence
        self.states: list[dict[int, int]] = []  # where each of its states starts, by position
        numbers: list[int] = []
        for span in spans:
            self.firsts.append(len(numbers))
            numbers += span.blocks[: blocks_for(span.start + span.rows) * tables]
            self.states.append({})
            for position, state in span.states.items():
                self.states[-1][position] = len(numbers)
                numbers += state
        self._blocks, self._numbers = blocks, np.array(numbers, np.int64)

    @classmethod
    def empty(cls, runtime: Runtime) -> Self:
        table = cls(Blocks(runtime, 1, 0), [], 0)
        table.send(runtime.send)
        return table

    def send(self, send: Send) -> None:
        self._moves = self._blocks.moves
        self.addresses = send(self._blocks.addresses(self._numbers))

    def follow_moves(self) -> None:
        """Blocks may move while a pass is parked."""
        if self._moves != self._blocks.moves:
            self.send(self._blocks.runtime.send)
