"""Calls with mixed SLOs, for the simulator and the benchmarks, and the goodput that they got.

JITServe's SLOs are 2 s to the first token, 100 ms a token, 20 s for a whole answer and 20 s for
each stage of a workflow, set for 8B models on A100s. They carry over to SmolLM2-135M on two cores
(0.65 ms a prompt token, 9 ms a step for one stream, 26 ms for 16) like this:

- Lengths are a quarter of the trace's. A mean call is then 290 tokens in and 53 out, and takes
  about 0.3 s of a busy device, so a minute of overload has some 300 calls.
- The deadline shrinks with the lengths, to 5 s. That is 7.5 times what a mean call takes alone;
  20 s is about 6.5 times that on an A100.
- The TBT and the time to the first token stay. A step and a mean prompt take 9 and 190 ms here,
  against 14 and 100 ms there.
- Lengths are capped so that every call can meet its SLO on an idle device: the longest prompt
  takes about 1.3 s, and the longest answer 3 s more.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from sublet.allocator.slo_tracker import TBT_S, default_ttft_s
from sublet.protocol.slo import Slo, Tier, Workflow

KINDS = ("streaming", "deadline", "workflow")
LENGTH_SCALE = 0.25
MAX_PROMPT_TOKENS, MAX_TOKENS = 1536, 256
STREAMING = Slo(ttft_ms=2000, tbt_ms=100)
DEADLINE_MS = 5000  # of a whole answer, and of a workflow for each of its stages
STAGES = (2, 3, 4)
LONGEST_PAUSE_S = 0.5  # between two stages, as for a tool
CAPACITY_CALLS = 300  # a backlog of this many keeps batches full, and fits in a queue

# With this exponent, the busiest tenth of the functions gets three quarters of the requests.
FUNCTIONS = tuple(f"f{index:02}" for index in range(20))
POPULARITY = tuple(rank**-1.9 for rank in range(1, len(FUNCTIONS) + 1))

# Fitted to the conversation trace in Azure/AzurePublicDataset (Patel et al., "Splitwise", 2024).
MEAN_GAP_S, GAP_VARIATION = 0.18, 1.1
# Each cluster's share, then the median and the log's deviation of its prompts and of its answers.
CLUSTERS = (
    (0.135, (197, 0.3), (130, 0.5)),
    (0.270, (399, 0.13), (93, 0.35)),
    (0.065, (1077, 0.1), (100, 0.5)),
    (0.352, (1077, 0.1), (410, 0.15)),
    (0.090, (2173, 0.23), (88, 0.45)),
    (0.088, (4084, 0.05), (55, 0.5)),
)

# Other kinds of traffic, made up: their gaps' variation, then prompts and answers as above.
SHAPES = {
    "code": (2.5, (1500, 0.9), (13, 1.1)),
    "documents": (1.0, (4500, 0.4), (200, 0.5)),
    "chats": (1.6, (450, 1.1), (230, 0.8)),
}


class Row(NamedTuple):
    arrival_s: float
    prompt_tokens: int
    output_tokens: int


class WorkloadCall(msgspec.Struct, frozen=True, kw_only=True):
    arrival_s: float  # of a later stage: the pause after the end of the one before
    tenant: str
    function: str
    prompt_tokens: int
    output_tokens: int  # the true length, which the scheduler is not told
    max_tokens: int
    tier: Tier = "default"
    slo: Slo = Slo()
    workflow: Workflow | None = None
    then: tuple[
        "WorkloadCall", ...
    ] = ()  # on a workflow's first call: all its later stages, in order


class Outcome(NamedTuple):
    call: WorkloadCall
    sent_s: float
    token_times_s: Sequence[float]  # on the clock of `sent_s`; none if the call was refused

    @property
    def complete(self) -> bool:
        return len(self.token_times_s) >= self.call.output_tokens


def conversations(count: int, seed: int = 0) -> list[Row]:
    """Arrivals and lengths like the Azure conversation trace's, at its own scale."""
    draw, rows, at_s = random.Random(f"conversations/{seed}"), [], 0.0
    shape = GAP_VARIATION**-2
    for _, *lengths in draw.choices(CLUSTERS, [share for share, *_ in CLUSTERS], k=count):
        prompt, output = (
            math.ceil(median * draw.lognormvariate(0, deviation)) for median, deviation in lengths
        )
        rows.append(Row(at_s, prompt, output))
        at_s += draw.gammavariate(shape, MEAN_GAP_S / shape)
    return rows


