"""`sublet simulate`: the scheduler on a model of a device, with no server."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Option

from sublet import limits
from sublet.errors import InvalidInput
from sublet.protocol.slo import Slo
from sublet_client.cli import output
from sublet_client.cli.options import Json

if TYPE_CHECKING:
    from sublet.simulation.simulator import Device
    from sublet.simulation.workload import Outcome, WorkloadCall

GENERATED_CALLS, GENERATED_LOAD = 300, 1.5
LOADS = (0.01, 100)
COSTS_S, MOST_BYTES = (1e-12, 10), 1 << 44
TRACE_HELP = (
    "CSV with the columns TIMESTAMP, ContextTokens and GeneratedTokens, and optionally Model. Or "
    "the output of `sublet billing records`, or JSON lines in Mooncake's form."
)
COLUMNS = ("kind", "calls", "refused", "goodput_tokens", "possible_tokens", "median_ttft_ms")


def simulate(
    trace: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help=f"{TRACE_HELP}  [default: generated calls]",
        ),
    ] = None,
    policy: Annotated[
        str, Option(help="goodput, or a baseline: fcfs, edf or shortest.")
    ] = "goodput",
    load: Annotated[
        float | None,
        Option(
            help="Scale arrivals to this multiple of the capacity.  "
            f"[default: a trace's own rate, or {GENERATED_LOAD}]"
        ),
    ] = None,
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
            help="From `sublet workers --export` or DATA/profiles.  "
            "[default: SmolLM2-135M on two cores]",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Replay a trace through the scheduler, on a simulated device.

    A trace's calls are streams with the default SLO, at its own rate and lengths. With --load, and
    for generated calls, lengths are cut to a quarter, and the requests become streams, calls with
    a deadline and workflows, a third each. Goodput is the tokens that met their SLO.
    """
    from sublet.simulation import simulator, traces, workload  # or every command would wait

    if load is not None and not LOADS[0] <= load <= LOADS[1]:
        raise InvalidInput(f"--load must be between {LOADS[0]} and {LOADS[1]}.")
    device = read_device(profile) if profile else simulator.Device()
    device = device._replace(yields=simulator.FEW_YIELDS)

    def capacity_of(sample: "list[WorkloadCall]") -> float:
        return workload.calls_per_s(simulator.simulate(workload.backlog(sample), device, "fcfs"))

    if is_scaled := load is not None or not trace:
        count, load = calls or GENERATED_CALLS, load or GENERATED_LOAD
        rows = traces.read(trace)[:calls] if trace else workload.conversations(count, seed)
        capacity = capacity_of(workload.mix(rows[: workload.CAPACITY_CALLS], 1, seed))
        sent = workload.mix(rows, load * capacity, seed)
        how = f"with lengths cut to a quarter and the rate scaled to {load:g} times"
    else:
        sent = traces.read_calls(trace, Slo())[:calls]
        capacity, span_s = capacity_of(sent[: workload.CAPACITY_CALLS]), sent[-1].arrival_s
        load = round((len(sent) - 1) / span_s / capacity, 3) if span_s and capacity else None
        how = "on the trace as it is, " + (f"at {load:g} times" if load is not None else "with")
    outcomes = simulator.simulate(sent, device, policy)
    kinds = [{"kind": kind} | _summary(sent, outcomes, kind) for kind in workload.KINDS]
    total = _summary(sent, outcomes, *workload.KINDS)
    run = {"simulated": True, "policy": policy, "load": load, "scaled": is_scaled, "seed": seed}
    output.result(
        run | {"capacity_calls_per_s": round(capacity, 3)} | total | {"kinds": kinds},
        as_json,
        f"Simulated: policy {policy}, {how} a capacity of {capacity:.3g} calls/s.",
    )
    if not as_json:
        output.table(
            [*(kind for kind in kinds if kind["calls"]), {"kind": "all"} | total], COLUMNS, as_json
        )


def read_device(profile: Path, needs_sizes: bool = False) -> "Device":
    from sublet.allocator.placement.router import POOLS
    from sublet.allocator.prediction.latency import Costs
    from sublet.protocol.control import DeviceProfile
    from sublet.simulation.simulator import Device
    from sublet.worker.profiles import FORMAT_VERSION  # slow, as it brings the engine

    with profile.open("rb") as file:
        data = file.read(limits.MAX_CONFIG_BYTES)
    refusal = f"{profile} is not a profile from `sublet workers --export` or DATA/profiles"
    try:
        saved = msgspec.json.decode(data.decode("utf-8-sig", "replace"), type=DeviceProfile)
        costs = Costs(**saved.costs)
    except (msgspec.DecodeError, TypeError, RecursionError) as error:
        raise InvalidInput(f"{refusal}: {error}.") from None
    least_s, most_s = COSTS_S
    is_sane = min(costs) >= 0 and max(costs) <= most_s and min(costs.passes, costs.rows) >= least_s
    if saved.format != FORMAT_VERSION or not is_sane:
        raise InvalidInput(f"{refusal}: its format is another, or a cost is out of range.")
    names = ("memory_bytes", "model_bytes", "block_bytes")
    sizes = {name: size for name in names if (size := getattr(saved, name)) is not None}
    if needs_sizes and len(sizes) < len(names):
        raise InvalidInput(
            f"{profile} does not give the device's and the model's sizes. Use a profile from "
            "`sublet workers --export`."
        )
    # Where a mixture's profile does not say, every step reads all its experts.
    share = saved.expert_share or float(costs.experts > 0)
    device = Device(costs=costs, name=saved.device or "cpu", expert_share=share, **sizes)
    is_sane = 0 <= share <= 1 and all(0 < size < MOST_BYTES for size in sizes.values())
    if device.name not in POOLS or not is_sane:
        raise InvalidInput(f"{refusal}: its device is unknown, or a size is out of range.")
    return device


def _summary(calls: "list[WorkloadCall]", outcomes: "list[Outcome]", *kinds: str) -> output.Record:
    import statistics

    from sublet.simulation import workload

    chosen = [each for each in outcomes if workload.kind(each.call) in kinds]
    ttfts_s = [each.token_times_s[0] - each.sent_s for each in chosen if each.token_times_s]
    return {
        "calls": len(chosen),
        "refused": len(chosen) - len(ttfts_s),
        "goodput_tokens": workload.goodput(chosen),
        "possible_tokens": workload.possible_goodput(c for c in calls if workload.kind(c) in kinds),
        "median_ttft_ms": round(1000 * statistics.median(ttfts_s)) if ttfts_s else None,
    }
