"""What a tree of processes uses, and control of the page cache. Linux only."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import psutil

MB = 1_000_000


def pss_mb(pid: int) -> float:
    """Proportional set size: a page that several processes map is divided between them."""
    return _tree_total(pid, lambda process: process.memory_full_info().pss) / MB


def cpu_s(pid: int) -> float:
    """With that of the processes that have ended."""
    return _tree_total(pid, lambda process: sum(process.cpu_times()[:4]))


def disk_read_mb(pid: int) -> float:
    """Read from storage, not from the page cache, since the processes started."""
    return _tree_total(pid, lambda process: process.io_counters().read_bytes) / MB


def drop_from_page_cache(files: Iterable[Path]) -> None:
    """Pages that some process has mapped stay, and so do those not yet written to disk."""
    for path in files:
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_into_page_cache(files: Iterable[Path]) -> None:
    for path in files:
        path.read_bytes()


@contextlib.contextmanager
def every(interval_s: float, action: Callable[[], None]) -> Iterator[None]:
    """Repeat `action` in the background while the block runs."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(interval_s):
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _tree_total(pid: int, amount: Callable[[psutil.Process], float]) -> float:
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += amount(process)
    return total
