"""The one model of whether a device can keep its promises: LLM-Mesh's shadow validation.

Admission asks it about a new request, and the policy about the prompts that wait.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from sublet.allocator.request import Request
from sublet.allocator.residency.memory import Item
from sublet.allocator.slo_tracker import TBT_S, line_s
from sublet.protocol.events import LoadReport
from sublet.protocol.slo import RANKS

INFLATION = 1.1  # of every predicted time
# Several models' steps may fill this share of the time between tokens: each may wait for a prefill.
SHARED_PERIOD = 0.5
LEAST_PREFILL_SPEED = 0.05
# To compare the three sorts of harm, each is put in seconds.
SLOW_TOKENS, NO_MEMORY_S = 16, 2.0
# A worker has room to spare until its rows add this much to its passes, or it has this load.
SPARE_PASSES, SPARE_LOAD = 0.5, 0.5
SPARE_WHEN_IDLE = 4


class Capacity(Protocol):
    """What bounds an engine besides time."""

    @property
    def max_running(self) -> int: ...

    def shortfall(self, admitted: list[Request], yielding: list[Request]) -> float:
        """The share of it that these would lack once the others gave way. Below 0, it is spare."""


class FeasibilityCheck:
    """One device's promises at one moment."""

    def __init__(self, requests: Iterable[Request], capacity: Capacity, now_s: float) -> None:
        self._promised: list[Request] = []
        self._yielding: list[Request] = []  # their memory can be taken
        for request in requests:
            has_promise = request.is_admitted and request.tier != "flex"
            (self._promised if has_promise else self._yielding).append(request)
        self._capacity = capacity
        self._now_s = now_s

    def harm_s(self, request: Request, counts_load: bool = False, margin: float = 1.0) -> float:
        """Zero if it and all that are on time would stay so. Else roughly how late one would be.

        Without `counts_load` its own cold start is forgiven, as no other device would avoid that.
        """
        return self._harm_s(request, self._promised, [], counts_load, margin)

    def victims(self, request: Request) -> list[Request]:
        """The smallest batch of another model that could go elsewhere in time, and so make room."""
        batches = _by_runner(self._promised)
        size = len(batches.pop(request.instance.runner, ()))
        for runner, batch in sorted(batches.items(), key=lambda pair: len(pair[1])):
            outranks = any(RANKS[r.tier] < RANKS[request.tier] for r in batch)
            if len(batch) <= size and not outranks and all(map(self._can_move, batch)):
                others = [r for r in self._promised if r.instance.runner is not runner]
                if not self._harm_s(request, others, batch, True, 1.0):
                    return batch
        return []

    def _harm_s(
        self,
        request: Request,
        others: list[Request],
        leaving: list[Request],
        counts_load: bool,
        margin: float,
    ) -> float:
        everyone = [*others, request]
        shortfall = self._capacity.shortfall(everyone, self._yielding + leaving) + (1 - margin)
        harm_s = NO_MEMORY_S * (1 + shortfall) * (shortfall > 0)
        if request.tier == "flex":
            return harm_s
        round_s = INFLATION * sum(_round_s(everyone))
        # A tenant could otherwise close the device to all others, by asking for a tight TBT.
        tenant = request.instance.tenant
        periods_s = (
            r.tbt_s if r.instance.tenant == tenant else max(r.tbt_s, TBT_S)
            for r in everyone
            if r.is_on_time
        )
        period_s = min(periods_s, default=math.inf)
        period_s = TBT_S if period_s == math.inf else period_s
        if len({r.instance.runner for r in everyone}) > 1:
            margin *= SHARED_PERIOD
        harm_s += SLOW_TOKENS * max(0.0, round_s - margin * period_s)
        return harm_s + self._prefill_harm_s(request, others, counts_load, period_s)

    def _prefill_harm_s(
        self, request: Request, others: list[Request], counts_load: bool, period_s: float
    ) -> float:
        """Prompts go by their deadlines, in the time that the answers under way leave."""
        streams = [other for other in others if other.is_decoding]
        prompts = [other for other in others if not other.is_decoding] + [request]
        prompts.sort(key=_next_token_s)
        end_s, added_s, harm_s = self._now_s, 0.0, 0.0
        for prompt, work_s in zip(prompts, prefills_s(prompts, streams, period_s), strict=True):
            end_s += work_s
            late_s = end_s - _next_token_s(prompt)
            if prompt is request:
                added_s = work_s
                loaded_s = self._now_s + counts_load * _load_s(request) + work_s
                own_s = max(end_s, loaded_s) - _next_token_s(request)
                harm_s = max(0.0, own_s) if self._now_s < _next_token_s(request) else 0.0
            elif 0 < late_s <= added_s:  # one that is late anyway loses nothing
                harm_s += late_s
        return harm_s

    def _can_move(self, request: Request) -> bool:
        """Whether it is far enough ahead of its SLO to be loaded and recomputed somewhere else."""
        again_s = request.instance.runner.load_s + request.part_s(0, request.total_tokens)
        left = max(1, request.length.median - request.output_tokens)
        latest_s = request.deadline_s - left * request.instance.latency.short_step_s
        lead_s = min(line_s(request), latest_s) - self._now_s
        return request.is_decoding and request.can_resume and lead_s > 2 * again_s


def prefills_s(prompts: list[Request], streams: list[Request], period_s: float) -> Iterator[float]:
    """How long each prompt takes, beside streams that get a token in every period."""
    runners = {stream.instance.runner for stream in streams}
    streams_s = INFLATION * sum(_round_s(streams))
    for prompt in prompts:
        latency, runner = prompt.instance.latency, prompt.instance.runner
        rivals_s = streams_s - latency.pass_s * (runner in runners)
        speed = max(LEAST_PREFILL_SPEED, 1 - rivals_s / period_s)
        steps = math.ceil(prompt.next_s / (latency.long_step_s - latency.pass_s))
        yield INFLATION * (prompt.next_s + steps * latency.pass_s) / speed


def report(
    device: str, requests: Sequence[Request], loaded: Iterable[str], max_running: int
) -> LoadReport:
    """`loaded` are the models in memory."""
    models = dict.fromkeys(loaded, 0)
    for request in requests:
        name = request.instance.model.name
        models[name] = models.get(name, 0) + 1
    places = max_running - sum(request.tier != "flex" for request in requests)  # flex gives way
    if not requests:
        spare = min(SPARE_WHEN_IDLE, places)
        return LoadReport(device=device, spare=spare, places=places, models=models)
    passes_s, rows_s = _round_s(requests)
    load = (passes_s + rows_s + sum(r.next_s for r in requests if not r.is_decoding)) / TBT_S
    load = max(load, len(requests) / max_running)
    spare = int(len(requests) * (SPARE_PASSES * passes_s / rows_s - 1)) if load < SPARE_LOAD else 0
    return LoadReport(
        device=device,
        requests=len(requests),
        load=round(load, 2),
        spare=min(spare, places),
        places=places,
        models=models,
    )


def _by_runner(requests: Iterable[Request]) -> dict[Item, list[Request]]:
    batches = defaultdict(list)
    for request in requests:
        batches[request.instance.runner].append(request)
    return batches


def _round_s(requests: Sequence[Request]) -> tuple[float, float]:
    """One token for each: what the passes take, and what the rows add."""
    runners = {request.instance.runner for request in requests}
    return sum(runner.timing.pass_s for runner in runners), sum(r.token_s for r in requests)


def _next_token_s(request: Request) -> float:
    return line_s(request) if request.tbt_s < math.inf else request.due_s


def _load_s(request: Request) -> float:
    return sum(item.load_s for item in request.instance.items if item.state != "ready")
