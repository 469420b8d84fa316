"""The order in which requests of equal standing are offered a place: JITServe's, on one device.

Admission has chosen those that can all be on time. Here they get just enough, and the deferred ones
get what they can spare.
"""

import heapq
import math
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from sublet.allocator.prediction.latency import SAFETY
from sublet.allocator.request import Request
from sublet.allocator.slo_tracker import is_stalled

# Of a long queue, only this many are weighed at once.
SHORTLIST = 32
# Deferred requests take one part in this many of the time that a timely one has to spare.
MARGIN = 3

ARRIVAL, DUE = attrgetter("arrival_s"), attrgetter("due_s")


class Ranking(NamedTuple):
    order: list[Request]
    budget_s: float  # the longest step that keeps the admitted ones on time
    spare_s: float = math.inf  # and the longest that deferred ones may make it
    held: tuple[Request, ...] = ()  # offered a place only if none of `order` can run


Policy = Callable[[list[Request], float], Ranking]


def goodput(requests: list[Request], now_s: float, used_s: Callable[[str], float]) -> Ranking:
    """Admitted answers, admitted prompts, and then the deferred: first those that have a chance."""
    answers, prompts, stalled, begun, waiting = (list[Request]() for _ in range(5))
    for request in requests:
        if request.is_admitted:
            (answers if request.is_decoding else prompts).append(request)
        elif is_stalled(request, now_s):
            stalled.append(request)
        else:
            (begun if request.blocks else waiting).append(request)
    answers.sort(key=DUE)
    prompts.sort(key=DUE)
    tenants = {tenant: used_s(tenant) for tenant in {r.instance.tenant for r in waiting}}
    waiting = heapq.nsmallest(
        SHORTLIST,
        waiting,
        key=lambda r: (
            tenants[r.instance.tenant],
            -r.density if now_s < r.futile_s else r.arrival_s,
        ),
    )
    begun.sort(key=lambda r: r.served_s)
    deferred = sorted(begun + waiting, key=lambda r: (not r.is_decoding, now_s >= r.futile_s))
    budget_s, spare_s = _budgets_s(answers, now_s)
    least_s = answers[0].instance.latency.short_step_s if answers else 0.0
    held: list[Request] = []
    if budget_s < least_s:
        held, prompts = prompts, []
    if spare_s < least_s:
        held, deferred = held + deferred, []
    leaders = answers[:1] + stalled[:1] + (prompts or deferred)[:1]
    rest = prompts + deferred
    if all(request.is_aged for request in prompts):  # late too, so no answer waits for them
        rest.sort(key=lambda request: not request.is_decoding)
    order = _by_runner(answers + stalled + rest, leaders)
    return Ranking(order, budget_s, spare_s, tuple(held))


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
        return Ranking(order, _budget_s(live, now_s))

    return policy


oldest_first = by_key(ARRIVAL)


def _budget_s(live: list[Request], now_s: float) -> float:
    """The runners with answers under way must all have a step before the first is due again."""
    if not live:
        return math.inf
    runners = {request.instance.runner for request in live}
    return max(
        live[0].instance.latency.short_step_s, SAFETY * (live[0].due_s - now_s) / len(runners)
    )


def _budgets_s(answers: list[Request], now_s: float) -> tuple[float, float]:
    """A stream allows a step until it is due, and a deadline all the slack that it has."""
    runners = {request.instance.runner for request in answers}
    round_s = sum(r.timing.pass_s for r in runners) + sum(r.token_s for r in answers)
    round_s += sum(one.variant_s for one in {r.instance for r in answers})
    budget_s = _budget_s([r for r in answers if r.tbt_s < math.inf], now_s)
    spare_s = math.inf
    for request in answers:
        if request.tbt_s < math.inf:  # beside deferred ones, it keeps nearly a period in hand
            spare_s = min(spare_s, request.due_s - now_s - SAFETY * request.period_s)
        if request.end_s < math.inf:
            left_s = request.end_s - now_s
            budget_s = min(budget_s, left_s - (request.safe_tokens - 1) * round_s / SAFETY)
            spare_s = min(spare_s, left_s / request.safe_tokens / MARGIN)
    return budget_s, spare_s / max(1, len(runners))


def _by_runner(order: list[Request], leaders: list[Request]) -> list[Request]:
    """The runner of the leader with the least margin goes first (LLM-Mesh, ServerlessLoRA)."""
    if len({request.instance.runner for request in leaders}) < 2:
        return order
    leader = min(leaders, key=lambda r: r.due_s - r.next_s)
    return sorted(order, key=lambda r: r.instance.runner is not leader.instance.runner)
