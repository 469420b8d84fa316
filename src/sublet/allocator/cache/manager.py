"""Gives requests their memory, and takes it back.

A running request holds its instance's items and its KV blocks. A waiting one holds nothing, and
resumes from whatever the prefix cache and its lower tier still have.
"""

from collections import Counter
from typing import Literal

from sublet.allocator.cache.blocks import BLOCK_TOKENS, blocks_for
from sublet.allocator.cache.swap import Swap, Transfer
from sublet.allocator.request import Request
from sublet.allocator.residency.memory import Item, Memory
from sublet.allocator.slo_tracker import look_ahead

MAX_RUNNING = 256
# Left free by lower tiers, so that a short `priority` call rarely has to take anybody's KV.
RESERVE_TOKENS, MOST_RESERVE_SHARE = 256, 0.02

# Why a request cannot start: memory that others hold, its tenant's cap, or a cause of its own.
Obstacle = Literal["memory", "cap", "own"]


class KVCacheManager:
    max_running = MAX_RUNNING

    def __init__(self, memory: Memory, swap: Swap) -> None:
        self.running: dict[Request, None] = {}  # in the order that they started
        self.lack_bytes = 0  # what the last request to be refused for memory lacked
        self._memory = memory
        self._swap = swap

    @property
    def is_lone(self) -> bool:
        """Whether only one runner is in memory, and no answer is under way."""
        return len(self._memory.pools) <= 1 and not any(r.output_tokens for r in self.running)

    def start(self, request: Request, now_s: float) -> Obstacle | None:
        """Take all that the request needs for its known tokens, or nothing."""
        memory, instance, pool = self._memory, request.instance, request.instance.runner.kv
        found = self._find_prefix(request)
        if self._is_coming(request, len(found)) or not self.fits_alone(request):
            return "own"
        cached = [block for block in found if block is not None]
        absent = [item for item in instance.items if item.state == "absent"]
        blocks = blocks_for(request.total_tokens)
        unheld_bytes = (blocks - sum(block not in pool.idle for block in cached)) * pool.block_bytes
        load_bytes = sum(item.size_bytes for item in absent)
        self._pin(request, 1)
        if obstacle := self._clear_way(request, absent, load_bytes + unheld_bytes, now_s):
            self._pin(request, -1)
            return obstacle
        pool.hold(cached)
        memory.make_room(load_bytes, now_s)
        for item in absent:
            memory.load(item)
        loading = [item for item in instance.items if item.state != "ready"]
        request.ready_s = now_s + sum(item.load_s for item in loading)
        self._fill(request, found + [None] * (blocks - len(found)), len(found), now_s)
        self.running[request] = None
        look_ahead(request, now_s)
        self._expect(request, request.expected_blocks)
        return None

    def grow(self, request: Request, now_s: float) -> bool:
        """Make sure that the request has a block for its newest token."""
        if request.total_tokens > len(request.blocks) * BLOCK_TOKENS:
            pool = request.instance.runner.kv
            self.lack_bytes = self._memory.lack_bytes(pool.block_bytes)
            if self.lack_bytes:
                return False
            request.blocks.append(self._memory.take_block(pool, request.blocks[-1], now_s))
            self._expect(request, request.expected_blocks)
        return True

    def stop(self, request: Request, now_s: float) -> None:
        del self.running[request]
        self._expect(request, 0)
        self._memory.drop_blocks(request.instance.runner.kv, request.blocks)
        request.blocks, request.computed, request.restoring = [], 0, None
        self._pin(request, -1)
        look_ahead(request, now_s)

    def restored(self, transfer: Transfer, has_failed: bool, now_s: float) -> None:
        for request in [r for r in self.running if r.restoring is transfer]:
            request.restoring = None
            if has_failed:
                self.stop(request, now_s)

    def reserve(self, size_bytes: int, now_s: float) -> bool:
        """Lend memory to a job, unless a running request could then never end."""
        if not all(self.fits_alone(request, size_bytes) for request in self.running):
            return False
        return self._memory.reserve(size_bytes, now_s)

    def unreserve(self, size_bytes: int) -> None:
        self._memory.reserved_bytes -= size_bytes

    def shortfall(self, admitted: list[Request], yielding: list[Request]) -> float:
        """As `feasibility.Capacity`. The planned ledger knows only those that have started."""
        waiting = [request for request in admitted if not request.blocks]
        items = {item for request in waiting for item in request.instance.items if not item.pins}
        kv_bytes = sum(r.expected_blocks * r.instance.runner.kv.block_bytes for r in waiting)
        need_bytes = sum(item.size_bytes for item in items) + kv_bytes
        yielding = [request for request in yielding if request.blocks]
        spared = {item for request in yielding for item in request.instance.items}
        spared -= {item for request in admitted for item in request.instance.items}
        need_bytes -= sum(item.size_bytes for item in spared)
        need_bytes -= sum(r.planned_blocks * r.instance.runner.kv.block_bytes for r in yielding)
        return (need_bytes - self._memory.unplanned_bytes) / self._memory.capacity_bytes

    def fits_alone(self, request: Request, less_bytes: int = 0) -> bool:
        """Whether it could run to its end, with that much more of the budget lent out."""
        return _most_bytes(request) <= self._memory.unreserved_bytes - less_bytes

    def frees_bytes(self, victims: list[Request], request: Request) -> int:
        """What stopping these would give the request. A save holds blocks too, but ends soon."""
        if self._swap.is_saving:
            return 0
        pins = Counter(item for victim in victims for item in victim.instance.items)
        holds = Counter((v.instance.runner.kv, block) for v in victims for block in v.blocks)
        # What it shares with them is not counted in what it lacks.
        for item in request.instance.items:
            del pins[item]
        for block in request.blocks or self._find_prefix(request):
            if block is not None:
                del holds[request.instance.runner.kv, block]
        kv_bytes = sum(
            pool.block_bytes for (pool, b), count in holds.items() if pool.holders[b] == count
        )
        return kv_bytes + sum(item.size_bytes for item, count in pins.items() if item.pins == count)

    def resume_s(self, request: Request) -> float:
        """What a running request would cost to bring back if its KV left memory."""
        runner = request.instance.runner
        if self._swap.pays_for(runner):
            return 2 * self._swap.copy_s(len(request.blocks) * runner.kv.block_bytes)
        return request.part_s(0, request.computed)

    def _clear_way(
        self, request: Request, absent: list[Item], need_bytes: int, now_s: float
    ) -> Obstacle | None:
        memory, instance = self._memory, request.instance
        is_ordinary = request.tier != "priority"
        if self.running and is_ordinary:
            reserve_bytes = blocks_for(RESERVE_TOKENS) * instance.runner.kv.block_bytes
            need_bytes += min(reserve_bytes, int(memory.capacity_bytes * MOST_RESERVE_SHARE))
        self.lack_bytes = memory.lack_bytes(need_bytes)
        if self.lack_bytes or (is_ordinary and len(self.running) >= MAX_RUNNING):
            return "memory"
        return None if memory.enforce_caps(instance.tenant, instance.caps, absent, now_s) else "cap"

    def _find_prefix(self, request: Request) -> list[int | None]:
        """For each reusable block: where it is in memory, or None if in the lower tier."""
        runner, found = request.instance.runner, list[int | None]()
        restores = runner.state == "ready" and self._swap.pays_for(runner)
        for key in request.reusable_keys():
            block = runner.kv.find(key)
            if block is None and not (restores and self._swap.has(key)):
                break
            found.append(block)
        return found

    def _is_coming(self, request: Request, index: int) -> bool:
        """Whether a running request is about to compute the next block that this one needs."""
        if request.instance.requests == 1 or index >= len(keys := request.reusable_keys()):
            return False
        return any(
            other.instance is request.instance
            and other.tier == request.tier
            and not other.is_decoding
            and other.computed // BLOCK_TOKENS <= index
            and other.keys(other.total_tokens)[index : index + 1] == [keys[index]]
            for other in self.running
        )

    def _fill(self, request: Request, places: list[int | None], found: int, now_s: float) -> None:
        runner, blocks = request.instance.runner, request.blocks
        for block in places:
            after = blocks[-1] if blocks else None
            blocks.append(
                self._memory.take_block(runner.kv, after, now_s) if block is None else block
            )
        request.computed = found * BLOCK_TOKENS
        keys = request.keys(request.computed)
        if swapped := {blocks[at]: key for at, key in enumerate(keys) if places[at] is None}:
            transfer = request.restoring = self._swap.restore(runner, swapped)
            request.ready_s += self._swap.copy_s(transfer.size_bytes, len(transfer.runs))

    def _expect(self, request: Request, blocks: int) -> None:
        self._memory.expect(request.instance.runner.kv, blocks - request.planned_blocks)
        request.planned_blocks = blocks

    def _pin(self, request: Request, change: int) -> None:
        for item in request.instance.items:
            item.pins += change


def _most_bytes(request: Request) -> int:
    blocks = blocks_for(request.prompt_tokens + request.max_tokens)
    return request.instance.size_bytes + blocks * request.instance.runner.kv.block_bytes
