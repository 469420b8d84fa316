"""How a pass's small tables of integers get to the GPU."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from sublet.gpu_backend.runtime import Runtime

Send = Callable[[ArrayLike], Tensor]


class Size(NamedTuple):
    """What a batch is padded to. Its tables' shapes, and so its launches, follow from it alone."""

    rows: int
    sequences: int

    def tiles(self, height: int, per_row: int = 1) -> int:
        """The most that it takes to cut each sequence's items into tiles of its own."""
        return self.sequences + (self.rows * per_row - self.sequences) // height


def padded(entries: Sequence[Any], count: int, spare: Any) -> NDArray[np.int64]:
    """Each entry is an integer, or else as many as `spare` has."""
    entries = [*entries, *[spare] * (count - len(entries))]
    if isinstance(spare, int):
        return np.array(entries, np.int64)
    return np.fromiter(chain.from_iterable(entries), np.int64).reshape(count, len(spare))


class IndexBuffer:
    """Tables of the same shapes get the same addresses at every step, as a CUDA graph needs."""

    def __init__(self, runtime: Runtime, capacity: int) -> None:
        self._runtime, self._device = runtime, runtime.empty(capacity, dtype=torch.int64)
        self._tables: list[tuple[int, NDArray[np.int64]]] = []
        self._used = 0

    def clear(self) -> None:
        self._tables, self._used = [], 0

    def add(self, values: ArrayLike) -> Tensor:
        """Where they will be after `flush`."""
        table, first = np.asarray(values, np.int64), self._used
        self._tables.append((first, table.ravel()))
        self._used += table.size + table.size % 2  # Triton counts on 16 bytes
        return self._device[first : first + table.size].view(table.shape)

    def flush(self) -> None:
        staging = self._runtime.pinned(self._used, dtype=torch.int64)
        host = staging.numpy()
        for first, values in self._tables:
            host[first : first + len(values)] = values
        self._device[: self._used].copy_(staging, non_blocking=True)
