"""Which rows of a batch use which variant."""

from typing import NamedTuple, Self

from torch import Tensor

from sublet.gpu_backend.indices import Send, Size, padded
from sublet.gpu_backend.tables import Plan, Table

SHORT, TALL = 16, 64  # the rows of a tile

Runs = list[tuple[int, Table | None]]  # counts of rows


def height_for(rows: int, groups: int) -> int:
    return TALL if rows > 2 * SHORT * groups else SHORT


class Segments(NamedTuple):
    size: Size
    plan: Plan  # of at least its variants
    tiles: Tensor  # as in kernels/jobs.py. Rows without a variant have none
    height: int
    runs: Runs  # kept, as the tiles point to their tables

    @classmethod
    def of(cls, runs: Runs, size: Size, plan: Plan, send: Send) -> Self:
        height, tiles, row, last = height_for(*size), list[list[int]](), 0, None
        for rows, variant in runs if plan else ():
            first, row = row, row + rows
            if variant and variant is last:  # it fills its neighbour's last tile
                first = tiles.pop()[0]
            if variant and first < row:
                for start in range(first, row, height):
                    tiles.append([start, min(start + height, row), variant.address, 0])
            last = variant if first < row else last
        table = padded(tiles, size.tiles(height) if plan else 0, (0, 0, 0, 0))
        return cls(size, plan, send(table), height, runs)
