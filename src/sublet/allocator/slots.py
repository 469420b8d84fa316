"""The scheduler of an engine that makes its own batches: all that it chooses is who is in them."""

import heapq
import math
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import itemgetter

from sublet.allocator.base_scheduler import BaseScheduler
from sublet.allocator.cache.layout import BLOCK_TOKENS
from sublet.allocator.fairness import GUARANTEED_SHARES
from sublet.allocator.request import Request
from sublet.allocator.slo_tracker import look_ahead
from sublet.protocol.slo import RANKS, TIERS, Tier

PRIORITY_SHARE = 1 / 8  # of the slots, which other tiers leave free
# A prompt that is let in is read before all later ones, so only this much of them is.
MOST_UNREAD_TOKENS = 8192
MOST_REMEMBERED_TOKENS = 1 << 22
PROMPT_TOKENS_AS_ONE = 64  # that take about as long as one answer's share of a step
SLOT_S = 0.1  # of device time, that a tenant is taken to use for each slot that it is given
STARVED_S = 2.0  # a tier that has had nothing for this long takes its share of the slots
TURN_S = 30.0  # that a busy runner keeps the device while another model of its tier waits


@dataclass(eq=False)
class Room:
    """The requests that one runner has, oldest first."""

    slots: int
    most_variants: int
    kv_tokens: float = math.inf
    inside: dict[Request, None] = field(default_factory=dict)
    blocks: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # that it has computed

    def fits(self, request: Request, others: list[Request]) -> bool:
        every = (*others, request)
        ordinary = sum(r.tier != "priority" for r in every)
        return not others or (
            len(every) <= self.slots
            and ordinary <= self.slots - int(self.slots * PRIORITY_SHARE)
            and sum(r.total_tokens for r in every) <= self.kv_tokens
            and len({r.instance.variant for r in every} - {None}) <= self.most_variants
        )

    def remember(self, request: Request) -> None:
        for key in reversed(request.keys(max(request.computed, request.prompt_tokens))):
            self.blocks[key] = None
            self.blocks.move_to_end(key)
        while len(self.blocks) * BLOCK_TOKENS > min(self.kv_tokens, MOST_REMEMBERED_TOKENS):
            self.blocks.popitem(last=False)

    def likely_cached(self, request: Request) -> int:
        hits = takewhile(self.blocks.__contains__, request.reusable_keys())
        return len(list(hits)) * BLOCK_TOKENS


@dataclass
class Turn:
    """A tier's claim on its guaranteed share. It lasts until the tier is paid and has a token."""

    first: Request | None = None  # to have a slot in it
    takes_runner: bool = False  # it is owed enough for another model's runner to make way
    inside_s: float = 0.0  # with slots, since then


@dataclass(frozen=True)
class SlotCapacity:
    max_running: int
    running: dict[Request, Room]

    def cached_tokens(self, request: Request) -> int:
        return 0

    def shortfall(
        self, admitted: list[Request], yielding: list[Request], twice: Sequence[Request] = ()
    ) -> float:
        return (len(admitted) + len(twice)) / self.max_running - 1


