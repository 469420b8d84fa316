"""What each tuned constant of the scheduler is worth, in the simulator.

One at a time is set to the value that takes its rule away, on the workload that it is for:

mixed: goodput in `load.goodput`'s sweep, as the geometric mean of its runs. With --trace, twice as
many runs on stretches of that instead.
streams: plain streams inside their SLO, at 1.5 times the capacity of a device twice as slow.
mesh: calls inside their SLO in `load.mesh`'s paper setting, in two runs of two minutes.
"""

import argparse
import contextlib
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

from load import goodput, mesh
from load.rig import mesh_workload, report
from load.rig.rows import Row, compare
from sublet.simulation import traces, workload
from sublet.simulation.mesh_simulator import Mesh

CALLS, MESH_S = 240, 120

WITHOUT = {
    "mixed": {
        "LATER_MARGIN": 1,
        "GUESSED_STAGES": 1,
        "LIKELY": 0.5,
        "LEAST_KNOWN": 1,
        "NEAREST_SHARE": 1,
    },
    "streams": {"MARGIN": 1, "SAFETY": 1, "INFLATION": 1},
    "mesh": {"SHARED_PERIOD": 1, "OFFERS": 1, "MOST_MOVES": 0},
}

Measure = Callable[[], float]


def mixed(options: argparse.Namespace) -> Measure:
    if options.trace:
        rows = traces.read(options.trace)
        stretch = lambda count, seed: rows[seed * count % (len(rows) - count) :][:count]  # noqa: E731
        runs = [*goodput.sweep(stretch, CALLS, repeats=2)]
    else:
        runs = [run for each in goodput.TRAFFIC.values() for run in goodput.sweep(each, CALLS, 1)]
    return lambda: statistics.geometric_mean(
        workload.goodput(goodput.outcomes_of(mix, device, "goodput")) for _, mix, device in runs
    )


def streams(_: argparse.Namespace) -> Measure:
    device, stretches = goodput.slower(2), [workload.conversations(CALLS, n) for n in range(3)]
    capacity = goodput.simulated_capacity(workload.streams(stretches[0], 1), device)
    runs = [workload.streams(rows, 1.5 * capacity) for rows in stretches]
    return lambda: sum(
        workload.is_inside_slo(outcome)
        for calls in runs
        for outcome in goodput.outcomes_of(calls, device, "goodput")
    )


def many_models(_: argparse.Namespace) -> Measure:
    setting = (lambda _: "7B", mesh_workload.PAPER_EXPONENT, MESH_S, Mesh, ("cpu", "cuda"))
    return lambda: sum(
        answer.is_within_slo(False) for seed in range(2) for answer in mesh.simulate(*setting, seed)
    )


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


def rows(case: str, prepare: Callable, options: argparse.Namespace) -> Iterator[Row]:
    measure = prepare(options)
    ours, notes = measure(), options.trace.name if options.trace and case == "mixed" else ""
    for name, value in WITHOUT[case].items():
        with constant(name, value):
            title = f"simulated: against `{name}` at {value:g}"
            yield compare(title, [ours], [measure()], notes=notes)


def main() -> None:
    workloads = {"mixed": mixed, "streams": streams, "mesh": many_models}
    cases = {case: partial(rows, case, prepare) for case, prepare in workloads.items()}
    parser = report.parser(__doc__, cases)
    parser.add_argument("--trace", type=Path, metavar="PATH", help="CSV in Azure's form")
    report.run(report.each(cases), parser.parse_args())


if __name__ == "__main__":
    main()
