"""Paged attention.

A block is [layer, KV head, keys or values, token, column]. In 16 bits those are float16. In 8 they
are signed bytes, and a head's are followed by the float16 scales of its keys, then of its values.
A sequence's block tables are interleaved, `stride` of them, in the pass's list of addresses.
"""

# Triton has no type hints, and reads a kernel's annotations itself.
# mypy: ignore-errors

import triton
import triton.language as tl

from sublet.allocator.cache import layout
from sublet.gpu_backend.kernels.rowwise import store_rounded

BLOCK_TOKENS = tl.constexpr(layout.BLOCK_TOKENS)
NO_KEY = tl.constexpr(-1e30)  # a finite peak, so that no infinity is subtracted from another


@triton.jit
def _rotated(head, rotation, d, SIZE: tl.constexpr, PAIRS: tl.constexpr):
    """RoPE. A rotation is a cosine for each column, then the signed sine for its partner."""
    own = tl.load(head + d, d < SIZE, 0.0) * tl.load(rotation + d, d < SIZE, 0.0)
    partner = tl.load(head + (d + PAIRS) % (2 * PAIRS), d < SIZE, 0.0)
    return own + partner * tl.load(rotation + SIZE + d, d < SIZE, 0.0)


@triton.jit
def _clamped(x):
    """To float16's range. What has overflowed float32 stays so, and is reported."""
    is_large = (tl.abs(x) > 65504) & (tl.abs(x) < float("inf"))
    return tl.where(is_large, tl.where(x < 0, -65504, 65504), x)


