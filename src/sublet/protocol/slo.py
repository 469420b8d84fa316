"""What a request is promised."""

from typing import Literal

import msgspec

Tier = Literal["priority", "default", "flex"]
TIERS: tuple[Tier, ...] = ("priority", "default", "flex")
RANKS = {tier: rank for rank, tier in enumerate(TIERS)}


class Slo(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """With a deadline, the whole answer is due by then. Otherwise each token has its time."""

    ttft_ms: float | None = None
    tbt_ms: float | None = None
    deadline_ms: float | None = None
    strict: bool = False  # refuse the request rather than start it late


class Workflow(msgspec.Struct, frozen=True):
    """Calls of one tenant that share a deadline, counted from the first one's arrival."""

    id: str
    deadline_ms: float
