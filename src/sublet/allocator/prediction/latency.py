"""How long a step will take: a sum of costs, fitted to a profile and corrected by every step."""

import math
from collections.abc import Iterable
from operator import mul
from typing import NamedTuple, Self

# Until a model is profiled, it is assumed to run on a modest machine.
GUESSED_FLOPS_PER_S, GUESSED_BYTES_PER_S = 2e11, 2.5e10
GUESSED_OVERHEAD_S = 3e-4
LEARNING_RATE = 0.1
FIT_ROUNDS = 600

# A step's length, in multiples of a pass's fixed cost. Shorter ones spend too much of their time on
# reading the weights, and longer ones gain nothing.
SHORT_STEP_PASSES, USUAL_STEP_PASSES = 3, 8
# The default SLO's time between tokens, less a margin. A slow model's steps may be longer.
LONG_STEP_S = 0.22
# With no stream to keep on time, a slow model's steps grow until its weights hardly count.
LONE_STEP_PASSES, LONE_STEP_S = 16, 1.0
# A pass takes rows until they cost this many times what its weights do. The range bounds its
# activations, and lets a slow device take a short prompt whole.
FULL_PASSES, ROWS_RANGE = 32, (512, 2048)
# Steps run over their predicted time, so they are planned this much shorter.
SAFETY = 0.85


class Costs(NamedTuple):
    """Seconds for one of each thing. Also a step's counts of those things, in the same order."""

    passes: float
    experts: float  # the share of all experts that has rows
    rows: float
    draws: float  # rows of logits
    pairs: float  # of a query and a key
    context: float  # tokens of KV that are read
    variant_bytes: float
    variant_multiplies: float


class Shape(NamedTuple):
    """What a first guess needs to know of a model."""

    size_bytes: int
    multiplies: int  # for one row, without the head
    head_multiplies: int
    attention_multiplies: int  # for one pair, in all layers
    kv_bytes: int  # for one token
    expert_share: float = 0.0  # of the experts that one row uses


class RequestWork(NamedTuple):
    """One request's part of a step."""

    start: int
    rows: int
    draws: int = 1
    variant_multiplies: int = 0


class Latency:
    def __init__(self, costs: Costs, expert_share: float = 0.0) -> None:
        self.expert_share = expert_share
        self.is_profiled = False
        self.adopt(costs)

    @classmethod
    def guess(cls, shape: Shape, speed: float = 1.0) -> Self:
        multiply_s, byte_s = 2 / GUESSED_FLOPS_PER_S / speed, 1 / GUESSED_BYTES_PER_S / speed
        read_s = shape.size_bytes * byte_s
        costs = Costs(
            passes=GUESSED_OVERHEAD_S + read_s * (0.2 if shape.expert_share else 1),
            experts=0.8 * read_s if shape.expert_share else 0,
            rows=shape.multiplies * multiply_s,
            draws=shape.head_multiplies * multiply_s,
            pairs=shape.attention_multiplies * multiply_s,
            context=shape.kv_bytes * byte_s,
            variant_bytes=byte_s,
            variant_multiplies=multiply_s,
        )
        return cls(costs, shape.expert_share)

    def adopt(self, costs: Costs) -> None:
        self.costs = costs
        self.pass_s = costs.passes + costs.experts  # of a batch large enough to use every expert
        self.short_step_s = min(SHORT_STEP_PASSES * self.pass_s, max(LONG_STEP_S, 2 * self.pass_s))
        self.long_step_s = max(LONG_STEP_S, self.short_step_s)
        self.lone_step_s = max(self.long_step_s, min(LONE_STEP_PASSES * self.pass_s, LONE_STEP_S))
        self.usual_step_s = min(USUAL_STEP_PASSES * self.pass_s, self.long_step_s)
        rows = int(FULL_PASSES * self.pass_s / costs.rows)
        self.most_rows = min(max(rows, ROWS_RANGE[0]), ROWS_RANGE[1])

    def part_s(self, start: int, rows: int, extra_row_s: float) -> float:
        """What a request adds to a step. Its variant, or scoring, makes each row dearer."""
        costs = self.costs
        row_s = costs.rows + extra_row_s
        attention_s = rows * (start + rows / 2) * costs.pairs + (start + rows) * costs.context
        return rows * row_s + attention_s + costs.draws

    def rows_within(self, seconds: float, start: int, extra_row_s: float) -> int:
        """The inverse of `part_s`."""
        costs = self.costs
        linear = costs.rows + extra_row_s + start * costs.pairs + costs.context
        room_s = max(0.0, seconds - costs.draws - start * costs.context)
        return int(2 * room_s / (linear + math.sqrt(linear**2 + 2 * costs.pairs * room_s)))

    def counts(self, parts: Iterable[RequestWork], variant_bytes: int = 0) -> Costs:
        rows = draws = pairs = context = multiplies = 0.0
        for part in parts:
            rows, draws = rows + part.rows, draws + part.draws
            pairs += part.rows * (part.start + part.rows / 2)
            context += part.start + part.rows
            multiplies += part.rows * part.variant_multiplies
        experts = 1 - (1 - self.expert_share) ** rows
        return Costs(1, experts, rows, draws, pairs, context, variant_bytes, multiplies)

    def predict_s(self, counts: Costs) -> float:
        return math.fsum(map(mul, self.costs, counts))

    def learn(self, counts: Costs, seconds: float) -> float:
        """Scale each cost by its share of the prediction, so that none can turn negative.

        Gives that prediction.
        """
        predicted_s = self.predict_s(counts)
        shares = [part_s / predicted_s for part_s in map(mul, self.costs, counts)]
        # Bounded, so that a step that lost its cores for a while teaches little.
        error = math.log(min(max(seconds / predicted_s, 0.5), 2.0))
        stride = LEARNING_RATE * error / sum(map(mul, shares, shares))
        self.adopt(Costs._make(map(mul, self.costs, [math.exp(stride * one) for one in shares])))
        return predicted_s

    def fit(self, samples: list[tuple[Costs, float]]) -> None:
        """Take in a profile of the bare model. A variant's weights are then as fast as its own."""
        before, before_pass_s = self.costs, self.pass_s
        for counts, seconds in samples * FIT_ROUNDS:
            self.learn(counts, seconds)
        byte_s = before.variant_bytes * self.pass_s / before_pass_s
        multiply_s = before.variant_multiplies * self.costs.rows / before.rows
        self.adopt(self.costs._replace(variant_bytes=byte_s, variant_multiplies=multiply_s))
        self.is_profiled = True
