"""What each tuned constant of the scheduler is worth, in the simulator.

One at a time is set to the value that takes its rule away, on the workload that it is for:

mixed: goodput in `load.goodput`'s sweep, as the geometric mean of its runs.
streams: plain streams inside their SLO, at 1.5 times the capacity of a device twice as slow.
mesh: calls inside their SLO in `load.mesh`'s paper setting, over two minutes.
"""

import argparse
import contextlib
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from unittest import mock

from load import goodput, mesh
from load.rig import mesh_workload, report
from load.rig.rows import Row, compare
from sublet.simulation import workload
from sublet.simulation.mesh_simulator import Mesh

CALLS, MESH_S = 240, 120

WITHOUT = {
    "mixed": {
        "INFLATION": 1,
        "PASS_SHARE": 0,
        "LATER_MARGIN": 1,
        "GUESSED_STAGES": 1,
        "LIKELY": 0.5,
        "LEAST_KNOWN": 1,
        "NEAREST_SHARE": 1,
    },
    "streams": {"MARGIN": 1, "SAFETY": 1, "INFLATION": 1},
    "mesh": {"SHARED_PERIOD": 1, "OFFERS": 1, "MOST_MOVES": 0, "LONGEST_TURN_WAIT_S": math.inf},
}


def mixed() -> float:
    runs = (run for name in goodput.TRAFFIC for run in _sweep(name))
    return statistics.geometric_mean(
        workload.goodput(goodput.outcomes_of(mix, device, "goodput")) for _, mix, device in runs
    )


def streams() -> float:
    device, inside = goodput.slower(2), 0
    for seed in range(3):
        rows = workload.conversations(CALLS, seed)
        sent = workload.streams(rows, 1.5 * _stream_capacity(seed) / 2)
        inside += sum(map(workload.is_inside_slo, goodput.outcomes_of(sent, device, "goodput")))
    return inside


def many_models() -> float:
    setting = (lambda _: "7B", mesh_workload.PAPER_EXPONENT, MESH_S)
    answers = mesh.simulate(*setting, Mesh, ("cpu", "cuda"), seed=2)
    return sum(answer.is_within_slo(forgives_cold=False) for answer in answers)


@cache
def _sweep(name: str) -> list[tuple]:
    return list(goodput.sweep(name, CALLS, repeats=1))


@cache
def _stream_capacity(seed: int) -> float:
    calls = workload.streams(workload.conversations(CALLS, seed), 1)
    return goodput.simulated_capacity(calls, goodput.slower(1))


@contextlib.contextmanager
def constant(name: str, value: float) -> Iterator[None]:
    """In its own module, and in those that have imported it."""
    modules = [one for path, one in sys.modules.items() if path.startswith("sublet.allocator.")]
    if not (holders := [module for module in modules if hasattr(module, name)]):
        raise SystemExit(f"The allocator has no constant called {name}.")
    with contextlib.ExitStack() as patches:
        for module in holders:
            patches.enter_context(mock.patch.object(module, name, value))
        yield


def rows(case: str, measure: Callable[[], float], _: argparse.Namespace) -> Iterator[Row]:
    ours = measure()
    for name, value in WITHOUT[case].items():
        with constant(name, value):
            yield compare(f"simulated, {case}: against `{name}` at {value:g}", [ours], [measure()])


def main() -> None:
    measures = {"mixed": mixed, "streams": streams, "mesh": many_models}
    cases = {case: partial(rows, case, measure) for case, measure in measures.items()}
    report.run(report.each(cases), report.parser(__doc__, cases).parse_args())


if __name__ == "__main__":
    main()