def shaped(shape: str, count: int, seed: int = 0) -> list[Row]:
    """One of `SHAPES`, at about a call a second."""
    draw, rows, at_s = random.Random(f"{shape}/{seed}"), [], 0.0
    variation, *lengths = SHAPES[shape]
    for _ in range(count):
        prompt, output = (
            math.ceil(median * draw.lognormvariate(0, deviation)) for median, deviation in lengths
        )
        rows.append(Row(at_s, prompt, output))
        at_s += draw.gammavariate(variation**-2, variation**2)
    return rows


def streams(rows: Sequence[tuple[float, int, int]], calls_per_s: float) -> list[WorkloadCall]:
    """Plain calls with the default SLO, at the lengths of `mix`."""
    return [
        WorkloadCall(**row._asdict(), tenant="t0", function=FUNCTIONS[0], max_tokens=MAX_TOKENS)
        for row in _scaled(rows, calls_per_s)
    ]


def mix(
    rows: Sequence[tuple[float, int, int]], calls_per_s: float, seed: int = 0
) -> list[WorkloadCall]:
    """Streaming, deadline and workflow requests, 1:1:1, with one call for each row.

    The rows are in order of arrival. A workflow's later stages take their lengths from the rows
    that follow its first. JITServe knows no tenants, so there is one.
    """
    draw = random.Random(f"mix/{seed}")
    calls: list[WorkloadCall] = []
    scaled = _scaled(rows, calls_per_s)
    for row, request_kind in zip(scaled, _kinds(draw), strict=False):
        [index] = draw.choices(range(len(FUNCTIONS)), POPULARITY)
        call = WorkloadCall(
            **row._asdict(),
            tenant="t0",
            function=FUNCTIONS[index],
            max_tokens=MAX_TOKENS,
        )
        if request_kind == "workflow":
            later = list(islice(scaled, draw.choice(STAGES) - 1))
            call = replace(
                call, workflow=Workflow(f"w{len(calls)}", DEADLINE_MS * (1 + len(later)))
            )
            pauses = (each._replace(arrival_s=draw.uniform(0, LONGEST_PAUSE_S)) for each in later)
            call = replace(call, then=tuple(replace(call, **each._asdict()) for each in pauses))
        else:
            slo = STREAMING if request_kind == "streaming" else Slo(deadline_ms=DEADLINE_MS)
            call = replace(call, slo=slo)
        calls.append(call)
    return calls


def backlog(calls: Iterable[WorkloadCall]) -> list[WorkloadCall]:
    """The same work, all there at once and with no SLO. How fast it drains is the capacity."""
    stages = (stage for call in calls for stage in (call, *call.then))
    return [replace(stage, arrival_s=0.0, slo=Slo(), workflow=None, then=()) for stage in stages]


def calls_per_s(outcomes: Sequence[Outcome]) -> float:
    ends_s = [outcome.token_times_s[-1] for outcome in outcomes if outcome.complete]
    return len(ends_s) / (max(ends_s) - min(one.sent_s for one in outcomes)) if ends_s else 0.0


def kind(call: WorkloadCall) -> str:
    if call.workflow:
        return "workflow"
    return "streaming" if call.slo.deadline_ms is None else "deadline"


