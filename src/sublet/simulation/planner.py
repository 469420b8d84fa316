"""The cheapest mix of workers that keeps a share of some calls inside their SLO (Mélange).

Calls are put in buckets by their lengths, and each bucket's load on each type of worker comes from
the latency model. That proposes mixes, and the cluster simulator judges them.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from operator import mul
from typing import NamedTuple

from msgspec.structs import replace

from sublet import limits
from sublet.allocator.cache.layout import blocks_for
from sublet.simulation.mesh_simulator import Mesh, Worker
from sublet.simulation.simulator import Device
from sublet.simulation.workload import WorkloadCall, allowed_s, last_due_s, stream_slo_s

BUCKETS_IN_A_DOUBLING = 2
MOST_PROPOSED, MOST_TRIED = 4096, 6  # of the mixes with several types
MOST_HEADROOM, HEADROOM_TRIES = 16, 5
BURSTS = 16  # this many times the workers of the mean load are tried in any case

Mix = tuple[int, ...]  # of each type


class WorkerType(NamedTuple):
    name: str
    device: Device
    usd_per_hour: float


class Planner:
    def __init__(
        self, calls: Sequence[WorkloadCall], types: Sequence[WorkerType], share: float
    ) -> None:
        self.tried: dict[Mix, float] = {}  # each one's share of the calls inside their SLO
        self._calls, self._types, self._share = calls, types, share
        counts = Counter(map(_bucket, calls))
        # The last calls need not be over when they stop coming.
        span_s = calls[-1].arrival_s + sum(map(allowed_s, calls)) / len(calls)
        self._buckets = [
            (count, [count / span_s * _busy_s(call, one.device) for one in types])
            for call, count in counts.items()
        ]

    def usd_per_hour(self, mix: Mix) -> float:
        return sum(n * one.usd_per_hour for n, one in zip(mix, self._types, strict=True))

    def cheapest(self) -> Mix | None:
        """First each type alone, which shows how full a worker may be. Then the cheaper mixes."""
        fills = [self._try_alone(index) for index in range(len(self._types))]
        for mix in islice(self._proposals(fills), MOST_TRIED):
            if self._holds(mix):
                break
        return self._best()

    def headroom(self, mix: Mix) -> float:
        """How many times as fast the calls could come."""
        low, high = 1.0, float(MOST_HEADROOM)
        for _ in range(HEADROOM_TRIES):
            middle = math.sqrt(low * high)
            holds = self.attainment(mix, middle) >= self._share
            low, high = (middle, high) if holds else (low, middle)
        return low

    def attainment(self, mix: Mix, speed: float = 1.0) -> float:
        calls = [replace(call, arrival_s=call.arrival_s / speed) for call in self._calls]
        workers = [
            Worker(t.device) for t, n in zip(self._types, mix, strict=True) for _ in range(n)
        ]
        answers = Mesh(workers).run(calls, last_due_s(calls))
        return sum(one.is_within_slo(forgives_cold=False) for one in answers) / len(calls)

    def _holds(self, mix: Mix) -> bool:
        if mix not in self.tried:
            self.tried[mix] = self.attainment(mix)
        return self.tried[mix] >= self._share

    def _best(self) -> Mix | None:
        good = (mix for mix, share in self.tried.items() if share >= self._share)
        return min(good, key=self.usd_per_hour, default=None)

    def _try_alone(self, index: int) -> float:
        """Gives the load that one such worker can bear."""
        served = [(n, loads[index]) for n, loads in self._buckets if loads[index] < math.inf]
        load = sum(load for _, load in served)

        def mix(count: int) -> Mix:
            return tuple(count * (other == index) for other in range(len(self._types)))

        if load > limits.MAX_PLANNED_WORKERS:
            return 1.0
        if sum(count for count, _ in served) < self._share * len(self._calls):
            self._holds(mix(max(1, math.ceil(2 * load))))  # to show how far off it is
            return 0.5
        count = self._fewest(mix, math.ceil(load))
        return min(1.0, load / max(count - 0.5, 1)) if count and count > 1 else 0.75

    def _fewest(self, mix: Callable[[int], Mix], guess: int) -> int | None:
        """A burst needs far more than the mean load. So it doubles for as long as that helps."""
        most = min(limits.MAX_PLANNED_WORKERS, len(self._calls))
        low, high = 0, min(guess, most)
        while not self._holds(mix(high)):
            is_flat = high >= BURSTS * guess and self.tried[mix(high)] <= self.tried[mix(low)]
            if high == most or is_flat:
                return None
            low, high = high, min(2 * high, most)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._holds(mix(middle)) else (middle, high)
        return high

    def _proposals(self, fills: list[float]) -> Iterator[Mix]:
        """Those of several types that have room for the load, the cheapest first."""
        best = self._best()
        limit_usd = self.usd_per_hour(best) if best else math.inf
        choices = round(MOST_PROPOSED ** (1 / len(self._types)))
        ranges = []
        for index, fill in enumerate(fills):
            load = sum(loads[index] for _, loads in self._buckets if loads[index] < math.inf)
            most = min(math.ceil(load / fill), limits.MAX_PLANNED_WORKERS)
            ranges.append(range(0, most + 1, math.ceil((most + 1) / choices)))
        for mix in sorted(product(*ranges), key=self.usd_per_hour):
            if self.usd_per_hour(mix) >= limit_usd:
                return
            if sum(map(bool, mix)) > 1 and self._has_room([*map(mul, mix, fills)]):
                yield mix

    def _has_room(self, rooms: list[float]) -> bool:
        """Each bucket goes where it costs least. Those that would lose most elsewhere go first."""

        def offers(loads: list[float]) -> list[tuple[float, int]]:
            return sorted(
                (load * self._types[at].usd_per_hour, at) for at, load in enumerate(loads)
            )

        def advantage(bucket: tuple[int, list[float]]) -> float:
            (best, _), (second, _), *_ = offers(bucket[1])
            return best / second if best < math.inf else 1.0

        placed = 0.0
        for count, loads in sorted(self._buckets, key=advantage):
            left = 1.0
            for _, at in offers(loads):
                if loads[at] < math.inf:
                    part = min(left, rooms[at] / loads[at])
                    rooms[at], left = rooms[at] - part * loads[at], left - part
            placed += count * (1 - left)
        return placed >= self._share * len(self._calls) - 1e-6


def busiest(calls: Sequence[WorkloadCall], count: int) -> list[WorkloadCall]:
    """The stretch of so many calls with the most tokens a second, from a time of 0."""
    starts = range(0, max(1, len(calls) - count + 1), max(1, count // 4))

    def rate(first: int) -> float:
        stretch = calls[first : first + count]
        tokens = sum(call.prompt_tokens + call.output_tokens for call in stretch)
        return tokens / (stretch[-1].arrival_s - stretch[0].arrival_s + 1)

    stretch = calls[(first := max(starts, key=rate)) : first + count]
    return [replace(call, arrival_s=call.arrival_s - stretch[0].arrival_s) for call in stretch]


def _bucket(call: WorkloadCall) -> WorkloadCall:
    def middle(tokens: int) -> int:
        steps = round(BUCKETS_IN_A_DOUBLING * math.log2(tokens))
        return round(math.pow(2, steps / BUCKETS_IN_A_DOUBLING))

    prompt, output = middle(call.prompt_tokens), middle(call.output_tokens)
    sizes = {"prompt_tokens": prompt, "output_tokens": output, "max_tokens": output}
    return replace(call, arrival_s=0.0, tenant="", function="", tier="default", **sizes)


def _busy_s(call: WorkloadCall, device: Device) -> float:
    """The time that it takes of a full device. Infinite if it would be late even alone."""
    latency, (ttft_s, tbt_s) = device.latency(), stream_slo_s(call)
    prefill_s = latency.part_s(0, call.prompt_tokens, 0)
    token_s = latency.part_s(call.prompt_tokens + call.output_tokens // 2, 1, 0)
    kv_bytes = blocks_for(call.prompt_tokens + call.output_tokens) * device.block_bytes
    batch = (device.memory_bytes - device.model_bytes) // kv_bytes
    if batch < 1 or prefill_s + latency.pass_s > ttft_s or token_s + latency.pass_s > tbt_s:
        return math.inf
    rows_s = prefill_s + call.output_tokens * token_s
    step_s = min(tbt_s, latency.long_step_s)
    passes = max(rows_s / (step_s - latency.pass_s), call.output_tokens / batch)
    return rows_s + passes * latency.pass_s
