"""Where each layer keeps its cache, in blocks of one size. Every back end lays them out so.

Layers with equal mixers form a group. A block of an attention group holds 16 tokens of several of
its layers, and the group has as many block tables as it takes to hold them all. A recurrent group's
state is rows of float32, packed layer by layer into some of the blocks of the model's state.

KV is 16-bit floats, or else signed bytes with a float16 scale for each token's key and value in
each head: its largest magnitude over 127.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from sublet.allocator.cache.layout import BLOCK_TOKENS, PAGED, CacheLayout
from sublet.models.spec import Architecture, Attention, Mixer, Recurrent, Windowed, has_cache

MOST_PADDING = 1 / 8  # of a group's layers, that its last table may have room for and not use
SCALE_BYTES, STATE_BYTES = 2, 4  # of one value


class Span(NamedTuple):
    """Neighbouring rows of a batch that continue one sequence."""

    start: int
    rows: int
    blocks: list[int]  # as in allocator/cache/layout.py
    # By position, the blocks of a recurrent state: that at `start` is read, and later ones written.
    states: dict[int, list[int]] = {}  # noqa: RUF012  (never changed)
    is_long: bool = False  # it turns by its rotation's `long_frequencies`


class CacheGroup(NamedTuple):
    mixer: Mixer
    per_block: int  # layers, or rows of a state
    own: slice  # of a sequence's block tables, or of a state's blocks
    tables: int  # that a sequence has in all groups
    kv_bits: int

    def block_tables(self, span: Span) -> list[list[int]]:
        return [span.blocks[table :: self.tables] for table in range(self.tables)[self.own]]

    def states(self, span: Span) -> list[tuple[int, list[int]]]:
        return [(position, blocks[self.own]) for position, blocks in span.states.items()]


def head_bytes(size: int, kv_bits: int) -> int:
    """Of one KV head of one layer, in a block."""
    return 2 * BLOCK_TOKENS * (size + SCALE_BYTES if kv_bits == 8 else 2 * size)


def cache_groups(architecture: Architecture) -> list[CacheGroup]:
    """In the order of their first layers."""
    layers = Counter(layer.mixer for layer in architecture.layers if has_cache(layer.mixer))
    attention = {mixer: count for mixer, count in layers.items() if isinstance(mixer, Attention)}
    per_block = max(
        size
        for size in range(1, min(attention.values(), default=1) + 1)
        if all(-count % size <= MOST_PADDING * count for count in attention.values())
    )
    bits = architecture.kv_bits
    room_bytes = per_block * max(
        (mixer.kv_heads * head_bytes(mixer.head_size, bits) for mixer in attention), default=0
    )
    tables = sum(-(-count // per_block) for count in attention.values())
    groups, table, state_block = [], 0, 0
    for mixer, count in layers.items():
        if isinstance(cache := mixer.cache, Recurrent):
            rows = max(1, room_bytes // (cache.width * STATE_BYTES))
            own = slice(state_block, state_block := state_block + -(-count * cache.rows // rows))
            groups.append(CacheGroup(mixer, rows, own, tables, bits))
        else:
            own = slice(table, table := table + -(-count // per_block))
            groups.append(CacheGroup(mixer, per_block, own, tables, bits))
    return groups


def cache_layout(architecture: Architecture) -> CacheLayout:
    windows, state_blocks = list[int](), 0
    for mixer, _, own, *_ in cache_groups(architecture):
        if isinstance(cache := mixer.cache, Recurrent):
            state_blocks = own.stop
        else:
            windows += [cache.window if isinstance(cache, Windowed) else 0] * (own.stop - own.start)
    short_tokens = min(architecture.short_tokens, default=PAGED.short_tokens)
    return CacheLayout(tuple(windows), state_blocks, short_tokens)


def used_bytes(architecture: Architecture, stored_size: Callable[[int], int] = int) -> int:
    """Of the fullest block, on a back end that stores a head of some size in `stored_size`."""
    return max(
        per_block * mixer.kv_heads * head_bytes(stored_size(mixer.head_size), architecture.kv_bits)
        if isinstance(mixer, Attention)
        else per_block * mixer.cache.width * STATE_BYTES
        for mixer, per_block, *_ in cache_groups(architecture)
    )
