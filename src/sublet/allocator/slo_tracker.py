"""From a request's SLO to what the policies compare: when it is due, its cost, and its worth."""

import math
from collections import deque

from sublet.allocator.cache.layout import BLOCK_TOKENS
from sublet.allocator.prediction.latency import SAFETY
from sublet.allocator.prediction.lengths import Estimate
from sublet.allocator.prediction.workflows import Stage, Workflows
from sublet.allocator.request import Request

# The default SLO is LLM-Mesh's: a first token after a time that grows with the prompt, then a TBT.
TTFT_RANGE_S = (0.5, 8.0)
TTFT_TOKENS_PER_S = 512
TBT_S = 0.25
# However far ahead of its SLO a stream is, its next token is due within this many of its periods.
MOST_LEAD_PERIODS = 2
COVERAGE_ANSWERS = 1000
# A deadline is served this many times as fast as its longest likely answer needs: others will come.
RATE_MARGIN = 5
# A prompt with a tight deadline may use up this share of its slack before it has its first token.
WAITING_SHARE = 0.3


class SloTracker:
    def __init__(self) -> None:
        self._covered: deque[bool] = deque(maxlen=COVERAGE_ANSWERS)
        self.workflows = Workflows()

    @property
    def length_coverage(self) -> float | None:
        """The share of recent answers that were within their predicted bound."""
        return sum(self._covered) / len(self._covered) if self._covered else None

    def make(self, request: Request, now_s: float) -> None:
        if request.workflow:
            self._join_workflow(request, now_s)
        promise(request, now_s)

    def settle(self, request: Request, is_complete: bool, now_s: float) -> None:
        if is_complete and request.known_length is None:
            request.instance.lengths.learn(request.prompt_tokens, request.output_tokens)
            self._covered.append(request.output_tokens <= request.first_bound)
        if request.progress:
            alone_s = _alone_s(request, request.output_tokens)
            self.workflows.leave(request.progress, alone_s, now_s)
            request.progress.tokens += request.total_tokens

    def _join_workflow(self, request: Request, now_s: float) -> None:
        assert request.workflow
        _estimate_length(request)
        stage = Stage(request.instance.target, request.prompt_tokens)
        progress = self.workflows.enter(request.instance.tenant, request.workflow, stage, now_s)
        request.progress, own_s = progress, _alone_s(request, request.length.median)
        # With nothing to go by, expect as much again.
        later_s = own_s if progress.later_s is None else progress.later_s
        share_s = (progress.deadline_s - now_s) * own_s / (own_s + later_s)
        request.deadline_s = progress.deadline_s
        request.stage_deadline_s = min(progress.deadline_s, now_s + share_s)
        request.stake_tokens = progress.tokens


def default_ttft_s(prompt_tokens: int) -> float:
    return min(max(prompt_tokens / TTFT_TOKENS_PER_S, TTFT_RANGE_S[0]), TTFT_RANGE_S[1])


def promise(request: Request, now_s: float) -> None:
    """Set its times, within any that its workflow has set."""
    slo, arrival_s = request.slo, request.arrival_s
    request.served_s = now_s if request.output_tokens else arrival_s
    _estimate_length(request)
    request.first_bound = request.length.bound
    if slo.deadline_ms is not None:
        request.deadline_s = min(request.deadline_s, arrival_s + slo.deadline_ms / 1000)
        request.stage_deadline_s = min(request.stage_deadline_s, request.deadline_s)
    if not (slo.deadline_ms or request.workflow) or slo.ttft_ms or slo.tbt_ms:
        ttft_s = default_ttft_s(request.prompt_tokens)
        request.first_token_s = arrival_s + (slo.ttft_ms / 1000 if slo.ttft_ms else ttft_s)
        request.tbt_s = slo.tbt_ms / 1000 if slo.tbt_ms else TBT_S
    look_ahead(request, now_s)