@triton.jit
def _heads(table, stride, position, present, head, SIZE: tl.constexpr, BITS: tl.constexpr):
    """Where these positions' blocks have a head. `head` counts the KV heads of a block's layers."""
    block = tl.load(table + position // BLOCK_TOKENS * stride, present, 0)
    block = tl.multiple_of(block.to(tl.pointer_type(tl.int8 if BITS == 8 else tl.float16)), 16)
    return block + head.to(tl.int64) * (2 * BLOCK_TOKENS * (SIZE + 2 if BITS == 8 else SIZE))


@triton.jit
def _scales(heads, SIZE: tl.constexpr):
    return (heads + 2 * BLOCK_TOKENS * SIZE).to(tl.pointer_type(tl.float16))


@triton.jit
def _write(heads, token, present, d, x, SIZE: tl.constexpr, BITS: tl.constexpr):
    """A value's `token` is BLOCK_TOKENS more than its key's."""
    if BITS == 8:
        poison = tl.sum(x - x, 1)  # a maximum would hide NaN
        scale = _clamped(tl.max(tl.abs(x), 1) / 127 + poison).to(tl.float16)
        tl.store(_scales(heads, SIZE) + token, scale, present)
        x = tl.div_rn(x, tl.where(scale == 0, 1, scale.to(tl.float32))[:, None])
        x = tl.floor(tl.minimum(tl.maximum(x, -127), 127) + 0.5)
    else:
        x = _clamped(x)
    to = (heads + token * SIZE)[:, None] + d
    tl.store(to, x.to(heads.dtype.element_ty), present[:, None] & (d < SIZE))


@triton.jit
def _read(heads, token, present, d, SIZE: tl.constexpr, BITS: tl.constexpr, OPERAND: tl.constexpr):
    x = tl.load((heads + token * SIZE)[:, None] + d, present[:, None] & (d < SIZE), 0)
    if BITS == 8:
        scale = tl.load(_scales(heads, SIZE) + token, present, 0.0).to(tl.float32)
        if tl.float16 == OPERAND:
            scale = tl.where(scale > 515, 515, scale)
        x = x.to(OPERAND) * scale.to(OPERAND)[:, None]
    return x.to(OPERAND)


@triton.jit(do_not_specialize=["count", "table", "stride", "layer"])
def store(
    qkv,
    rotations,
    places,
    addresses,
    count,
    table,
    stride,
    layer,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Rotate some rows' keys of one head, and write them and the values to their blocks.

    A place is where the row's sequence starts in `addresses` (-1 for a spare row), its position,
    and whether it is long.
    """
    numbers = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(numbers, count - 1).to(tl.int64)
    head, row, d = tl.program_id(1), rows[:, None], tl.arange(0, COLUMNS)[None, :]
    key = qkv + (row * (HEADS + 2 * KV_HEADS) + HEADS + head) * SIZE
    first, position = tl.load(places + 3 * rows), tl.load(places + 3 * rows + 1)
    present, token = (numbers < count) & (first >= 0), position % BLOCK_TOKENS
    own = addresses + first + table
    heads = _heads(own, stride, position, present, layer * KV_HEADS + head, SIZE, BITS)
    keys = _rotated(key, rotations + row * 2 * SIZE, d, SIZE, PAIRS)
    values = tl.load(key + KV_HEADS * SIZE + d, d < SIZE, 0.0)
    _write(heads, token, present, d, keys, SIZE, BITS)
    _write(heads, token + BLOCK_TOKENS, present, d, values, SIZE, BITS)


@triton.jit(do_not_specialize=["table", "stride", "layer", "window"])
def attend(
    qkv,
    rotations,
    tiles,
    addresses,
    parts,
    softmaxes,
    table,
    stride,
    layer,
    window,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    OPERAND: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """For one tile of the queries that share a KV head, and one part of their keys.

    It gives each query's weighted sum of values, and the peak and total of its weights.
    A sequence's queries are numbered by row, then by head, so that a decoding row fills a tile
    with its group's heads. A tile is its sequence's place in `addresses`, first row, start and
    number of rows (0 for a spare tile), then its own first query.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head, part = tiles + tl.program_id(0) * 5, tl.program_id(1), tl.program_id(2)
    first, rows = tl.load(tile + 4).to(tl.int32), tl.load(tile + 3).to(tl.int32)
    if rows == 0:
        return
    own, start = addresses + tl.load(tile) + table, tl.load(tile + 2).to(tl.int32)
    last = tl.minimum(first + QUERIES, rows * GROUP) - 1
    numbers, d = (first + tl.arange(0, QUERIES))[:, None], tl.arange(0, COLUMNS)[None, :]
    query = tl.minimum(numbers, last)  # spare ones repeat the last, and are not stored
    row, head = tl.load(tile + 1) + query // GROUP, kv_head * GROUP + query % GROUP
    q = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE
    q = _clamped(_rotated(q, rotations + row * 2 * SIZE, d, SIZE, PAIRS) * SIZE**-0.5).to(OPERAND)

    peak = tl.full((QUERIES,), NO_KEY, tl.float32)
    total, sums = tl.full((QUERIES,), 0, tl.float32), tl.full((QUERIES, COLUMNS), 0, tl.float32)
    oldest, end = tl.maximum(start + first // GROUP - window + 1, 0), start + last // GROUP + 1
    rounds = (end + KEYS - 1) // KEYS - oldest // KEYS
    share = (rounds + tl.num_programs(2) - 1) // tl.num_programs(2)
    begin = (oldest // KEYS + part * share) * KEYS
    for at in range(begin, tl.minimum(begin + share * KEYS, end), KEYS):
        position = at + tl.arange(0, KEYS)
        present = (position >= oldest) & (position < end)  # the rest is gone, or holds anything
        heads = _heads(own, stride, position, present, layer * KV_HEADS + kv_head, SIZE, BITS)
        token = position % BLOCK_TOKENS
        keys = _read(heads, token, present, d, SIZE, BITS, OPERAND)
        scores = tl.dot(q, keys.T, input_precision="ieee")
        distance = start + query // GROUP - position[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        values = _read(heads, token + BLOCK_TOKENS, present, d, SIZE, BITS, OPERAND)
        sums = tl.dot(weights.to(OPERAND), values, sums * fade[:, None], input_precision="ieee")
        peak, total = higher, total * fade + tl.sum(weights, 1)
    to, wanted = (row * HEADS + head) * tl.num_programs(2) + part, numbers <= last
    tl.store(parts + to * SIZE + d, sums, wanted & (d < SIZE))
    tl.store(softmaxes + 2 * to, peak[:, None], wanted)
    tl.store(softmaxes + 2 * to + 1, total[:, None], wanted)


@triton.jit(do_not_specialize=["count"])
def merge(
    parts,
    softmaxes,
    places,
    sinks,
    out,
    count,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
    QUERIES: tl.constexpr,
):
    """Join the parts of some queries' softmaxes. A spare row gets zeros."""
    query = (tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)).to(tl.int64)[:, None]
    at, d = query * PARTS + tl.arange(0, PARTS)[None, :], tl.arange(0, COLUMNS)[None, :]
    present = tl.load(places + query // HEADS * 3, query < count, -1) >= 0
    peaks = tl.load(softmaxes + 2 * at, present, NO_KEY)
    peak, total = tl.max(peaks, 1)[:, None], 0.0
    if sinks is not None:  # as if each query had seen one key, with no value
        sink = tl.load(sinks + query, present, 0.0)
        peak = tl.maximum(peak, sink)
        total = tl.exp(sink - peak)
    fades = tl.exp(peaks - peak)
    total += tl.sum(tl.load(softmaxes + 2 * at + 1, present, 1.0) * fades, 1)[:, None]
    inside = (present & (d < SIZE))[:, None, :]
    sums = tl.load(parts + at[:, :, None] * SIZE + d[:, None, :], inside, 0.0)
    sums = tl.sum(sums * fades[:, :, None], 1) / total
    store_rounded(out + query * SIZE + d, sums, (query < count) & (d < SIZE))
