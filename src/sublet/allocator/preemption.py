"""Who must give up their memory so that another request can run."""

import math
from bisect import bisect_left

from sublet.allocator.cache.manager import KVCacheManager
from sublet.allocator.fairness import STARVED_S, FairShares
from sublet.allocator.request import Request
from sublet.protocol.slo import RANKS

# Within a tier, a request runs at least this long between preemptions, so that it makes progress.
LEAST_TURN_S = 0.5
ADVANTAGE = 1.1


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
    request: Request, is_promised: bool, kv: KVCacheManager, shares: FairShares, now_s: float
) -> list[Request]:
    """Lower tiers, the unadmitted, tenants far ahead of their share, and those who lose less."""
    tenant = request.instance.tenant

    def yields(victim: Request) -> bool:
        if victim.tier != request.tier:
            return RANKS[victim.tier] > RANKS[request.tier]
        if request.is_admitted and not victim.is_admitted and victim.is_ready:
            return True
        resume_s = kv.resume_s(victim)
        if not victim.is_decoding or now_s - victim.ready_s < max(LEAST_TURN_S, 2 * resume_s):
            return False
        if victim.instance.tenant != tenant:
            return shares.used_s(victim.instance.tenant) - shares.used_s(tenant) > STARVED_S
        if not is_promised or victim.tbt_s < math.inf or victim.is_aged:  # a stream would stall
            return False
        back_s = now_s + request.length.median * request.instance.latency.usual_step_s + resume_s
        loss_tokens = victim.gain_tokens if now_s < victim.futile_s < back_s else 0
        return request.gain_tokens > ADVANTAGE * (loss_tokens + resume_s * request.density)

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
