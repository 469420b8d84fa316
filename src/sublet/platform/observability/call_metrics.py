"""What Prometheus is told of calls. Labels name backbones, as functions are without number.

A whole model that has no backbone has the empty label.
"""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from sublet.billing.usage import Usage
from sublet.protocol.slo import TIERS

TTFT_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class CallMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        disable_created_metrics()  # type: ignore[no-untyped-call]  # they would double the series
        ProcessCollector(registry=registry)
        self._calls = Counter(
            "sublet_calls",
            "Calls that ended: completed, cancelled, refused or failed.",
            ["backbone", "outcome"],
            registry=registry,
        )
        self._tokens = Counter(
            "sublet_tokens",
            "Tokens that were charged. The input ones include the cached ones.",
            ["backbone", "kind"],
            registry=registry,
        )
        self._ttft = Histogram(
            "sublet_time_to_first_token_seconds",
            "From a call's body being read to its first output.",
            ["backbone", "start"],
            registry=registry,
            buckets=TTFT_BUCKETS_S,
        )
        self._slos = Counter(
            "sublet_slos",
            "Calls that ran to their end, by whether their SLO was met or missed.",
            ["tier", "outcome"],
            registry=registry,
        )
        for tier in TIERS:  # so that a rate sees the first miss
            self._slos.labels(tier, "met")
            self._slos.labels(tier, "missed")

    def started(self, backbone: str, cold: bool, ttft_s: float) -> None:
        self._ttft.labels(backbone, "cold" if cold else "warm").observe(ttft_s)

    def ended(self, backbone: str, outcome: str, usage: Usage | None) -> None:
        self._calls.labels(backbone, outcome).inc()
        if usage:
            self._tokens.labels(backbone, "input").inc(usage.input_tokens)
            self._tokens.labels(backbone, "cached").inc(usage.cached_tokens)
            self._tokens.labels(backbone, "output").inc(usage.output_tokens)
        if usage and usage.slo_met is not None:
            self._slos.labels(usage.tier, "met" if usage.slo_met else "missed").inc()
