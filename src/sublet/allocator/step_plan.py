"""One step's batch, filled within a budget of time."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from sublet.allocator.prediction.latency import Costs, RequestWork
from sublet.allocator.request import Request
from sublet.allocator.residency.memory import Item
from sublet.protocol.slo import Tier

# Bounds the logits of a pass that scores a prompt, however fast the device.
MAX_SCORED_ROWS = 512
# Reading variants may take this many times as long as reading the backbone (DeltaZip's cap). Past
# that, only requests for those already in the batch join. The others are then due first.
VARIANT_PASSES = 8
# A smaller piece of a prompt is not worth reading its KV for.
LEAST_ROWS = 8


@dataclass(eq=False)
class StepPlan:
    tier: Tier = "default"  # of the requests that it was made for; lower ones may join it
    runner: Item | None = None
    work: dict[Request, int] = field(default_factory=dict)  # the tokens to compute
    drafts: dict[Request, list[int]] = field(default_factory=dict)  # to verify after those
    seconds: float = 0.0  # predicted
    budget_s: float = math.inf
    patience_s: float = 0.0  # of the answers under way, for a slow model's longer steps
    rows: int = 0
    is_full: bool = False
    charges_s: defaultdict[tuple[Tier, str], float] = field(
        default_factory=lambda: defaultdict(float)
    )
    _variants: set[Item] = field(default_factory=set)
    _variants_s: float = 0.0

    def rows_for(self, request: Request) -> int:
        """How many of its pending tokens would fit. The first request always gets some."""
        instance, latency = request.instance, request.instance.latency
        if self.runner not in (None, instance.runner):
            return 0
        variant_s = self._variant_s(request)
        if (
            variant_s
            and self._variants
            and self._variants_s + variant_s > VARIANT_PASSES * latency.pass_s
        ):
            return 0
        patience_s = 0.0 if self.tier == "flex" else self.patience_s  # it may hold up nobody
        most_s = max(latency.long_step_s, min(latency.lone_step_s, patience_s))
        budget_s = min(max(self.budget_s, latency.short_step_s), most_s)
        room_s = budget_s - (self.seconds or latency.pass_s) - variant_s
        rows = pending = request.pending
        if request.next_s > room_s:
            rows = latency.rows_within(room_s, request.computed, request.extra_row_s)
        most_rows = latency.most_rows if request.unscored_from is None else MAX_SCORED_ROWS
        rows = min(rows if self.work else max(rows, LEAST_ROWS), pending, most_rows - self.rows)
        rows = min(rows, instance.runner.kv.layout.most_rows)
        if rows < pending and not instance.runner.kv.has_kv:
            rows = 0 if self.work else pending
        self.is_full = rows < pending and not request.is_decoding
        return rows if rows >= min(pending, LEAST_ROWS) else 0

    def add(self, request: Request, rows: int) -> None:
        instance = request.instance
        if self.runner is None:
            self.runner, self.seconds = instance.runner, instance.latency.pass_s
        seconds = request.next_s if request.is_decoding else request.part_s(request.computed, rows)
        if instance.variant and (variant_s := self._variant_s(request)):
            self._variants.add(instance.variant)
            self._variants_s += variant_s
            seconds += variant_s
        self.work[request] = rows
        self.rows += rows
        self.seconds += seconds
        self.charges_s[request.tier, instance.tenant] += seconds

    def less_the_stopped(self) -> "StepPlan":
        rest = StepPlan(self.tier, budget_s=self.budget_s)
        for request, rows in self.work.items():
            if request.blocks:
                rest.add(request, rows)
        return rest

    def counts(self) -> Costs:
        assert self.runner
        parts = (
            RequestWork(
                r.computed,
                rows + (drafted := len(self.drafts.get(r, ()))),
                int(rows == r.pending) + drafted if r.unscored_from is None else rows,
                r.instance.variant_multiplies,
            )
            for r, rows in self.work.items()
        )
        return self.runner.timing.counts(parts, sum(item.size_bytes for item in self._variants))

    def _variant_s(self, request: Request) -> float:
        variant = request.instance.variant
        if variant is None or variant in self._variants:
            return 0.0
        return variant.size_bytes * request.instance.latency.costs.variant_bytes