class SlotScheduler(BaseScheduler):
    def __init__(self, slots: int) -> None:
        self.rooms: dict[Request, Room] = {}
        super().__init__(SlotCapacity(slots, self.rooms))
        self._turns: dict[Tier, Turn] = {}

    def waiting(self, now_s: float) -> Iterator[tuple[Request, bool]]:
        """In the order in which to offer them a slot.

        Tiers that are owed time go first, marked True: there they take only what is guaranteed.
        """
        self._review(now_s)
        for tier, is_owed in [*((t, True) for t in self._turns), *((t, False) for t in TIERS)]:
            yield from ((request, is_owed) for request in self._interleave(tier, now_s))

    def is_guaranteed(self, request: Request, room: Room) -> bool:
        """Whether its tier lacks a slot that it is owed."""
        held = sum(r.tier == request.tier for r in room.inside)
        return held < self._kept_slots(request.tier, room)

    def rank(self, request: Request) -> int:
        """For whose model the device runs: the lowest goes first."""
        turn = self._turns.get(request.tier)
        return -1 if turn and turn.takes_runner else RANKS[request.tier]

    def displaced_by(self, request: Request, room: Room) -> list[Request] | None:
        """Who must go out for it to come in. None if it has to wait."""
        unread_tokens = sum(r.pending for r in room.inside if not r.computed)
        is_urgent = request.tier == "priority" or self.is_guaranteed(request, room)
        if unread_tokens >= MOST_UNREAD_TOKENS and not is_urgent:
            return None
        staying = list(room.inside)
        while not room.fits(request, staying):
            if not (victim := self._victim(request, room, staying)):
                return None
            staying.remove(victim)
        return [other for other in room.inside if other not in staying]

    def enter(self, request: Request, room: Room) -> None:
        self.rooms[request], room.inside[request] = room, None
        if turn := self._turns.get(request.tier):
            turn.first = turn.first or request

    def found_cached(self, request: Request, likely: int, told: int | None) -> None:
        """Before a commit: what the runner had of it, and of its prompt if the runner has said."""
        request.computed = likely
        if told is not None:
            request.reached = max(request.reached, 1)
            request.cached_tokens = min(told, request.prompt_tokens)

    def leave(self, request: Request, now_s: float) -> None:
        if room := self.rooms.pop(request, None):
            del room.inside[request]
            request.computed = 0
            look_ahead(request, now_s)

    def remove(self, request: Request, is_complete: bool, now_s: float) -> None:
        self.leave(request, now_s)
        super().remove(request, is_complete, now_s)

    def charge(self, seconds: float, loading: list[Request]) -> None:
        """Divide this time among those inside, and those for whom a runner is being started."""
        work = {r: 1 + (not r.computed) * r.pending / PROMPT_TOKENS_AS_ONE for r in self.rooms}
        work |= dict.fromkeys(loading, 1.0)
        total, received_s = sum(work.values()), dict.fromkeys(TIERS, 0.0)
        for request, part in work.items():
            self.shares.charge(request.tier, request.instance.tenant, seconds * part / total)
            received_s[request.tier] += seconds * part / total
        for tier in {request.tier for request in work}:
            self.shares.tenants[tier].advance(r.instance.tenant for r in work if r.tier == tier)
        for tier, share in GUARANTEED_SHARES.items():
            self._settle(tier, share * seconds - received_s[tier], seconds)

    def _settle(self, tier: Tier, earned_s: float, seconds: float) -> None:
        """A prompt or a runner's start can take a turn far over. The next is that much later."""
        owed_s, turn = self.shares.owed_s, self._turns.get(tier)
        least_s = -math.inf if turn else min(0.0, owed_s[tier])
        most_s = 2 * TURN_S if self.queues.lanes[tier] else 0.0
        owed_s[tier] = min(max(least_s, owed_s[tier] + earned_s), most_s)
        if turn is None:
            if owed_s[tier] >= GUARANTEED_SHARES[tier] * STARVED_S:
                self._turns[tier] = Turn(next((r for r in self.rooms if r.tier == tier), None))
            return
        was_served = turn.first and (turn.first.computed or turn.first not in self.rooms)
        if turn.takes_runner:  # the start alone may pay it, and its answers would then crawl
            turn.inside_s += seconds * any(request.tier == tier for request in self.rooms)
            was_served = was_served and turn.inside_s >= TURN_S
        turn.takes_runner |= owed_s[tier] >= TURN_S
        if owed_s[tier] <= 0 and (was_served or not self.queues.lanes[tier]):
            del self._turns[tier]

    def _kept_slots(self, tier: Tier, room: Room) -> int:
        return int(GUARANTEED_SHARES[tier] * room.slots) + 1 if tier in self._turns else 0

    def _interleave(self, tier: Tier, now_s: float) -> Iterator[Request]:
        """The least served tenant first, as if each were let in."""
        shares = self.shares.tenants[tier]
        held = Counter(r.instance.tenant for r in self.rooms if r.tier == tier)
        lanes = []
        for tenant, lane in self.queues.lanes[tier].items():
            order = self._rank(tier, [r for r in lane if r not in self.rooms], now_s).order
            used_s, slot_s = shares.used_s(tenant), SLOT_S / shares.weights[tenant]
            lanes.append([(used_s + slot_s * n, r) for n, r in enumerate(order, held[tenant])])
        return (request for _, request in heapq.merge(*lanes, key=itemgetter(0)))

    def _victim(self, request: Request, room: Room, staying: list[Request]) -> Request | None:
        """The newest of the tier, and then of the tenant, that has the least claim to its slots."""
        tiers = Counter(r.tier for r in staying)
        held = Counter((r.tier, r.instance.tenant) for r in staying)

        def standing(other: Request, change: int) -> tuple[int, float]:
            """The higher, the sooner it gives way. `change` is what it would gain or lose."""
            tier, tenant = other.tier, other.instance.tenant
            is_kept = tiers[tier] + max(0, change) <= self._kept_slots(tier, room)
            rank = -1 if is_kept else RANKS[tier]
            return rank, (held[tier, tenant] + change) / self.shares.tenants[tier].weights[tenant]

        def yields(other: Request) -> bool:
            theirs, ours = standing(other, -1), standing(request, 1)
            return theirs[1] >= ours[1] if other.tier == request.tier else theirs[0] > ours[0]

        candidates = [
            other for other in reversed(staying) if other.is_interruptible and yields(other)
        ]
        return max(candidates, key=lambda other: standing(other, 0), default=None)
