"""Shares of a device: a guaranteed one for each lower tier, and weighted ones within a tier."""

from collections.abc import Iterable, Iterator

from sublet.protocol.slo import TIERS, Tier

# Of the device's time, what a tier is guaranteed while those above it could use it all.
GUARANTEED_SHARES: dict[Tier, float] = {"default": 0.2, "flex": 0.05}
# Tenants within this much weighted device time of the least served compete as equals.
LEAD_S = 0.5
# Two with backlogs may differ by the smaller one more, up to this. Else a turn would go on late
# calls whenever its tenant had no timely one, and break the other's promises.
MOST_LEAD_S = 5.0
# The most that a tenant can save up by asking for less than its share.
CREDIT_S = 1.0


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
        self._backlogs_s: dict[str, float] = {}
        self._now_s = 0.0  # virtual: the counter of those that take what others leave

    def used_s(self, tenant: str) -> float:
        credit_s = CREDIT_S + self._backlogs_s.get(tenant, 0.0)
        return max(self._counters_s.get(tenant, 0.0), self._now_s - credit_s)

    def note_backlogs(self, backlogs_s: dict[str, float]) -> None:
        """Each tenant's deferred work. It earns credit only from now on."""
        self._counters_s |= {tenant: self.used_s(tenant) for tenant in backlogs_s}
        self._backlogs_s = {
            tenant: min(seconds / self.weights.get(tenant, 1.0), MOST_LEAD_S)
            for tenant, seconds in backlogs_s.items()
        }

    def charge(self, tenant: str, seconds: float) -> None:
        self._counters_s[tenant] = self.used_s(tenant) + seconds / self.weights.get(tenant, 1.0)

    def is_behind(self, tenant: str, other: str) -> bool:
        """Whether the other is too far ahead of it to compete as an equal."""
        backlog_s = min(self._backlogs_s.get(one, 0.0) for one in (tenant, other))
        return self.used_s(other) - self.used_s(tenant) > LEAD_S + backlog_s

    def advance(self, tenants: Iterable[str]) -> None:
        """These were the last to be let into a step."""
        self._now_s = max(self._now_s, min(map(self.used_s, tenants)))

    def groups(self, tenants: Iterable[str]) -> Iterator[list[str]]:
        """The least served first."""
        group: list[str] = []
        for tenant in sorted(tenants, key=self.used_s):
            if group and self.is_behind(group[0], tenant):
                yield group
                group = []
            group.append(tenant)
        if group:
            yield group
