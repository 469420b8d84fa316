"""Runs a step's plan on its runner, parks it for `priority` calls, and commits its outputs."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sublet.allocator.request import Request
from sublet.allocator.residency.memory import Item
from sublet.allocator.scheduler import Scheduler
from sublet.allocator.step_plan import StepPlan
from sublet.engine.request_table import RequestTable
from sublet.engine.step import Pooled, RunnerPass, Sampled, finish
from sublet.engine.timeline import Timeline
from sublet.errors import InvalidInput, SubletError
from sublet.worker.embedding.graph_process import GraphFailed
from sublet.worker.grammar.masks import Masks
from sublet.worker.isolation.runner import RunnerLost
from sublet.worker.model_registry import ModelRegistry, variant_name

MAX_CRASHES = 2  # of an isolated instance under one request

log = logging.getLogger(__name__)


@dataclass
class Running:
    plan: StepPlan
    work: dict[Request, Any]  # what the runner was given for each
    steps: RunnerPass[list[Any]]
    began_s: float = field(default_factory=time.monotonic)
    seconds: float = 0.0  # so far, without the time that it was parked


class ModelExecutor:
    def __init__(
        self,
        scheduler: Scheduler,
        registry: ModelRegistry,
        requests: RequestTable,
        timeline: Timeline,
        masks: Masks,
    ) -> None:
        self._scheduler = scheduler
        self._registry = registry
        self._requests = requests
        self._timeline = timeline
        self._masks = masks
        self._parked: Running | None = None

    def run(self, plan: StepPlan, listen: Callable[[], None]) -> None:
        """`listen` takes in new commands. It is called wherever the pass yields."""
        running = self._resume(plan)
        if self._drop_if_changed(plan):
            return
        running, resumed_s = running or self._begin(plan), time.monotonic()
        while True:
            try:
                if next(running.steps) == "masks":
                    self._masks.fill(running.work)
            except StopIteration as end:
                if not self._drop_if_changed(plan):
                    self._scheduler.finished(plan, running.seconds + time.monotonic() - resumed_s)
                    self._commit(
                        running, dict(zip(running.work, end.value, strict=True)), resumed_s
                    )
                return
            except Exception as error:
                if not self._drop_if_changed(plan):
                    self._recover(running, error, resumed_s)
                return
            listen()
            if self._scheduler.interrupts(plan, now_s := time.monotonic()):
                running.seconds += now_s - resumed_s
                self._timeline.mark("parked", resumed_s, now_s, plan.work)
                self._parked = running
                self._scheduler.park(plan)
                return

    def has_begun(self, plan: StepPlan) -> bool:
        return self._parked is not None and self._parked.plan is plan

    def drop_abandoned(self, planned: StepPlan | None) -> None:
        """The scheduler gives up a parked pass whose memory it needs."""
        if self._parked and self._parked.plan not in (planned, self._scheduler.parked):
            self._let_go(self._parked.plan)
            self._parked = None

    def _resume(self, plan: StepPlan) -> Running | None:
        if not self.has_begun(plan):
            return None
        running, self._parked = self._parked, None
        return running

    def _begin(self, plan: StepPlan) -> Running:
        assert plan.runner
        self._masks.begin(plan.work, plan.drafts)
        work = {}
        # Rows of one variant must be neighbours.
        for request in sorted(plan.work, key=lambda request: request.instance.scope):
            variant = variant_name(item) if (item := request.instance.variant) else None
            rows, draft = plan.work[request], plan.drafts.get(request, [])
            work[request] = self._requests[request].work(rows, variant, draft)
        return Running(plan, work, self._registry.runner(plan.runner).run([*work.values()]))

    def _commit(
        self, running: Running, outputs: dict[Request, Sampled | Pooled], since_s: float
    ) -> None:
        now_s, rows = time.monotonic(), running.plan.work
        tokens = (
            (r, 0 if r.is_decoding else rows[r], len(one.tokens) if isinstance(one, Sampled) else 0)
            for r, one in outputs.items()
        )
        self._timeline.add("pass", since_s, now_s, tokens)
        for request, output in outputs.items():
            if not output.finite:
                message = "The model's weights overflowed on this input."
                self._requests.fail(request, InvalidInput(message, code="not_finite"))
                continue
            is_void, before = isinstance(output, Sampled) and output.is_void, request.output_tokens
            own_rows = 0 if is_void else rows[request]
            self._requests.commit(request, own_rows, output, running.began_s, now_s)
            if draft := running.plan.drafts.get(request):
                counters = self._scheduler.counters
                counters["drafted_tokens"] += len(draft)
                counters["accepted_tokens"] += max(0, request.output_tokens - before - 1)

    def _recover(self, running: Running, error: Exception, since_s: float) -> None:
        plan, now_s = running.plan, time.monotonic()
        assert plan.runner
        if isinstance(error, RunnerLost | GraphFailed):  # the tenant's turn was used
            self._scheduler.finished(plan, running.seconds + now_s - since_s)
        self._timeline.mark("pass", since_s, now_s, plan.work)
        self._scheduler.abandon(plan)
        if isinstance(error, RunnerLost):
            self._replace_process(plan.runner, error)
        else:
            self._run_singly(running, plan.runner)
        self._let_go(plan)

    def _run_singly(self, running: Running, runner: Item) -> None:
        """So that the request at fault fails alone."""
        self._masks.fill(running.work)
        for request, work in running.work.items():
            since_s = time.monotonic()
            try:
                [output] = finish(self._registry.runner(runner).run([work]))
            except (RunnerLost, GraphFailed) as failure:
                self._requests.fail(request, failure)
            except Exception:
                log.exception("Request %s failed in the engine", request.id)
                self._requests.fail(request, SubletError("The engine failed on this request."))
            else:
                self._commit(running, {request: output}, since_s)

    def _replace_process(self, runner: Item, error: RunnerLost) -> None:
        """An isolated instance died. Its requests go on in a new process, from their tokens."""
        self._scheduler.counters["instance_crashes"] += 1
        for request in self._scheduler.evict(runner, time.monotonic()):
            self._requests[request].crashes += 1
            if self._requests[request].crashes >= MAX_CRASHES:
                self._requests.fail(request, error)

    def _drop_if_changed(self, plan: StepPlan) -> bool:
        """Before a pass, which a shortened file would crash, and before its outputs count.

        What has changed on disk is unloaded. Its requests go on if it loads again, or else fail.
        """
        if not (changed := self._registry.changed(request.instance for request in plan.work)):
            return False
        self._scheduler.abandon(plan)
        for item in changed:
            self._scheduler.evict(item, time.monotonic())
        self._let_go(plan)
        return True

    def _let_go(self, plan: StepPlan) -> None:
        for request in plan.work:
            self._requests.let_go(request)
