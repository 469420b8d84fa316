"""Gives requests their memory, and takes it back.

A running request holds its instance's items and its KV blocks. A waiting one holds nothing, and
resumes from whatever the prefix cache and its lower tier still have.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from sublet.allocator.cache.layout import BLOCK_TOKENS
from sublet.allocator.cache.sequence import Prefix, SequenceCache, Take
from sublet.allocator.cache.swap import Swap, Transfer
from sublet.allocator.request import Request
from sublet.allocator.residency.memory import Item, Memory
from sublet.allocator.slo_tracker import STALL_S, look_ahead

MAX_RUNNING = 256
# Left free by lower tiers, so that a short `priority` call rarely has to take anybody's KV.
RESERVE_TOKENS, MOST_RESERVE_SHARE = 256, 0.02

# Why a request cannot start: memory that others hold, its tenant's cap, or a cause of its own.
Obstacle = Literal["memory", "cap", "own"]


class KVCacheManager:
    max_running = MAX_RUNNING

    def __init__(self, memory: Memory, swap: Swap) -> None:
        self.running: dict[Request, SequenceCache] = {}  # in the order that they started
        self.lack_bytes = 0  # what the last request to be refused for memory lacked
        self._memory = memory
        self._swap = swap

    @property
    def patience_s(self) -> float:
        """For a step beyond the usual: none with several runners, or an answer that is on time."""
        answers = [request for request in self.running if request.output_tokens]
        if len(self._memory.pools) > 1 or any(request.is_admitted for request in answers):
            return 0.0
        return STALL_S if answers else math.inf

    def start(self, request: Request, now_s: float) -> Obstacle | None:
        """Take all that the request needs for its known tokens, or nothing."""
        memory, instance, pool = self._memory, request.instance, request.instance.runner.kv
        prefix = self._find_prefix(request)
        if self._is_coming(request, prefix) or not self.fits_alone(request):
            return "own"
        cached = prefix.in_memory
        absent = [item for item in instance.items if item.state == "absent"]
        blocks = pool.layout.peak_blocks(request.total_tokens)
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
        self.running[request] = self._begin(request, prefix, now_s)
        look_ahead(request, now_s)
        self._expect(request, request.expected_blocks)
        return None

    def grow(self, request: Request, now_s: float) -> bool:
        """Make sure that the request has the blocks that its next step writes."""
        cache = self.running[request]
        if blocks := cache.lack_blocks():
            pool = request.instance.runner.kv
            self.lack_bytes = self._memory.lack_bytes(blocks * pool.block_bytes)
            if self.lack_bytes:
                return False
            cache.fill(self._taker(request, now_s))
            self._expect(request, request.expected_blocks)
        return True

    def grow_for_draft(self, request: Request, drafted: int, now_s: float) -> bool:
        """The same for so many further tokens, which are not worth evicting anything for."""
        cache = self.running[request]
        if blocks := cache.lack_blocks(drafted):
            if blocks * request.instance.runner.kv.block_bytes > self._memory.free_bytes:
                return False
            cache.fill(self._taker(request, now_s), drafted)
        return True

    def commit(self, request: Request) -> None:
        """Offer what it has computed to later requests, and take back what it has left behind."""
        kept, spent = self.running[request].commit()
        if kept or spent:
            pool = request.instance.runner.kv
            pool.withdraw(spent)
            self._memory.drop_blocks(pool, kept + spent)
        if request.short_room_tokens < 0 and not request.is_long:  # all of it is computed again
            self.stop(request, request.served_s)
            request.become_long()

    def stop(self, request: Request, now_s: float) -> None:
        self._expect(request, 0)
        self._memory.drop_blocks(request.instance.runner.kv, self.running.pop(request).held)
        request.states, request.next_state = {}, []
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

    def cached_tokens(self, request: Request) -> int:
        return 0 if request.blocks else self._find_prefix(request).tokens

    def shortfall(
        self, admitted: list[Request], yielding: list[Request], twice: Sequence[Request] = ()
    ) -> float:
        """As `feasibility.Capacity`. The planned ledger knows only those that have started."""
        waiting = [request for request in admitted if not request.blocks]
        items = [
            item
            for requests in (waiting, twice)
            for item in {item for r in requests for item in r.instance.items if not item.pins}
        ]
        kv_bytes = sum(
            r.expected_blocks * r.instance.runner.kv.block_bytes for r in (*waiting, *twice)
        )
        need_bytes = sum(item.size_bytes for item in items) + kv_bytes
        yielding = [request for request in yielding if request.blocks]
        spared = {item for request in yielding for item in request.instance.items}
        spared -= {item for request in admitted for item in request.instance.items}
        need_bytes -= sum(item.size_bytes for item in spared)
        need_bytes -= sum(r.planned_blocks * r.instance.runner.kv.block_bytes for r in yielding)
        places = len(self.running) + len(waiting) + len(twice) - len(yielding)
        lack_bytes = need_bytes - self._memory.unplanned_bytes
        return max(lack_bytes / self._memory.capacity_bytes, places / MAX_RUNNING - 1)

    def fits_alone(self, request: Request, less_bytes: int = 0) -> bool:
        """Whether it could run to its end, with that much more of the budget lent out."""
        return _most_bytes(request) <= self._memory.unreserved_bytes - less_bytes

    def frees_bytes(self, victims: list[Request], request: Request) -> int:
        """What stopping these would give the request. A save holds blocks too, but ends soon."""
        if self._swap.is_saving:
            return 0
        pins = Counter(item for victim in victims for item in victim.instance.items)
        holds = Counter((v.instance.runner.kv, b) for v in victims for b in self.running[v].held)
        # What it shares with them is not counted in what it lacks.
        for item in request.instance.items:
            del pins[item]
        own = self.running.get(request)
        for block in own.held if own else self._find_prefix(request).in_memory:
            del holds[request.instance.runner.kv, block]
        kv_bytes = sum(
            pool.block_bytes for (pool, b), count in holds.items() if pool.holders[b] == count
        )
        # One that is still loading cannot be unloaded, whoever lets go of it.
        idle = (item for item in pins if item.pins == pins[item] and item.state == "ready")
        return kv_bytes + sum(item.size_bytes for item in idle)

    def resume_s(self, request: Request) -> float:
        """What a running request would cost to bring back if its KV left memory."""
        runner = request.instance.runner
        if self._swap.pays_for(runner):
            return 2 * self._swap.copy_s(len(self.running[request].held) * runner.kv.block_bytes)
        return request.part_s(0, request.computed)

    def _clear_way(
        self, request: Request, absent: list[Item], need_bytes: int, now_s: float
    ) -> Obstacle | None:
        memory, instance = self._memory, request.instance
        is_ordinary = request.tier != "priority"
        if self.running and is_ordinary:
            pool = instance.runner.kv
            reserve_bytes = pool.layout.peak_blocks(RESERVE_TOKENS) * pool.block_bytes
            need_bytes += min(reserve_bytes, int(memory.capacity_bytes * MOST_RESERVE_SHARE))
        self.lack_bytes = memory.lack_bytes(need_bytes)
        if self.lack_bytes or (is_ordinary and len(self.running) >= MAX_RUNNING):
            return "memory"
        return None if memory.enforce_caps(instance.tenant, instance.caps, absent, now_s) else "cap"

    def _find_prefix(self, request: Request) -> Prefix:
        runner, swap = request.instance.runner, self._swap
        restores = runner.state == "ready" and swap.pays_for(runner)
        keys = request.reusable_keys()
        return Prefix(keys, runner.kv, lambda key: restores and swap.has(key))

    def _is_coming(self, request: Request, prefix: Prefix) -> bool:
        """Whether a running request is about to compute the next block that this one needs."""
        index = max(prefix.tokens, prefix.shared_tokens) // BLOCK_TOKENS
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

    def _begin(self, request: Request, prefix: Prefix, now_s: float) -> SequenceCache:
        cache, take = SequenceCache(request, prefix), self._taker(request, now_s)
        request.computed = prefix.tokens
        if swapped := cache.adopt(prefix, take):
            transfer = request.restoring = self._swap.restore(request.instance.runner, swapped)
            request.ready_s += self._swap.copy_s(transfer.size_bytes, len(transfer.runs))
        cache.fill(take)
        return cache

    def _taker(self, request: Request, now_s: float) -> Take:
        return lambda after: self._memory.take_block(request.instance.runner.kv, after, now_s)

    def _expect(self, request: Request, blocks: int) -> None:
        self._memory.expect(request.instance.runner.kv, blocks - request.planned_blocks)
        request.planned_blocks = blocks

    def _pin(self, request: Request, change: int) -> None:
        for item in request.instance.items:
            item.pins += change


def _most_bytes(request: Request) -> int:
    pool = request.instance.runner.kv
    blocks = pool.layout.peak_blocks(request.prompt_tokens + request.max_tokens)
    return request.instance.size_bytes + blocks * pool.block_bytes
