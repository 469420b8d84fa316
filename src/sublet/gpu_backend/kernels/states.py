"""Recurrent mixers. A state is rows of float32, which are packed into blocks, layer by layer.

A state is named by where its blocks start in the pass's list of addresses, and -1 names none.
A row's place is its sequence's first row, the state before that row, and the state after itself.
"""

# Triton has no type hints, and reads a kernel's annotations itself.
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def _rows(addresses, state, row, present, per_block, WIDTH: tl.constexpr):
    block = tl.load(addresses + state + row // per_block, present, 0)
    return block.to(tl.pointer_type(tl.float32)) + row % per_block * WIDTH


@triton.jit(do_not_specialize=["count", "x_width", "weight_stride", "kept_row", "per_block"])
def convolve(
    x,
    weight,
    places,
    addresses,
    out,
    count,
    x_width,
    weight_stride,
    kept_row,
    per_block,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A causal depthwise convolution. A state keeps its last inputs from its `kept_row` on."""
    INPUT_ROWS: tl.constexpr = (CHANNELS + WIDTH - 1) // WIDTH
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, place = (row < count) & (channel < CHANNELS), places + 3 * row
    first, before = tl.load(place, row < count, 0), tl.load(place + 1, row < count, -1)
    after, own = tl.load(place + 2, row < count, -1), kept_row + channel // WIDTH
    sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for tap in tl.static_range(TAPS):
        source = row + (tap + 1 - TAPS)
        is_kept = inside & (source < first) & (before >= 0)
        kept = own + (row - first + tap) * INPUT_ROWS
        kept = _rows(addresses, before, kept, is_kept, per_block, WIDTH) + channel % WIDTH
        value = tl.load(x + source * x_width + channel, inside & (source >= first), 0.0)
        value += tl.load(kept, is_kept, 0.0)
        sums += value * tl.load(weight + row * weight_stride + channel * TAPS + tap, inside, 0.0)
        if tap > 0:
            saves = inside & (after >= 0)
            to = _rows(addresses, after, own + (tap - 1) * INPUT_ROWS, saves, per_block, WIDTH)
            tl.store(to + channel % WIDTH, value, saves)
    tl.store(out + row * CHANNELS + channel, sums, inside)


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x, 0) + 1e-6)


@triton.jit(do_not_specialize=["first_row", "per_block"])
def delta_rule(
    sequences,
    places,
    addresses,
    mixed,
    decays,
    betas,
    out,
    first_row,
    per_block,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):
    """Take one sequence's tokens in turn, for some columns of one head's matrix.

    A sequence is its first row and its number of rows.
    """
    KEYS_WIDTH: tl.constexpr = KEY_HEADS * KEY_SIZE
    sequence, head = sequences + tl.program_id(0) * 2, tl.program_id(1)
    first, count = tl.load(sequence), tl.load(sequence + 1).to(tl.int32)
    if count == 0:
        return
    k, v = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    own, is_key = (first_row + head * KEY_SIZE + k)[:, None], (k < KEY_SIZE)[:, None]
    inside, before = is_key & (v[None, :] < VALUE_SIZE), tl.load(places + 3 * first + 1)
    stored = _rows(addresses, before, own, is_key & (before >= 0), per_block, VALUE_SIZE)
    state = tl.load(stored + v[None, :], inside & (before >= 0), 0.0)
    for done in range(count):
        row = first + done
        inputs = mixed + row * (2 * KEYS_WIDTH + HEADS * VALUE_SIZE)
        queries = inputs + head // (HEADS // KEY_HEADS) * KEY_SIZE + k
        query = _unit(tl.load(queries, k < KEY_SIZE, 0.0)) * KEY_SIZE**-0.5
        key = _unit(tl.load(queries + KEYS_WIDTH, k < KEY_SIZE, 0.0))[:, None]
        value = tl.load(inputs + 2 * KEYS_WIDTH + head * VALUE_SIZE + v, v < VALUE_SIZE, 0.0)
        state *= tl.load(decays + row * HEADS + head)
        change = (value - tl.sum(state * key, 0)) * tl.load(betas + row * HEADS + head)
        state += key * change[None, :]
        read = tl.sum(state * query[:, None], 0)
        tl.store(out + (row * HEADS + head) * VALUE_SIZE + v, read, v < VALUE_SIZE)
        after = tl.load(places + 3 * row + 2)
        if after >= 0:
            to = _rows(addresses, after, own, is_key, per_block, VALUE_SIZE)
            tl.store(to + v[None, :], state, inside)
