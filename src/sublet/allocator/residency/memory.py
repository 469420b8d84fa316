"""One budget for all that a worker keeps in memory, and what goes first when it runs short.

There are two accounts, as in LLM-Mesh. The planned one changes as soon as something is decided, and
admission goes by it. The committed one counts growth when it starts and a release only when it has
ended, so a load is parked, and a step waits, until the memory that it takes is really free.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from sublet.allocator.cache.blocks import BlockPool
from sublet.allocator.cache.history import Histories
from sublet.allocator.prediction.latency import Latency

RATE_WINDOW_S = 300.0
# The most of the budget that the prefix cache and the histories may keep.
CACHE_SHARE = 0.25
# A KV pool is planned this much larger than its likely use, so that it is rarely resized.
WATERMARK = 1.25
# A first guess at a load's speed, until the item's own has been measured.
LOAD_BYTES_PER_S = 1e9

Kind = Literal["model", "variant", "vocabulary", "template", "process"]


@dataclass(slots=True)
class Rate:
    """Events a second, with older ones fading."""

    count: float = 0.0
    at_s: float = 0.0

    def per_s(self, now_s: float) -> float:
        return self.count * math.exp(min(0, self.at_s - now_s) / RATE_WINDOW_S) / RATE_WINDOW_S

    def note(self, now_s: float) -> None:
        self.count, self.at_s = self.per_s(now_s) * RATE_WINDOW_S + 1, now_s


@dataclass(eq=False)
class Item:
    """Something that takes memory, and time to load."""

    kind: Kind
    name: str
    size_bytes: int
    owner: str | None = None  # the tenant whose caps it counts against
    requires: tuple["Item", ...] = ()  # it cannot stay without these
    pool: BlockPool | None = None  # these two if it is a runner
    latency: Latency | None = None
    multiplies: int = 0  # that a variant adds to each row
    state: Literal["absent", "loading", "ready"] = "absent"
    load_s: float = 0.0
    rate: Rate = field(default_factory=Rate)  # of the requests that need it
    pins: int = 0  # running requests, and loads that require it
    keepers: int = 0  # instances within their keep-alive

    def __post_init__(self) -> None:
        self.load_s = self.size_bytes / LOAD_BYTES_PER_S

    @property
    def kv(self) -> BlockPool:
        assert self.pool, "only a runner has KV"
        return self.pool

    @property
    def timing(self) -> Latency:
        assert self.latency, "only a runner has steps"
        return self.latency

    def density(self, now_s: float) -> float:
        """Seconds of waiting saved a second, for each byte."""
        return self.load_s * self.rate.per_s(now_s) / self.size_bytes

    @property
    def is_idle(self) -> bool:
        return self.state == "ready" and not self.pins


@dataclass(frozen=True)
class Caps:
    resident_bytes: float = math.inf
    processes: float = math.inf

    def allow(self, items: Iterable[Item]) -> bool:
        owned = [item for item in items if item.owner]
        return (
            sum(item.size_bytes for item in owned) <= self.resident_bytes
            and sum(item.kind == "process" for item in owned) <= self.processes
        )


class Memory:
    """Decides only. The worker carries out `unloads`, then `loads`, and reports the end of each."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.reserved_bytes = 0  # lent to jobs
        self.resident: dict[Item, None] = {}
        self.resident_bytes = 0
        self.pools: dict[Item, BlockPool] = {}
        self.histories = Histories()
        self.loads: list[Item] = []
        self.unloads: list[tuple[Item, int]] = []  # with the bytes to report to `released`
        self._parked: dict[Item, None] = {}
        self._releasing_bytes = 0

    @property
    def kv_bytes(self) -> int:
        return sum(pool.held_bytes + pool.idle_bytes for pool in self.pools.values())

    @property
    def unreserved_bytes(self) -> int:
        return self.capacity_bytes - self.reserved_bytes

    @property
    def free_bytes(self) -> int:
        used_bytes = self.resident_bytes + self.kv_bytes + self.histories.size_bytes
        return self.unreserved_bytes - used_bytes

    @property
    def planned_kv_bytes(self) -> int:
        pools = self.pools.values()
        return sum(max(p.planned_bytes, p.held_bytes + p.idle_bytes) for p in pools)

    @property
    def unplanned_bytes(self) -> int:
        """What neither the running requests' weights nor their pools' planned sizes claim."""
        pinned_bytes = sum(item.size_bytes for item in self.resident if item.pins)
        pools_bytes = sum(pool.planned_bytes for pool in self.pools.values())
        return self.unreserved_bytes - pinned_bytes - pools_bytes

    @property
    def uncommitted_bytes(self) -> int:
        spare_bytes = sum(len(pool.spare) * pool.block_bytes for pool in self.pools.values())
        parked_bytes = sum(item.size_bytes for item in self._parked)
        return self.free_bytes + parked_bytes - spare_bytes - self._releasing_bytes

    @property
    def is_waiting_for_releases(self) -> bool:
        """Whether new KV blocks could not be written yet."""
        return self._releasing_bytes > 0 and self.uncommitted_bytes < 0

    @property
    def cached_bytes(self) -> int:
        return sum(pool.idle_bytes for pool in self.pools.values()) + self.histories.size_bytes

    @property
    def is_tight(self) -> bool:
        """Whether cached KV is about to be evicted: it has used half of its room, or of its cap."""
        return (
            self.kv_bytes > self.free_bytes
            or 2 * self.cached_bytes > self.capacity_bytes * CACHE_SHARE
        )

    def lack_bytes(self, size_bytes: int) -> int:
        """How much of that would still be missing if everything idle went."""
        lack_bytes = size_bytes - self.free_bytes - self.cached_bytes
        if lack_bytes > 0:
            lack_bytes -= sum(item.size_bytes for item in self.resident if item.is_idle)
        return max(0, lack_bytes)

    def reserve(self, size_bytes: int, now_s: float) -> bool:
        if self.lack_bytes(size_bytes):
            return False
        self.make_room(size_bytes, now_s)
        self.reserved_bytes += size_bytes
        return True

    def make_room(self, size_bytes: int, now_s: float) -> None:
        """Offload what was only pre-loaded, then cached KV, then idle instances' items."""
        while self.free_bytes < size_bytes:
            idle = (item for item in self.resident if item.is_idle)
            item = min(idle, key=lambda item: (item.keepers > 0, item.density(now_s)), default=None)
            if item and not item.keepers:
                self.unload(item)
            elif not self._trim_cache(size_bytes - self.free_bytes):
                if item is None:
                    raise AssertionError("make_room was asked for more than is idle")
                self.unload(item)

    def enforce_caps(self, tenant: str, caps: Caps, items: list[Item], now_s: float) -> bool:
        """Offload a tenant's idle items until its caps allow these too, if that would do it."""
        if caps == Caps() or not items:
            return True
        owned = [item for item in self.resident if item.owner == tenant]
        if not caps.allow([item for item in owned if not item.is_idle] + items):
            return False
        for item in sorted(owned, key=lambda item: item.density(now_s)):
            if item.is_idle and not caps.allow([i for i in owned if i in self.resident] + items):
                self.unload(item)
        return True

    def expect(self, pool: BlockPool, blocks: int) -> None:
        """Change a pool's likely use. Its size follows by the watermark, if there is room."""
        pool.expected_blocks += blocks
        target = math.ceil(pool.expected_blocks * WATERMARK)
        if pool.expected_blocks > pool.planned_blocks:
            most = pool.planned_blocks + self.unplanned_bytes // pool.block_bytes
            pool.planned_blocks = max(pool.expected_blocks, min(target, most))
        elif target * WATERMARK < pool.planned_blocks:
            pool.planned_blocks = target

    def settle(self) -> None:
        """Shrink the pools to their sizes, and start the parked loads that now fit, in order."""
        room_bytes = max(0, self.free_bytes - self._releasing_bytes)
        for pool in self.pools.values():
            unused = max(0, pool.planned_blocks - len(pool.holders) - len(pool.idle))
            pool.shrink(min(unused, room_bytes // pool.block_bytes))
            room_bytes -= len(pool.spare) * pool.block_bytes
        for item in list(self._parked):
            if item.size_bytes > self.uncommitted_bytes:
                break
            del self._parked[item]
            self.loads.append(item)

    def released(self, size_bytes: int) -> None:
        self._releasing_bytes -= size_bytes

    def take_block(self, pool: BlockPool, after: int | None, now_s: float) -> int:
        self.make_room(pool.block_bytes, now_s)
        return pool.take(after)

    def drop_blocks(self, pool: BlockPool, blocks: list[int]) -> None:
        pool.drop(blocks)
        self._cap_cache()

    def remember(self, scope: bytes, answer: list[int]) -> None:
        """Add to a history, as far as free memory allows."""
        self.histories.add(scope, answer, max(0, self.free_bytes))
        self._cap_cache()

    def load(self, item: Item) -> None:
        item.state = "loading"
        self.resident[item] = None
        self.resident_bytes += item.size_bytes
        if item.pool:
            self.pools[item] = item.pool
        self._parked[item] = None
        for required in item.requires:  # the load goes on even if its request is cancelled
            required.pins += 1

    def loaded(self, item: Item, load_s: float) -> None:
        self._end_load(item)
        item.state, item.load_s = "ready", load_s

    def unload(self, item: Item) -> None:
        """Also for an item that failed to load or died, once its requests have let go of it."""
        if item not in self.resident:
            return
        for other in [other for other in self.resident if item in other.requires]:
            if other.is_idle:
                self.unload(other)
        self._end_load(item)
        item.state = "absent"
        del self.resident[item]
        self.resident_bytes -= item.size_bytes
        size_bytes = item.size_bytes
        if pool := self.pools.pop(item, None):
            blocks = len(pool.holders) + len(pool.idle) + len(pool.spare) + len(pool.released)
            size_bytes += blocks * pool.block_bytes
            pool.clear()
        self._releasing_bytes += size_bytes
        self.unloads.append((item, size_bytes))

    def _end_load(self, item: Item) -> None:
        if item.state == "loading":
            for required in item.requires:
                required.pins -= 1

    def _cap_cache(self) -> None:
        self._trim_cache(self.cached_bytes - int(self.capacity_bytes * CACHE_SHARE))

    def _trim_cache(self, size_bytes: int) -> bool:
        trimmed = False
        while size_bytes > 0 and any(pool.idle_bytes for pool in self.pools.values()):
            pool = max(self.pools.values(), key=lambda pool: pool.idle_bytes)
            pool.trim_one()
            size_bytes, trimmed = size_bytes - pool.block_bytes, True
        while size_bytes > 0 and self.histories.size_bytes:
            size_bytes, trimmed = size_bytes - self.histories.trim_one(), True
        return trimmed
