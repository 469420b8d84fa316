"""A model's params on the GPU, checked as they are loaded: a kernel's stray read is fatal."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from sublet.loader.matrix import PANEL_ROWS, Format, size_bytes

# The kernels read deltas of any bits with one of two layouts. Other formats are their own.
DELTA_LAYOUTS = ("dense", "sparse")
ROW_MAJOR = "rows"  # bfloat16, as cuBLAS reads it
REORDERED_BYTES = 32 << 20  # at a time


def require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def layout_of(format: Format) -> tuple[str, int]:
    """With a delta's bits."""
    return (format[:-1], int(format[-1])) if format[:-1] in DELTA_LAYOUTS else (format, 0)


class Packed(NamedTuple):
    address: int
    rows: int
    columns: int
    layout: str
    data: Tensor

    @classmethod
    def of(cls, format: Format, rows: int, columns: int, data: Tensor) -> Self:
        """From the very bytes that its file has."""
        require(rows > 0 and columns > 0, "a matrix of an impossible shape")
        fits = len(data) == size_bytes(format, rows, columns)
        require(fits, "a matrix's bytes do not match its shape")
        require(not layout_of(format)[1], "a model's matrix in a delta's format")
        return cls(data.data_ptr(), rows, columns, format, data)

    def row_major(self) -> Self:
        """Reordered in place, if it is bfloat16 in whole vectors."""
        if self.layout != "bf16" or self.columns % PANEL_ROWS:
            return self
        panels = self.data.view(torch.int32).view(-1, self.columns // 2, PANEL_ROWS)
        for some in torch.split(panels, max(1, REORDERED_BYTES // panels[0].nbytes)):
            some.view(-1).copy_(some.transpose(1, 2).flatten())
        return self._replace(layout=ROW_MAJOR)

    @property
    def tensor(self) -> Tensor:
        """Of a row-major one."""
        return self.data.view(torch.bfloat16).view(-1, self.columns)[: self.rows]


class Linear(NamedTuple):
    name: str
    matrix: Packed
    bias: Tensor | None
    order: Tensor | None  # the input that each column multiplies, if they are shuffled


class Norm(NamedTuple):
    name: str
    weight: Tensor
    epsilon: float
    offset: float


class Filter(NamedTuple):
    name: str
    weight: Tensor
    bias: Tensor | None
