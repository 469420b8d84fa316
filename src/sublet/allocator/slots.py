"""Tiers and fairness for a runner that makes its own batches: all we choose is who is in it."""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from sublet.allocator.cache.blocks import BLOCK_TOKENS
from sublet.allocator.fairness import LEAD_S, FairShares
from sublet.allocator.queues import Queues
from sublet.allocator.request import Request
from sublet.protocol.slo import RANKS, TIERS, Tier

PRIORITY_SHARE = 1 / 8  # of the slots, which other tiers leave free
FLEX_SHARE = 1 / 16  # of the slots, which flex gets ahead of the default tier
# A prompt that is let in is read before all later ones, so only this much of them is.
MOST_UNREAD_TOKENS = 8192
MOST_REMEMBERED_TOKENS = 1 << 22
PROMPT_TOKENS_AS_ONE = 64  # that take about as long as one answer's share of a step


@dataclass(eq=False)
class Room:
    """One runner's requests, oldest first. True marks those that can be resumed if sent out."""

    slots: int
    most_variants: int
    kv_tokens: float = math.inf
    inside: dict[Request, bool] = field(default_factory=dict)
    blocks: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # that it has computed

    def fits(self, request: Request, others: list[Request]) -> bool:
        reserved = 0 if request.tier == "priority" else int(self.slots * PRIORITY_SHARE)
        every = (*others, request)
        return not others or (
            len(every) <= self.slots - reserved
            and sum(len(r.tokens) for r in every) <= self.kv_tokens
            and len({r.instance.variant for r in every} - {None}) <= self.most_variants
        )

    @property
    def spare_flex(self) -> int:
        return int(self.slots * FLEX_SHARE) - sum(r.tier == "flex" for r in self.inside)

    def remember(self, request: Request) -> None:
        for key in reversed(request.keys(request.computed or request.prompt_tokens)):
            self.blocks[key] = None
            self.blocks.move_to_end(key)
        while len(self.blocks) * BLOCK_TOKENS > min(self.kv_tokens, MOST_REMEMBERED_TOKENS):
            self.blocks.popitem(last=False)

    def likely_cached(self, request: Request) -> int:
        hits = takewhile(self.blocks.__contains__, request.reusable_keys())
        return min(len(list(hits)) * BLOCK_TOKENS, request.prompt_tokens)


class Slots:
    def __init__(self) -> None:
        self.queues = Queues()
        self.shares = {tier: FairShares() for tier in TIERS}
        self.rooms: dict[Request, Room] = {}
        self.device_s: defaultdict[str, float] = defaultdict(float)

    def waiting(self, tier: Tier) -> Iterator[Request]:
        """The least served tenant first, as if each were let in. Its own go by their due time."""
        lanes = {
            tenant: deque(sorted((r for r in lane if r not in self.rooms), key=_due_s))
            for tenant, lane in self.queues.lanes[tier].items()
        }
        shares = self.shares[tier]
        held = Counter(r.instance.tenant for r in self.rooms if r.tier == tier)
        while lanes := {tenant: lane for tenant, lane in lanes.items() if lane}:
            tenant = min(
                lanes, key=lambda t: shares.used_s(t) + LEAD_S * held[t] / shares.weights[t]
            )
            held[tenant] += 1
            yield lanes[tenant].popleft()

    def displaced_by(self, request: Request, room: Room) -> list[Request] | None:
        """Who must go out for it to come in. None if it has to wait."""
        unread_tokens = sum(r.pending for r in room.inside if not r.computed)
        if request.tier != "priority" and unread_tokens >= MOST_UNREAD_TOKENS:
            return None
        staying = list(room.inside)
        while not room.fits(request, staying):
            if not (victim := self._victim(request, room, staying)):
                return None
            staying.remove(victim)
        return [other for other in room.inside if other not in staying]

    def enter(self, request: Request, room: Room) -> None:
        self.rooms[request], room.inside[request] = room, True

    def leave(self, request: Request) -> None:
        if room := self.rooms.pop(request, None):
            del room.inside[request]
            request.computed = 0

    def charge(self, seconds: float, loading: list[Request]) -> None:
        """Divide this time among those inside, and those for whom a runner is being started."""
        work = {r: 1 + (not r.computed) * r.pending / PROMPT_TOKENS_AS_ONE for r in self.rooms}
        work |= dict.fromkeys(loading, 1.0)
        total = sum(work.values())
        for request, part in work.items():
            self.shares[request.tier].charge(request.instance.tenant, seconds * part / total)
            self.device_s[request.instance.tenant] += seconds * part / total
        for tier in {request.tier for request in work}:
            self.shares[tier].advance(r.instance.tenant for r in work if r.tier == tier)

    def _victim(self, request: Request, room: Room, staying: list[Request]) -> Request | None:
        """The newest of a lower tier, or of a tenant that would still have as many as this one."""
        held = Counter((r.tier, r.instance.tenant) for r in staying)
        flex = sum(r.tier == "flex" for r in staying)
        spares_flex = request.tier == "default" and flex <= int(room.slots * FLEX_SHARE)

        def standing(other: Request, change: int) -> tuple[int, float]:
            tier, tenant = other.tier, other.instance.tenant
            return RANKS[tier], (held[tier, tenant] + change) / self.shares[tier].weights[tenant]

        candidates = [
            other
            for other in reversed(staying)
            if room.inside[other]
            and standing(other, -1) >= standing(request, 1)
            and not (spares_flex and other.tier == "flex")
        ]
        return max(candidates, key=lambda other: standing(other, 0), default=None)


def _due_s(request: Request) -> float:
    return min(request.first_token_s, request.deadline_s)
