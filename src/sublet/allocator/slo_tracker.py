"""From a request's SLO to what the policies compare: when it is due, its cost, and its worth."""

import math
from collections import defaultdict, deque

from sublet.allocator.cache.layout import BLOCK_TOKENS
from sublet.allocator.prediction.lengths import Estimate, Lengths
from sublet.allocator.prediction.workflows import Stage, Workflows
from sublet.allocator.request import Request

# The default SLO is LLM-Mesh's: a first token after a time that grows with the prompt, then a TBT.
TTFT_RANGE_S = (0.5, 8.0)
TTFT_TOKENS_PER_S = 512
TBT_S = 0.25
# However far ahead of its SLO a stream is, its next token is due within this many of its periods.
MOST_LEAD_PERIODS = 2
COVERAGE_ANSWERS = 1000
# Even an answer that can earn nothing is due its next token after this long.
STALL_S = 0.75
# A workflow keeps this many times as long for its later stages as they are expected to take alone.
LATER_MARGIN = 1.5
GUESSED_STAGES = 3


class SloTracker:
    def __init__(self) -> None:
        self._covered: deque[bool] = deque(maxlen=COVERAGE_ANSWERS)
        self.workflows = Workflows()
        self._lengths: defaultdict[str, Lengths] = defaultdict(Lengths)  # of all a tenant's calls

    @property
    def length_coverage(self) -> float | None:
        """The share of recent answers that were within their predicted bound."""
        return sum(self._covered) / len(self._covered) if self._covered else None

    def make(self, request: Request, now_s: float) -> None:
        self.promise(request, now_s)
        if request.workflow:
            self._join_workflow(request, now_s)
            look_ahead(request, now_s)

    def promise(self, request: Request, now_s: float) -> None:
        """Set its times. It need not be queued."""
        slo, arrival_s = request.slo, request.arrival_s
        request.served_s = now_s if request.output_tokens else arrival_s
        request.instance.lengths.wider = self._lengths[request.instance.tenant]
        _estimate_length(request)
        request.first_bound = request.length.bound
        if slo.deadline_ms is not None:
            request.deadline_s = request.stage_deadline_s = arrival_s + slo.deadline_ms / 1000
        if not (slo.deadline_ms or request.workflow) or slo.ttft_ms or slo.tbt_ms:
            ttft_s = default_ttft_s(request.prompt_tokens)
            request.first_token_s = arrival_s + (slo.ttft_ms / 1000 if slo.ttft_ms else ttft_s)
            request.tbt_s = slo.tbt_ms / 1000 if slo.tbt_ms else TBT_S
        look_ahead(request, now_s)

    def forget(self, tenant: str) -> None:
        self.workflows.forget(tenant)
        self._lengths.pop(tenant, None)

    def settle(self, request: Request, is_complete: bool, now_s: float) -> None:
        if is_complete and request.known_length is None:
            _teach_length(request, request.output_tokens)
            self._covered.append(request.output_tokens <= request.first_bound)
        if request.progress:
            alone_s = _alone_s(request, request.output_tokens)
            self.workflows.leave(request.progress, alone_s, now_s)
            request.progress.tokens += request.total_tokens

    def _join_workflow(self, request: Request, now_s: float) -> None:
        assert request.workflow
        stage = Stage(request.instance.target, request.prompt_tokens)
        progress = self.workflows.enter(request.instance.tenant, request.workflow, stage, now_s)
        request.progress, own_s = progress, _alone_s(request, request.length.median)
        guess_s = own_s * (GUESSED_STAGES - 1) / len(progress.stages)
        later_s = guess_s if progress.later_s is None else progress.later_s
        share_s = (progress.deadline_s - now_s) * own_s / (own_s + LATER_MARGIN * later_s)
        request.deadline_s = min(request.deadline_s, progress.deadline_s)
        request.stage_deadline_s = min(request.deadline_s, now_s + share_s)
        request.stake_tokens = progress.tokens


def default_ttft_s(prompt_tokens: int) -> float:
    return min(max(prompt_tokens / TTFT_TOKENS_PER_S, TTFT_RANGE_S[0]), TTFT_RANGE_S[1])


def note_token(request: Request, now_s: float) -> None:
    """Its next token is out. It is judged by the SLO that was asked for, however tight."""
    request.is_on_time &= now_s <= min(line_s(request), request.deadline_s)
    request.served_s = now_s


