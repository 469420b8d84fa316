"""A call's prices, and the fields of its usage record that come from its worker."""

import time
from typing import Any, cast

import msgspec

from sublet.billing.money import Prices
from sublet.billing.prices import Scope
from sublet.billing.tiers import Tariff
from sublet.platform.services import Services
from sublet.protocol.events import Finish, Start
from sublet.protocol.slo import Tier


def tariff(services: Services, scope: Scope, prices: Prices) -> Tariff:
    """What a call that begins now pays, however long it runs. `prices` hold where no rule does."""
    listed = Tariff(prices, services.multipliers_percent[cast(Tier, scope.tier)])
    return services.ledger.prices.tariff(scope, listed, time.time())


def timings(start: Start, ttft_ms: float) -> dict[str, Any]:
    phases = {name: getattr(start, name) for name in ("cold", "queue_ms", "load_ms", "prefill_ms")}
    return phases | {"ttft_ms": ttft_ms}


def counts(finishes: list[Finish], n: int, tariff: Tariff) -> dict[str, Any]:
    """A prompt counts once. It was cached only as far as all its `n` choices found it there."""
    input_tokens = cached_tokens = 0
    for first in range(0, len(finishes), n):
        choices = finishes[first : first + n]
        input_tokens += max(choice.input_tokens for choice in choices)
        cached_tokens += min((c.cached_tokens for c in choices if c.input_tokens), default=0)
    output_tokens = sum(finish.output_tokens for finish in finishes)
    cut_short = any(finish.reason == "cancelled" for finish in finishes)
    return msgspec.structs.asdict(tariff.prices) | {
        "multiplier_percent": tariff.multiplier_percent,
        "slo_met": None if cut_short else all(finish.slo_met for finish in finishes),
        "input_tokens": input_tokens,
        "cached_tokens": cached_tokens,
        "output_tokens": output_tokens,
        "cost_picousd": tariff.cost(input_tokens, cached_tokens, output_tokens),
    }
