"""The one model of whether a device can keep its promises: LLM-Mesh's shadow validation.

It follows the policy. Every answer has a token in each round of steps, and prompts go by their due
times in what is left. An answer with no slack before its deadline stops them until it ends.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple, Protocol, Self

from sublet.allocator.request import Request
from sublet.allocator.residency.instances import Instance
from sublet.allocator.residency.memory import Item
from sublet.allocator.slo_tracker import STALL_S, TBT_S, line_s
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

    @property
    def running(self) -> Collection[Request]: ...

    def cached_tokens(self, request: Request) -> int: ...

    def shortfall(
        self, admitted: list[Request], yielding: list[Request], twice: Sequence[Request] = ()
    ) -> float:
        """The share of it that these would lack once the others gave way. Below 0, it is spare.

        As much again is kept free as those in `twice` hold.
        """


class Round(NamedTuple):
    """A token for each of some answers."""

    runners: frozenset[Item] = frozenset()
    instances: frozenset[Instance] = frozenset()
    seconds: float = 0.0
    period_s: float = math.inf  # that it may take at most

    def plus(self, request: Request) -> Self:
        runners, runner = self.runners, request.instance.runner
        seconds = self.seconds + INFLATION * request.token_s
        if runner not in runners:
            runners, seconds = runners | {runner}, seconds + INFLATION * runner.timing.pass_s
        if (instance := request.instance) not in (instances := self.instances):
            instances, seconds = instances | {instance}, seconds + INFLATION * instance.variant_s
        return type(self)(runners, instances, seconds, min(self.period_s, request.period_s))

    @property
    def excess_s(self) -> float:
        share = SHARED_PERIOD if len(self.runners) > 1 else 1
        return max(0.0, self.seconds - share * self.period_s)

    def prefill_s(self, prompt: Request, other_share: float) -> float:
        """How long a prompt takes beside these answers, and others with a share of the time."""
        latency, runner = prompt.instance.latency, prompt.instance.runner
        work_s = prompt.next_s * (1 if prompt.blocks else INFLATION)  # so that one begun is kept
        step_s = min(self.period_s, latency.long_step_s) if self.runners else latency.lone_step_s
        fixed_s = self.seconds + latency.pass_s * (runner not in self.runners)
        room_s = max(LEAST_PREFILL_SPEED * step_s, (1 - other_share) * step_s - fixed_s)
        return work_s + max(1.0, work_s / room_s) * (step_s - room_s)


class FeasibilityCheck:
    """One device's promises at one moment."""

    def __init__(self, capacity: Capacity, now_s: float) -> None:
        self.admitted: list[Request] = []
        self.capacity = capacity
        self.now_s = now_s
        self._prompts: list[Request] = []
        self._deadlines: list[Request] = []  # of the answers under way
        self._answers = self._all = Round()
        self._lacking: dict[tuple[Item, ...], int] = {}  # tokens known not to fit, by the weights
        self._hasty: set[str] = set()  # tenants that ask for more than the default pace
        self._late_s: dict[Request, float] | None = None
        self._late_share = _late_share(capacity.running)

    def extend(self, requests: Iterable[Request]) -> None:
        self._late_s = None
        for request in requests:
            self.admitted.append(request)
            self._all = self._all.plus(request)
            if request.period_s < TBT_S:
                self._hasty.add(request.instance.tenant)
            if not request.is_decoding:
                self._prompts.append(request)
                continue
            self._answers = self._answers.plus(request)
            if request.end_s < math.inf:
                self._deadlines.append(request)

    def admit(self, request: Request) -> bool:
        """Add it if it fits."""
        loads = tuple(item for item in request.instance.items if not item.pins)
        kind = (request.instance.runner, *loads)
        tokens = request.prompt_tokens + request.length.median
        is_too_large = not request.blocks and tokens >= self._lacking.get(kind, math.inf)
        if is_too_large or self._time_harm_s(request, False):
            return False
        if self._memory_harm_s(request, []):
            self._lacking[kind] = tokens
            return False
        self.extend([request])
        return True

    def harm_s(
        self, request: Request, counts_load: bool = False, leaving: Sequence[Request] = ()
    ) -> float:
        """Zero if it and all that are on time would stay so. Else roughly how late they would be.

        Without `counts_load` its own cold start is forgiven, as no other device would avoid that.
        """
        time_s = 0.0 if request.tier == "flex" else self._time_harm_s(request, counts_load)
        return time_s + self._memory_harm_s(request, leaving)

    def _memory_harm_s(self, request: Request, leaving: Sequence[Request]) -> float:
        rank, admitted = RANKS[request.tier], {*self.admitted, request}
        yielding = [
            r
            for r in self.capacity.running
            if r.tier == "flex" or RANKS[r.tier] > rank or not (r in admitted or r.is_streaming)
        ]
        shortfall = self.capacity.shortfall([*self.admitted, request], [*yielding, *leaving])
        return NO_MEMORY_S * (1 + shortfall) * (shortfall > 0)

    def _time_harm_s(self, request: Request, counts_load: bool) -> float:
        if self._late_s is None:
            self._late_s = self._lateness(self._prompts, self._deadlines, self._answers, self._all)
        prompts, deadlines, answers = self._prompts, self._deadlines, self._answers
        if request.is_decoding:
            answers = answers.plus(request)
            deadlines = [*deadlines, request] if request.end_s < math.inf else deadlines
        else:
            prompts = [*prompts, request]
        every = self._all
        if self._hasty and request.instance.tenant not in self._hasty:
            # A tenant could otherwise close the device to all others, by asking for a tight TBT.
            every, answers = (one._replace(period_s=TBT_S) for one in (every, answers))
        every = every.plus(request)
        late_s = self._lateness(prompts, deadlines, answers, every)
        if request.is_aged or self.now_s > max(request.due_s, request.futile_s):
            late_s.pop(request, None)
        elif counts_load and (load_s := _load_s(request)):
            own_s = self.now_s + load_s + answers.prefill_s(request, 0.0) - request.due_s
            late_s[request] = max(late_s.get(request, 0.0), own_s)
        # One that is late anyway loses nothing.
        harm_s = sum(seconds for one, seconds in late_s.items() if one not in self._late_s)
        is_alone = request.is_aged and not self.admitted
        return harm_s + SLOW_TOKENS * (0.0 if is_alone else every.excess_s)

    def _lateness(
        self, prompts: list[Request], deadlines: list[Request], answers: Round, every: Round
    ) -> dict[Request, float]:
        """Of those that would be late."""
        late_s: dict[Request, float] = {}
        round_s = every.seconds * (1 + self._late_share)
        # How much prefill each deadline allows, and for how long it would then stop the rest.
        stops: list[tuple[float, float]] = []

        def decode(request: Request, from_s: float, left: int, done_s: float) -> None:
            slack_s = request.end_s - from_s - left * round_s
            if slack_s < 0:
                late_s[request] = -slack_s
            spare_s = request.end_s - from_s - request.safe_tokens * round_s
            heapq.heappush(stops, (done_s + spare_s, left * round_s))

        for request in deadlines:
            decode(request, self.now_s, request.left_tokens, 0.0)
        end_s, done_s, stopped_s = self.now_s, 0.0, 0.0
        for prompt in sorted(prompts, key=attrgetter("due_s")):
            done_s += prompt.next_s
            end_s += answers.prefill_s(prompt, self._late_share)
            while stops and stops[0][0] < done_s:
                stopped_s = max(stopped_s, heapq.heappop(stops)[1])
            first_s = end_s + stopped_s
            if prompt.tbt_s < math.inf and first_s > prompt.due_s:
                late_s[prompt] = first_s - prompt.due_s
            if prompt.end_s < math.inf and not prompt.is_aged:
                decode(prompt, first_s, prompt.left_tokens - 1, done_s)
            answers = answers.plus(prompt)
        return late_s


