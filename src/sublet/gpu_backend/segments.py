"""Which rows of a batch use which variant."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from torch import Tensor

from sublet.gpu_backend.indices import Send, Size, padded
from sublet.gpu_backend.tables import Plan, Table

SHORT, TALL = 16, 64  # the rows of a tile


def height_for(rows: int, groups: int) -> int:
    return TALL if rows > 2 * SHORT * groups else SHORT


class Segments(NamedTuple):
    size: Size
    plan: Plan  # of at least its variants
    tiles: Tensor  # as in kernels/jobs.py. Rows without a variant have none
    height: int
    variants: list[Table]  # kept, as the tiles point to them

    @classmethod
    def of(
        cls, runs: Iterable[tuple[int, Table | None]], size: Size, plan: Plan, send: Send
    ) -> Self:
        bounds: list[list[int]] = []
        variants, row = list[Table](), 0
        for rows, variant in runs:
            if variant and variants and variants[-1] is variant and bounds[-1][1] == row:
                bounds[-1][1] += rows
            elif variant and rows:
                variants.append(variant)
                bounds.append([row, row + rows])
            row += rows
        height = height_for(*size)
        tiles = [
            (first, min(first + height, end), variant.address, 0)
            for (start, end), variant in zip(bounds, variants, strict=True)
            for first in range(start, end, height)
        ]
        table = padded(tiles, size.tiles(height) if plan else 0, (0, 0, 0, 0))
        return cls(size, plan, send(table), height, variants)
