"""KV in a reserved mapping: a block takes memory when it is first written, until it is released."""

import mmap
import sys
from collections.abc import Iterable

import numpy as np

from sublet.allocator.cache.blocks import BLOCK_TOKENS
from sublet.cpu_backend import _native
from sublet.engine.ops import Span
from sublet.loader.matrix import PANEL_ROWS
from sublet.models.spec import Architecture

MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # Python names it only from 3.13


def block_bytes(shape: Architecture) -> int:
    """A block's keys and values for every layer in float16, in whole pages."""
    width = shape.head_size + -shape.head_size % PANEL_ROWS
    used = shape.layers * shape.kv_heads * 2 * width * BLOCK_TOKENS * 2
    return used + -used % mmap.PAGESIZE


class MappedKvCache:
    def __init__(self, architecture: Architecture, blocks: int) -> None:
        self._shape = architecture
        self._block_bytes = block_bytes(architecture)
        self._map = mmap.mmap(-1, blocks * self._block_bytes, mmap.MAP_PRIVATE | MAP_NORESERVE)
        self.blocks = np.frombuffer(self._map, np.uint16).reshape(blocks, -1)

    def paging(self, spans: Iterable[Span]) -> _native.Paging:
        shape = self._shape
        paging = _native.Paging(
            self.blocks, shape.layers, shape.heads, shape.kv_heads, shape.rope_frequencies
        )
        for span in spans:
            paging.append(*span)
        return paging

    def memory(self, first: int, blocks: int) -> memoryview:
        return self.blocks[first : first + blocks].data

    def release(self, blocks: Iterable[int]) -> None:
        advice = mmap.MADV_DONTNEED if sys.platform == "linux" else mmap.MADV_FREE
        for block in blocks:
            self._map.madvise(advice, block * self._block_bytes, self._block_bytes)
