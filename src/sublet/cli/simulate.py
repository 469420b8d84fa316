"""`sublet simulate`: the scheduler on a model of a device, with no server."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Option

from sublet import limits
from sublet.cli import output
from sublet.cli.options import Json
from sublet.errors import InvalidInput
from sublet.simulation import traces, workload
from sublet.simulation.workload import Outcome, WorkloadCall

if TYPE_CHECKING:
    from sublet.simulation.simulator import Device

GENERATED_CALLS = 300
LOADS = (0.01, 100)
COSTS_S = (1e-12, 10)
COLUMNS = ("kind", "calls", "refused", "goodput_tokens", "possible_tokens", "median_ttft_ms")


def simulate(
    trace: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help=f"CSV with the columns {', '.join(traces.COLUMNS)}.  [default: generated calls]",
        ),
    ] = None,
    policy: Annotated[
        str, Option(help="goodput, or a baseline: fcfs, edf or shortest.")
    ] = "goodput",
    load: Annotated[float, Option(help="Arrivals, as a multiple of the capacity.")] = 1.5,
    calls: Annotated[
        int | None,
        Option(
            min=1,
            max=limits.MAX_TRACE_CALLS,
            help=f"How many.  [default: the whole trace, or {GENERATED_CALLS}]",
        ),
    ] = None,
    seed: Annotated[int, Option(help="Of the generated calls and their kinds.")] = 0,
    profile: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Costs from a server's DATA/profiles.  [default: SmolLM2-135M on two cores]",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Replay a trace through the scheduler, on a simulated device.

    Lengths are cut to a quarter, and arrivals are scaled to the load. The requests become streams,
    calls with a deadline and workflows, a third each. Goodput is the tokens that met their SLO.
    """
    from sublet.simulation import simulator  # here, or every other command would wait for it

    if not LOADS[0] <= load <= LOADS[1]:
        raise InvalidInput(f"--load must be between {LOADS[0]} and {LOADS[1]}.")
    if trace:
        rows = traces.read(trace)[:calls]
    else:
        rows = workload.conversations(calls or GENERATED_CALLS, seed)
    device = read_device(profile) if profile else simulator.Device()
    sample = workload.backlog(workload.mix(rows[: workload.CAPACITY_CALLS], 1, seed))
    capacity = workload.calls_per_s(simulator.simulate(sample, device, "fcfs"))
    mixed = workload.mix(rows, load * capacity, seed)
    outcomes = simulator.simulate(mixed, device, policy)
    kinds = [{"kind": kind} | _summary(mixed, outcomes, kind) for kind in workload.KINDS]
    total = _summary(mixed, outcomes, *workload.KINDS)
    run = {"simulated": True, "policy": policy, "load": load, "seed": seed}
    output.result(
        run | {"capacity_calls_per_s": round(capacity, 3)} | total | {"kinds": kinds},
        as_json,
        f"Simulated: policy {policy}, at {load:g} times a capacity of {capacity:.3g} calls/s.",
    )
    if not as_json:
        output.table([*kinds, {"kind": "all"} | total], COLUMNS, as_json)


def read_device(profile: Path) -> "Device":
    from sublet.allocator.prediction.latency import Costs
    from sublet.simulation.simulator import Device
    from sublet.worker.profiles import FORMAT_VERSION, Saved  # slow, as it brings the engine

    with profile.open("rb") as file:
        data = file.read(limits.MAX_CONFIG_BYTES)
    refusal = f"{profile} is not a file from this release's DATA/profiles"
    try:
        saved = msgspec.json.decode(data, type=Saved)
        costs = Costs(**saved.costs)
    except (msgspec.DecodeError, TypeError, RecursionError) as error:
        raise InvalidInput(f"{refusal}: {error}.") from None
    least_s, most_s = COSTS_S
    is_sane = min(costs) >= 0 and max(costs) <= most_s and min(costs.passes, costs.rows) >= least_s
    if saved.format != FORMAT_VERSION or not is_sane:
        raise InvalidInput(f"{refusal}: its format is another, or a cost is out of range.")
    return Device(costs=costs)


def _summary(calls: list[WorkloadCall], outcomes: list[Outcome], *kinds: str) -> output.Record:
    import statistics

    chosen = [each for each in outcomes if workload.kind(each.call) in kinds]
    ttfts_s = [each.token_times_s[0] - each.sent_s for each in chosen if each.token_times_s]
    return {
        "calls": len(chosen),
        "refused": len(chosen) - len(ttfts_s),
        "goodput_tokens": workload.goodput(chosen),
        "possible_tokens": workload.possible_goodput(c for c in calls if workload.kind(c) in kinds),
        "median_ttft_ms": round(1000 * statistics.median(ttfts_s)) if ttfts_s else None,
    }
