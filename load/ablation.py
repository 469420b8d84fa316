"""What each tuned constant of the scheduler is worth, in the simulator.

One at a time is set to the value that takes its rule away, on the workload that it is for:

mixed: goodput in `load.goodput`'s sweep, as the geometric mean of its runs.
documents: the same on its long documents alone.
streams: plain streams inside their SLO, at 1.5 times the capacity of a device twice as slow.
mesh: calls inside their SLO in `load.mesh`'s paper setting, for seven minutes.
"""

import argparse
import contextlib
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

from load import goodput, mesh
from load.rig import mesh_workload, report
from load.rig.rows import Row, compare
from sublet.simulation import workload
from sublet.simulation.mesh_simulator import Mesh

CALLS, MESH_S = 240, 420

WITHOUT = {
    "mixed": {
        "GUESSED_STAGES": 1,
        "LIKELY": 0.5,
        "LEAST_KNOWN": 1,
        "NEAREST_SHARE": 1,
    },
    "documents": {"LATER_MARGIN": 1, "INFLATION": 1},
    "streams": {"MARGIN": 1, "SAFETY": 1},
    "mesh": {"SHARED_PERIOD": 1, "OFFERS": 1, "MOST_MOVES": 0},
}

Measure = Callable[[], float]


def mixed(*kinds: str) -> Measure:
    runs = [run for kind in kinds for run in goodput.sweep(goodput.TRAFFIC[kind], CALLS, 1)]
    return lambda: statistics.geometric_mean(
        workload.goodput(goodput.outcomes_of(mix, device, "goodput")) for _, mix, device in runs
    )


def streams() -> Measure:
    device, stretches = goodput.slower(2), [workload.conversations(CALLS, n) for n in range(3)]
    capacity = goodput.simulated_capacity(workload.streams(stretches[0], 1), device)
    runs = [workload.streams(rows, 1.5 * capacity) for rows in stretches]
    return lambda: sum(
        workload.is_inside_slo(outcome)
        for calls in runs
        for outcome in goodput.outcomes_of(calls, device, "goodput")
    )


def many_models() -> Measure:
    setting = (lambda _: "7B", mesh_workload.PAPER_EXPONENT, MESH_S, Mesh, ("cpu", "cuda"))
    return lambda: sum(answer.is_within_slo(False) for answer in mesh.simulate(*setting, 0))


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


def rows(case: str, prepare: Callable, _: argparse.Namespace) -> Iterator[Row]:
    measure = prepare()
    ours = measure()
    for name, value in WITHOUT[case].items():
        with constant(name, value):
            title = f"simulated: against `{name}` at {value:g}"
            yield compare(title, [ours], [measure()])


def main() -> None:
    workloads = {
        "mixed": partial(mixed, *goodput.TRAFFIC),
        "documents": partial(mixed, "documents"),
        "streams": streams,
        "mesh": many_models,
    }
    cases = {case: partial(rows, case, prepare) for case, prepare in workloads.items()}
    report.run(report.each(cases), report.parser(__doc__, cases).parse_args())


if __name__ == "__main__":
    main()
