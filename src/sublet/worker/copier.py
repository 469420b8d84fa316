"""Carries out the allocator's swaps, between a runner's KV and a lower tier."""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from sublet.allocator.cache.swap import Run, Transfer
from sublet.engine.ops import DeviceKvCache, HostKvCache, KvCache, SwapSpace
from sublet.limits import DISK_RESERVE_BYTES

log = logging.getLogger(__name__)


class SwapFile:
    """For KV in the host's memory. A GPU brings a space of its own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None

    def copy(self, cache: HostKvCache, run: Run, saves: bool) -> None:
        if saves and shutil.disk_usage(self._folder).free < DISK_RESERVE_BYTES:
            raise OSError("the disk is nearly full")
        # It has no name, so nobody else can open it and it goes with this process.
        self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        copy, memory = os.pwritev if saves else os.preadv, cache.memory(run.block, run.blocks)
        if copy(self._file.fileno(), [memory], run.offset_bytes) != memory.nbytes:
            raise OSError("a copy was cut short")

    def discard(self) -> None:
        if self._file:
            self._file.close()
            self._file = None


class Copier:
    def __init__(
        self, folder: Path, report: Callable[[Transfer, float | None], None], by_block: bool = False
    ) -> None:
        """`by_block` is a baseline: a copy for each block, while the device waits."""
        self.copies = 0
        self._file = SwapFile(folder)
        self._report = report
        self._by_block = by_block
        self._thread = ThreadPoolExecutor(1, "copier")
        self._used: SwapSpace | None = None

    def start(self, transfer: Transfer, cache: KvCache) -> None:
        space = self._used = cache.swap if isinstance(cache, DeviceKvCache) else self._file
        if not self._by_block:
            self._thread.submit(self._copy, transfer, transfer.runs, cache, space)
            return
        size_bytes = transfer.runner.kv.block_bytes
        blocks = [
            Run(run.block + index, 1, run.offset_bytes + index * size_bytes)
            for run in transfer.runs
            for index in range(run.blocks)
        ]
        self._thread.submit(self._copy, transfer, blocks, cache, space).result()

    def discard(self) -> None:
        """Nothing that was saved is wanted any more: give its space back."""
        if self._used:
            self._thread.submit(self._used.discard)
            self._used = None

    def _copy(self, transfer: Transfer, runs: list[Run], cache: KvCache, space: SwapSpace) -> None:
        started_s = time.monotonic()
        try:
            for run in runs:
                space.copy(cache, run, transfer.saves)
                self.copies += 1
        except Exception as error:  # whatever it was, the blocks must be handed back
            log.warning("Swapping failed, so KV will be recomputed: %s", error)
            self._report(transfer, None)
        else:
            self._report(transfer, time.monotonic() - started_s)
