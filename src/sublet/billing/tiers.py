"""What a call costs in each service tier."""

import msgspec

from sublet.billing.money import DEFAULT_PRICES, Prices, parse_multiplier, parse_price
from sublet.protocol.slo import TIERS, Tier
from sublet.settings import Settings


class Tariff(msgspec.Struct, frozen=True):
    """Prices times a tier's multiplier.

    That is exact for prices of up to four decimals. A finer price can leave a call's total with
    part of a picodollar, which is not charged.
    """

    prices: Prices
    multiplier_percent: int

    def cost(self, input_tokens: int, cached_tokens: int, output_tokens: int) -> int:
        """`input_tokens` includes `cached_tokens`."""
        listed = (
            (input_tokens - cached_tokens) * self.prices.input_picousd
            + cached_tokens * self.prices.cached_picousd
            + output_tokens * self.prices.output_picousd
        )
        return listed * self.multiplier_percent // 100

    def worst_cost(self, input_tokens: int, output_tokens: int) -> int:
        """The most that a call can cost, however much of its prompt is cached."""
        return max(self.cost(input_tokens, cached, output_tokens) for cached in (0, input_tokens))

    def output_tokens_for(self, picousd: int) -> int:
        """How many more tokens an amount pays for. They must not be free."""
        return picousd * 100 // (self.prices.output_picousd * self.multiplier_percent)


def whole_model_prices(settings: Settings) -> Prices:
    """For a whole model that names no backbone."""
    texts = {kind: getattr(settings, f"whole_price_{kind}") for kind in DEFAULT_PRICES}
    for kind, text in texts.items():
        if text is not None:  # so that an error names the setting
            parse_price(text, f"SUBLET_WHOLE_PRICE_{kind.upper()}")
    return Prices.parse(**texts)


def multipliers_percent(settings: Settings) -> dict[Tier, int]:
    names = {tier: f"{tier}_multiplier" for tier in TIERS}
    return {
        tier: parse_multiplier(getattr(settings, name), f"SUBLET_{name.upper()}")
        for tier, name in names.items()
    }
