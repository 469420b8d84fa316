"""Reads weights straight from the packed matrices that loader/matrix.py describes."""

# Triton has no type hints, and reads a kernel's annotations itself.
# mypy: ignore-errors

import triton
import triton.language as tl

from sublet.loader.matrix import GROUPS


@triton.constexpr_function
def _group(layout, field):
    return GROUPS[layout][field]


@triton.jit
def weights(address, rows, columns, bits, n, first, LAYOUT: tl.constexpr, DEPTH: tl.constexpr):
    """Rows `n` of a matrix, for DEPTH columns from `first`, transposed.

    They are bfloat16 if the matrix is, and else float32. In the padding they are only finite.
    """
    words = tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), 16)
    # A large vocabulary's matrix has more than 2**31 weights.
    panel, lane = (n // 16).to(tl.int64)[None, :], (n % 16)[None, :]
    inside = n[None, :] < (rows + 15) // 16 * 16
    k = first + tl.arange(0, DEPTH)[:, None]
    if LAYOUT == "rows":
        width = columns // 16 * 16  # which it is, and now the compiler knows
        at = n.to(tl.int64)[None, :] * width + k
        w = tl.load(words.to(tl.pointer_type(tl.bfloat16)) + at, inside & (k < width), 0.0)
    elif LAYOUT == "f32":
        at = (panel * columns + k) * 16 + lane
        w = tl.load(words + at, inside & (k < columns), 0).to(tl.float32, bitcast=True)
    elif LAYOUT == "f16":
        at = (panel * ((columns + 1) // 2 * 2) + k) * 16 + lane
        w = tl.load(words.to(tl.pointer_type(tl.float16)) + at, inside & (k < columns), 0.0)
        w = w.to(tl.float32)
    elif LAYOUT == "bf16":
        lines, line = (columns + 1) // 2, first // 2 + tl.arange(0, DEPTH // 2)[:, None]
        pairs = tl.load(words + (panel * lines + line) * 16 + lane, inside & (line < lines), 0)
        halves = pairs[:, None, :] >> (tl.arange(0, 2) * 16)[None, :, None]
        w = halves.to(tl.uint16).reshape(DEPTH, n.shape[0]).to(tl.bfloat16, bitcast=True)
    elif LAYOUT == "dense" or LAYOUT == "sparse":
        w = _delta(words, rows, columns, bits, n, first, LAYOUT, DEPTH)
    else:
        w = _grouped(words, columns, panel, lane, inside, first, LAYOUT, DEPTH)
    return w


@triton.jit
def _grouped(words, columns, panel, lane, inside, first, LAYOUT: tl.constexpr, DEPTH: tl.constexpr):
    GROUP: tl.constexpr = _group(LAYOUT, 0)
    BITS: tl.constexpr = _group(LAYOUT, 1)
    CODES: tl.constexpr = 32 // BITS  # in a word
    LINES: tl.constexpr = GROUP // CODES
    groups = (columns + GROUP - 1) // GROUP
    line = first // CODES + tl.arange(0, DEPTH // CODES)[:, None]
    group = words + (panel * groups + line // LINES) * ((1 + LINES) * 16) + lane
    present = inside & (line // LINES < groups)
    heads = tl.load(group, present, 0)[:, None, :]
    packed = tl.load(group + (1 + line % LINES) * 16, present, 0)[:, None, :]
    codes = packed >> (tl.arange(0, CODES) * BITS).to(tl.uint32)[None, :, None] & (1 << BITS) - 1
    if LAYOUT == "fp8":  # whose bits, moved, are those of a smaller float16
        levels = _half((codes & 128) << 8 | (codes & 127) << 7) * 256
    elif LAYOUT == "fp4":
        levels = _half((codes & 8) << 12 | (codes & 7) << 9) * 16384
    elif LAYOUT == "int8":
        levels = _offset(codes) - (2.0**23 + 128)
    else:
        levels, heads = _offset(codes) - _offset(heads & 255), heads >> 8 << 8
    return (levels * heads.to(tl.float32, bitcast=True)).reshape(DEPTH, lane.shape[1])


@triton.jit
def _half(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _offset(codes):
    """2**23 plus each code, which is several times cheaper than a conversion."""
    return (codes | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _delta(words, rows, columns, bits, n, first, LAYOUT: tl.constexpr, DEPTH: tl.constexpr):
    """It reads a word for each 8 columns, as [word, column, row]."""
    panels, steps, n = (rows + 15) // 16, (columns + 31) // 32, n[None, None, :]
    eighth = first // 8 + tl.arange(0, DEPTH // 8)[:, None, None]
    inside, quarter = n < panels * 16, eighth % 4
    body, present = words + (1 + panels) * 16 + n % 16, inside & (eighth // 4 < steps)
    step = (n // 16).to(tl.int64) * steps + eighth // 4
    header = words.to(tl.pointer_type(tl.float32))
    scales, column = tl.load(header + 16 + n, inside, 0.0), tl.arange(0, 8)[None, :, None]
    if LAYOUT == "dense":
        bit = quarter * 8 * bits
        word = body + (step * bits + bit // 32) * 16
        codes = tl.load(word, present, 0) >> (bit % 32)
        # Only codes of three bits can run on into the next word.
        rest = tl.load(word + 16, present & (bit % 32 + 8 * bits > 32), 0)
        codes |= rest << ((32 - bit % 32) % 32)
        w = _levels(header, codes >> (column * bits), bits, scales)
    else:
        word, bit = body + step * (1 + bits // 2) * 16, quarter * 4 * bits
        places = tl.load(word, present, 0) >> (quarter * 8) >> (column // 4 * 4)
        codes = tl.load(word + (1 + bit // 32) * 16, present, 0) >> (bit % 32)
        is_second = ((places >> 2) & 3) == column % 4
        codes >>= column // 4 * 2 * bits
        w = _levels(header, tl.where(is_second, codes >> bits, codes), bits, scales)
        w = tl.where(is_second | ((places & 3) == column % 4), w, 0.0)
    return w.reshape(DEPTH, n.shape[2])


@triton.jit
def _levels(header, codes, bits, scales):
    """For the low bits of `codes`. Choosing among four is cheaper than loading."""
    if bits <= 2:  # the line repeats a single bit's two levels
        odd = (codes & 1) != 0
        low = tl.where(odd, tl.load(header + 1) * scales, tl.load(header) * scales)
        high = tl.where(odd, tl.load(header + 3) * scales, tl.load(header + 2) * scales)
        w = tl.where((codes & 2) != 0, high, low)
    else:
        w = tl.load(header + (codes & 15)) * scales
    return w
