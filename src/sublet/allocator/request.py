"""A request as the scheduler sees it: tokens, and a count of those computed. It has no phase."""

import math
from dataclasses import dataclass, field

from sublet.allocator.cache.blocks import BLOCK_TOKENS, blocks_for, chain
from sublet.allocator.cache.swap import Transfer
from sublet.allocator.prediction.lengths import FIRST_GUESS, Estimate
from sublet.allocator.prediction.workflows import WorkflowState
from sublet.allocator.residency.instances import Instance
from sublet.protocol.slo import Slo, Tier, Workflow


@dataclass(eq=False, slots=True)
class Request:
    id: str
    instance: Instance
    tokens: list[int]
    prompt_tokens: int
    max_tokens: int
    arrival_s: float
    tier: Tier = "default"
    slo: Slo = field(default_factory=Slo)
    workflow: Workflow | None = None
    known_length: int | None = None  # of the answer, when nothing can end it early
    # Prompt positions from here on still need their logits, so the prefix cache cannot serve them.
    unscored_from: int | None = None

    # Its work and its memory
    computed: int = 0
    reached: int = 0  # the most that was ever computed: a preemption does not lower it
    cached_tokens: int = 0  # found in the prefix cache before any work
    blocks: list[int] = field(default_factory=list)  # none while it waits
    planned_blocks: int = 0  # its part of its pool's planned size
    restoring: Transfer | None = None
    is_masking: bool = False  # its grammar has yet to say which tokens may come next
    ready_s: float = 0.0  # when its weights and its KV are expected to be there
    is_in_pass: bool = False
    served_s: float = 0.0
    _keys: list[bytes] = field(default_factory=list)

    # What it was promised: see slo_tracker.py
    first_token_s: float = math.inf
    tbt_s: float = math.inf
    deadline_s: float = math.inf
    stage_deadline_s: float = math.inf
    progress: WorkflowState | None = None
    stake_tokens: float = 0.0  # of its workflow's other calls, which count only if this is in time
    is_on_time: bool = True
    is_aged: bool = False
    is_admitted: bool = True  # see admission.py

    # Its outlook, as of its last step
    length: Estimate = FIRST_GUESS
    first_bound: int = 0
    is_decoding: bool = False  # it has an answer under way, and one token to compute
    next_s: float = 0.0  # device time up to its next token
    rest_s: float = 0.0  # and up to its end
    token_s: float = 0.0  # for each later token
    due_s: float = 0.0  # when that token should be out
    futile_s: float = 0.0  # from when it would earn nothing
    gain_tokens: float = 0.0
    density: float = 0.0  # goodput for each second of the device

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def expected_blocks(self) -> int:
        return blocks_for(self.prompt_tokens + max(self.output_tokens, self.length.median))

    @property
    def is_ready(self) -> bool:
        return not (self.restoring or self.is_masking) and self.instance.is_loaded

    @property
    def extra_row_s(self) -> float:
        costs = self.instance.latency.costs
        scoring_s = 0 if self.unscored_from is None else costs.draws
        return costs.variant_multiplies * self.instance.variant_multiplies + scoring_s

    def part_s(self, start: int, rows: int) -> float:
        return self.instance.latency.part_s(start, rows, self.extra_row_s)

    def keys(self, tokens: int) -> list[bytes]:
        """The cache keys of the full blocks among the first `tokens`."""
        keys, count = self._keys, tokens // BLOCK_TOKENS if self.instance.runner.kv.has_kv else 0
        for start in range(len(keys) * BLOCK_TOKENS, count * BLOCK_TOKENS, BLOCK_TOKENS):
            parent = keys[-1] if keys else self.instance.scope
            keys.append(chain(parent, self.tokens[start : start + BLOCK_TOKENS]))
        return keys[:count]

    def reusable_keys(self) -> list[bytes]:
        # The last token is always computed, because the next is drawn from its logits.
        last = len(self.tokens) - 1
        return self.keys(last if self.unscored_from is None else self.unscored_from)
