"""A request as the scheduler sees it: tokens, and a count of those computed. It has no phase."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from sublet.allocator.cache.blocks import chain
from sublet.allocator.cache.layout import BLOCK_TOKENS, PAGED
from sublet.allocator.cache.swap import Transfer
from sublet.allocator.prediction.lengths import FIRST_GUESS, Estimate, Sample
from sublet.allocator.prediction.workflows import WorkflowState
from sublet.allocator.residency.instances import Instance
from sublet.protocol.slo import Slo, Tier, Workflow


@dataclass(eq=False)
class Prompt:
    """What the choices of one input share."""

    tokens: Sequence[int]
    size_bytes: int = 0  # that the whole input takes while any of them is queued
    requests: int = 0
    keys: list[bytes] = field(default_factory=list)  # of its full blocks, as far as needed


@dataclass(eq=False, slots=True)
class Request:
    id: str
    instance: Instance
    prompt: Prompt
    max_tokens: int
    arrival_s: float
    tier: Tier = "default"
    slo: Slo = field(default_factory=Slo)
    workflow: Workflow | None = None
    output: list[int] = field(default_factory=list)
    known_length: int | None = None  # of the answer, when nothing can end it early
    # Prompt positions from here on still need their logits, so the prefix cache cannot serve them.
    unscored_from: int | None = None
    is_constrained: bool = False  # by a grammar
    can_resume: bool = True  # with the same tokens, once it has begun and been interrupted
    prompt_tokens: int = field(init=False)
    output_tokens: int = field(init=False)
    total_tokens: int = field(init=False)

    # Its work and its memory
    computed: int = 0
    reached: int = 0  # the most that was ever computed: a preemption does not lower it
    cached_tokens: int = 0  # found in the prefix cache before any work
    likely_cached: int = 0  # and that it would find there now, while it waits
    blocks: list[int] = field(default_factory=list)  # none while it waits
    # Its recurrent state's blocks by position, and those for its next step's end: see sequence.py
    states: dict[int, list[int]] = field(default_factory=dict)
    next_state: list[int] = field(default_factory=list)
    is_long: bool = False  # its KV is that of a long sequence: see layout.py
    planned_blocks: int = 0  # its part of its pool's planned size
    restoring: Transfer | None = None
    is_masking: bool = False  # its grammar has yet to say which tokens may come next
    ready_s: float = 0.0  # when its weights and its KV are expected to be there
    is_in_pass: bool = False
    served_s: float = 0.0
    _later_keys: list[bytes] = field(default_factory=list)  # after its prompt's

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
    sample: Sample | None = None  # its own place in the history of lengths
    is_decoding: bool = False  # it has an answer under way, and one token to compute
    next_s: float = 0.0  # device time up to its next token
    rest_s: float = 0.0  # and up to its end
    token_s: float = 0.0  # for each later token
    left_tokens: int = 1  # that its answer is likely to have still
    safe_tokens: int = 1  # and that a deadline keeps time for
    due_s: float = 0.0  # when its next token should be out
    period_s: float = math.inf  # between a stream's tokens
    end_s: float = math.inf  # when an answer with a deadline should end
    futile_s: float = 0.0  # from when it can no longer be on time
    density: float = 0.0  # goodput for each second of the device

    def __post_init__(self) -> None:
        self.prompt_tokens, self.output_tokens = len(self.prompt.tokens), len(self.output)
        self.total_tokens = self.prompt_tokens + self.output_tokens
        self.is_masking = self.is_constrained
        self.is_long = self.short_room_tokens < 0

    @property
    def pending(self) -> int:
        return self.total_tokens - self.computed

    @property
    def short_room_tokens(self) -> int:
        """How many more it could have and still be short."""
        pool = self.instance.runner.pool  # an engine that keeps its own KV has none
        return (pool.layout if pool else PAGED).short_tokens - self.total_tokens

    @property
    def expected_blocks(self) -> int:
        tokens = self.prompt_tokens + max(self.output_tokens, self.length.median)
        return self.instance.runner.kv.layout.peak_blocks(tokens)

    @property
    def is_ready(self) -> bool:
        return not (self.restoring or self.is_masking) and self.instance.is_loaded

    @property
    def is_streaming(self) -> bool:
        """Whether somebody is reading its answer, which must keep moving."""
        return self.output_tokens > 0 and self.tbt_s < math.inf

    @property
    def is_interruptible(self) -> bool:
        return self.can_resume or not self.output_tokens

    @property
    def extra_row_s(self) -> float:
        costs = self.instance.latency.costs
        scoring_s = 0 if self.unscored_from is None else costs.draws
        return costs.variant_multiplies * self.instance.variant_multiplies + scoring_s

    def part_s(self, start: int, rows: int) -> float:
        return self.instance.latency.part_s(start, rows, self.extra_row_s)

    def span(self, start: int, end: int) -> list[int]:
        """Its tokens at these positions, which count through the prompt and on into the output."""
        first, last = start - self.prompt_tokens, end - self.prompt_tokens
        if first >= 0:
            return self.output[first:last]
        return [*self.prompt.tokens[start:end], *self.output[: max(0, last)]]

    def step_states(self, rows: int) -> dict[int, list[int]]:
        """The state that a step starts from, and where it writes the later ones."""
        if not self.next_state:
            return {}
        end = self.computed + rows
        within = {at: state for at, state in self.states.items() if self.computed <= at <= end}
        return {end: self.next_state} | within

    def advance(self, rows: int, tokens: Sequence[int]) -> None:
        """A step computed so many of its known tokens, and gave these new ones.

        Of several, each but the last was computed on the way to the next.
        """
        if not self.reached:
            self.cached_tokens = min(self.computed, self.prompt_tokens)
        self.computed += rows
        if tokens:
            self.computed += len(tokens) - 1
            self.output += tokens
            self.output_tokens += len(tokens)
            self.total_tokens += len(tokens)
            self.is_masking = self.is_constrained
        self.reached = max(self.reached, self.computed)
        if self.unscored_from is not None:
            is_whole = self.computed >= self.prompt_tokens - 1
            self.unscored_from = None if is_whole else max(self.unscored_from, self.computed)

    def become_long(self) -> None:
        """Once it holds no KV."""
        self.is_long, self._later_keys = True, []

    def keys(self, tokens: int) -> list[bytes]:
        """The cache keys of the full blocks among the first `tokens`."""
        count = tokens // BLOCK_TOKENS if self.instance.has_kv else 0
        scope, shared_tokens = self.instance.scope, self.prompt_tokens
        if self.is_long:
            scope = chain(scope, [])
            if self.short_room_tokens + self.output_tokens >= 0:  # other choices may be short
                shared_tokens = 0
        shared, later = self.prompt.keys if shared_tokens else [], self._later_keys
        for start in range(
            (len(shared) + len(later)) * BLOCK_TOKENS, count * BLOCK_TOKENS, BLOCK_TOKENS
        ):
            parent = (later or shared or [scope])[-1]
            end = start + BLOCK_TOKENS
            keys = shared if end <= shared_tokens else later
            keys.append(chain(parent, self.span(start, end)))
        return shared[:count] + later[: max(0, count - len(shared))]

    def reusable_keys(self) -> list[bytes]:
        # The last token is always computed, because the next is drawn from its logits.
        last = self.total_tokens - 1
        return self.keys(last if self.unscored_from is None else self.unscored_from)
