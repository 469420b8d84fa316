"""How many workers this gateway's calls need, in each pool. Gateways' figures add up.

It is a total over time, so that a call between two scrapes still counts. docs/monitoring.md has
the rules.
"""

import asyncio
import time
from collections import Counter

from sublet.allocator.placement.router import ANY_POOL, LOAD_OF_ONE, POOLS, Pool
from sublet.platform.calls.dispatch import Dispatcher

SAMPLE_EVERY_S = 0.5
FULL_LOAD = 0.7  # one worker's worth, which leaves room for the calls that come while more start
LEAST_WORKERS = 0.01  # for a call, however light
ANY = "any"  # the label of what any pool could run
LABELS = (*ANY_POOL, ANY)


class Demand:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.worker_s = dict.fromkeys(LABELS, 0.0)
        self._dispatcher = dispatcher

    async def run(self) -> None:
        while True:
            began_s = time.monotonic()
            await asyncio.sleep(SAMPLE_EVERY_S)
            self.sample(time.monotonic() - began_s)

    def sample(self, seconds: float) -> None:
        dispatcher = self._dispatcher
        for pool, count in self.held().items():
            self.worker_s[pool] += seconds * count * LOAD_OF_ONE / FULL_LOAD
        ours = Counter(stream.worker for stream in dispatcher.streams.values() if stream.worker)
        for worker in ours.keys() | dispatcher.heard:
            if report := dispatcher.placement.reports.get(worker):  # unless it is draining
                count = ours[worker]
                share = count / max(count, report.requests, 1)
                # A choice cannot use more than one worker, however slow it is there.
                workers = min(count, share * report.load / FULL_LOAD)
                self.worker_s[POOLS[report.device]] += seconds * max(workers, LEAST_WORKERS)
        dispatcher.heard.clear()

    def held(self) -> Counter[str]:
        """The choices that wait for a worker to exist."""
        return Counter(label(one.input.need.pools) for one in self._dispatcher.pending.values())


def label(pools: tuple[Pool, ...]) -> str:
    return pools[0] if len(pools) == 1 else ANY
