"""The order in which requests of equal standing are offered a place: JITServe's, on one device."""

import heapq
import math
from collections.abc import Callable
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from sublet.allocator.feasibility import prefills_s
from sublet.allocator.prediction.latency import SAFETY
from sublet.allocator.request import Request

# Of a long queue, only this many of the best and of the oldest are weighed in one step.
SHORTLIST = 32
# An answer whose next token is due more than this many steps from now is ahead of its SLO.
AHEAD_STEPS = 4
# A prompt with time to spare does not wait longer while other runners' streams get further ahead.
LONGEST_TURN_WAIT_S = 0.5

ARRIVAL, DUE, DENSITY = attrgetter("arrival_s"), attrgetter("due_s"), attrgetter("density")


class Ranking(NamedTuple):
    order: list[Request]
    promised: set[Request]  # those that can still earn something
    budget_s: float  # the longest step that keeps them on time


Policy = Callable[[list[Request], float], Ranking]


def goodput(requests: list[Request], now_s: float) -> Ranking:
    """First just enough for all that can be on time, then the rest by goodput for device time."""
    deferred = [r for r in requests if not r.is_admitted]
    decoding = [r for r in requests if r.is_decoding and r.is_admitted]
    starting = [r for r in requests if not r.is_decoding and r.is_admitted]
    if len(starting) > 2 * SHORTLIST:
        starting = _shortlist(starting, now_s)
    live = sorted([r for r in decoding if r.futile_s > now_s or r.is_aged], key=DUE)
    budget_s = _budget_s(live, now_s)
    starting.sort(key=DUE)
    is_contended = not _all_fit(starting, live, budget_s, now_s)
    if is_contended:
        # Going by due time would now run each just too late. Those that earn most go at once.
        starting.sort(key=lambda r: (not r.is_aged, -_late_density(r, now_s), r.arrival_s))
    hopeful = [r for r in starting if r.is_aged or now_s + r.next_s < r.futile_s]
    # An answer that is ahead of its SLO sits a step out only if that may put another on time.
    ahead_s = now_s + AHEAD_STEPS * budget_s if is_contended else math.inf
    pressing = [r for r in live if r.due_s <= ahead_s]
    order = pressing + hopeful + live[len(pressing) :]
    promised = set(order)
    order += [r for r in decoding + starting if r not in promised]
    order = _by_runner(order, live[:1] + hopeful[:1])
    # An answer that was not admitted can join a step, but a prompt would slow the others.
    spare = [] if order else deferred[:SHORTLIST]
    order += dict.fromkeys([r for r in deferred if r.blocks and (r.is_decoding or spare)] + spare)
    return Ranking(order, promised, budget_s)


def by_key(key: Callable[[Request], float]) -> Policy:
    """Chunked prefill: every answer under way, then prompts in the key's order."""

    def policy(requests: list[Request], now_s: float) -> Ranking:
        decoding = sorted([r for r in requests if r.is_decoding], key=DUE)
        prompts = [r for r in requests if not r.is_decoding]
        # One that has begun holds memory, so it must be offered a place however far back it is.
        begun = [r for r in prompts if r.blocks]
        starting = sorted(
            dict.fromkeys(heapq.nsmallest(2 * SHORTLIST, prompts, key=key) + begun), key=key
        )
        live = [r for r in decoding if r.futile_s > now_s]
        order = _by_runner(decoding + starting, decoding[:1] + starting[:1])
        return Ranking(order, set(), _budget_s(live, now_s))

    return policy


oldest_first = by_key(ARRIVAL)


def _shortlist(starting: list[Request], now_s: float) -> list[Request]:
    hopeful = [r for r in starting if r.futile_s > now_s]
    begun = [r for r in starting if r.blocks or r.is_aged]
    best = heapq.nlargest(SHORTLIST, hopeful, key=DENSITY)
    return list(dict.fromkeys(begun + best + heapq.nsmallest(SHORTLIST, starting, key=ARRIVAL)))


def _budget_s(live: list[Request], now_s: float) -> float:
    """The runners with answers under way must all have a step before the first is due again."""
    if not live:
        return math.inf
    runners = {request.instance.runner for request in live}
    return max(
        live[0].instance.latency.short_step_s, SAFETY * (live[0].due_s - now_s) / len(runners)
    )


def _all_fit(starting: list[Request], live: list[Request], budget_s: float, now_s: float) -> bool:
    """Whether these prompts, in this order, would all be on time beside the answers under way."""
    if not starting:
        return True
    latency = starting[0].instance.latency
    step_s = min(max(budget_s, latency.usual_step_s), latency.long_step_s)
    ends_s = accumulate(prefills_s(starting, live, step_s))
    return all(now_s + end_s <= r.due_s for r, end_s in zip(starting, ends_s, strict=True))


def _by_runner(order: list[Request], leaders: list[Request]) -> list[Request]:
    """The runner of the leader with the least margin goes first (LLM-Mesh, ServerlessLoRA)."""
    if len({request.instance.runner for request in leaders}) < 2:
        return order
    leader = min(leaders, key=lambda r: min(r.due_s - r.next_s, r.served_s + LONGEST_TURN_WAIT_S))
    return sorted(order, key=lambda r: r.instance.runner is not leader.instance.runner)


def _late_density(request: Request, now_s: float) -> float:
    """What is left of its worth falls from when it is due until it is futile."""
    late_s = now_s + request.next_s - request.due_s
    if late_s <= 0:
        return request.density
    return request.density * max(0.0, 1 - late_s / max(request.futile_s - request.due_s, 1e-9))
