"""Recurrent states, which are rows of float32 packed into blocks, layer by layer."""

# Triton has no type hints, and reads a kernel's annotations itself.
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["layer", "count", "width", "per_block", "blocks"])
def copy_states(
    rows, tables, layer, count, width, per_block, blocks, SAVES: tl.constexpr, COLUMNS: tl.constexpr
):
    """Between `rows`, `count` for each state, and one layer's part of states of `blocks` blocks."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    index = layer * count + row % count
    block = tl.load(tables + row // count * blocks + index // per_block)
    stored = block.to(tl.pointer_type(tl.float32)) + index % per_block * width + column
    dense, inside = rows + row * width + column, column < width
    if SAVES:
        tl.store(stored, tl.load(dense, inside), inside)
    else:
        tl.store(dense, tl.load(stored, inside), inside)


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x, 0) + 1e-6)


@triton.jit
def delta_rule(
    sequences,
    saves,
    mixed,
    decays,
    betas,
    before,
    after,
    out,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):
    """Take one sequence's tokens in turn, for some columns of one head's matrix."""
    KEYS_WIDTH: tl.constexpr = KEY_HEADS * KEY_SIZE
    sequence, head = sequences + tl.program_id(0) * 3, tl.program_id(1)
    first, resumed = tl.load(sequence), tl.load(sequence + 2)
    k, v = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    places = (head * KEY_SIZE + k[:, None]) * VALUE_SIZE + v[None, :]
    inside = (k[:, None] < KEY_SIZE) & (v[None, :] < VALUE_SIZE)
    state = tl.load(before + resumed * STATE_SIZE + places, inside & (resumed >= 0), 0.0)
    for done in range(tl.load(sequence + 1).to(tl.int32)):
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
        saved = tl.load(saves + row)
        tl.store(after + saved * STATE_SIZE + places, state, inside & (saved >= 0))
