"""Two tenants with weights 1 and 3, each with more calls in flight than a batch can hold.

In `alike` both send the same calls, so the tokens that they receive check the worker's own count
of device time. In `greedy` the lighter tenant sends larger calls with a tight SLO.
"""

import argparse
import time
import uuid
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from load.rig import calls, report, servers
from load.rig.client import Endpoint
from load.rig.inputs import Inputs
from load.rig.rows import Row, compare, within
from load.rig.servers import BACKBONE_NAME, Sublet
from sublet.protocol.slo import Slo

WEIGHTS = (1, 3)
TOLERANCE = 0.1
CLIENTS = 72  # of each tenant
ORDINARY = calls.fixed(BACKBONE_NAME, 64, 16)
CASES = {
    "alike": ORDINARY,
    "greedy": calls.fixed(BACKBONE_NAME, 256, 32, slo=Slo(ttft_ms=100, tbt_ms=10)),
}
WARM_UP_SHARE = 0.2


class Service(NamedTuple):
    device_s: float
    tokens: int


def run(serve: servers.Serve, seconds: float, case: str, _: int) -> tuple[Service, Service]:
    with serve() as ours:
        light, heavy = (
            ours.new_tenant(f"t-{uuid.uuid4().hex}", weight=weight) for weight in WEIGHTS
        )
        ids = [tenant_id(ours, endpoint) for _, endpoint in (light, heavy)]

        def device_s_at(at_s: float) -> list[float]:
            calls.sleep_until(at_s)
            spent_s = ours.server.worker_status()["device_s"]
            return [spent_s.get(id, 0.0) for id in ids]

        from_s = time.perf_counter() + WARM_UP_SHARE * seconds
        until_s = time.perf_counter() + seconds
        with (
            calls.flood(light[1], CASES[case], CLIENTS, until_s) as light_outcomes,
            calls.flood(heavy[1], ORDINARY, CLIENTS, until_s) as heavy_outcomes,
        ):
            before, after = device_s_at(from_s), device_s_at(until_s)
    return (
        Service(after[0] - before[0], tokens_after(from_s, light_outcomes)),
        Service(after[1] - before[1], tokens_after(from_s, heavy_outcomes)),
    )


def tenant_id(ours: Sublet, endpoint: Endpoint) -> str:
    """What the worker calls a new tenant."""
    known = ours.server.worker_status()["device_s"].keys()
    calls.send_stages(endpoint, ORDINARY, "first")
    [id] = ours.server.worker_status()["device_s"].keys() - known
    return id


def tokens_after(from_s: float, outcomes: list[calls.Outcome]) -> int:
    """A prompt counts when its first token comes."""
    return sum(
        1 + (0 if index else outcome.call.prompt_tokens)
        for outcome in outcomes
        for index, at_s in enumerate(outcome.token_times_s)
        if at_s >= from_s
    )


def rows(options: argparse.Namespace) -> Iterator[Row]:
    share_row = partial(compare, **within(TOLERANCE, of=WEIGHTS[1] / WEIGHTS[0]))
    with servers.deployment(Inputs(options.work)) as serve:
        for case in options.case or CASES:
            [runs] = report.alternate(options.repeats, partial(run, serve, options.seconds, case))
            light, heavy = map(report.by_field, zip(*runs, strict=True))
            label = f"{case}: weight 3 against 1"
            yield share_row(f"{label} (device s)", heavy.device_s, light.device_s)
            if case == "alike":
                yield share_row(f"{label} (tokens)", heavy.tokens, light.tokens)


def main() -> None:
    parser = report.parser(__doc__, CASES, repeats=1)
    parser.add_argument("--seconds", type=float, default=40, help="of each case")
    report.run(rows, parser.parse_args())


if __name__ == "__main__":
    main()
