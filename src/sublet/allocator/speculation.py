"""How many drafted tokens a step verifies.

A step that waits for its weights computes a few more rows almost free. Rows are added, the most
promising first, while each raises the tokens that the step is expected to give for each second.
"""

from collections.abc import Callable
from typing import NamedTuple

from sublet.allocator.cache.manager import KVCacheManager
from sublet.allocator.prediction.latency import RequestWork
from sublet.allocator.request import Request
from sublet.allocator.step_plan import StepPlan


class Proposal(NamedTuple):
    tokens: list[int]
    chances: list[float]  # that the answer goes on so, as far as each token


def add_drafts(
    plan: StepPlan, propose: Callable[[Request], Proposal], kv: KVCacheManager, now_s: float
) -> None:
    assert plan.runner
    latency = plan.runner.timing
    if not all(request.is_decoding for request in plan.work):
        return
    rows_s = {request: _row_s(request) for request in plan.work}
    if sum(rows_s.values()) >= latency.pass_s:  # it is full: arithmetic bounds it already
        return
    # A lower tier that has joined the step may not make it longer still.
    proposals = {request: propose(request) for request in plan.work if request.tier == plan.tier}
    offers = [
        (chance, request)
        for request, proposal in proposals.items()
        for chance in proposal.chances[: _most_tokens(request)]
    ]
    if not offers:
        return
    counts = dict.fromkeys(proposals, 0)
    tokens, seconds, rows = float(plan.rows), latency.predict_s(plan.counts()), plan.rows
    most_s = min(plan.budget_s, seconds + latency.short_step_s - latency.pass_s)
    for chance, request in sorted(offers, key=lambda offer: rows_s[offer[1]] / offer[0]):
        before, after = (latency.counts([RequestWork(0, n)]).experts for n in (rows, rows + 1))
        more_s = rows_s[request] + (after - before) * latency.costs.experts
        if chance / more_s <= tokens / seconds or seconds + more_s > most_s:
            break
        counts[request] += 1
        tokens, seconds, rows = tokens + chance, seconds + more_s, rows + 1
    for request, count in counts.items():
        if count and kv.grow_for_draft(request, count, now_s):
            plan.drafts[request] = proposals[request].tokens[:count]
            plan.rows += count
            plan.seconds += count * rows_s[request]
            plan.charges_s[request.tier, request.instance.tenant] += count * rows_s[request]


def _row_s(request: Request) -> float:
    """What a further row adds. It shares the reading of the KV, and writes a state of its own."""
    costs, pool = request.instance.latency.costs, request.instance.runner.kv
    state_s = 2 * pool.layout.state_blocks * pool.block_bytes * costs.variant_bytes
    return costs.rows + costs.draws + request.extra_row_s + request.computed * costs.pairs + state_s


def _most_tokens(request: Request) -> int:
    left = request.max_tokens - request.output_tokens - 1
    return left if request.is_long else min(left, request.short_room_tokens)
