"""Which rows of a batch use which variant."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sublet.gpu_backend.runtime import Runtime
from sublet.gpu_backend.weights import Patch, Patches


class Segment(NamedTuple):
    first: int
    end: int
    variant: Patches | None

    def patch(self, param: str) -> Patch | None:
        return self.variant.by_param.get(param) if self.variant else None


class Segments:
    def __init__(self, runtime: Runtime, runs: Iterable[tuple[int, Patches | None]]) -> None:
        self.all: list[Segment] = []
        self.rows = 0
        self.plans: dict[str, Any] = {}  # by param
        self._runtime = runtime
        for rows, variant in runs:
            continues = self.all and self.all[-1].variant is variant
            first = self.all.pop().first if continues else self.rows
            self.rows += rows
            self.all.append(Segment(first, self.rows, variant))

    @property
    def key(self) -> tuple[tuple[int, int], ...]:
        """Equal for batches that can share their plans. It keeps no variant in memory."""
        return tuple((one.end, one.variant.serial if one.variant else -1) for one in self.all)

    @functools.cached_property
    def owners(self) -> Tensor:
        """The number of each row's segment."""
        counts = [one.end - one.first for one in self.all]
        return self._runtime.send(np.repeat(np.arange(len(counts)), counts))

    def patched(self, param: str) -> Iterator[tuple[int, int, Patch]]:
        return ((one.first, one.end, patch) for one in self.all if (patch := one.patch(param)))

    def of(self, rows: NDArray[np.intp]) -> "Segments":
        """The segments of some of the rows, which come in rising order."""
        counts = np.diff(rows.searchsorted([0, *(one.end for one in self.all)])).tolist()
        runs = ((count, one.variant) for count, one in zip(counts, self.all, strict=True) if count)
        return Segments(self._runtime, runs)
