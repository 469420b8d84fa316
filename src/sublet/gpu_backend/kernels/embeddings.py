"""Rows of a packed embedding, and what variants change in them."""

# Triton has no type hints, and reads a kernel's annotations itself.
# mypy: ignore-errors

import triton
import triton.language as tl

from sublet.gpu_backend.kernels import jobs
from sublet.gpu_backend.kernels.formats import weights


@triton.jit(do_not_specialize=["count", "address", "rows", "columns"])
def look_up(
    tokens,
    out,
    count,
    address: tl.int64,
    rows,
    columns,
    LAYOUT: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Rows past the matrix's end are zeros."""
    at, first = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), tl.program_id(1) * DEPTH
    n = tl.load(tokens + at, at < count, 0)
    w = weights(address.to(tl.int64), rows, columns, 0, n, first, LAYOUT, DEPTH).to(tl.float32)
    m, k = at.to(tl.int64)[None, :], first + tl.arange(0, DEPTH)[:, None]
    tl.store(out + m * columns + k, tl.where(n[None, :] < rows, w, 0), (m < count) & (k < columns))


@triton.jit(do_not_specialize=["param", "kind", "ranks", "width"])
def patch_rows(
    tiles,
    param,
    kind,
    tokens,
    shrunk,
    out,
    ranks,
    width,
    SORT: tl.constexpr,
    LAYOUT: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Do each tile's jobs of one kind, on DEPTH columns of `out`.

    A LoRA goes backwards here. Its `expand` looks rows up, with `shrunk` for `out`, and then its
    `shrink` multiplies those by its matrix as it is, not transposed.
    """
    first, end, job, own = jobs.first_job(tiles, param)
    column = tl.program_id(1) * DEPTH
    k = column + tl.arange(0, DEPTH)[:, None]
    while own != 0:
        if own == kind:
            address, rows, columns, bits = jobs.matrix_of(job)
            start = tl.load(job + jobs.OUTPUT)
            for row in range(first, end, HEIGHT):
                m = (row + tl.arange(0, HEIGHT)).to(tl.int64)
                n = tl.load(tokens + m, m < end, -1) - start
                is_own = (n >= 0) & (n < rows)
                outputs = out + m[None, :] * width + tl.load(job + jobs.INPUT) + k
                if SORT == "scale":
                    wanted = is_own[None, :] & (k < width)
                    scales = tl.load(address.to(tl.pointer_type(tl.float32)) + n, is_own)
                    after = tl.load(outputs, wanted) * scales[None, :]
                elif SORT == "shrink":
                    wanted = (m[None, :] < end) & (k < columns)
                    after = tl.load(outputs, wanted, 0.0)
                    for rank in range(0, rows, 16):
                        r = rank + tl.arange(0, 16)
                        w = weights(address, rows, columns, bits, r, column, LAYOUT, DEPTH)
                        inputs = shrunk + m[None, :] * ranks + start + r[:, None]
                        a = tl.load(inputs, m[None, :] < end, 0.0)
                        after = tl.dot(w.to(tl.float32), a, after, input_precision="ieee")
                else:
                    wanted, n = is_own[None, :] & (k < columns), tl.where(is_own, n, 0)
                    w = weights(address, rows, columns, bits, n, column, LAYOUT, DEPTH)
                    before = tl.load(outputs, wanted & (tl.load(job + jobs.ADDS) != 0), 0.0)
                    after = before + jobs.factor_of(job) * w.to(tl.float32)
                tl.store(outputs, after, wanted)
            tl.debug_barrier()  # the next job may add to the same rows
        job += jobs.FIELDS
        own = tl.load(job + jobs.KIND)
