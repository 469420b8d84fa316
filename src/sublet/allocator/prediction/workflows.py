"""Splits a workflow's deadline over its stages, as the tenant's earlier workflows suggest.

A stage is the calls that overlap in time. Nobody says how many will follow, so the stages so far
are matched against finished workflows that were given as long, and the most similar ones vote on
the work still to come.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from sublet.protocol.slo import Workflow

MAX_WORKFLOWS = 4096  # remembered for each tenant
MAX_MATCHED = 256  # the newest
MAX_STAGES = 64  # further calls count as part of the last
OTHER_FUNCTIONS = 0.1  # the weight of a workflow that called others
QUIET_S = 2.0  # after which a workflow without calls is taken to have finished


@dataclass(slots=True)
class Stage:
    target: str
    prompt_tokens: int
    alone_s: float = 0.0  # the time that it would take on an idle device, and the pause before it


@dataclass(slots=True)
class WorkflowState:
    deadline_ms: float
    deadline_s: float
    idle_since_s: float
    stages: list[Stage] = field(default_factory=list)
    calls: int = 0  # in flight
    tokens: int = 0  # of those that have ended
    later_s: float | None = None  # what the stages to come would take, if any workflow began alike

    def is_over(self, now_s: float) -> bool:
        return not self.calls and now_s >= self.idle_since_s + QUIET_S


class Workflows:
    def __init__(self) -> None:
        self._tenants: defaultdict[str, OrderedDict[str, WorkflowState]] = defaultdict(OrderedDict)

    def enter(self, tenant: str, workflow: Workflow, stage: Stage, now_s: float) -> WorkflowState:
        known = self._tenants[tenant]
        progress = known.setdefault(
            workflow.id,
            WorkflowState(workflow.deadline_ms, now_s + workflow.deadline_ms / 1000, now_s),
        )
        if len(known) > MAX_WORKFLOWS:
            known.popitem(last=False)
        if not progress.calls and len(progress.stages) < MAX_STAGES:
            stage.alone_s = now_s - progress.idle_since_s
            progress.stages.append(stage)
            progress.later_s = _later_s(
                progress, islice(reversed(known.values()), MAX_MATCHED), now_s
            )
        progress.calls += 1
        return progress

    def leave(self, progress: WorkflowState, alone_s: float, now_s: float) -> None:
        progress.calls -= 1
        progress.idle_since_s = now_s
        if not progress.calls:
            progress.stages[-1].alone_s += alone_s

    def forget(self, tenant: str) -> None:
        self._tenants.pop(tenant, None)


def _later_s(
    progress: WorkflowState, others: Iterable[WorkflowState], now_s: float
) -> float | None:
    votes = [
        (weight, sum(stage.alone_s for stage in other.stages[len(progress.stages) :]))
        for other in others
        if other is not progress
        and other.is_over(now_s)
        and other.deadline_ms == progress.deadline_ms
        and (weight := _similarity(progress.stages, other.stages))
    ]
    if not votes:
        return None
    return sum(weight * seconds for weight, seconds in votes) / sum(weight for weight, _ in votes)


def _similarity(ours: list[Stage], theirs: list[Stage]) -> float:
    """A Gaussian kernel on the prompts' sizes, for workflows that called the same functions."""
    pairs = list(zip(ours, theirs, strict=False))
    if len(pairs) < len(ours):
        return 0.0
    if any(a.target != b.target for a, b in pairs):
        return OTHER_FUNCTIONS
    return math.exp(
        -sum(math.log(a.prompt_tokens / b.prompt_tokens) ** 2 for a, b in pairs) / len(pairs)
    )