def victims_for(request: Request, check: FeasibilityCheck) -> list[Request]:
    """The smallest batch of another model that could go elsewhere in time, and so make room."""
    batches = defaultdict(list)
    for other in check.admitted:
        batches[other.instance.runner].append(other)
    size = len(batches.pop(request.instance.runner, ()))
    for runner, batch in sorted(batches.items(), key=lambda pair: len(pair[1])):
        outranks = any(RANKS[r.tier] < RANKS[request.tier] for r in batch)
        if len(batch) <= size and not outranks and all(_can_move(r, check.now_s) for r in batch):
            rest = FeasibilityCheck(check.capacity, check.now_s)
            rest.extend(r for r in check.admitted if r.instance.runner is not runner)
            if not rest.harm_s(request, True, batch):
                return batch
    return []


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
    runners = {request.instance.runner for request in requests}
    passes_s, rows_s = (
        sum(runner.timing.pass_s for runner in runners),
        sum(r.token_s for r in requests),
    )
    load = (passes_s + rows_s + sum(r.next_s for r in requests if not r.is_decoding)) / TBT_S
    load = max(load, len(requests) / max_running)
    is_roomy = load < SPARE_LOAD and all(r.is_admitted or r.computed for r in requests)
    spare = int(len(requests) * (SPARE_PASSES * passes_s / rows_s - 1)) if is_roomy else 0
    return LoadReport(
        device=device,
        requests=len(requests),
        load=round(load, 2),
        spare=min(spare, places),
        places=places,
        models=models,
    )


def _late_share(running: Collection[Request]) -> float:
    """The share of the device that keeps deferred answers moving. Some need their own passes."""
    if not (late := [r for r in running if not r.is_admitted and r.output_tokens]):
        return 0.0
    runners = {r.instance.runner for r in running}
    apart = runners - {r.instance.runner for r in running if r.is_admitted}
    passes_s = sum(runner.timing.pass_s for runner in apart) if len(runners) > 1 else 0.0
    return (passes_s + sum(r.token_s for r in late)) / STALL_S


def _can_move(request: Request, now_s: float) -> bool:
    """Whether it is far enough ahead of its SLO to be loaded and recomputed somewhere else."""
    again_s = request.instance.runner.load_s + request.part_s(0, request.total_tokens)
    latest_s = request.deadline_s - request.left_tokens * request.instance.latency.short_step_s
    lead_s = min(line_s(request), latest_s) - now_s
    return request.is_decoding and request.can_resume and lead_s > 2 * again_s


def _load_s(request: Request) -> float:
    return sum(item.load_s for item in request.instance.items if item.state != "ready")
