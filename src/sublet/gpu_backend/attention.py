"""A cache group's attention, from tables that are made once for all its layers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import triton.language as tl  # type: ignore[import-untyped]
from torch import Tensor
from torch.nn import functional

from sublet.allocator.cache.layout import blocks_for, first_block
from sublet.engine.cache import CacheGroup, Span
from sublet.gpu_backend.blocks import Blocks, Table
from sublet.gpu_backend.kernels import attention as kernels
from sublet.gpu_backend.weights import require
from sublet.models.rope import rotation
from sublet.models.spec import Attention

NO_WINDOW = 1 << 30
STORED_ROWS = 16  # by one program
LEAST_TILE, MOST_TILE = 16, 64  # queries or keys; tensor cores need 16


class AttentionMetadata(NamedTuple):
    places: Tensor
    tiles: Tensor
    rotations: Tensor
    query_factors: Tensor | None  # for each row
    queries: int  # in a tile
    tables: list[Table]
    group: "AttentionGroup"


class AttentionGroup:
    def __init__(self, group: CacheGroup, mixer: Attention, blocks: Blocks, rounds: bool) -> None:
        self._group, self._mixer, self._blocks, self._runtime = group, mixer, blocks, blocks.runtime
        self._rotation = rotation(mixer.rope, mixer.head_size)
        self._frequencies = np.array(self._rotation.frequencies, np.float32)
        pairs = max(1, len(self._frequencies))  # with none, every partner has a sine of 0
        columns = max(LEAST_TILE, 1 << (mixer.head_size - 1).bit_length())
        self._sizes = (mixer.heads, mixer.kv_heads, mixer.head_size, pairs, columns)
        self._operand = tl.float16 if rounds else tl.float32
        # Wide heads get smaller tiles, to fit the shared memory of every GPU.
        self._keys = min(max((8192 if rounds else 2048) // columns, LEAST_TILE), MOST_TILE)
        self._prefill_queries = self._keys if rounds else LEAST_TILE
        self._runtime.compile((self._sizes, mixer.sinks, rounds), self._attend_to_nothing)

    def metadata(self, spans: Sequence[Span]) -> AttentionMetadata:
        share = self._mixer.heads // self._mixer.kv_heads
        is_prefill = any(span.rows * share > 2 * LEAST_TILE for span in spans)
        queries = self._prefill_queries if is_prefill else LEAST_TILE
        numbers: list[list[int]] = [[] for _ in range(self._group.tables)[self._group.own]]
        places: list[tuple[int, int]] = []
        tiles: list[tuple[int, ...]] = []
        for span in spans:
            start, rows = span.start, span.rows
            oldest, end = first_block(self._mixer.window or 0, start), blocks_for(start + rows)
            first = len(numbers[0]) - oldest  # the blocks behind its window are left out
            tiles += [(first, len(places), start, rows, q) for q in range(0, rows * share, queries)]
            places += [(first, position) for position in range(start, start + rows)]
            for table, blocks in zip(numbers, self._group.block_tables(span), strict=True):
                fits = start >= 0 and rows > 0 and end <= len(blocks)
                require(fits, "positions lie outside the sequence's blocks")
                table += blocks[oldest:end]
        positions, send = np.array([at for _, at in places], np.float32), self._runtime.send
        _, gain, growth, period, long_frequencies = self._rotation
        is_long = np.repeat([span.is_long for span in spans], [span.rows for span in spans])
        long = np.array(long_frequencies, np.float32)
        angles = positions[:, None] * np.where(is_long[:, None], long, self._frequencies)
        cosines, sines = gain * np.cos(angles), gain * np.sin(angles)
        still = np.zeros((len(places), self._mixer.head_size - 2 * angles.shape[1]), np.float32)
        rotations = send(np.hstack([cosines, cosines, still + 1, -sines, sines, still]), np.float32)
        factors = None
        if growth:
            factors = send(1 + growth * np.log1p(positions[:, None] // period), np.float32)
        tables = [Table(self._blocks, table) for table in numbers]
        return AttentionMetadata(
            send(places), send(tiles), rotations, factors, queries, tables, self
        )

    def attend(
        self, qkv: Tensor, layer: int, metadata: AttentionMetadata, sinks: Tensor | None
    ) -> Tensor:
        """`sinks` is [row, head], with one row or all."""
        places, tiles, rotations, query_factors, queries, tables, _ = metadata
        heads, kv_heads, size, *_ = self._sizes
        table, slot = divmod(layer, self._group.per_block)
        stores = qkv.shape[1] != heads * size
        qkv = qkv if stores else functional.pad(qkv, (0, 2 * kv_heads * size))
        require(qkv.shape == (len(places), (heads + 2 * kv_heads) * size), "qkv does not fit")
        require(0 <= table < len(tables), "no such layer")
        qkv, out = qkv.contiguous(), self._runtime.empty(len(qkv), heads * size)
        if query_factors is not None:
            qkv[:, : heads * size].mul_(query_factors)
        addresses, window = tables[table].addresses(), self._mixer.window or NO_WINDOW
        if stores:
            kernels.store[-(-len(qkv) // STORED_ROWS), kv_heads](
                qkv, rotations, places, addresses, len(qkv), slot, *self._sizes, STORED_ROWS
            )
        if sinks is not None:
            sinks = sinks.expand(len(qkv), heads).contiguous()
        tiling = (*self._sizes, self._operand, queries, self._keys)
        kernels.attend[len(tiles), kv_heads](
            qkv, rotations, tiles, addresses, sinks, out, slot, window, *tiling, num_stages=2
        )
        return out

    def _attend_to_nothing(self) -> None:
        heads, kv_heads, size, *_ = self._sizes
        qkv = self._runtime.empty(0, (heads + 2 * kv_heads) * size)
        sinks = self._runtime.empty(1, heads) if self._mixer.sinks else None
        for queries in (LEAST_TILE, self._prefill_queries):
            self.attend(qkv, 0, self.metadata([])._replace(queries=queries), sinks)
