"""Swapped KV, in pinned host memory. It is copied on a side stream, from the copier's thread."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sublet.allocator.cache.swap import Run
from sublet.gpu_backend.kv import PagedKvCache
from sublet.gpu_backend.runtime import Runtime

CHUNK_BYTES = 16 << 20


class PinnedSwap:
    """The allocator's ring, of which only the chunks that were written are pinned."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._chunks: dict[int, Tensor] = {}

    def copy(self, cache: PagedKvCache, run: Run, saves: bool) -> None:
        """Blocks are gathered on the GPU, so that the bus carries a few large copies."""
        runtime, blocks = self._runtime, cache.blocks
        most = max(1, CHUNK_BYTES // blocks.block_bytes)
        for done in range(0, run.blocks, most):
            numbers = range(run.block + done, run.block + min(done + most, run.blocks))
            offset_bytes = run.offset_bytes + done * blocks.block_bytes
            host = list(self._pieces(offset_bytes, len(numbers) * blocks.block_bytes))
            sizes = [len(piece) for piece in host]
            with blocks.lock:
                device = [blocks.memory(block) for block in numbers]
                with runtime.beside(runtime.swaps):
                    if saves:
                        _copy(host, torch.split(torch.cat(device), sizes))
                    else:
                        staging = runtime.empty(sum(sizes), dtype=torch.uint8)
                        _copy(torch.split(staging, sizes), host)
                        _copy(device, torch.split(staging, blocks.block_bytes))
                copied = runtime.mark(runtime.swaps)
            copied.synchronize()

    def discard(self) -> None:
        self._chunks.clear()

    def _pieces(self, offset_bytes: int, size_bytes: int) -> Iterator[Tensor]:
        while size_bytes:
            index, at = divmod(offset_bytes, CHUNK_BYTES)
            if index not in self._chunks:
                self._chunks[index] = self._runtime.pinned_while_held(CHUNK_BYTES)
            piece = self._chunks[index][at : at + size_bytes]
            yield piece
            offset_bytes, size_bytes = offset_bytes + len(piece), size_bytes - len(piece)


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=True)
