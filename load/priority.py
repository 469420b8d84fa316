"""Priority calls during another tenant's flood of flex calls, on a dense model and on experts.

32 clients keep a flex call each in flight (1,000 tokens in, 32 out). About every two seconds
comes a priority call (32 in, 16 out). When the time is up, everyone hangs up. A priority call that
is still waiting then counts with the wait so far, which can only flatter FCFS. Throughput is the
tokens that were billed: prompt and output, as far as the work got.
"""

import argparse
import random
import statistics
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from load.rig import calls, report, servers
from load.rig.client import Endpoint, random_prompt
from load.rig.inputs import BACKBONE, MIXTURE_OF_EXPERTS, Inputs
from load.rig.rows import Row, compare
from load.rig.servers import BACKBONE_NAME, Sublet
from testbed.server import Tenant, wait_until

CASES = {"dense": BACKBONE, "experts": MIXTURE_OF_EXPERTS}
SIDES = ({}, {"SUBLET_POLICY": "fcfs"}, {"SUBLET_PREEMPTION": "passes"})
URGENT = calls.fixed(BACKBONE_NAME, 32, 16, tier="priority")
BULK = calls.fixed(BACKBONE_NAME, 1000, 32, tier="flex")
FLOOD_CLIENTS = 32
INTERVAL_S = 2.0
IDLE_CALLS, IDLE_PAUSE_S = 9, 0.1
SETTLE_S = 0.5


class Run(NamedTuple):
    idle_ms: float
    mean_ms: float
    p95_ms: float
    unanswered: int
    tokens_per_s: float
    parked_passes: int


def run(serve: servers.Serve, seconds: float, environment: dict[str, str], repeat: int) -> Run:
    with serve(**environment) as ours:
        bulk_tenant, bulk_endpoint = ours.new_tenant(f"bulk-{uuid.uuid4().hex}")
        idle_ms = idle_ttft_ms(ours.endpoint)
        before = billed_tokens(ours, ours.tenant)
        until_s = time.perf_counter() + seconds
        with calls.flood(bulk_endpoint, BULK, FLOOD_CLIENTS, until_s):
            outcomes = urgent_calls(ours.endpoint, until_s, random.Random(repeat))
        tokens = billed_tokens(ours, ours.tenant) - before + billed_tokens(ours, bulk_tenant)
        parked = ours.server.worker_status()["counters"].get("parked_passes", 0)
    waits_ms = [1000 * (until_s - each.sent_s) for each in outcomes if not each.token_times_s]
    ttfts_ms = calls.ttfts_ms(outcomes) + waits_ms
    mean_ms, p95_ms = statistics.mean(ttfts_ms), calls.percentile(ttfts_ms, 95)
    return Run(idle_ms, mean_ms, p95_ms, len(waits_ms), tokens / seconds, parked)


def idle_ttft_ms(endpoint: Endpoint) -> float:
    outcomes = []
    for index in range(IDLE_CALLS):
        time.sleep(IDLE_PAUSE_S)
        outcomes += calls.send_stages(endpoint, URGENT, f"idle/{index}")
    return statistics.median(calls.ttfts_ms(outcomes))


def urgent_calls(endpoint: Endpoint, until_s: float, draw: random.Random) -> list[calls.Outcome]:
    """The times are jittered, so that they do not keep step with the flood's passes."""
    at_s, sent = time.perf_counter(), []
    with ThreadPoolExecutor(int(until_s - at_s)) as callers:
        while (at_s := at_s + INTERVAL_S) < until_s - INTERVAL_S / 2:
            calls.sleep_until(at_s + draw.uniform(-INTERVAL_S / 4, INTERVAL_S / 4))
            prompt = random_prompt(URGENT.prompt_tokens, f"urgent/{len(sent)}")
            sent.append(callers.submit(calls.send, endpoint, URGENT, prompt, until_s))
    return [each.result() for each in sent]


def billed_tokens(ours: Sublet, tenant: Tenant) -> int:
    wait_until(lambda: not any(map(ours.server.worker_status().get, ("running", "waiting"))))
    time.sleep(SETTLE_S)
    usage = tenant.usage()
    return usage["input_tokens"] - usage["cached_tokens"] + usage["output_tokens"]


def case_rows(options: argparse.Namespace, case: str) -> Iterator[Row]:
    with servers.deployment(Inputs(options.work, CASES[case])) as serve:
        runs = (partial(run, serve, options.seconds, environment) for environment in SIDES)
        ours, fcfs, passes = map(report.by_field, report.alternate(options.repeats, *runs))
    yield compare(
        f"{case}: p95 TTFT, against the median when idle (ms)",
        ours.p95_ms,
        ours.idle_ms,
        at_most=1.3,
    )
    yield compare(
        f"{case}: mean TTFT, against FCFS (ms)",
        ours.mean_ms,
        fcfs.mean_ms,
        is_inverse=True,
        at_least=65,
        key="ttft",
        notes=f"FCFS left {sum(fcfs.unanswered)} unanswered",
    )
    yield compare(
        f"{case}: throughput, against FCFS (tokens/s)",
        ours.tokens_per_s,
        fcfs.tokens_per_s,
        at_least=0.9,
        key="throughput",
    )
    yield compare(
        f"{case}: p95 TTFT, against preempting only between passes (ms)",
        ours.p95_ms,
        passes.p95_ms,
        at_most=0.5,
        notes=f"{sum(ours.parked_passes)} passes parked",
    )


def main() -> None:
    parser = report.parser(__doc__, CASES, repeats=1)
    parser.add_argument("--seconds", type=float, default=20, help="of each side's flood")
    options = parser.parse_args()
    if options.seconds < 2 * INTERVAL_S:
        parser.error(f"--seconds must be at least {2 * INTERVAL_S:g}")
    report.run(report.each({case: partial(case_rows, case=case) for case in CASES}), options)


if __name__ == "__main__":
    main()
