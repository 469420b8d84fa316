"""Spreads a compression's arithmetic over the cores, in pieces that need not wait for each other.

BLAS gets one thread. Its own would spin for one another at each of many small products, and a
compression has only the time that others leave: on a busy machine, that took several times as long.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sublet import system

MOST_THREADS = 4  # each has temporaries of its own, and more would wait for Python's lock

Piece = TypeVar("Piece")
Result = TypeVar("Result")


def side_by_side(work: Callable[[Piece], Result], pieces: Sequence[Piece]) -> list[Result]:
    with ThreadPoolExecutor(min(MOST_THREADS, system.usable_cores())) as threads:
        return list(threads.map(work, pieces))
