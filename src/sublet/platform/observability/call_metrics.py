"""What Prometheus is told of calls.

The backbone is empty for a whole model that has none, and for a call whose model was not found.
Functions are without number, so only some have series of their own.
"""

import time
from collections import OrderedDict

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    Summary,
    disable_created_metrics,
)

from sublet import limits
from sublet.billing.money import USD_DECIMALS
from sublet.platform.calls.records import CallRecord
from sublet.protocol.slo import TIERS

TTFT_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
OTHER = "(other)"  # which is no name
IDLE_S = 3600.0  # after which a function gives up its series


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
        self._errors = Counter(
            "sublet_call_errors", "Calls that ended in an error.", ["code"], registry=registry
        )
        self.unrecorded = Counter(
            "sublet_calls_unrecorded", "Calls that were counted and not stored.", registry=registry
        )
        self._functions = FunctionMetrics(registry)
        for tier in TIERS:  # so that a rate sees the first miss
            self._slos.labels(tier, "met")
            self._slos.labels(tier, "missed")

    def started(self, backbone: str, cold: bool, ttft_s: float) -> None:
        self._ttft.labels(backbone, "cold" if cold else "warm").observe(ttft_s)

    def ended(self, record: CallRecord) -> None:
        backbone, usage = record.backbone or "", record.usage
        self._calls.labels(backbone, record.outcome).inc()
        if record.error_code:
            self._errors.labels(record.error_code).inc()
        if usage:
            self._tokens.labels(backbone, "input").inc(usage.input_tokens)
            self._tokens.labels(backbone, "cached").inc(usage.cached_tokens)
            self._tokens.labels(backbone, "output").inc(usage.output_tokens)
        if usage and usage.slo_met is not None:
            self._slos.labels(usage.tier, "met" if usage.slo_met else "missed").inc()
        if record.tenant:
            self._functions.ended(record)


class FunctionMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            names = ["tenant", "function", *labels]
            return Counter(f"sublet_function_{name}", meaning, names, registry=registry)

        self._calls = counter("calls", "Calls that ended.", "outcome")
        self._tokens = counter("tokens", "Tokens that were charged.", "kind")
        self._cost = counter("cost_usd", "Charges, before refunds.")
        self._misses = counter("slos_missed", "Calls that ran to their end and missed their SLO.")
        self._ttft = Summary(
            "sublet_function_time_to_first_token_seconds",
            "From a call's body being read to its first output.",
            ["tenant", "function"],
            registry=registry,
        )
        self._used_s: OrderedDict[tuple[str, str], float] = OrderedDict()  # least recent first
        self._counts: dict[str, int] = {}  # of those, by tenant

    def ended(self, record: CallRecord) -> None:
        is_found = record.backbone is not None  # or misspelt names would take the places
        labels = self._labels(record.tenant, record.model or "" if is_found else "")
        self._calls.labels(*labels, record.outcome).inc()
        if record.ttft_ms is not None:
            self._ttft.labels(*labels).observe(record.ttft_ms / 1000)
        if usage := record.usage:
            self._tokens.labels(*labels, "input").inc(usage.input_tokens)
            self._tokens.labels(*labels, "output").inc(usage.output_tokens)
            self._cost.labels(*labels).inc(usage.cost_picousd / 10**USD_DECIMALS)
            self._misses.labels(*labels).inc(usage.slo_met is False)

    def _labels(self, tenant: str, function: str) -> tuple[str, str]:
        labels, now_s = (tenant, function), time.monotonic()
        if labels not in self._used_s:
            self._forget(now_s - IDLE_S)
            if self._counts.get(tenant, 0) >= limits.MAX_TENANT_METERED_FUNCTIONS:
                labels = tenant, OTHER
        if labels not in self._used_s:
            if len(self._used_s) >= limits.MAX_METERED_FUNCTIONS:
                return OTHER, OTHER
            self._counts[tenant] = self._counts.get(tenant, 0) + 1
        self._used_s[labels] = now_s
        self._used_s.move_to_end(labels)
        return labels

    def _forget(self, before_s: float) -> None:
        while self._used_s and next(iter(self._used_s.values())) < before_s:
            (tenant, function), _ = self._used_s.popitem(last=False)
            self._counts[tenant] -= 1
            for metric in (self._calls, self._tokens, self._cost, self._misses, self._ttft):
                metric.remove_by_labels({"tenant": tenant, "function": function})
