"""A matrix that came quantised, in one form for every library, and its way into ours unchanged."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sublet.loader.matrix import (
    GROUPS,
    Floats,
    GroupedFormat,
    Groups,
    Matrix,
    code_levels,
    grouped,
    pack_groups,
    with_order,
)


class Codes(NamedTuple):
    kind: Literal["int", "fp8", "fp4"]
    bits: int
    codes: NDArray[np.uint8]  # [row, column]; integers count from the lowest
    scales: Floats  # [row, group]
    zeros: NDArray[np.uint8] | None  # likewise, of integers
    groups: NDArray[np.integer[Any]]  # of each column

    def weights(self) -> Floats:
        if self.kind != "int":
            values = code_levels(self.kind)[self.codes]
        else:
            assert self.zeros is not None
            values = np.subtract(self.codes, self.zeros.take(self.groups, 1), dtype=np.float32)
        values *= self.scales.take(self.groups, 1)
        return values

    def is_finite(self) -> bool:
        top = {"int": 1 << self.bits, "fp8": 448, "fp4": 6}[self.kind]
        has_nan = self.kind == "fp8" and (self.codes & 127 == 127).any()
        return not has_nan and top * float(np.abs(self.scales).max()) < float(np.finfo("f4").max)

    def formats(self) -> tuple[GroupedFormat, ...]:
        """Those that have its levels, from the smallest."""
        if self.kind != "int":
            return (self.kind,)
        if self.bits <= 4:
            return "int4", "int4g32"
        return ("int8",) if self.bits == 8 and np.all(self.zeros == 128) else ()


def pack_as_they_are(parts: list[Codes], may_shuffle: bool) -> Matrix | None:
    """One below the other, if some format has their levels and groups that lie within theirs."""
    order = np.argsort(parts[0].groups, kind="stable")
    is_shuffled = bool((np.diff(order) < 0).any())
    if len({part.formats() for part in parts}) > 1:
        return None
    for format in parts[0].formats():
        columns, bits = GROUPS[format]
        firsts = order[::columns]
        leaders = np.repeat(firsts, columns)[: len(order)]
        if (is_shuffled and not (may_shuffle and format.startswith("int4"))) or any(
            (part.groups[order] != part.groups[leaders]).any() for part in parts
        ):
            continue
        codes = np.concatenate([part.codes for part in parts])
        scales = np.concatenate([part.scales[:, part.groups[firsts], None] for part in parts])
        zeros = [p.zeros[:, p.groups[firsts], None] for p in parts if p.zeros is not None]
        groups = Groups(
            grouped(codes.take(order, 1) if is_shuffled else codes, columns),
            scales,
            np.concatenate(zeros) if zeros and bits == 4 else None,
        )
        matrix = pack_groups(format, groups, len(order))
        return with_order(matrix, order) if is_shuffled else matrix
    return None
