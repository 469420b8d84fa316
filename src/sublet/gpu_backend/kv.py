"""A model's KV cache, and its attention, from tables that are made once for all layers."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import triton.language as tl  # type: ignore[import-untyped]
from torch import Tensor

from sublet.allocator.cache.blocks import blocks_for
from sublet.engine.ops import Span, SwapSpace
from sublet.gpu_backend.blocks import Blocks, Table
from sublet.gpu_backend.kernels import attention as kernels
from sublet.gpu_backend.runtime import Runtime
from sublet.gpu_backend.weights import require
from sublet.models.spec import Architecture

NO_WINDOW = 1 << 30
STORED_ROWS = 16  # by one program
LEAST_TILE, MOST_TILE = 16, 64  # queries or keys; tensor cores need 16


class Paging(NamedTuple):
    places: Tensor
    tiles: Tensor
    rotations: Tensor
    queries: int  # in a tile
    table: Table
    cache: "PagedKvCache"


class PagedKvCache:
    def __init__(
        self, runtime: Runtime, shape: Architecture, blocks: Blocks, swap: SwapSpace, rounds: bool
    ) -> None:
        self.blocks, self.swap = blocks, swap
        self._runtime, self._shape = runtime, shape
        self._frequencies = np.array(shape.rope_frequencies, np.float32)
        columns = max(LEAST_TILE, 1 << (shape.head_size - 1).bit_length())
        self._sizes = (shape.heads, shape.kv_heads, shape.head_size, columns)
        self._operand = tl.float16 if rounds else tl.float32
        # Wide heads get smaller tiles, to fit the shared memory of every GPU.
        self._keys = min(max((8192 if rounds else 2048) // columns, LEAST_TILE), MOST_TILE)
        self._prefill_queries = self._keys if rounds else LEAST_TILE
        runtime.compile((self._sizes, rounds), self._attend_to_nothing)

    def paging(self, spans: Iterable[Span]) -> Paging:
        spans, group = list(spans), self._shape.heads // self._shape.kv_heads
        is_prefill = any(span.rows * group > 2 * LEAST_TILE for span in spans)
        queries = self._prefill_queries if is_prefill else LEAST_TILE
        numbers: list[int] = []
        places: list[tuple[int, int]] = []
        tiles: list[tuple[int, ...]] = []
        for start, rows, blocks in spans:
            count, first = blocks_for(start + rows), len(numbers)
            fits = start >= 0 and rows > 0 and count <= len(blocks)
            require(fits, "positions lie outside the sequence's blocks")
            tiles += [(first, len(places), start, rows, q) for q in range(0, rows * group, queries)]
            places += [(first, position) for position in range(start, start + rows)]
            numbers += blocks[:count]
        angles = np.outer(np.array([at for _, at in places], np.float32), self._frequencies)
        cosines, sines, send = np.cos(angles), np.sin(angles), self._runtime.send
        rotations = send(np.hstack([cosines, cosines, -sines, sines]), np.float32)
        return Paging(
            send(places), send(tiles), rotations, queries, Table(self.blocks, numbers), self
        )

    def release(self, blocks: Iterable[int]) -> None:
        self.blocks.release(blocks)

    def attend(self, qkv: Tensor, layer: int, window: int, paging: Paging) -> Tensor:
        places, tiles, rotations, queries, table, _ = paging
        heads, kv_heads, size, _ = self._sizes
        require(qkv.shape == (len(places), (heads + 2 * kv_heads) * size), "qkv does not fit")
        require(0 <= layer < self._shape.layers and window >= 0, "no such layer or window")
        qkv, out = qkv.contiguous(), self._runtime.empty(len(qkv), heads * size)
        tables, window = table.addresses(), min(window or NO_WINDOW, NO_WINDOW)
        kernels.store[-(-len(qkv) // STORED_ROWS), kv_heads](
            qkv, rotations, places, tables, len(qkv), layer, *self._sizes, STORED_ROWS
        )
        tiling = (*self._sizes, self._operand, queries, self._keys)
        kernels.attend[len(tiles), kv_heads](
            qkv, rotations, tiles, tables, out, layer, window, *tiling, num_stages=2
        )
        return out

    def _attend_to_nothing(self) -> None:
        heads, kv_heads, size, _ = self._sizes
        qkv = self._runtime.empty(0, (heads + 2 * kv_heads) * size)
        for queries in (LEAST_TILE, self._prefill_queries):
            self.attend(qkv, 0, 0, self.paging([])._replace(queries=queries))
