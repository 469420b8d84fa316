"""Runs a batch on its runner, parks it for `priority` calls, and commits its results."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from sublet.allocator.request import Request
from sublet.allocator.residency.memory import Memory
from sublet.allocator.scheduler import Scheduler
from sublet.allocator.step_plan import StepPlan
from sublet.engine.runner import Pass, Result, Slice, finish
from sublet.errors import InvalidInput, SubletError
from sublet.worker.embedding.embedder import EmbeddingAnswer
from sublet.worker.embedding.graph_process import GraphFailed
from sublet.worker.isolation.runner import RunnerLost
from sublet.worker.model_registry import ModelRegistry, variant_name
from sublet.worker.request_table import RequestTable
from sublet.worker.timeline import Timeline

MAX_CRASHES = 2  # of an isolated instance under one request

log = logging.getLogger(__name__)


@dataclass
class Running:
    batch: StepPlan
    slices: dict[Request, Slice]
    steps: Pass[list[Result]]
    seconds: float = 0.0  # so far, without the time that it was parked


class ModelExecutor:
    def __init__(
        self,
        scheduler: Scheduler,
        memory: Memory,
        residents: ModelRegistry,
        answers: RequestTable,
        timeline: Timeline,
    ) -> None:
        self._scheduler = scheduler
        self._memory = memory
        self._residents = residents
        self._answers = answers
        self._timeline = timeline
        self._parked: Running | None = None

    def run(self, batch: StepPlan, listen: Callable[[], None]) -> None:
        """`listen` takes in new commands. It is called wherever the pass yields."""
        running = self._resume(batch) or self._begin(batch)
        began_s = time.monotonic()
        while True:
            try:
                next(running.steps)
            except StopIteration as end:
                self._scheduler.finished(batch, running.seconds + time.monotonic() - began_s)
                self._commit(running.slices, end.value, began_s)
                return
            except Exception as error:
                if isinstance(error, RunnerLost | GraphFailed):  # the tenant's turn was used
                    self._scheduler.finished(batch, running.seconds + time.monotonic() - began_s)
                self._timeline.mark("pass", began_s, time.monotonic(), batch.work)
                self._recover(running, error)
                return
            listen()
            if self._scheduler.interrupts(batch, now_s := time.monotonic()):
                running.seconds += now_s - began_s
                self._timeline.mark("parked", began_s, now_s, batch.work)
                self._parked = running
                self._scheduler.park(batch)
                return

    def drop_abandoned(self, planned: StepPlan | None) -> None:
        """The scheduler gives up a parked pass whose memory it needs."""
        if self._parked and self._parked.batch not in (planned, self._scheduler.parked):
            self._let_go(self._parked.batch)
            self._parked = None

    def _resume(self, batch: StepPlan) -> Running | None:
        if self._parked is None or self._parked.batch is not batch:
            return None
        running, self._parked = self._parked, None
        return running

    def _begin(self, batch: StepPlan) -> Running:
        assert batch.runner
        now_s, slices = time.monotonic(), {}
        # Rows of one variant must be neighbours.
        for request in sorted(batch.work, key=lambda request: request.instance.scope):
            variant = variant_name(item) if (item := request.instance.variant) else None
            slices[request] = self._answers[request].slice(batch.work[request], variant, now_s)
        return Running(batch, slices, self._residents.runner(batch.runner).run([*slices.values()]))

    def _commit(self, slices: dict[Request, Slice], results: list[Result], began_s: float) -> None:
        now_s = time.monotonic()
        tokens = (
            (request, 0 if request.is_decoding else len(part.tokens), result.token is not None)
            for (request, part), result in zip(slices.items(), results, strict=True)
        )
        self._timeline.add("pass", began_s, now_s, tokens)
        for (request, part), result in zip(slices.items(), results, strict=True):
            answer = self._answers[request]
            if not result.finite:
                error = InvalidInput(
                    "The model's weights overflowed on this input.", code="not_finite"
                )
                self._answers.end(request, "error", error)
                continue
            self._scheduler.commit(request, len(part.tokens), result.token, now_s)
            if isinstance(answer, EmbeddingAnswer):
                self._answers.emit(request, answer.output(result, now_s))
            elif output := answer.advance(
                part, result, self._residents.vocabulary(request.instance), now_s
            ):
                self._answers.emit(request, output)
            self._answers.let_go(request)

    def _recover(self, running: Running, error: Exception) -> None:
        batch = running.batch
        assert batch.runner
        self._scheduler.abandon(batch)
        if isinstance(error, RunnerLost):
            self._replace_process(batch, error)
        else:
            # One by one, so that the request at fault fails alone.
            for request, part in running.slices.items():
                began_s = time.monotonic()
                try:
                    results = finish(self._residents.runner(batch.runner).run([part]))
                except (RunnerLost, GraphFailed) as failure:
                    self._answers.end(request, "error", failure)
                except Exception:
                    log.exception("Request %s failed in the engine", request.id)
                    self._answers.end(
                        request, "error", SubletError("The engine failed on this request.")
                    )
                else:
                    self._commit({request: part}, results, began_s)
        self._let_go(batch)

    def _replace_process(self, batch: StepPlan, error: RunnerLost) -> None:
        """An isolated instance died. Its requests go on in a new process, from their tokens."""
        assert batch.runner
        scheduler = self._scheduler
        scheduler.counters["instance_crashes"] += 1
        if scheduler.parked and scheduler.parked.runner is batch.runner:
            scheduler.abandon(scheduler.parked)
        victims = [r for r in scheduler.admission.running if r.instance.runner is batch.runner]
        for request in victims:
            scheduler.admission.stop(request, time.monotonic())
        self._memory.unload(batch.runner)
        for request in victims:
            self._answers[request].crashes += 1
            if self._answers[request].crashes >= MAX_CRASHES:
                self._answers.end(request, "error", error)

    def _let_go(self, batch: StepPlan) -> None:
        for request in batch.work:
            self._answers.let_go(request)
