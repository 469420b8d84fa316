"""What all users share: sending calls, and the table of TTFT, TBT and goodput for each tier."""

import os
import random
import time
import uuid
from collections import defaultdict
from itertools import count, pairwise

import locust
from locust.env import Environment
from locust.exception import StopTest
from msgspec.structs import replace

from load.rig import calls
from load.rig.client import Endpoint
from load.rig.rows import heading, line
from sublet.protocol.slo import TIERS, Tier
from sublet.simulation import workload
from sublet.simulation.workload import Outcome, WorkloadCall

REQUESTS = workload.mix(workload.conversations(3000), calls_per_s=1)
HEADINGS = ("tier", "calls", "TTFT p50", "TTFT p95", "TBT p50", "TBT p99", "goodput", "of possible")

_outcomes: defaultdict[Tier, list[Outcome]] = defaultdict(list)
_offered: defaultdict[Tier, list[WorkloadCall]] = defaultdict(list)
_seeds = count()


class Caller(locust.User):
    abstract = True
    key_variable = "SUBLET_API_KEY"

    def on_start(self) -> None:
        key = os.environ.get(self.key_variable) or os.environ.get("SUBLET_API_KEY")
        model = os.environ.get("SUBLET_MODEL")
        if not (key and model and self.host):
            raise StopTest("Set SUBLET_API_KEY and SUBLET_MODEL, and give --host.")
        self.endpoint = Endpoint(self.host, key, lambda _: {"model": model})
        self.draw = random.Random(next(_seeds))

    def pick(self, kind: str) -> WorkloadCall:
        """A request of the mixed workload, under a workflow id of its own if it has one."""
        call = self.draw.choice([each for each in REQUESTS if workload.kind(each) == kind])
        workflow = call.workflow and replace(call.workflow, id=uuid.uuid4().hex)
        then = tuple(replace(stage, workflow=workflow) for stage in call.then)
        return replace(call, workflow=workflow, then=then)

    def send(self, call: WorkloadCall) -> None:
        name = f"{call.tier}: {type(self).__name__}"
        with self.environment.events.request.measure("whole", name):
            outcomes = calls.send_stages(self.endpoint, call, uuid.uuid4().hex)
            _offered[call.tier].append(call)
            _outcomes[call.tier] += outcomes
            if not outcomes[-1].complete:
                raise calls.RequestFailed("Refused with 429.")
            for ttft_ms in calls.ttfts_ms(outcomes):
                self.environment.events.request.fire(
                    request_type="TTFT", name=name, response_time=ttft_ms, response_length=0
                )


@locust.events.test_start.add_listener
def _forget(**_: object) -> None:
    _outcomes.clear()
    _offered.clear()


@locust.events.test_stop.add_listener
def _print_tiers(environment: Environment, **_: object) -> None:
    elapsed_s = time.time() - environment.stats.start_time
    print("\nCalls that ended. Times are in ms, and goodput in tokens a second.\n")
    print(heading(HEADINGS))
    for tier in (tier for tier in TIERS if tier in _outcomes):
        outcomes = _outcomes[tier]
        ttfts_ms = calls.ttfts_ms(outcomes)
        gaps_ms = [1000 * (b - a) for each in outcomes for a, b in pairwise(each.token_times_s)]
        goodput = workload.goodput(outcomes)
        numbers = (
            len(outcomes),
            *(calls.percentile(ttfts_ms, percent) for percent in (50, 95)),
            *(calls.percentile(gaps_ms, percent) for percent in (50, 99)),
        )
        share = goodput / workload.possible_goodput(_offered[tier])
        cells = (tier, *(f"{n:.0f}" for n in numbers), f"{goodput / elapsed_s:.1f}", f"{share:.0%}")
        print(line(cells), flush=True)
