"""The time that the scheduler takes to plan one step.

The simulator drives the real scheduler through a burst of the mixed workload, from as few tenants
as the queues allow. Plans are timed on this machine's clock for as long as the scheduler has
at least the case's number of requests. The notes add the time to take in a step's results.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from load.rig import calls, report
from load.rig.rows import Row
from sublet import limits
from sublet.allocator.prediction.latency import Costs
from sublet.simulation import simulator, workload

MOST_STEPS = 300
FAST = Costs(7e-3, 0.0, 5e-5, 2e-6, 1e-9, 4e-8, 0.0, 0.0)  # about an 8B model's on a large GPU


class Case(NamedTuple):
    least: int
    burst: int  # larger, so that the requests stay above `least` for many steps
    counts_running: bool
    target_ms: float
    device: str = "cpu"
    answers_only: bool = False  # which are long, after prompts of one token


CASES = {
    "batch": Case(64, 90, True, 0.5),
    "gpu": Case(64, 90, True, 0.5, "cuda"),
    "decoding": Case(64, 90, True, 0.5, answers_only=True),
    "gpu-decoding": Case(64, 90, True, 0.5, "cuda", answers_only=True),
    "queue": Case(2000, 2300, False, 3.0),
}


class Run(NamedTuple):
    mean_ms: float
    p99_ms: float
    results_ms: float
    steps: int


def burst(count: int, seed: int) -> list[workload.WorkloadCall]:
    mixed = workload.mix(workload.conversations(3 * count, seed), 1, seed)[:count]
    return [
        replace(call, arrival_s=0.0, tenant=f"t{index // limits.MAX_QUEUED_PER_TENANT}", then=())
        for index, call in enumerate(mixed)
    ]


def timed(method: Callable, times_ms: list[float]) -> Callable:
    def wrapper(*arguments: object) -> object:
        started = time.perf_counter()
        result = method(*arguments)
        times_ms.append(1000 * (time.perf_counter() - started))
        return result

    return wrapper


def run(case: Case, seed: int) -> Run:
    device = simulator.Device(name=case.device)
    if case.answers_only:  # on a device that has time for them all
        device = device._replace(costs=FAST)
    simulation = simulator.Simulation(device)
    scheduler, plans_ms, results_ms = simulation.scheduler, [], []
    scheduler.plan = timed(scheduler.plan, plans_ms)
    scheduler.finished = timed(scheduler.finished, results_ms)
    scheduler.commit = timed(scheduler.commit, results_ms)
    for call in burst(case.burst, seed):
        tokens = MOST_STEPS + call.output_tokens
        answer = replace(call, prompt_tokens=1, output_tokens=tokens, max_tokens=tokens)
        simulation.send(answer if case.answers_only else call)
    while len(plans_ms) < MOST_STEPS:
        if sum(case.counts_running or not each.blocks for each in scheduler.queues) < case.least:
            break
        simulation.step()
    steps = len(plans_ms)
    return Run(
        sum(plans_ms) / steps, calls.percentile(plans_ms, 99), sum(results_ms) / steps, steps
    )


def rows(options: argparse.Namespace) -> Iterator[Row]:
    for case in map(CASES.get, options.case or CASES):
        runs = report.by_field(*report.alternate(options.repeats, partial(run, case)))
        mean_ms, p99_ms, results_ms, steps = map(statistics.median, runs)
        counted = "requests" if case.counts_running else "waiting"
        counted = "answers" if case.answers_only else counted
        part = ", less what is planned during a GPU's pass" if case.device == "cuda" else ""
        yield Row(
            f"a plan with {case.least:,} {counted}{part} (mean ms)",
            mean_ms,
            at_most=case.target_ms,
            notes=f"p99 {p99_ms:.3f}; results {results_ms:.3f}; {steps:.0f} steps a run",
        )


def main() -> None:
    report.run(rows, report.parser(__doc__, CASES, repeats=3).parse_args())


if __name__ == "__main__":
    main()
