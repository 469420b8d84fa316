"""An instance's life, from cold to warm and back, and pre-loading (ServerlessLoRA)."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from sublet.allocator.cache.blocks import scope_of
from sublet.allocator.prediction.lengths import Lengths
from sublet.allocator.residency.memory import Caps, Item, Memory, Rate
from sublet.protocol.control import State

# Pre-loading leaves this share of the budget free, so that most requests evict nothing.
PRELOAD_HEADROOM = 0.1
# A function called less often than this is not pre-loaded, and then forgotten.
LEAST_RATE_PER_S = 1 / 1800


@dataclass(eq=False)
class Instance:
    """One tenant's use of one version or backbone."""

    tenant: str
    target: str
    items: tuple[Item, ...]  # prerequisites first
    runner: Item
    keep_alive_s: float
    caps: Caps = field(default_factory=Caps)
    rate: Rate = field(default_factory=Rate)
    requests: int = 0  # waiting or running
    is_kept: bool = False
    idle_since_s: float = 0.0
    warmed_s: float = -math.inf  # when its last cold start gave a first token
    starts: int = 0  # times that it was called after its release
    is_deleted: bool = False

    def __post_init__(self) -> None:
        self.scope = scope_of(self.tenant, self.target)
        self.size_bytes = sum(item.size_bytes for item in self.items)
        self.model = next((item for item in self.items if item.kind == "model"), self.runner)
        self.variant = next((item for item in self.items if item.kind == "variant"), None)
        self.variant_multiplies = self.variant.multiplies if self.variant else 0
        self.latency = self.runner.timing
        # An engine that keeps its own KV has no pool here.
        self.has_kv = self.runner.pool is None or self.runner.pool.has_kv
        self.lengths = Lengths()

    @property
    def variant_s(self) -> float:
        """What reading its variant adds to a step."""
        return self.variant.size_bytes * self.latency.costs.variant_bytes if self.variant else 0.0

    @property
    def is_loaded(self) -> bool:
        for item in self.items:  # noqa: SIM110 (a generator would double the cost of planning)
            if item.state != "ready":
                return False
        return True

    @property
    def state(self) -> State:
        if self.is_kept and self.is_loaded:
            return "warm"
        return "loading" if self.requests else "cold"


class Instances:
    def __init__(
        self, memory: Memory, forget_kv: Callable[[bytes], None], preloads: bool = True
    ) -> None:
        self.known: dict[tuple[str, str], Instance] = {}
        self.standby: list[Item] = []  # worth keeping loaded even before anyone has called
        self._memory = memory
        self._forget_kv = forget_kv  # in the lower tier
        self._preloads = preloads

    def enter(self, instance: Instance, now_s: float) -> None:
        self.known[instance.tenant, instance.target] = instance
        instance.requests += 1
        instance.rate.note(now_s)
        for item in instance.items:
            item.rate.note(now_s)
            item.keepers += not instance.is_kept
        instance.starts += not instance.is_kept
        instance.is_kept = True

    def leave(self, instance: Instance, now_s: float) -> None:
        instance.requests -= 1
        instance.idle_since_s = now_s
        if not instance.requests and (instance.is_deleted or not instance.keep_alive_s):
            self.review(now_s)

    def delete(self, targets: list[str], now_s: float, tenant: str | None = None) -> None:
        for instance in self.known.values():
            instance.is_deleted |= instance.target in targets or instance.tenant == tenant
        self.review(now_s)

    def forgo(self, item: Item) -> None:
        """An item failed to load. Only a request tries it again."""
        self.standby = [other for other in self.standby if other is not item]
        for instance in self.known.values():
            if item in instance.items:
                instance.starts = 0

    def forget_kv(self, item: Item) -> None:
        """All that was computed with it."""
        for instance in self.known.values():
            if item in instance.items:
                instance.runner.kv.forget(instance.scope)
                self._forget_kv(instance.scope)

    def review(self, now_s: float) -> None:
        """Release what has been idle too long, and fill spare memory with what is worth most."""
        memory = self._memory
        for key, instance in list(self.known.items()):
            is_due = instance.is_deleted or now_s - instance.idle_since_s >= instance.keep_alive_s
            if instance.is_kept and not instance.requests and is_due:
                self._release(instance)
            is_rare = instance.is_deleted or instance.rate.per_s(now_s) < LEAST_RATE_PER_S
            if not instance.is_kept and is_rare:
                del self.known[key]
        wanted = self._choose_preloads(now_s) if self._preloads else {}
        for item in list(memory.resident):
            if item.is_idle and not item.keepers and item not in wanted:
                memory.unload(item)
        for item in wanted:
            if item.state == "absent" and item.size_bytes <= memory.free_bytes:
                memory.load(item)

    def _release(self, instance: Instance) -> None:
        instance.is_kept = False
        instance.runner.kv.forget(instance.scope)
        self._forget_kv(instance.scope)
        self._memory.histories.forget(instance.scope)
        for item in instance.items:
            item.keepers -= 1

    def _choose_preloads(self, now_s: float) -> dict[Item, None]:
        """A knapsack by value for each byte. An instance is scored with all that it lacks, so a
        large backbone is judged together with the small adapters that it makes useful."""
        memory = self._memory
        kept = {item: None for item in memory.resident if item.keepers}
        room_bytes = memory.capacity_bytes * (1 - PRELOAD_HEADROOM) - memory.planned_kv_bytes
        room_bytes -= sum(item.size_bytes for item in kept)
        owned = defaultdict(list)
        for item in kept:
            owned[item.owner].append(item)

        def lacking(instance: Instance) -> list[Item]:
            # A process is the instance itself: that scales to zero.
            return [i for i in instance.items if i.kind != "process" and i not in kept]

        def density(instance: Instance) -> float:
            items = lacking(instance)
            saved = sum(item.density(now_s) * item.size_bytes for item in items)
            return saved / max(1, sum(item.size_bytes for item in items))

        # One burst of calls says nothing about a next one. Coming back after a release does.
        returning = [i for i in self.known.values() if i.starts > 1 and not i.is_kept]
        wanted: dict[Item, None] = {}
        for instance in sorted(returning, key=density, reverse=True):
            items = [item for item in lacking(instance) if item not in wanted]
            size_bytes = sum(item.size_bytes for item in items)
            if size_bytes <= room_bytes and instance.caps.allow(owned[instance.tenant] + items):
                wanted.update(dict.fromkeys(items))
                owned[instance.tenant] += items
                room_bytes -= size_bytes
        return wanted | {item: None for item in self.standby if item.size_bytes <= room_bytes}
