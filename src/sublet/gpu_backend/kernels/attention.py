"""Paged attention. A block holds float16 as [layer, KV head, keys or values, token, column]."""

# Triton has no type hints, and reads a kernel's annotations itself.
# mypy: ignore-errors

import triton
import triton.language as tl

from sublet.allocator.cache import layout

BLOCK_TOKENS = tl.constexpr(layout.BLOCK_TOKENS)


@triton.jit
def _rotated(head, rotation, d, SIZE: tl.constexpr, PAIRS: tl.constexpr):
    """RoPE. A rotation is a cosine for each column, then the signed sine for its partner."""
    own = tl.load(head + d, d < SIZE, 0.0) * tl.load(rotation + d, d < SIZE, 0.0)
    partner = tl.load(head + (d + PAIRS) % (2 * PAIRS), d < SIZE, 0.0)
    return own + partner * tl.load(rotation + SIZE + d, d < SIZE, 0.0)


@triton.jit
def _keys(table, position, present, head, SIZE: tl.constexpr):
    """Where these positions' keys start. `head` counts the KV heads of a block's layers."""
    block = tl.load(table + position // BLOCK_TOKENS, present, 0)
    block = tl.multiple_of(block.to(tl.pointer_type(tl.float16)), 16)
    return block + (head.to(tl.int64) * 2 * BLOCK_TOKENS + position % BLOCK_TOKENS) * SIZE


@triton.jit(do_not_specialize=["count", "layer"])
def store(
    qkv,
    rotations,
    places,
    tables,
    count,
    layer,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Rotate some rows' keys of one head, and write them and the values to their blocks.

    A place is where the row's sequence starts in `tables`, and its position.
    """
    numbers = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(numbers, count - 1).to(tl.int64)  # spare ones are not stored
    head, row, d = tl.program_id(1), rows[:, None], tl.arange(0, COLUMNS)[None, :]
    key = qkv + (row * (HEADS + 2 * KV_HEADS) + HEADS + head) * SIZE
    table, position = tables + tl.load(places + 2 * rows), tl.load(places + 2 * rows + 1)
    to = _keys(table, position, numbers < count, layer * KV_HEADS + head, SIZE)[:, None] + d
    wanted = (numbers[:, None] < count) & (d < SIZE)
    tl.store(to, _rotated(key, rotations + row * 2 * SIZE, d, SIZE, PAIRS).to(tl.float16), wanted)
    value = tl.load(key + KV_HEADS * SIZE + d, wanted, 0.0)
    tl.store(to + BLOCK_TOKENS * SIZE, value.to(tl.float16), wanted)


@triton.jit(do_not_specialize=["layer", "window"])
def attend(
    qkv,
    rotations,
    tiles,
    tables,
    sinks,
    out,
    layer,
    window,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OPERAND: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Attend for one tile of the queries that share a KV head, with a running softmax.

    A sequence's queries are numbered by row, then by head, so that a decoding row fills a tile
    with its group's heads. A tile is its sequence's place in `tables`, first row, start and
    number of rows, then its own first query.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head = tiles + tl.program_id(0) * 5, tl.program_id(1)
    table, start = tables + tl.load(tile), tl.load(tile + 2).to(tl.int32)
    first = tl.load(tile + 4).to(tl.int32)
    last = tl.minimum(first + QUERIES, tl.load(tile + 3).to(tl.int32) * GROUP) - 1
    numbers, d = (first + tl.arange(0, QUERIES))[:, None], tl.arange(0, COLUMNS)[None, :]
    query = tl.minimum(numbers, last)  # spare ones repeat the last, and are not stored
    row, head = tl.load(tile + 1) + query // GROUP, kv_head * GROUP + query % GROUP
    q = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE
    q = (_rotated(q, rotations + row * 2 * SIZE, d, SIZE, PAIRS) * SIZE**-0.5).to(OPERAND)

    # Finite, so that a query with no key in a round subtracts no infinity from another.
    peak = tl.full((QUERIES,), -1e30, tl.float32)
    total, sums = tl.full((QUERIES,), 0, tl.float32), tl.full((QUERIES, COLUMNS), 0, tl.float32)
    if sinks is not None:  # as if each query had seen one key, with no value
        peak, total = tl.reshape(tl.load(sinks + row * HEADS + head), (QUERIES,)), total + 1
    oldest, end = tl.maximum(start + first // GROUP - window + 1, 0), start + last // GROUP + 1
    for begin in range(oldest // KEYS * KEYS, end, KEYS):
        position = begin + tl.arange(0, KEYS)
        present = (position >= oldest) & (position < end)  # the rest is gone, or holds anything
        keys = _keys(table, position, present, layer * KV_HEADS + kv_head, SIZE)[:, None] + d
        written = present[:, None] & (d < SIZE)
        scores = tl.dot(q, tl.load(keys, written, 0.0).to(OPERAND).T, input_precision="ieee")
        distance = start + query // GROUP - position[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        values = tl.load(keys + BLOCK_TOKENS * SIZE, written, 0.0).to(OPERAND)
        sums = tl.dot(weights.to(OPERAND), values, sums * fade[:, None], input_precision="ieee")
        peak, total = higher, total * fade + tl.sum(weights, 1)
    wanted = (numbers <= last) & (d < SIZE)
    tl.store(out + (row * HEADS + head) * SIZE + d, sums / total[:, None], wanted)
