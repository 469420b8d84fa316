"""Norms and gates, each fused with what comes before and after it in a block."""

# Triton has no type hints, and reads a kernel's annotations itself.
# mypy: ignore-errors

import triton
import triton.language as tl

SILU, GELU_TANH, CLAMPED = map(tl.constexpr, range(3))
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def store_rounded(pointers, values, mask):
    if INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:  # it would cut the bits off
        bits = values.to(tl.uint32, bitcast=True)
        values = (bits + 0x7FFF + (bits >> 16 & 1)).to(tl.float32, bitcast=True)
    tl.store(pointers, values, mask)


@triton.jit(do_not_specialize=["adds", "count", "heads", "width", "column", "weight_stride"])
def rms_norm(
    x,
    update,
    weight,
    out,
    adds,
    count,
    heads,
    width,
    column,
    weight_stride,
    epsilon,
    offset,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTORS: tl.constexpr,
):
    """Of `heads` vectors in each row of `x`, from `column` on. With `adds`, `x` gets its update."""
    vector = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS))[:, None]
    row, d = (vector // heads).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    at, inside = row * width + column + vector % heads * SIZE + d, (row < count) & (d < SIZE)
    scales = tl.load(weight + row * weight_stride + d, inside, 0.0) + offset
    updated = inside & (adds != 0)
    values = tl.load(x + at, inside, 0.0) + tl.load(update + at, updated, 0.0).to(tl.float32)
    tl.store(x + at, values, updated)
    mean = tl.sum(values * values, 1)[:, None] / SIZE
    store_rounded(out + at, values / tl.sqrt(mean + epsilon) * scales, inside)


@triton.jit(do_not_specialize=["count", "width", "activation"])
def gate(gate_up, out, count, width, activation, VALUES: tl.constexpr):
    at = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    inputs, inside = gate_up + (at // width).to(tl.int64) * width + at, at < count * width
    x, up = tl.load(inputs, inside, 0.0), tl.load(inputs + width, inside, 0.0)
    slope = x
    if activation == GELU_TANH:  # (1 + tanh u) / 2 is sigmoid(2 u)
        slope = 1.5957691216057308 * (x + 0.044715 * x * x * x)
    elif activation == CLAMPED:  # and NaN stays NaN
        x, up = tl.where(x > 7, 7, x), tl.where(up > 7, 7, tl.where(up < -7, -7, up)) + 1
        slope = 1.702 * x
    store_rounded(out + at, x / (1 + tl.exp(tl.where(slope < -80, 80, -slope))) * up, inside)
