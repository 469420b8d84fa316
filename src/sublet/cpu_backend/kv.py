"""KV in a reserved mapping: a block takes memory when it is first written, until it is released."""

import mmap
from collections.abc import Iterable, Sequence

import numpy as np

from sublet.cpu_backend import _native
from sublet.engine.cache import CacheGroup, Span, cache_groups, used_bytes
from sublet.loader.matrix import PANEL_ROWS
from sublet.models.rope import rotation
from sublet.models.spec import Architecture, Attention

MAP_NORESERVE = 0x4000  # Python names it only from 3.13

Metadata = _native.AttentionMetadata | _native.StateMetadata


def block_bytes(architecture: Architecture) -> int:
    """In whole pages."""
    used = used_bytes(architecture, lambda head_size: head_size + -head_size % PANEL_ROWS)
    return used + -used % mmap.PAGESIZE


class MappedKvCache:
    def __init__(self, architecture: Architecture, blocks: int) -> None:
        self._groups = cache_groups(architecture)
        self._block_bytes = block_bytes(architecture)
        self._map = mmap.mmap(-1, blocks * self._block_bytes, mmap.MAP_PRIVATE | MAP_NORESERVE)
        self.blocks = np.frombuffer(self._map, np.uint16).reshape(blocks, -1)

    def metadata(self, spans: Sequence[Span]) -> list[Metadata]:
        return [self._metadata(group, spans) for group in self._groups]

    def memory(self, first: int, blocks: int) -> memoryview:
        return self.blocks[first : first + blocks].data

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._map.madvise(mmap.MADV_DONTNEED, block * self._block_bytes, self._block_bytes)

    def _metadata(self, group: CacheGroup, spans: Sequence[Span]) -> Metadata:
        mixer = group.mixer
        if not isinstance(mixer, Attention):
            states = _native.StateMetadata(self.blocks, group.per_block, mixer.cache.width)
            for span in spans:
                states.append(span.start, span.rows, group.states(span))
            return states
        shape = (group.per_block, mixer.heads, mixer.kv_heads, mixer.head_size, mixer.window or 0)
        turns = rotation(mixer.rope, mixer.head_size)
        attention = _native.AttentionMetadata(self.blocks, *shape, turns, group.kv_bits)
        for span in spans:
            attention.append(span.start, span.rows, group.block_tables(span), span.is_long)
        return attention
