"""The lower tier of the prefix cache (FastSwitch): a bounded ring that KV is copied to and from.

A published block never changes, so it is saved once, ahead of need, while memory is tight. Evicting
it or preempting its request then waits for nothing. The ring overwrites its oldest blocks, and only
those are ever saved again. Copies happen one at a time, in the order that they were decided.
"""

from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple

from sublet.allocator.cache.layout import BLOCK_TOKENS
from sublet.allocator.residency.memory import Item, Memory

# Blocks of running requests are saved this many at a time, so that they form runs.
LEAST_SAVED_BLOCKS = 16
# A restore waits for the save before it, so saves are kept short.
MOST_SAVED_BYTES = 16 << 20
COPY_OVERHEAD_S = 2e-5
GUESSED_BYTES_PER_S = 2e9
REST_AFTER_FAILURE_S = 10.0


class Run(NamedTuple):
    """Blocks that are neighbours in both tiers: one copy."""

    block: int
    blocks: int
    offset_bytes: int


@dataclass(eq=False)
class Transfer:
    runner: Item
    saves: bool  # else it restores
    keys: dict[int, bytes]  # by block
    runs: list[Run]

    @property
    def size_bytes(self) -> int:
        return len(self.keys) * self.runner.kv.block_bytes


class Swap:
    """Decides only. The worker carries out `started`, and reports each transfer's end."""

    def __init__(self, memory: Memory, capacity_bytes: int, reuses: bool = True) -> None:
        self.started: list[Transfer] = []
        self.counters: Counter[str] = Counter()
        self.is_saving = False
        self._memory = memory
        self._capacity_bytes = capacity_bytes
        self._reuses = reuses  # False is a baseline: a restored block is saved anew
        self._offsets: dict[bytes, int] = {}
        self._ring: deque[tuple[int, int, bytes]] = deque()  # offset, size and key, oldest first
        self._head_bytes = 0
        self._bytes_per_s = GUESSED_BYTES_PER_S
        self._resting_until_s = 0.0

    @property
    def used_bytes(self) -> int:
        return sum(size for offset, size, key in self._ring if self._offsets.get(key) == offset)

    @property
    def is_empty(self) -> bool:
        return not self._offsets and not self.is_saving

    def has(self, key: bytes) -> bool:
        return key in self._offsets

    def copy_s(self, size_bytes: int, copies: int = 1) -> float:
        return copies * COPY_OVERHEAD_S + size_bytes / self._bytes_per_s

    def pays_for(self, runner: Item) -> bool:
        """Whether a block is copied out and back sooner than it is computed again."""
        pool = runner.kv
        recompute_s = BLOCK_TOKENS * runner.timing.costs.rows
        fits = pool.swaps and pool.block_bytes <= self._capacity_bytes
        return fits and 2 * self.copy_s(pool.block_bytes) < recompute_s

    def save(self, now_s: float) -> None:
        if self.is_saving or now_s < self._resting_until_s or not self._memory.is_tight:
            return
        for runner, pool in self._memory.pools.items():
            unsaved = pool.unsaved
            is_due = len(unsaved) >= LEAST_SAVED_BLOCKS or any(b in pool.idle for b in unsaved)
            if is_due and self.pays_for(runner) and (keys := self._take_unsaved(runner)):
                offsets = [self._allocate(pool.block_bytes, key) for key in keys.values()]
                self._start(runner, True, keys, offsets)
                self.is_saving = True
                return

    def restore(self, runner: Item, keys: dict[int, bytes]) -> Transfer:
        """Fill these empty blocks. The ring must have their keys."""
        return self._start(runner, False, keys, [self._offsets[key] for key in keys.values()])

    def ended(self, transfer: Transfer, seconds: float | None, now_s: float) -> None:
        """`seconds` is None if it failed. Then whatever it would have brought is recomputed."""
        pool = transfer.runner.kv
        self.is_saving &= not transfer.saves
        if seconds is None:
            self.counters["swap_failures"] += 1
            self._offsets.clear()
            self._resting_until_s = now_s + REST_AFTER_FAILURE_S
        else:
            self._record(transfer, seconds)
        self._memory.drop_blocks(pool, list(transfer.keys))
        transfer.runner.pins -= 1

    def forget(self, scope: bytes) -> None:
        self._offsets = {k: at for k, at in self._offsets.items() if not k.startswith(scope)}

    def _record(self, transfer: Transfer, seconds: float) -> None:
        pool = transfer.runner.kv
        self.counters["swapped_out_bytes" if transfer.saves else "swapped_in_bytes"] += (
            transfer.size_bytes
        )
        # A copy that waited for a core says little, so the estimate falls only slowly.
        speed = max(transfer.size_bytes / max(seconds, 1e-6), self._bytes_per_s / 2)
        self._bytes_per_s += 0.1 * (speed - self._bytes_per_s)
        for run in transfer.runs:
            for index in range(run.blocks):
                key = transfer.keys[run.block + index]
                if not transfer.saves:
                    pool.publish(run.block + index, key)
                    if not self._reuses:
                        self._offsets.pop(key, None)
                elif pool.find(key) is not None:  # or its scope was forgotten meanwhile
                    self._offsets[key] = run.offset_bytes + index * pool.block_bytes

    def _take_unsaved(self, runner: Item) -> dict[int, bytes]:
        pool, keys = runner.kv, dict[int, bytes]()
        most = max(1, min(MOST_SAVED_BYTES, self._capacity_bytes // 2) // pool.block_bytes)
        for block, key in list(pool.unsaved.items()):
            if len(keys) == most:
                break
            del pool.unsaved[block]
            if key not in self._offsets:
                keys[block] = key
        return dict(sorted(keys.items()))

    def _allocate(self, size_bytes: int, key: bytes) -> int:
        if self._head_bytes + size_bytes > self._capacity_bytes:
            self._overwrite(self._capacity_bytes)
            self._head_bytes = 0
        offset = self._head_bytes
        self._overwrite(offset + size_bytes)
        self._ring.append((offset, size_bytes, key))
        self._head_bytes += size_bytes
        return offset

    def _overwrite(self, end_bytes: int) -> None:
        while self._ring and self._head_bytes <= self._ring[0][0] < end_bytes:
            offset, _, key = self._ring.popleft()
            if self._offsets.get(key) == offset:
                del self._offsets[key]

    def _start(
        self, runner: Item, saves: bool, keys: dict[int, bytes], offsets: list[int]
    ) -> Transfer:
        runs: list[Run] = []
        for block, offset in zip(keys, offsets, strict=True):
            last = runs[-1] if runs else Run(-1, 0, 0)
            end_bytes = last.offset_bytes + last.blocks * runner.kv.block_bytes
            if (block, offset) == (last.block + last.blocks, end_bytes):
                runs[-1] = last._replace(blocks=last.blocks + 1)
            else:
                runs.append(Run(block, 1, offset))
        runner.kv.hold(list(keys))
        runner.pins += 1
        self.started.append(Transfer(runner, saves, keys, runs))
        return self.started[-1]
