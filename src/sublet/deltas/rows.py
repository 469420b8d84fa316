"""A module's matrix as a variant has it, and the few rows in which that is not the backbone's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from sublet.loader.matrix import Floats, Matrix, pack_int8, unpack, unpack_rows
from sublet.models.spec import Module

CHUNK_ROWS = 1024  # bounds the float32 temporaries
MAX_RUNS = 256  # each run costs the kernels a term at every step


@dataclass
class Rows:
    module: Module
    backbone: Matrix  # the whole param
    saved: NDArray[Any] | None  # takes the place of the backbone's rows
    tokens: dict[int, NDArray[Any]]  # single rows, which take the place of either

    def chunks(self) -> Iterator[slice]:
        count = self.module.shape[0]
        for start in range(0, count, CHUNK_ROWS):
            yield slice(start, min(start + CHUNK_ROWS, count))

    def read(self, span: slice) -> Floats:
        values = self._original(span) if self.saved is None else self.saved[span].astype(np.float32)
        for token in self.tokens.keys() & range(span.start, span.stop):
            values[token - span.start] = self.tokens[token]
        return values

    def changed_runs(self) -> list[slice]:
        """Spans that cover the changed rows. Past MAX_RUNS, the smallest gaps are covered too."""
        changed = np.zeros(self.module.shape[0], bool)
        if self.saved is not None:
            for span in self.chunks():
                changed[span] = self._differs(self.saved[span], self._original(span))
        changed[list(self.tokens)] = True
        changed[self.backbone.rows :] = True
        rows = np.flatnonzero(changed)
        gaps = np.diff(rows)
        widest = np.argsort(-gaps, kind="stable")[: MAX_RUNS - 1]
        runs = np.split(rows, np.sort(widest[gaps[widest] > 1]) + 1)
        return [slice(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]

    def _differs(self, saved: NDArray[Any], original: Floats) -> Any:
        """Rounding is no difference, whether the backbone's or that of the saved copy."""
        if self.backbone.format == "int8":
            return (unpack(pack_int8(saved)) != original).any(axis=1)
        with np.errstate(over="ignore"):
            return (saved != original.astype(saved.dtype)).any(axis=1)

    def _original(self, span: slice) -> Floats:
        """The backbone's rows, and zeros past its end."""
        matrix = self.backbone
        values = np.zeros((span.stop - span.start, matrix.columns), np.float32)
        start = self.module.start + span.start
        stop = min(self.module.start + span.stop, matrix.rows)
        if start < stop:
            values[: stop - start] = unpack_rows(matrix, start, stop)
        return values


def narrowed(values: Floats) -> NDArray[Any]:
    """In 16 bits where that loses nothing, as with a float32 copy of bfloat16 weights."""
    for dtype in (ml_dtypes.bfloat16, np.float16):
        with np.errstate(over="ignore"):
            narrow = values.astype(dtype)
        if np.array_equal(narrow, values):
            return narrow
    return values
