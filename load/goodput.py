"""Token goodput under mixed SLOs at 1.5 times capacity, on the real server and in the simulator.

The workload is sublet.simulation.workload's, on 20 LoRAs. Capacity is how fast the server, under
FCFS, drains the same calls when they all come at once. The simulator gets the same arrivals and
the costs that the server had learned by the end of that first run.

`--case simulator` starts no server, and uses the simulator's own device and capacity.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from load.rig import calls, report, servers
from load.rig.inputs import Inputs
from load.rig.rows import Row, compare, median, within
from sublet.cli import simulate
from sublet.simulation import simulator, traces, workload
from sublet.simulation.workload import WorkloadCall
from testbed.simulations import KnownLengths

POLICIES = ("goodput", "fcfs", "edf", "shortest")
LENGTHS_TOLERANCE, SIMULATOR_TOLERANCE = 0.1, 0.15

Goodputs = dict[str, list[int]]  # by policy, one for each repeat


class Run(NamedTuple):
    goodput: int
    latency_error: float
    length_coverage: float


def workloads(options: argparse.Namespace, calls_per_s: float) -> list[list[WorkloadCall]]:
    """One for each repeat: the next stretch of the trace, or the generator's next seed."""
    count, seeds = options.calls, range(options.repeats)
    if options.trace:
        trace = traces.read(options.trace)
        if len(trace) < count * options.repeats:
            raise SystemExit(f"The trace has only {len(trace)} rows. Lower --calls or --repeats.")
        stretches = [trace[seed * count :][:count] for seed in seeds]
    else:
        stretches = [workload.conversations(count, seed) for seed in seeds]
    return [workload.mix(stretches[seed], calls_per_s, seed) for seed in seeds]


def backlog(options: argparse.Namespace) -> list[WorkloadCall]:
    return workload.backlog(workloads(options, 1)[0])[: workload.CAPACITY_CALLS]


def run(serve: servers.Serve, mixes: list[list[WorkloadCall]], policy: str, repeat: int) -> Run:
    with serve(SUBLET_POLICY=policy) as ours:
        outcomes = calls.replay(ours.endpoint, mixes[repeat], str(repeat))
        status = ours.server.worker_status()
    return Run(workload.goodput(outcomes), status["latency_error"], status["length_coverage"])


def simulated(mixes: list[list[WorkloadCall]], device: simulator.Device, policy: str) -> list[int]:
    return [workload.goodput(simulator.simulate(mix, device, policy)) for mix in mixes]


def policy_rows(label: str, goodputs: Goodputs, mixes: list[list[WorkloadCall]]) -> Iterator[Row]:
    ours, possible = goodputs["goodput"], median(map(workload.possible_goodput, mixes))
    if "fcfs" in goodputs:
        measure, notes = f"{label}goodput against FCFS (tokens)", f"of {possible} possible"
        yield compare(measure, ours, goodputs["fcfs"], at_least=2, notes=notes, key="fcfs")
    if rivals := [policy for policy in ("edf", "shortest") if policy in goodputs]:
        best = max(rivals, key=lambda policy: statistics.median(goodputs[policy]))
        notes = ", ".join(f"{policy} {median(goodputs[policy])}" for policy in rivals)
        measure = f"{label}goodput against the better of EDF and shortest first (tokens)"
        yield compare(measure, ours, goodputs[best], at_least=1.2, notes=notes, key="rival")


def chosen_policies(options: argparse.Namespace) -> list[str]:
    return ["goodput", *(options.against or POLICIES[1:])]


def capacity_row(label: str, calls_per_s: float, options: argparse.Namespace) -> Row:
    source = f"from {options.trace.name}" if options.trace else "generated"
    return Row(f"{label}capacity (calls/s)", calls_per_s, f"{options.calls} calls a run, {source}")


def server_rows(options: argparse.Namespace) -> Iterator[Row]:
    policies = chosen_policies(options)
    with servers.deployment(Inputs(options.work), workload.FUNCTIONS) as serve:
        with serve(SUBLET_POLICY="fcfs") as ours:
            capacity = options.capacity or workload.calls_per_s(
                calls.replay(ours.endpoint, backlog(options), "capacity")
            )
            device = simulate.read_device(ours.profile())
        print(f"  {device}", file=sys.stderr)
        yield capacity_row("", capacity, options)
        mixes = workloads(options, options.load * capacity)
        runs = (partial(run, serve, mixes, policy) for policy in policies)
        results = map(report.by_field, report.alternate(options.repeats, *runs))
    real = dict(zip(policies, results, strict=True))
    yield from policy_rows("", {policy: real[policy].goodput for policy in real}, mixes)
    for policy in policies:
        yield compare(
            f"simulated goodput against the server's: {policy} (tokens)",
            simulated(mixes, device, policy),
            real[policy].goodput,
            **within(SIMULATOR_TOLERANCE),
        )
    for measure, values in (
        ("latency model: mean error (%)", real["goodput"].latency_error),
        ("length predictor: answers within the bound (%)", real["goodput"].length_coverage),
    ):
        yield Row(measure, statistics.median(100 * value for value in values))


def simulator_rows(options: argparse.Namespace) -> Iterator[Row]:
    policies = chosen_policies(options)
    device = simulator.Device()
    capacity = workload.calls_per_s(simulator.simulate(backlog(options), device, "fcfs"))
    yield capacity_row("simulated: ", capacity, options)
    mixes = workloads(options, options.load * capacity)
    goodputs = {policy: simulated(mixes, device, policy) for policy in policies}
    yield from policy_rows("simulated: ", goodputs, mixes)
    yield compare(
        "simulated: goodput against the same policy given true lengths (tokens)",
        goodputs["goodput"],
        [workload.goodput(KnownLengths(device).replay(mix)) for mix in mixes],
        at_least=1 - LENGTHS_TOLERANCE,
        key="oracle",
    )


def main() -> None:
    cases = {"simulator": simulator_rows, "server": server_rows}
    parser = report.parser(__doc__, cases, repeats=1)
    add = parser.add_argument
    add("--trace", type=Path, metavar="PATH", help="CSV in Azure's form (default: generated)")
    add("--calls", type=int, default=240, help="in each run (default: %(default)s)")
    add("--load", type=float, default=1.5, help="a multiple of capacity (default: %(default)s)")
    add("--capacity", type=float, metavar="CALLS_PER_S", help="the server's, from an earlier run")
    add("--against", action="append", choices=POLICIES[1:], help="only this; may be repeated")
    report.run(report.each(cases), parser.parse_args())


if __name__ == "__main__":
    main()
