"""Products with a model's packed matrices, and with those of the tables of jobs.

A grid's third axis splits the inputs. Each part of a sum goes to a plane of its own in `out`.
What a product reads of `x` starts at a multiple of 16 columns, and has zeros up to the next.
"""

# Triton has no type hints, and reads a kernel's annotations itself.
# mypy: ignore-errors

import triton
import triton.language as tl

from sublet.gpu_backend.kernels import jobs
from sublet.gpu_backend.kernels.formats import weights

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _dot(a, w, sums, DOT: tl.constexpr):
    if DOT != "bf16":
        sums = tl.dot(a.to(tl.float32), w.to(tl.float32), sums, input_precision=DOT)
    elif INTERPRETED:  # which would multiply bfloat16's bits as integers
        sums = tl.dot(a.to(tl.float32), w.to(tl.float32), sums)
    else:
        sums = tl.dot(a.to(tl.bfloat16), w.to(tl.bfloat16), sums)
    return sums


@triton.jit
def _product(
    inputs,
    is_row,
    matrix,
    n,
    parts,
    plane,
    LAYOUT: tl.constexpr,
    DOT: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
):
    """Each of `inputs` points to a row of `x`, which is the sum of `parts` planes if PARTS > 1."""
    address, rows, columns, bits = matrix
    span = ((columns + DEPTH - 1) // DEPTH + tl.num_programs(2) - 1) // tl.num_programs(2) * DEPTH
    begin = tl.program_id(2) * span
    sums = tl.full((inputs.shape[0], n.shape[0]), 0, tl.float32)
    for first in range(begin, tl.minimum(begin + span, columns), DEPTH):
        k = first + tl.arange(0, DEPTH)[None, :]
        present = is_row & (k < (columns + 15) // 16 * 16)
        if PARTS > 1:
            part = tl.arange(0, PARTS)[:, None, None]
            planes = (inputs + k)[None, :, :] + part * plane
            a = tl.sum(tl.load(planes, present[None, :, :] & (part < parts), 0.0), 0)
        else:
            a = tl.load(inputs + k, present, 0.0)
        sums = _dot(a, weights(address, rows, columns, bits, n, first, LAYOUT, DEPTH), sums, DOT)
    return sums


@triton.jit(do_not_specialize=["count", "address", "rows", "columns"])
def multiply(
    x,
    out,
    count,
    address: tl.int64,
    rows,
    columns,
    LAYOUT: tl.constexpr,
    DOT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
):
    m = (tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
    n, matrix = (
        tl.program_id(1) * WIDTH + tl.arange(0, WIDTH),
        (address.to(tl.int64), rows, columns, 0),
    )
    inputs = x + m * ((columns + 15) // 16 * 16)
    sums = _product(inputs, m < count, matrix, n, 1, 0, LAYOUT, DOT, DEPTH, 1)
    outputs = out + (tl.program_id(2) * count + m) * rows + n[None, :]
    tl.store(outputs, sums, (m < count) & (n[None, :] < rows))


@triton.jit(do_not_specialize=["param", "kind", "count", "parts", "x_width", "out_width"])
def patch(
    tiles,
    param,
    kind,
    x,
    out,
    count,
    parts,
    x_width,
    out_width,
    SORT: tl.constexpr,
    LAYOUT: tl.constexpr,
    DOT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
):
    """Do each tile's jobs of one kind. No two of them write the same output."""
    first, end, job, block, found = jobs.find(tiles, param, kind, WIDTH)
    if not found:
        return
    matrix, width = jobs.matrix_of(job), x_width // 16 * 16
    m, n = (first + tl.arange(0, HEIGHT))[:, None], block * WIDTH + tl.arange(0, WIDTH)
    inputs = x + m * width + tl.multiple_of(tl.load(job + jobs.INPUT), 16)
    outputs = out + (tl.program_id(2) * count + m) * out_width + tl.load(job + jobs.OUTPUT)
    outputs, rows = outputs + n[None, :], matrix[1]
    sums = _product(inputs, m < end, matrix, n, parts, count * width, LAYOUT, DOT, DEPTH, PARTS)
    if SORT == "shrink":  # with the zeros that expanding reads
        tl.store(outputs, sums, (m < end) & (n[None, :] < (rows + 15) // 16 * 16))
    else:
        kept = rows * tl.load(job + jobs.ADDS).to(tl.int32)  # all outputs, or none
        before = tl.load(outputs, (m < end) & (n[None, :] < kept), 0.0)
        tl.store(outputs, before + jobs.factor_of(job) * sums, (m < end) & (n[None, :] < rows))


@triton.jit(do_not_specialize=["param", "kind", "width", "multiplies", "adds"])
def patch_vector(
    tiles, param, kind, out, width, multiplies, adds, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
):
    """Each row is multiplied by its table's vector, or has it added, or else is replaced by it."""
    first, end, job, block, found = jobs.find(tiles, param, kind, WIDTH)
    if not found:
        return
    n = block * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (n < tl.load(job + jobs.ROWS)) & (n < width)
    vector = tl.load(tl.load(job + jobs.ADDRESS).to(tl.pointer_type(tl.float32)) + n, inside)
    for row in range(first, end, HEIGHT):
        m = (row + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
        outputs, wanted = out + m * width + n, inside & (m < end)
        before = tl.load(outputs, wanted)
        after = tl.where(adds != 0, before + vector, vector)
        tl.store(outputs, tl.where(multiplies != 0, before * vector, after), wanted)
