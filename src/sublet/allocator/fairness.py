"""Shares of a device: a guaranteed one for each lower tier, and weighted ones within a tier."""

from collections.abc import Iterable, Iterator

from sublet.protocol.slo import TIERS, Tier

# Of the device's time, what a tier is guaranteed while those above it could use it all.
GUARANTEED_SHARES: dict[Tier, float] = {"default": 0.2, "flex": 0.05}
# Tenants within this much weighted device time of the least served compete as equals.
LEAD_S = 0.1
# The most that a tenant can save up by asking for less than its share.
CREDIT_S = 0.5
# One that has been held this far behind may take memory from those ahead.
STARVED_S = 0.4


class DeviceShares:
    def __init__(self) -> None:
        self.tenants = {tier: FairShares() for tier in TIERS}
        self.owed_s = dict.fromkeys(GUARANTEED_SHARES, 0.0)
        self.device_s: dict[str, float] = {}  # by tenant

    def charge(self, tier: Tier, tenant: str, seconds: float) -> None:
        self.tenants[tier].charge(tenant, seconds)
        self.device_s[tenant] = self.device_s.get(tenant, 0.0) + seconds


class FairShares:
    """The tenants of one tier, by virtual counters of device time."""

    def __init__(self) -> None:
        self.weights: dict[str, float] = {}
        self._counters_s: dict[str, float] = {}
        self._now_s = 0.0  # virtual: the counter of those that take what others leave

    def used_s(self, tenant: str) -> float:
        return max(self._counters_s.get(tenant, 0.0), self._now_s - CREDIT_S)

    def charge(self, tenant: str, seconds: float) -> None:
        self._counters_s[tenant] = self.used_s(tenant) + seconds / self.weights.get(tenant, 1.0)

    def advance(self, tenants: Iterable[str]) -> None:
        """These were the last to be let into a step."""
        self._now_s = max(self._now_s, min(map(self.used_s, tenants)))

    def groups(self, tenants: Iterable[str]) -> Iterator[list[str]]:
        """The least served first."""
        group: list[str] = []
        limit_s = 0.0
        for used_s, tenant in sorted((self.used_s(tenant), tenant) for tenant in tenants):
            if group and used_s > limit_s:
                yield group
                group = []
            if not group:
                limit_s = used_s + LEAD_S
            group.append(tenant)
        if group:
            yield group
