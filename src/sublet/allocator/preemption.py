"""Who must give up their memory so that another request can run."""

from bisect import bisect_left

from sublet.allocator.cache.manager import KVCacheManager
from sublet.allocator.fairness import FairShares
from sublet.allocator.request import Request
from sublet.protocol.slo import RANKS

# Within a tier, a request runs at least this long between preemptions, so that it makes progress.
LEAST_TURN_S = 0.5


def for_growth(request: Request, kv: KVCacheManager) -> list[Request]:
    """Lower tiers, then newer requests. So the oldest always ends, as each fits when alone."""
    running, rank = list(kv.running), RANKS[request.tier]
    newer = set(running[running.index(request) + 1 :])
    victims = [
        r for r in running if RANKS[r.tier] > rank or (r.tier == request.tier and r in newer)
    ]
    return _enough(victims, request, kv)


def for_trial(request: Request, kv: KVCacheManager) -> list[Request]:
    """Anybody. If others ran while it waited, it would be blamed for their crashes."""
    others = [other for other in kv.running if other is not request]
    return _enough(others, request, kv) or others  # alone, it needs no reserve


def for_start(
    request: Request, kv: KVCacheManager, shares: FairShares, now_s: float
) -> list[Request]:
    """Lower tiers, the deferred that nobody is reading, and tenants far ahead of their share."""
    tenant = request.instance.tenant

    def yields(victim: Request) -> bool:
        if victim.tier != request.tier:
            return RANKS[victim.tier] > RANKS[request.tier]
        if request.is_admitted and not (victim.is_admitted or victim.is_streaming):
            return victim.is_ready
        turn_s = max(LEAST_TURN_S, 2 * kv.resume_s(victim))
        if not victim.is_decoding or now_s - victim.ready_s < turn_s:
            return False
        return shares.is_behind(tenant, victim.instance.tenant)

    return _enough([r for r in kv.running if yields(r)], request, kv)


def _enough(candidates: list[Request], request: Request, kv: KVCacheManager) -> list[Request]:
    """The fewest that free what lacks, the least important first. None, if all would not do."""
    if not candidates or kv.frees_bytes(candidates, request) < kv.lack_bytes:
        return []
    candidates.reverse()  # the newest first
    candidates.sort(key=lambda r: (r.is_in_pass, -RANKS[r.tier]))
    counts = range(1, len(candidates) + 1)
    first = bisect_left(
        counts, kv.lack_bytes, key=lambda n: kv.frees_bytes(candidates[:n], request)
    )
    return candidates[: first + 1]
