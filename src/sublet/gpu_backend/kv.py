"""A model's cache on the GPU: its blocks, and the groups of layers that use them."""

from collections.abc import Iterable, Sequence

from sublet.engine.cache import CacheGroup, Span, cache_groups
from sublet.engine.ops import SwapSpace
from sublet.gpu_backend.attention import AttentionGroup, AttentionMetadata
from sublet.gpu_backend.blocks import Blocks
from sublet.gpu_backend.recurrent import DeltaGroup, StateGroup, StateMetadata
from sublet.models.spec import Architecture, Attention, DeltaRule


class PagedKvCache:
    def __init__(self, shape: Architecture, blocks: Blocks, swap: SwapSpace, rounds: bool) -> None:
        self.blocks, self.swap = blocks, swap
        self._groups = [_group(group, blocks, rounds) for group in cache_groups(shape)]

    def metadata(self, spans: Sequence[Span]) -> list[AttentionMetadata | StateMetadata]:
        return [group.metadata(spans) for group in self._groups]

    def release(self, blocks: Iterable[int]) -> None:
        self.blocks.release(blocks)


def _group(group: CacheGroup, blocks: Blocks, rounds: bool) -> AttentionGroup | StateGroup:
    if isinstance(mixer := group.mixer, Attention):
        return AttentionGroup(group, mixer, blocks, rounds)
    if isinstance(mixer, DeltaRule):
        return DeltaGroup(group, mixer, blocks)
    return StateGroup(group, mixer, blocks)
