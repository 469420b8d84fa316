"""Token goodput under mixed SLOs at 1.5 times capacity, on the real server and in the simulator.

The workload is sublet.simulation.workload's, on 20 LoRAs. Capacity is how fast the server, under
FCFS, drains the same calls when they all come at once. The simulator gets the same arrivals and
the costs that the server had learned by the end of that first run.

streams: plain calls with the default SLO at three loads, beside what `sublet plan` predicts for
them from the worker's profile.

simulator and sweep start no server, and use the simulator's own device and capacity. The sweep has
four kinds of traffic, two loads, and devices from 1 to 4 times as slow.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from load.rig import calls, report, servers
from load.rig.inputs import Inputs
from load.rig.rows import Row, compare, median, within
from sublet.allocator.prediction.latency import Costs
from sublet.cli import simulate
from sublet.simulation import planner, simulator, traces, workload
from sublet.simulation.workload import Outcome, WorkloadCall
from testbed.simulations import KnownLengths

POLICIES = ("goodput", "fcfs", "edf", "shortest")
LENGTHS_TOLERANCE, SIMULATOR_TOLERANCE = 0.1, 0.15
SWEEP_LOADS, SLOWDOWNS = (1.5, 3), (1, 2, 4)
STREAM_TARGETS = {0.7: 90, 1.5: None, 3: 80}  # by load, in % of the calls or else of the capacity
PLAN_TOLERANCE_POINTS = 10
FIRST_SWEEP_SEED = 100  # past those that the policy was tuned on
TRAFFIC = {"conversations": workload.conversations}
TRAFFIC |= {shape: partial(workload.shaped, shape) for shape in workload.SHAPES}

Goodputs = dict[str, list[int]]  # by policy, one for each repeat


class Run(NamedTuple):
    goodput: int
    latency_error: float
    length_coverage: float


def stretches(options: argparse.Namespace) -> list[list[workload.Row]]:
    """One for each repeat: the next stretch of the trace, or the generator's next seed."""
    count, seeds = options.calls, range(options.repeats)
    if not options.trace:
        return [workload.conversations(count, seed) for seed in seeds]
    trace = traces.read(options.trace)
    if len(trace) < count * options.repeats:
        raise SystemExit(f"The trace has only {len(trace)} rows. Lower --calls or --repeats.")
    return [trace[seed * count :][:count] for seed in seeds]


def workloads(options: argparse.Namespace, calls_per_s: float) -> list[list[WorkloadCall]]:
    return [workload.mix(rows, calls_per_s, seed) for seed, rows in enumerate(stretches(options))]


def backlog(options: argparse.Namespace) -> list[WorkloadCall]:
    return workload.backlog(workloads(options, 1)[0])[: workload.CAPACITY_CALLS]


def run(serve: servers.Serve, mixes: list[list[WorkloadCall]], policy: str, repeat: int) -> Run:
    with serve(SUBLET_POLICY=policy) as ours:
        mix = mixes[repeat]
        outcomes = calls.replay(ours.endpoint, mix, str(repeat), workload.last_due_s(mix))
        status = ours.server.worker_status()
    return Run(workload.goodput(outcomes), status["latency_error"], status["length_coverage"])


def simulated(mixes: list[list[WorkloadCall]], device: simulator.Device, policy: str) -> list[int]:
    return [workload.goodput(outcomes_of(mix, device, policy)) for mix in mixes]


def outcomes_of(mix: list[WorkloadCall], device: simulator.Device, policy: str) -> list[Outcome]:
    simulation = simulator.Simulation(device._replace(yields=1), policy)
    return simulation.replay(mix, workload.last_due_s(mix))


def simulated_capacity(mix: list[WorkloadCall], device: simulator.Device) -> float:
    sample = workload.backlog(mix)[: workload.CAPACITY_CALLS]
    return workload.calls_per_s(simulator.simulate(sample, device._replace(yields=1), "fcfs"))


