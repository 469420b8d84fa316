"""Finds a tile's work in the tables that gpu_backend/tables.py describes."""

# Triton has no type hints, and reads a kernel's annotations itself.
# mypy: ignore-errors

import triton
import triton.language as tl

# The places of a job's fields.
KIND, ADDRESS, ROWS, COLUMNS, BITS, INPUT, OUTPUT, FACTOR, ADDS, FIELDS = map(
    tl.constexpr, range(10)
)


@triton.jit
def first_job(tiles, param):
    """This program's rows, and the first job of their param with its kind, which is 0 for none.

    A tile is its first row, its end, its table's address or 0, and a number to add to `param`.
    """
    tile = tiles + tl.program_id(0) * 4
    first, end, address = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    table, number = address.to(tl.pointer_type(tl.int64)), param + tl.load(tile + 3)
    at = tl.load(table + 1 + number, number < tl.load(table, address != 0, 0), 0)
    return first, end, table + at, tl.load(table + at, at != 0, 0)


@triton.jit
def find(tiles, param, kind, WIDTH: tl.constexpr):
    """Gives a job, its block of WIDTH outputs, and whether there is one for this program.

    The blocks of all the param's jobs of this kind are numbered through.
    """
    first, end, job, own = first_job(tiles, param)
    block = tl.program_id(1)
    blocks = _blocks(job, own == kind, WIDTH)
    while (own != 0) & (block >= blocks):
        job, block = job + FIELDS, block - blocks
        own = tl.load(job + KIND)
        blocks = _blocks(job, own == kind, WIDTH)
    return first, end, job, block, own != 0


@triton.jit
def _blocks(job, counts, WIDTH: tl.constexpr):
    return (tl.load(job + ROWS, counts, 0).to(tl.int32) + WIDTH - 1) // WIDTH


@triton.jit
def matrix_of(job):
    rows, columns = tl.load(job + ROWS).to(tl.int32), tl.load(job + COLUMNS).to(tl.int32)
    return tl.load(job + ADDRESS), rows, columns, tl.load(job + BITS).to(tl.int32)


@triton.jit
def factor_of(job):
    return tl.load(job + FACTOR).to(tl.int32).to(tl.float32, bitcast=True)