def is_stalled(request: Request, now_s: float) -> bool:
    is_under_way = request.is_decoding or request.is_streaming
    return is_under_way and now_s >= request.served_s + STALL_S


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
    generated, pending = request.output_tokens, request.pending
    has_outgrown = generated >= request.length.median
    if has_outgrown or not request.blocks or generated % BLOCK_TOKENS == BLOCK_TOKENS - 1:
        _estimate_length(request)
        if has_outgrown and request.known_length is None:
            _teach_length(request, request.length.median)
    median = request.length.median
    left = request.left_tokens = max(1, median - generated)
    token_s = request.token_s = request.part_s(request.total_tokens - 1, 1)
    request.is_decoding = pending == 1 and generated > 0
    start = request.computed if request.blocks else max(request.computed, request.likely_cached)
    request.next_s = (
        token_s if pending == 1 else request.part_s(start, request.total_tokens - start)
    )
    request.rest_s = request.next_s + (left - 1) * token_s
    request.due_s = request.futile_s = math.inf
    gain_tokens = request.stake_tokens + request.prompt_tokens + median
    if request.tbt_s < math.inf:
        _time_stream(request)
        if not generated and request.due_s > request.first_token_s:  # it is clamped
            gain_tokens = 0
    if request.deadline_s < math.inf:
        _time_deadline(request, now_s)
    request.density = gain_tokens / request.rest_s


def _time_stream(request: Request) -> None:
    """An SLO that no schedule could meet is clamped, or it would only make steps wasteful."""
    latency, generated = request.instance.latency, request.output_tokens
    period_s = request.period_s = max(request.tbt_s, latency.short_step_s)
    if generated:
        lead_s = request.first_token_s + generated * period_s - request.served_s
        wait_s = min(max(lead_s, period_s / 2), period_s * MOST_LEAD_PERIODS)
        request.due_s = request.served_s + wait_s
        if request.is_aged or not request.is_admitted:  # one that was admitted may catch up
            request.futile_s = request.served_s + lead_s
        return
    soonest_s = request.arrival_s + latency.usual_step_s + request.part_s(0, request.prompt_tokens)
    request.due_s = max(request.first_token_s, soonest_s if request.slo.ttft_ms else 0.0)
    request.futile_s = request.due_s - request.next_s


def _time_deadline(request: Request, now_s: float) -> None:
    latency, left = request.instance.latency, request.left_tokens
    # A stage that overruns its share borrows from those after it, but nothing to pass on to others.
    last_s = request.deadline_s
    latest_s = last_s if request.stake_tokens or request.blocks else request.stage_deadline_s
    answer_s = left * latency.short_step_s
    needed_s = now_s + request.next_s + answer_s
    end_s = request.end_s = max(request.stage_deadline_s, min(latest_s, needed_s))
    likely = request.length.likely - request.output_tokens
    request.safe_tokens = left if end_s < last_s else max(left, likely)
    if request.is_decoding:
        request.due_s = min(request.due_s, now_s + (end_s - now_s) / request.safe_tokens)
    else:
        request.due_s = min(request.due_s, end_s - answer_s)
        if request.workflow:  # it begins as soon as a stream, and keeps its slack for later stages
            start_s = request.arrival_s + default_ttft_s(request.prompt_tokens)
            request.due_s = min(request.due_s, start_s)
    request.futile_s = min(request.futile_s, latest_s - request.rest_s - left * latency.pass_s)


def line_s(request: Request) -> float:
    """When its next token must be out, by the SLO that was asked for."""
    generated = request.output_tokens
    return request.first_token_s + (generated * request.tbt_s if generated else 0)


def _estimate_length(request: Request) -> None:
    if (known := request.known_length) is not None:
        request.length = Estimate(known, known, known)
    else:
        sizes = request.prompt_tokens, request.output_tokens, request.max_tokens
        request.length = request.instance.lengths.estimate(*sizes)


def _teach_length(request: Request, tokens: int) -> None:
    if request.sample:
        request.sample.tokens = tokens
    else:
        request.sample = request.instance.lengths.learn(request.prompt_tokens, tokens)


def _alone_s(request: Request, output_tokens: int) -> float:
    decode_s = output_tokens * request.instance.latency.short_step_s
    return request.part_s(0, request.prompt_tokens) + decode_s
