"""Params and patches on the GPU, checked as they are loaded: a kernel's stray read is fatal."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from sublet.gpu_backend.runtime import Runtime
from sublet.loader import weights
from sublet.loader.matrix import Format, size_bytes
from sublet.loader.packed import ArrayRef, MatrixRef, PackedFile

# The kernels' reader for each format, and its bits.
LAYOUTS: dict[Format, tuple[str, int]] = {
    "f32": ("f32", 32),
    "bf16": ("bf16", 16),
    "f16": ("f16", 16),
    "int8": ("int8", 8),
    "dense1": ("dense", 1),
    "dense2": ("dense", 2),
    "dense3": ("dense", 3),
    "dense4": ("dense", 4),
    "sparse2": ("sparse", 2),
    "sparse4": ("sparse", 4),
}


def require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


class Packed(NamedTuple):
    """A matrix in the very bytes that its file has."""

    address: int
    rows: int
    columns: int
    bits: int
    layout: str
    data: Tensor

    @classmethod
    def of(cls, format: Format, rows: int, columns: int, data: Tensor) -> Self:
        layout, bits = LAYOUTS[format]
        require(rows > 0 and columns > 0, "a matrix of an impossible shape")
        fits = len(data) == size_bytes(format, rows, columns)
        require(fits, "a matrix's bytes do not match its shape")
        require(data.data_ptr() % 16 == 0, "a matrix's bytes are misaligned")
        return cls(data.data_ptr(), rows, columns, bits, layout, data)


class Linear(NamedTuple):
    name: str
    matrix: Packed
    bias: Tensor | None
    job: Tensor  # the table for its product with any batch


class Norm(NamedTuple):
    name: str
    weight: Tensor
    epsilon: float
    offset: float


class Filter(NamedTuple):
    name: str
    weight: Tensor
    bias: Tensor | None


class Term(NamedTuple):
    start: int
    matrix: Packed
    down: Packed | None
    factor: float
    replaces: bool

    @property
    def end(self) -> int:
        return self.start + self.matrix.rows


class Patch(NamedTuple):
    terms: list[Term]  # the low-rank ones last
    scale: Tensor | None
    bias: Tensor | None

    def check(self, layer: Linear) -> None:
        fits = all((t.down or t.matrix).columns == layer.matrix.columns for t in self.terms)
        require(fits, "a patch does not fit its layer")


@dataclass(eq=False)
class Patches:
    by_param: dict[str, Patch]
    # Unlike an id, it is never another variant's, so it can key tables of addresses.
    serial: int = field(default_factory=itertools.count().__next__)

    @classmethod
    def load(cls, runtime: Runtime, file: PackedFile, patches: dict[str, weights.Patch]) -> Self:
        """The whole file goes in one piece, as a LoRA has hundreds of small matrices."""
        data = runtime.upload(file.array(ArrayRef("uint8", 0, file.size_bytes)))

        def piece(ref: ArrayRef) -> Tensor:
            return data[ref.offset_bytes :][: file.array(ref).nbytes]

        def matrix(ref: MatrixRef) -> Packed:
            return Packed.of(ref.format, ref.rows, ref.columns, piece(ref.data))

        def vector(ref: ArrayRef | None) -> Tensor | None:
            return piece(ref).view(torch.float32) if ref else None

        def term(one: weights.Term) -> Term:
            down = matrix(one.down) if one.down else None
            return Term(one.start, matrix(one.matrix), down, one.factor, one.replaces)

        def load(patch: weights.Patch) -> Patch:
            return Patch(_ordered(map(term, patch.terms)), vector(patch.scale), vector(patch.bias))

        return cls({param: load(patch) for param, patch in patches.items()})

    def layouts(self) -> set[str]:
        terms = (term for patch in self.by_param.values() for term in patch.terms)
        return {matrix.layout for term in terms for matrix in (term.matrix, term.down) if matrix}


def _ordered(terms: Iterable[Term]) -> list[Term]:
    terms = sorted(terms, key=lambda term: (bool(term.down), term.start))
    for term in terms:
        require(term.start >= 0, "a term starts outside its layer")
        halves_match = not term.down or (
            term.down.rows == term.matrix.columns and not term.replaces
        )
        require(halves_match, "a low-rank term's halves do not match")
    for one, after in itertools.pairwise(terms):  # those of one sort run at the same time
        require(bool(one.down) != bool(after.down) or one.end <= after.start, "terms overlap")
    return terms