def is_inside_slo(outcome: Outcome, grace_s: float = 0.0) -> bool:
    """Whether all of a call was on time, by its own SLO or else the default."""
    call, times_s = outcome.call, outcome.token_times_s
    if not outcome.complete:
        return False
    if call.slo.deadline_ms is not None:
        return 1000 * (times_s[-1] - outcome.sent_s - grace_s) <= call.slo.deadline_ms
    return _tokens_on_time(outcome, grace_s) == len(times_s)


def last_due_s(calls: Iterable[WorkloadCall]) -> float:
    """Nothing that happens to these calls later is on time."""
    return max(call.arrival_s + allowed_s(call) for call in calls)


def allowed_s(call: WorkloadCall) -> float:
    if deadline_ms := call.workflow.deadline_ms if call.workflow else call.slo.deadline_ms:
        return deadline_ms / 1000
    ttft_s, tbt_s = stream_slo_s(call)
    return ttft_s + call.output_tokens * tbt_s


def stream_slo_s(call: WorkloadCall) -> tuple[float, float]:
    """The time to its first token, and between two. What it leaves out is the default's."""
    slo = call.slo
    ttft_s = slo.ttft_ms / 1000 if slo.ttft_ms else default_ttft_s(call.prompt_tokens)
    return ttft_s, slo.tbt_ms / 1000 if slo.tbt_ms else TBT_S


def goodput(outcomes: Iterable[Outcome]) -> int:
    """JITServe's token goodput.

    A stream earns each output token that is out on time. A call or a workflow with a deadline
    earns all its input and output tokens if it ends in time, and otherwise none.
    """
    total = 0
    workflows: defaultdict[tuple[str, Workflow], list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        call = outcome.call
        if call.workflow:
            workflows[call.tenant, call.workflow].append(outcome)
        elif call.slo.deadline_ms is not None:
            total += _all_or_nothing([outcome], call.slo.deadline_ms)
        else:
            total += _tokens_on_time(outcome)
    return total + sum(_all_or_nothing(each, key[1].deadline_ms) for key, each in workflows.items())


def possible_goodput(calls: Iterable[WorkloadCall]) -> int:
    """What `goodput` would be if every SLO were met."""
    return sum(
        stage.output_tokens + (0 if kind(stage) == "streaming" else stage.prompt_tokens)
        for call in calls
        for stage in (call, *call.then)
    )


def _scaled(rows: Sequence[tuple[float, int, int]], calls_per_s: float) -> Iterator[Row]:
    first_s = rows[0][0]
    span_s, duration_s = rows[-1][0] - first_s, (len(rows) - 1) / calls_per_s
    for at_s, prompt, output in rows:
        yield Row(
            (at_s - first_s) / span_s * duration_s if span_s else 0.0,
            min(max(1, round(prompt * LENGTH_SCALE)), MAX_PROMPT_TOKENS),
            min(max(1, round(output * LENGTH_SCALE)), MAX_TOKENS),
        )


def _kinds(draw: random.Random) -> Iterator[str]:
    while True:
        yield from draw.sample(KINDS, len(KINDS))


def _tokens_on_time(outcome: Outcome, grace_s: float = 0.0) -> int:
    ttft_s, tbt_s = stream_slo_s(outcome.call)
    first_s = outcome.sent_s + grace_s + ttft_s
    return sum(at_s <= first_s + index * tbt_s for index, at_s in enumerate(outcome.token_times_s))


def _all_or_nothing(stages: list[Outcome], deadline_ms: float) -> int:
    planned = 1 + max(len(stage.call.then) for stage in stages)
    if len(stages) < planned or not all(stage.complete for stage in stages):
        return 0
    took_s = max(s.token_times_s[-1] for s in stages) - min(s.sent_s for s in stages)
    tokens = sum(stage.call.prompt_tokens + stage.call.output_tokens for stage in stages)
    return tokens if 1000 * took_s <= deadline_ms else 0
