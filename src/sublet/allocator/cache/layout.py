"""Which blocks a sequence needs, for a model whose layers have paged, windowed or recurrent caches.

All blocks of a model have one size. A sequence has a block table for each group of layers that
share blocks, and the tables are interleaved in one list: block `i` of table `t` is at
`i * len(windows) + t`. A recurrent state is some more blocks, which hold it at one position.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from sublet import limits

BLOCK_TOKENS = 16
ABSENT = -1  # in a block table, behind a window or too far ahead of it
# A step's rows need blocks beside the window's, so a request's steps are kept short against it.
WINDOW_STEPS, LEAST_STEP_ROWS = 4, 256
RECURRENT_STEP_ROWS = 512
SNAPSHOT_SHARE = 4  # snapshots of a state take a block for this many of a table's


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def first_block(window: int, position: int) -> int:
    """The oldest block that the token at this position attends to."""
    return max(0, position - window + 1) // BLOCK_TOKENS if window else 0


@dataclass(frozen=True)
class CacheLayout:
    windows: tuple[int, ...] = (0,)  # of each block table; 0 if it is paged
    state_blocks: int = 0
    # With LongRoPE, a sequence of more tokens is long, and shares no KV with a short one.
    short_tokens: int = limits.MAX_POSITIONS

    @cached_property
    def anchor(self) -> int:
        """The table that the prefix cache keeps whole, to show where prompts branch."""
        return self.windows.index(0) if 0 in self.windows else 0

    @cached_property
    def most_rows(self) -> int:
        """That one sequence may compute in a step."""
        rows = [max(LEAST_STEP_ROWS, window // WINDOW_STEPS) for window in self.windows if window]
        return min([*rows, RECURRENT_STEP_ROWS if self.state_blocks else limits.MAX_POSITIONS])

    @cached_property
    def snapshot_tokens(self) -> int:
        return SNAPSHOT_SHARE * self.state_blocks * BLOCK_TOKENS

    def blocks_for(self, tokens: int) -> int:
        """The length of a sequence's interleaved tables."""
        return len(self.windows) * blocks_for(tokens)

    def peak_blocks(self, tokens: int) -> int:
        """The most that a sequence holds at once on its way to this length."""
        whole, blocks = blocks_for(tokens), 0
        for window in self.windows:
            blocks += min(whole, blocks_for(window) + self._step_blocks) if window else whole
        if self.state_blocks:
            # The states before and after a step, at the last full block, at a branch and at the
            # prompt's end, and the snapshots within the step.
            states = 5 + -(-min(whole, self._step_blocks) * BLOCK_TOKENS // self.snapshot_tokens)
            blocks += min(states, whole + 2) * self.state_blocks
        return blocks

    def room_tokens(self, blocks: int) -> int:
        """The longest sequence that this many blocks can serve."""
        lengths = range(BLOCK_TOKENS, limits.MAX_POSITIONS + 1, BLOCK_TOKENS)
        return bisect_right(lengths, blocks, key=self.peak_blocks) * BLOCK_TOKENS

    def needed(self, count: int) -> Iterator[tuple[int, int]]:
        """What a sequence resumes from after `count` full blocks, the likeliest to lack first.

        Each is a block's index and its table. A state's blocks count as further tables.
        """
        tables = len(self.windows)
        if count:
            yield from ((count - 1, tables + block) for block in range(self.state_blocks))
        for table in sorted(range(tables), key=lambda table: not self.windows[table]):
            first = first_block(self.windows[table], count * BLOCK_TOKENS)
            yield from ((index, table) for index in reversed(range(first, count)))

    @cached_property
    def _step_blocks(self) -> int:
        return blocks_for(self.most_rows) + 1


PAGED = CacheLayout()
