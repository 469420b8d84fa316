"""The blocks that one running request holds, of every kind of cache.

A step writes only past what is committed: KV at later positions, and states in other blocks than
the one that it starts from. So a step may be dropped or run again, and only `commit` moves on.

A step that verifies a draft writes a state after each of its tokens, as it may end at any of them.

A paged table can be resumed at any block. A window or a state can only where the prefix cache has
kept it: near the prompt's end, where the prompt left an earlier one, and where the request stopped.
A state also has snapshots in between.
"""

from collections.abc import Callable
from functools import cached_property

from sublet.allocator.cache.blocks import BlockPool
from sublet.allocator.cache.layout import ABSENT, BLOCK_TOKENS, PAGED, blocks_for, first_block
from sublet.allocator.request import Request

# The next prompt often differs from this one only in its last message.
TAIL_TOKENS = 128

Take = Callable[[int | None], int]  # gives an empty block, after this one if it can


def table_key(key: bytes, table: int) -> bytes:
    return key + table.to_bytes(4) if table else key


class Prefix:
    """What the prefix cache has of a request, in memory or saved in its lower tier."""

    def __init__(
        self, keys: list[bytes], pool: BlockPool, is_saved: Callable[[bytes], bool]
    ) -> None:
        def lacks(index: int, table: int) -> bool:
            key = table_key(keys[index], table)
            return pool.find(key) is None and not is_saved(key)

        self._keys, self._pool, layout = keys, pool, pool.layout
        shared = next((at for at in range(len(keys)) if lacks(at, layout.anchor)), len(keys))
        count = len(keys) if layout.windows[layout.anchor] else shared
        while layout != PAGED and (gap := next((p for p in layout.needed(count) if lacks(*p)), ())):
            count = gap[0]
        self.tokens = count * BLOCK_TOKENS
        # What an earlier request began with too, whether or not it can be resumed from there.
        self.shared_tokens = shared * BLOCK_TOKENS

    @cached_property
    def places(self) -> dict[tuple[int, int], int | None]:
        """By a block's index and table: where it is in memory, or None if in the lower tier."""
        needed = self._pool.layout.needed(self.tokens // BLOCK_TOKENS)
        return {(at, t): self._pool.find(table_key(self._keys[at], t)) for at, t in needed}

    @property
    def in_memory(self) -> list[int]:
        return [block for block in self.places.values() if block is not None]


class SequenceCache:
    def __init__(self, request: Request, prefix: Prefix) -> None:
        self._request = request
        self._pool = request.instance.runner.kv
        self._layout = self._pool.layout
        self._tables = len(self._layout.windows)
        self._committed = self._covered = prefix.tokens  # the second has blocks in every table
        prompt_end = _whole_blocks(request.prompt_tokens - 1)
        self._resume_points = {prefix.tokens, prefix.shared_tokens, prompt_end}
        self._tail = max(0, prompt_end - TAIL_TOKENS), request.prompt_tokens

    @property
    def held(self) -> list[int]:
        """The oldest positions first."""
        blocks = [block for block in self._request.blocks if block != ABSENT]
        return blocks + [
            b for state in (*self._request.states.values(), self._request.next_state) for b in state
        ]

    def lack_blocks(self, drafted: int = 0) -> int:
        """That it must take before its next step."""
        end = self._step_end() + drafted
        states = len(self._new_states(end, drafted))
        states += bool(self._layout.state_blocks and not self._request.next_state)
        if end <= self._covered and not states:
            return 0
        return len(self._empty_places(end)) + states * self._layout.state_blocks

    def adopt(self, prefix: Prefix, take: Take) -> dict[int, bytes]:
        """Begin from the prefix. Gives the key of each block that must be restored."""
        blocks, keys, swapped = self._request.blocks, self._request.keys(prefix.tokens), {}
        blocks += [ABSENT] * self._layout.blocks_for(prefix.tokens)
        last = None
        for (index, table), block in sorted(prefix.places.items(), key=lambda one: one[0][::-1]):
            if block is None:
                block = take(last)
                swapped[block] = table_key(keys[index], table)
            if table < self._tables:
                blocks[index * self._tables + table] = block
            else:
                self._request.states.setdefault(prefix.tokens, []).append(block)
            last = block
        return swapped

    def fill(self, take: Take, drafted: int = 0) -> None:
        """Take `lack_blocks`."""
        blocks, end = self._request.blocks, self._step_end() + drafted
        places, tokens = self._empty_places(end), max(self._request.total_tokens, end)
        blocks += [ABSENT] * (self._layout.blocks_for(tokens) - len(blocks))
        for at in places:
            before = blocks[at - self._tables] if at >= self._tables else ABSENT
            blocks[at] = take(None if before == ABSENT else before)
        for position in self._new_states(end, drafted):
            self._request.states[position] = self._take_state(take)
        self._request.next_state = self._request.next_state or self._take_state(take)
        self._covered = max(self._covered, blocks_for(end) * BLOCK_TOKENS)

    def commit(self) -> tuple[list[int], list[int]]:
        """Move on to what the request has computed.

        Gives the blocks that it has no more use for: those worth caching, and the others.
        """
        start, end = self._committed, self._request.computed
        self._committed = end
        kept, spent = list[int](), list[int]()
        if end // BLOCK_TOKENS > start // BLOCK_TOKENS:
            self._publish(start, end)
            self._slide(_whole_blocks(start), _whole_blocks(end), kept, spent)
        if self._request.next_state:
            self._advance_state(start, end, kept, spent)
        return kept, spent

    def _publish(self, start: int, end: int) -> None:
        first, blocks = start // BLOCK_TOKENS, self._request.blocks
        for index, key in enumerate(self._request.keys(end)[first:], first):
            for table in range(self._tables):
                self._pool.publish(blocks[index * self._tables + table], table_key(key, table))

    def _slide(self, start: int, end: int, kept: list[int], spent: list[int]) -> None:
        blocks = self._request.blocks
        for table, window in enumerate(self._layout.windows):
            for index in range(first_block(window, start), first_block(window, end)):
                at = index * self._tables + table
                is_kept = table == self._layout.anchor or self._is_resumed_from(index, window)
                (kept if is_kept else spent).append(blocks[at])
                blocks[at] = ABSENT

    def _is_resumed_from(self, index: int, window: int) -> bool:
        stretches = [self._tail, *((at, at) for at in self._resume_points)]
        return any(first_block(window, lo) <= index < hi // BLOCK_TOKENS for lo, hi in stretches)

    def _advance_state(self, start: int, end: int, kept: list[int], spent: list[int]) -> None:
        states = self._request.states
        if end not in states:
            states[end], self._request.next_state = self._request.next_state, []
        whole = [at for at in states if at <= end and at % BLOCK_TOKENS == 0]
        for position in (at for at in whole if at > start):
            key = self._request.keys(position)[-1]
            for table, block in enumerate(states[position], self._tables):
                self._pool.publish(block, table_key(key, table))
        # The last at a full block stays, as the request may stop before the next.
        for position in [at for at in states if at < end and at != max(whole, default=None)]:
            state = states.pop(position)
            if position not in whole and not self._request.next_state:  # nobody else has seen it
                self._request.next_state = state
            else:
                (kept if self._has_snapshot(position) else spent).extend(state)

    def _step_end(self) -> int:
        return min(self._request.total_tokens, self._committed + self._layout.most_rows)

    def _empty_places(self, end: int) -> list[int]:
        """A paged table takes blocks for all known tokens, and a window for one step."""
        tables, known = self._tables, blocks_for(max(self._request.total_tokens, end))
        paged = range(len(self._request.blocks) // tables, known)
        windowed = range(self._covered // BLOCK_TOKENS, blocks_for(end))
        return [
            index * tables + table
            for table, window in enumerate(self._layout.windows)
            for index in (windowed if window else paged)
        ]

    def _new_states(self, end: int, drafted: int) -> list[int]:
        if not self._layout.state_blocks:
            return []
        ends = range(self._covered + BLOCK_TOKENS, end + BLOCK_TOKENS, BLOCK_TOKENS)
        positions = {*filter(self._has_snapshot, ends), *range(end - drafted, end)}
        return sorted(positions - self._request.states.keys())

    def _has_snapshot(self, position: int) -> bool:
        return position in self._resume_points or position % self._layout.snapshot_tokens == 0

    def _take_state(self, take: Take) -> list[int]:
        state: list[int] = []
        for _ in range(self._layout.state_blocks):
            state.append(take(state[-1] if state else None))
        return state


def _whole_blocks(tokens: int) -> int:
    return tokens - tokens % BLOCK_TOKENS
