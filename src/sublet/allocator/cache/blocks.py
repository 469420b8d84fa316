"""One runner's KV blocks, in contiguous groups (FastSwitch), and the prefix cache of idle ones."""

import hashlib
from array import array
from collections import OrderedDict

from sublet.allocator.cache.layout import PAGED, CacheLayout

# A request's blocks come in runs of this many, so that swapping them takes few copies. The unused
# end of a run costs only addresses, and others take it when those run out.
GROUP_BLOCKS = 64
SCOPE_BYTES = 16
FREE, USED, PROMISED = b"\0", b"\1", b"\2"


def scope_of(tenant: str, target: str) -> bytes:
    """Who may share KV: one tenant's calls to one version."""
    fields = repr({"tenant": tenant, "target": target})
    return hashlib.sha256(fields.encode()).digest()[:SCOPE_BYTES]


def chain(parent: bytes, tokens: list[int]) -> bytes:
    """The key of a block's KV. The first block's parent is the scope, and every key starts so."""
    return parent[:SCOPE_BYTES] + hashlib.sha256(parent + array("I", tokens).tobytes()).digest()


class BlockPool:
    """A block is held by requests or copies, or idle with a key, or free."""

    def __init__(
        self,
        block_bytes: int,
        memory_bytes: int,
        swaps: bool = True,
        has_kv: bool = True,
        layout: CacheLayout = PAGED,
    ) -> None:
        """With no KV, blocks only count a request's memory: it runs whole, and leaves nothing."""
        self.has_kv = has_kv
        self.layout = layout
        self.block_bytes = block_bytes
        self.size = max(1, 2 * memory_bytes // block_bytes)  # addresses to spare, for the groups
        self.swaps = swaps
        self.expected_blocks = 0  # that the running requests will hold at their likely lengths
        self.planned_blocks = 0  # that, with a margin: see `Memory.expect`
        self.clear()

    def clear(self) -> None:
        self.released: set[int] = set()  # freed blocks whose memory the runner has yet to give back
        self.spare: set[int] = set()  # and those that keep it, as the pool is planned to need it
        self.unsaved: dict[int, bytes] = {}  # published, and perhaps not in the lower tier
        self.idle: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self.holders: dict[int, int] = {}
        self._states = bytearray()
        self._keys: dict[int, bytes] = {}
        self._blocks: dict[bytes, int] = {}

    @property
    def held_bytes(self) -> int:
        return len(self.holders) * self.block_bytes

    @property
    def idle_bytes(self) -> int:
        return len(self.idle) * self.block_bytes

    @property
    def planned_bytes(self) -> int:
        return self.planned_blocks * self.block_bytes

    def find(self, key: bytes) -> int | None:
        return self._blocks.get(key)

    def hold(self, blocks: list[int]) -> None:
        for block in blocks:
            self.idle.pop(block, None)
            self.holders[block] = self.holders.get(block, 0) + 1

    def take(self, after: int | None) -> int:
        """Hold an empty block: the one that follows `after`, or else the first of a new group."""
        states = self._states
        if after is not None and states[after + 1 : after + 2] in (FREE, PROMISED):
            block = after + 1
        else:
            block = self._new_group()
        states[block : block + 1] = USED
        self.released.discard(block)
        self.spare.discard(block)
        self.holders[block] = 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Offer a full, computed block to later requests."""
        if key not in self._blocks:
            self._blocks[key], self._keys[block], self.unsaved[block] = block, key, key

    def drop(self, blocks: list[int]) -> None:
        # Tail first, so that a prefix outlives its continuations.
        for block in reversed(blocks):
            self.holders[block] -= 1
            if not self.holders[block]:
                del self.holders[block]
                self.idle[block] = None
                self._withdraw_promise(block + 1)
                if block not in self._keys:
                    self._release(block)

    def withdraw(self, blocks: list[int]) -> None:
        """These are about to be dropped, and are not worth caching unless another holds them."""
        for block in blocks:
            if self.holders[block] == 1:
                self._unpublish(block)

    def trim_one(self) -> None:
        self._release(next(iter(self.idle)))

    def forget(self, scope: bytes) -> None:
        """Take a scope out of the cache. Blocks that a copy still holds go when it ends."""
        for block in [block for block, key in self._keys.items() if key.startswith(scope)]:
            self._unpublish(block)
            if block in self.idle:
                self._release(block)

    def shrink(self, spare_blocks: int) -> None:
        """Keep the memory of only this many free blocks: the lowest, which are taken first."""
        if len(self.spare) > spare_blocks:
            given = sorted(self.spare)[spare_blocks:]
            self.spare.difference_update(given)
            self.released.update(given)

    def collect_released(self) -> list[int]:
        blocks, self.released = sorted(self.released), set()
        return blocks

    def check(self) -> None:
        """Every block in use is either held or idle."""
        used = [block for block, state in enumerate(self._states) if state == USED[0]]
        if sorted([*self.holders, *self.idle]) != used or (self.released | self.spare) & {*used}:
            raise AssertionError("KV blocks are not conserved")

    def _new_group(self) -> int:
        states, length = self._states, GROUP_BLOCKS
        if FREE * length not in states:
            states.extend(FREE * min(length, self.size - len(states)))
        while length and (first := states.find(FREE * length)) < 0:
            length //= 2
        if not length:
            return states.rindex(PROMISED)
        states[first : first + length] = PROMISED * length
        return first

    def _withdraw_promise(self, block: int) -> None:
        while self._states[block : block + 1] == PROMISED:
            self._states[block : block + 1] = FREE
            block += 1

    def _unpublish(self, block: int) -> None:
        self.unsaved.pop(block, None)
        if key := self._keys.pop(block, None):
            del self._blocks[key]

    def _release(self, block: int) -> None:
        del self.idle[block]
        self._unpublish(block)
        self._states[block : block + 1] = FREE
        self.spare.add(block)