def policy_rows(label: str, goodputs: Goodputs, mixes: list[list[WorkloadCall]]) -> Iterator[Row]:
    ours, possible = goodputs["goodput"], median(map(workload.possible_goodput, mixes))
    if "fcfs" in goodputs:
        measure, notes = f"{label}goodput against FCFS (tokens)", f"of {possible} possible"
        yield compare(measure, ours, goodputs["fcfs"], at_least=2, notes=notes, key="fcfs")
    if rivals := [policy for policy in ("edf", "shortest") if policy in goodputs]:
        best = max(rivals, key=lambda policy: statistics.median(goodputs[policy]))
        notes = ", ".join(f"{policy} {median(goodputs[policy])}" for policy in rivals)
        measure = f"{label}goodput against the better of EDF and shortest first (tokens)"
        yield compare(measure, ours, goodputs[best], at_least=1.3, notes=notes, key="rival")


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
    device = simulator.Device(yields=1)
    capacity = simulated_capacity(backlog(options), device)
    yield capacity_row("simulated: ", capacity, options)
    mixes = workloads(options, options.load * capacity)
    goodputs = {policy: simulated(mixes, device, policy) for policy in policies}
    yield from policy_rows("simulated: ", goodputs, mixes)
    yield compare(
        "simulated: goodput against the same policy given true lengths (tokens)",
        goodputs["goodput"],
        [workload.goodput(KnownLengths(device).replay(m, workload.last_due_s(m))) for m in mixes],
        at_least=1 - LENGTHS_TOLERANCE,
        key="oracle",
    )


def slower(times: float) -> simulator.Device:
    usual = simulator.Device()
    return usual._replace(costs=Costs._make(times * cost for cost in usual.costs))


def sweep(
    generate: Callable[[int, int], list], count: int, repeats: int
) -> Iterator[tuple[float, list[WorkloadCall], simulator.Device]]:
    """Each run's load, calls and device. Every run has a seed of its own."""
    capacity = simulated_capacity(workload.mix(generate(count, 0), 1), slower(1))
    cases = product(range(repeats), SWEEP_LOADS, SLOWDOWNS)
    for seed, (_, load, slowdown) in enumerate(cases, FIRST_SWEEP_SEED):
        mix = workload.mix(generate(count, seed), load * capacity / slowdown, seed)
        yield load, mix, slower(slowdown)


def sweep_rows(options: argparse.Namespace) -> Iterator[Row]:
    shares = []
    for name, generate in TRAFFIC.items():
        ours, theirs = [], []
        for load, mix, device in sweep(generate, options.calls, options.repeats):
            outcomes = outcomes_of(mix, device, "goodput")
            ours.append(workload.goodput(outcomes))
            theirs += simulated([mix], device, "shortest")
            streams = [one for one in outcomes if workload.kind(one.call) == "streaming"]
            if load == SWEEP_LOADS[0]:
                possible = workload.possible_goodput(one.call for one in streams)
                shares.append(100 * workload.goodput(streams) / possible)
        row = compare(f"simulated, {name}: goodput against shortest first (tokens)", ours, theirs)
        yield row
        yield Row(f"simulated, {name}: the worst of those ratios", row.ratios[0], at_least=1.2)
    measure = "simulated, at 1.5 times: streams' share of their possible tokens (%)"
    yield Row(measure, statistics.median(shares), f"{min(shares):.0f} at worst", at_least=30)


def stream_rows(options: argparse.Namespace) -> Iterator[Row]:
    with servers.deployment(Inputs(options.work), workload.FUNCTIONS[:1]) as serve:
        with serve(SUBLET_POLICY="fcfs") as ours:
            sample = workload.backlog(workload.streams(stretches(options)[0], 1))
            capacity = options.capacity or workload.calls_per_s(
                calls.replay(ours.endpoint, sample, "capacity")
            )
            kind = planner.WorkerType("this", simulate.read_device(ours.profile()), 1.0)
        yield capacity_row("", capacity, options)
        for load, target in STREAM_TARGETS.items():
            real, predicted = [], []
            for rows in stretches(options):
                sent = workload.streams(rows, load * capacity)
                with serve() as ours:
                    ours.endpoint.complete(sent[0].function, [calls.FORCED_TOKEN], 1)
                    outcomes = calls.replay(ours.endpoint, sent, "", workload.last_due_s(sent))
                real.append(100 * sum(map(workload.is_inside_slo, outcomes)) / len(sent))
                predicted.append(100 * planner.Planner(sent, [kind], 1).attainment((1,)))
            scale, whole = (load, "the capacity") if load > 1 else (1, "the calls")
            yield Row(
                f"at {load:g} times: calls inside the SLO (% of {whole})",
                scale * statistics.median(real),
                f"{scale * min(real):.0f} at worst" if options.repeats > 1 else "",
                at_least=target,
            )
            yield Row(
                f"at {load:g} times: the planner's error in attainment (points)",
                max(abs(one - other) for one, other in zip(real, predicted, strict=True)),
                f"{median(predicted)}% predicted, {median(real)}% measured",
                at_most=PLAN_TOLERANCE_POINTS,
            )


def main() -> None:
    cases = {
        "simulator": simulator_rows,
        "sweep": sweep_rows,
        "server": server_rows,
        "streams": stream_rows,
    }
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
