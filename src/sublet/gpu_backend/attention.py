"""A cache group's attention, from tables that are made once for all its layers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl  # type: ignore[import-untyped]
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from sublet.allocator.cache.layout import ABSENT, blocks_for, first_block
from sublet.engine.cache import CacheGroup, Span
from sublet.gpu_backend.blocks import BlockTable
from sublet.gpu_backend.indices import Send, Size, padded
from sublet.gpu_backend.kernels import attention as kernels
from sublet.gpu_backend.runtime import Runtime
from sublet.gpu_backend.weights import require
from sublet.models.rope import rotation
from sublet.models.spec import Attention

NO_WINDOW = 1 << 30
STORED_ROWS = 16  # by one program
LEAST_TILE, MOST_TILE = 16, 64  # queries or keys; tensor cores need 16
PARTS = (1, 4, 16)  # into which a sequence's keys may be split, so that few queries fill the GPU


class AttentionMetadata(NamedTuple):
    places: Tensor
    tiles: Tensor
    rotations: Tensor
    query_factors: Tensor | None  # for each row
    queries: int  # in a tile
    table: BlockTable
    group: "AttentionGroup"


class AttentionGroup:
    def __init__(self, runtime: Runtime, group: CacheGroup, mixer: Attention, rounds: bool) -> None:
        self._runtime, self._group, self._mixer = runtime, group, mixer
        self._rotation = rotation(mixer.rope, mixer.head_size)
        frequencies = [self._rotation.frequencies, self._rotation.long_frequencies]
        self._frequencies = runtime.send(frequencies, np.float32)
        pairs = max(1, len(frequencies[0]))  # with none, every partner has a sine of 0
        columns = self._columns = max(LEAST_TILE, next_power_of_2(mixer.head_size))
        self._sizes = (mixer.heads, mixer.kv_heads, mixer.head_size, pairs, columns, group.kv_bits)
        self._operand = tl.float16 if rounds else tl.float32
        self._dtype = torch.bfloat16 if rounds else torch.float32
        # Wide heads get smaller tiles, to fit the shared memory of every GPU.
        self._keys = min(max((8192 if rounds else 2048) // columns, LEAST_TILE), MOST_TILE)
        self._prefill_queries = self._keys if rounds else LEAST_TILE
        runtime.compile((self._sizes, mixer.sinks, rounds), self._attend_to_nothing)

    def tables(
        self, spans: Sequence[Span], table: BlockTable, size: Size, send: Send
    ) -> Callable[[], AttentionMetadata]:
        """Sends the indices now, and gives what works out the rest on the GPU."""
        share, stride = self._mixer.heads // self._mixer.kv_heads, self._group.tables
        is_prefill = size.rows * share > 2 * LEAST_TILE * size.sequences
        queries = self._prefill_queries if is_prefill else LEAST_TILE
        own, window = range(stride)[self._group.own], self._mixer.window or 0
        places: list[tuple[int, int, bool]] = []
        tiles: list[tuple[int, ...]] = []
        for span, first in zip(spans, table.firsts, strict=True):
            start, rows = span.start, span.rows
            oldest, end = first_block(window, start) * stride, blocks_for(start + rows) * stride
            for at in own:
                fits = start >= 0 and rows > 0 and end - stride + at < len(span.blocks)
                fits = fits and ABSENT not in span.blocks[oldest + at : end : stride]
                require(fits, "positions lie outside the sequence's blocks")
            for query in range(0, rows * share, queries):
                tiles.append((first, len(places), start, rows, query))
            for position in range(start, start + rows):
                places.append((first, position, span.is_long))
        sent = (
            send(padded(places, size.rows, (-1, 0, 0))),
            send(padded(tiles, size.tiles(queries, share), (0,) * 5)),
        )
        return partial(self._metadata, *sent, queries, table)

    def attend(
        self, qkv: Tensor, layer: int, metadata: AttentionMetadata, sinks: Tensor | None
    ) -> Tensor:
        """`sinks` is [row, head], with one row or all."""
        places, tiles, rotations, query_factors, queries, table, _ = metadata
        heads, kv_heads, size, *_ = self._sizes
        own, slot = divmod(layer, self._group.per_block)
        stores = qkv.shape[1] != heads * size
        qkv = qkv if stores else functional.pad(qkv, (0, 2 * kv_heads * size))
        require(qkv.shape == (len(places), (heads + 2 * kv_heads) * size), "qkv does not fit")
        require(0 <= own < self._group.own.stop - self._group.own.start, "no such layer")
        qkv, addresses = qkv.contiguous(), table.addresses
        if query_factors is not None:
            qkv[:, : heads * size].mul_(query_factors)
        where = self._group.own.start + own, self._group.tables, slot
        if stores:
            kernels.store[cdiv(len(qkv), STORED_ROWS), kv_heads](
                qkv, rotations, places, addresses, len(qkv), *where, *self._sizes, STORED_ROWS
            )
        spare = self._runtime.programs // max(1, len(tiles) * kv_heads)
        count = max(one for one in PARTS if one <= max(1, spare))
        parts, softmaxes = (self._runtime.empty(len(qkv) * heads, count, n) for n in (size, 2))
        tensors = qkv, rotations, tiles, addresses, parts, softmaxes
        tiling = (*self._sizes, self._operand, queries, self._keys)
        kernels.attend[len(tiles), kv_heads, count](
            *tensors, *where, self._mixer.window or NO_WINDOW, *tiling, num_stages=2
        )
        return self._merge(parts, softmaxes, places, sinks)

    def _merge(
        self, parts: Tensor, softmaxes: Tensor, places: Tensor, sinks: Tensor | None
    ) -> Tensor:
        heads, (count, each, size) = self._mixer.heads, parts.shape
        out = self._runtime.empty(len(places), heads * size, dtype=self._dtype)
        if sinks is not None:
            sinks = sinks.expand(len(out), heads).contiguous()
        queries = PARTS[-1] // each
        kernels.merge[(cdiv(count, queries),)](
            parts, softmaxes, places, sinks, out, count, heads, size, self._columns, each, queries
        )
        return out

    def _metadata(
        self, places: Tensor, tiles: Tensor, queries: int, table: BlockTable
    ) -> AttentionMetadata:
        _, gain, growth, period, _ = self._rotation
        positions = places[:, 1:2]
        angles = positions * self._frequencies[places[:, 2]]
        cosines, sines = gain * angles.cos(), gain * angles.sin()
        still = angles.new_zeros(len(places), self._mixer.head_size - 2 * angles.shape[1])
        rotations = torch.hstack([cosines, cosines, still + 1, -sines, sines, still])
        factors = 1 + growth * torch.log1p(positions // period) if growth else None
        return AttentionMetadata(places, tiles, rotations, factors, queries, table, self)

    def _attend_to_nothing(self) -> None:
        heads, kv_heads, size, *_ = self._sizes
        runtime, table = self._runtime, BlockTable.empty(self._runtime)
        qkv = runtime.empty(0, (heads + 2 * kv_heads) * size)
        sinks = runtime.empty(1, heads) if self._mixer.sinks else None
        metadata = self.tables([], table, Size(0, 0), runtime.send)()
        for queries in (LEAST_TILE, self._prefill_queries):
            self.attend(qkv, 0, metadata._replace(queries=queries), sinks)
        for parts in PARTS:
            self._merge(runtime.empty(0, parts, size), qkv, metadata.places, sinks)