def note_token(request: Request, now_s: float) -> None:
    """Its next token is out. It is judged by the SLO that was asked for, however tight."""
    request.is_on_time &= now_s <= min(line_s(request), request.deadline_s)
    request.served_s = now_s


def cannot_be_on_time(request: Request, now_s: float) -> bool:
    """Whether one with no output yet would be late even alone, and with the shortest answer."""
    if request.output_tokens:
        return False
    step_s = request.instance.latency.costs.passes
    # Until it has its blocks, all of its prompt may yet be found in the cache.
    first_s = now_s + step_s + (request.next_s if request.blocks else 0)
    last_s = first_s + ((request.known_length or 1) - 1) * step_s
    return first_s > request.first_token_s or last_s > request.deadline_s or step_s > request.tbt_s


def look_ahead(request: Request, now_s: float) -> None:
    latency, generated, pending = request.instance.latency, request.output_tokens, request.pending
    if generated >= request.length.median or generated % BLOCK_TOKENS == BLOCK_TOKENS - 1:
        _estimate_length(request)
    left = max(1, request.length.median - generated)
    token_s = request.token_s = request.part_s(request.total_tokens - 1, 1)
    request.is_decoding = pending == 1 and generated > 0
    request.next_s = token_s if pending == 1 else request.part_s(request.computed, pending)
    request.rest_s = request.next_s + (left - 1) * token_s
    request.due_s = math.inf
    if request.tbt_s < math.inf:
        # An SLO that no schedule could meet is clamped, or it would only make steps wasteful.
        period_s = max(request.tbt_s, latency.short_step_s)
        if generated:
            earliest_s, latest_s = period_s / 2, period_s * MOST_LEAD_PERIODS
            request.due_s = request.served_s + min(
                max(line_s(request) - request.served_s, earliest_s), latest_s
            )
        else:
            soonest_s = request.arrival_s + latency.usual_step_s + request.next_s
            request.due_s = max(request.first_token_s, soonest_s)
        request.futile_s = request.due_s + left * (period_s - latency.short_step_s)
        request.gain_tokens = left
    if request.deadline_s < math.inf:
        request.due_s = min(request.due_s, _deadline_due_s(request, left, now_s))
        request.futile_s = request.deadline_s - (left - 1) * latency.pass_s
        request.gain_tokens = request.stake_tokens + request.prompt_tokens + request.length.median
    request.density = request.gain_tokens / request.rest_s


def _deadline_due_s(request: Request, left: int, now_s: float) -> float:
    """Just enough service: the longest likely answer, spread evenly up to the deadline."""
    latency = request.instance.latency
    most = max(1, request.length.bound - request.output_tokens)
    # A stage that has overrun its share borrows from those after it.
    needed_s = now_s + request.next_s + left * latency.usual_step_s
    end_s = max(request.stage_deadline_s, min(request.deadline_s, needed_s))
    if request.is_decoding:
        # Steps shorter than usual waste the device, so only the likely length may ask for them.
        room_s = end_s - now_s - latency.long_step_s
        return now_s + max(
            room_s / most / RATE_MARGIN, min(latency.usual_step_s, SAFETY * room_s / left)
        )
    soonest_s = now_s + request.next_s
    slack_s = end_s - left * (latency.short_step_s + latency.usual_step_s) / 2 - soonest_s
    return max(end_s - most * latency.usual_step_s, soonest_s + WAITING_SHARE * slack_s)


def line_s(request: Request) -> float:
    """When its next token must be out, by the SLO that was asked for."""
    generated = request.output_tokens
    return request.first_token_s + (generated * request.tbt_s if generated else 0)


def _estimate_length(request: Request) -> None:
    if (known := request.known_length) is not None:
        request.length = Estimate(known, known)
    else:
        sizes = request.prompt_tokens, request.output_tokens, request.max_tokens
        request.length = request.instance.lengths.estimate(*sizes)


def _alone_s(request: Request, output_tokens: int) -> float:
    decode_s = output_tokens * request.instance.latency.short_step_s
    return request.part_s(0, request.prompt_tokens) + decode_s
