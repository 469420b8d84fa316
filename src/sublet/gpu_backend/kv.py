"""A model's cache on the GPU: its blocks, and the groups of layers that use them."""

from collections.abc import Callable, Iterable, Sequence

from sublet.engine.cache import Span, cache_groups
from sublet.engine.ops import SwapSpace
from sublet.gpu_backend.attention import AttentionGroup, AttentionMetadata
from sublet.gpu_backend.blocks import Blocks, BlockTable
from sublet.gpu_backend.indices import Send, Size
from sublet.gpu_backend.recurrent import StateGroup, StateMetadata
from sublet.models.spec import Architecture, Attention

Metadata = AttentionMetadata | StateMetadata


class PagedKvCache:
    def __init__(self, shape: Architecture, blocks: Blocks, swap: SwapSpace, rounds: bool) -> None:
        self.blocks, self.swap, self.vocab_size = blocks, swap, shape.vocab_size
        groups = cache_groups(shape)
        self._stride = groups[0].tables
        self._groups = [
            AttentionGroup(blocks.runtime, group, group.mixer, rounds)
            if isinstance(group.mixer, Attention)
            else StateGroup(blocks.runtime, group, group.mixer)
            for group in groups
        ]

    def tables(
        self, spans: Sequence[Span], size: Size, send: Send
    ) -> Sequence[Callable[[], Metadata]]:
        """Sends each group's indices, and last the blocks' addresses, whose number varies."""
        table = BlockTable(self.blocks, spans, self._stride)
        groups = [group.tables(spans, table, size, send) for group in self._groups]
        table.send(send)
        return groups

    def metadata(self, spans: Sequence[Span]) -> list[Metadata]:
        size = Size(sum(span.rows for span in spans), len(spans))
        return [group() for group in self.tables(spans, size, self.blocks.runtime.send)]

    def release(self, blocks: Iterable[int]) -> None:
        self.blocks.release(blocks)
