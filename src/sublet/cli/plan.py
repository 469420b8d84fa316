"""`sublet plan`: which workers some traffic needs, with no server."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from sublet import limits
from sublet.cli.simulate import TRACE_HELP, read_device
from sublet.errors import InvalidInput
from sublet.protocol.slo import Slo
from sublet_client.cli import output
from sublet_client.cli.options import Json

if TYPE_CHECKING:
    from sublet.simulation.planner import WorkerType

BAR_CHARS = 30
PRICES_USD = (1e-6, 1e6)
DAY_MS = 86_400_000


def plan(
    trace: Annotated[Path, Option(metavar="FILE", help=TRACE_HELP)],
    profile: Annotated[
        list[str] | None,
        Option(
            metavar="FILE=USD",
            help="A type of worker: its profile from `sublet workers --export`, and its price for "
            "an hour. May be repeated.  [default: SmolLM2-135M on two cores, at 0.10]",
        ),
    ] = None,
    attainment: Annotated[
        float, Option(metavar="SHARE", help="Of the calls, that must be inside their SLO.")
    ] = 0.9,
    ttft_ms: Annotated[
        int | None, Option(min=1, max=DAY_MS, help="For a first token.  [default: the default SLO]")
    ] = None,
    tbt_ms: Annotated[
        int | None, Option(min=1, max=DAY_MS, help="For each later one.  [default: 250]")
    ] = None,
    calls: Annotated[
        int,
        Option(min=2, max=limits.MAX_TRACE_CALLS, help="Plan for the busiest stretch of so many."),
    ] = 500,
    as_json: Json = False,
) -> None:
    """Find the cheapest workers for a trace, on a simulated cluster.

    The calls are replayed as they are, as streams to adapters of the profiled backbone. Fails if no
    mix keeps enough of them inside their SLO.
    """
    from sublet.simulation import planner, traces  # here, or every other command would wait
    from sublet.simulation.simulator import Device

    if not 0 < attainment <= 1:
        raise InvalidInput("--attainment is a share above 0 and up to 1, such as 0.95.")
    if len(profile or ()) > limits.MAX_PLANNED_TYPES:
        raise InvalidInput(f"Give at most {limits.MAX_PLANNED_TYPES} profiles.")
    types = [*map(_worker_type, profile or ())] or [planner.WorkerType("two-cores", Device(), 0.1)]
    if len({one.name for one in types}) < len(types):
        raise InvalidInput("Give each profile a file name of its own.")
    every = traces.read_calls(trace, Slo(ttft_ms=ttft_ms, tbt_ms=tbt_ms))
    if not (whole := [call for call in every if call.tier != "flex"]):
        raise InvalidInput("All the trace's calls are `flex`, which has no SLO to plan for.")
    stretch = planner.busiest(whole, calls)
    search = planner.Planner(stretch, types, attainment)
    best = search.cheapest()
    points: dict[planner.Mix, output.Record] = {
        mix: {
            "mix": {one.name: count for one, count in zip(types, mix, strict=True) if count},
            "usd_per_hour": round(search.usd_per_hour(mix), 6),
            "attainment": round(search.tried[mix], 4),
        }
        for mix in sorted(search.tried, key=search.usd_per_hour)
    }
    report: output.Record = {"simulated": True, "calls": len(stretch), "trace_calls": len(whole)}
    if best:
        tokens = sum(call.prompt_tokens + call.output_tokens for call in whole)
        cost_usd = search.usd_per_hour(best) * (whole[-1].arrival_s - whole[0].arrival_s) / 3600
        report |= points[best] | {
            "usd_per_million_tokens": float(f"{1e6 * cost_usd / tokens:.4g}") or None,
            "headroom": round(search.headroom(best), 2),
        }
    output.result(report | {"tried": [*points.values()]}, as_json, _summary(report))
    if not as_json:
        output.table([*map(_bar, points.values())], ("usd_per_hour", "inside_slo", "mix"), False)
    if not best:
        raise InvalidInput(
            f"No mix keeps {100 * attainment:g}% of the calls inside their SLO: more workers "
            f"gained nothing, or it takes over {limits.MAX_PLANNED_WORKERS} of a type. Add a "
            "faster or larger worker's profile, or loosen --ttft-ms, --tbt-ms or --attainment."
        )


def _worker_type(text: str) -> "WorkerType":
    from sublet.simulation.planner import WorkerType

    file, _, price = text.rpartition("=")
    try:
        usd = float(price.strip().removeprefix("$"))
    except ValueError:
        usd = math.nan
    if not file or not PRICES_USD[0] <= usd <= PRICES_USD[1]:
        raise InvalidInput("--profile takes a file and its price for an hour, like gpu.json=2.50.")
    return WorkerType(Path(file).stem, read_device(Path(file).expanduser(), needs_sizes=True), usd)


def _summary(report: output.Record) -> str:
    calls, whole = report["calls"], report["trace_calls"]
    which = f"the busiest {calls:,} of {whole:,}" if calls < whole else f"all {whole:,}"
    lines = [f"Simulated, on {which} calls."]
    if "mix" in report:
        cost = report["usd_per_million_tokens"]
        lines += [
            f"Cheapest:  {_names(report['mix'])}, with {report['attainment']:.1%} inside the SLO",
            f"Cost:      ${report['usd_per_hour']:g} an hour"
            + (f", ${cost:g} for a million tokens in and out" if cost else ""),
            f"Headroom:  it holds at {report['headroom']:g} times this rate",
        ]
    return "\n".join([*lines, ""])


def _bar(point: output.Record) -> output.Record:
    bar = ("#" * round(BAR_CHARS * point["attainment"])).ljust(BAR_CHARS, ".")
    return point | {"inside_slo": f"{bar} {point['attainment']:6.1%}", "mix": _names(point["mix"])}


def _names(mix: dict[str, int]) -> str:
    return " + ".join(f"{count} x {name}" for name, count in mix.items())
