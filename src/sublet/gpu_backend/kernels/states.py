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
