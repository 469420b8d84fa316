"""Which worker a request is offered to (LLM-Mesh). docs/scheduling.md has the order, and why.

A gateway knows only what workers last reported, so it proposes and the worker decides: see
feasibility.py. Workers are filed on shelves by how full they are, so a choice looks at only a few.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from sublet.protocol.events import LoadReport

Pool = Literal["cpu", "cuda", "vllm"]
POOLS: dict[str, Pool] = {"cpu": "cpu", "openvino": "cpu", "cuda": "cuda", "vllm": "vllm"}
ANY_POOL: tuple[Pool, ...] = ("cpu", "cuda", "vllm")

OFFERS = 4  # to each sort of worker, in each pool
REMEMBERED = 200_000  # versions and prompts, with the worker that last had each
LOAD_STEPS = 8  # shelves for each doubling of the load
LOAD_OF_ONE = 0.1  # until a report tells
FULL_SHELF = 1000  # past any load's


class Need(NamedTuple):
    model: str
    version: int  # a hash of the tenant and its version
    prefix: int  # and of those with the start of the prompt
    pools: tuple[Pool, ...] = ANY_POOL


class Candidate(NamedTuple):
    worker: str
    is_final: bool  # it may not be declined
    may_evict: bool = False  # smaller batches may be sent away for it, as others have room


class Shelves:
    """Workers that have room to spare, by their batch, and the others, by their load."""

    def __init__(self) -> None:
        self.roomy: defaultdict[int, dict[str, None]] = defaultdict(dict)
        self.crowded: defaultdict[int, dict[str, None]] = defaultdict(dict)

    def shelf(self, report: LoadReport, batch: int) -> dict[str, None]:
        if report.spare > 0:
            return self.roomy[batch.bit_length()]
        return self.crowded[
            FULL_SHELF * report.is_full + int(LOAD_STEPS * math.log2(1 + report.load))
        ]


class Placement:
    def __init__(self) -> None:
        self.reports: dict[str, LoadReport] = {}
        self._shelves: defaultdict[tuple[Pool, str], Shelves] = defaultdict(Shelves)
        self._filed: dict[str, list[dict[str, None]]] = {}
        self._last: OrderedDict[int, str] = OrderedDict()

    def update(self, worker: str, report: LoadReport | None) -> None:
        """None for one that is gone."""
        self.reports.pop(worker, None)
        for shelf in self._filed.pop(worker, ()):
            del shelf[worker]
        if report is None or report.is_draining:
            return
        self.reports[worker], pool = report, POOLS[report.device]
        batches = {"": report.requests} | report.models  # every worker is filed under no model too
        self._filed[worker] = [self._shelves[pool, m].shelf(report, n) for m, n in batches.items()]
        for shelf in self._filed[worker]:
            shelf[worker] = None

    def placed(self, worker: str, need: Need) -> LoadReport:
        """Count a request until the worker's next report does. Gives the one that counts it."""
        report = self.reports[worker]
        report.load += report.load / report.requests if report.requests else LOAD_OF_ONE
        report.requests += 1
        report.places -= 1
        report.spare = min(report.spare - 1, report.places)
        report.models[need.model] = report.models.get(need.model, 0) + 1
        self.update(worker, report)
        for key in (need.version, need.prefix):
            self._last[key] = worker
            self._last.move_to_end(key)
        while len(self._last) > REMEMBERED:
            self._last.popitem(last=False)
        return report

    def declined(self, worker: str, counted: LoadReport | None) -> None:
        """Its place is free again. The load stays counted, as the worker has more than it told."""
        if counted and self.reports.get(worker) is counted:
            counted.places += 1
            self.update(worker, counted)

    def candidates(self, need: Need) -> list[str]:
        """Another copy of a model takes memory from other models, so busy workers load it last."""
        reports, shelves = self.reports, self._shelves
        found = [worker for pool in need.pools for worker in self._holders(pool, need)]
        busy = [w for pool in need.pools for w in _first(shelves[pool, need.model].crowded)]
        if busy := [worker for worker in busy if not reports[worker].is_full]:
            roomy = (w for pool in need.pools for w in _first(shelves[pool, ""].roomy))
            found += [worker for worker in roomy if not reports[worker].requests] + busy
        for pool in need.pools:
            every = shelves[pool, ""]
            found += _first(every.roomy, reverse=True) + _first(every.roomy) + _first(every.crowded)
        return list(dict.fromkeys(found))

    def search(self, need: Need) -> "Search":
        return Search(self, need)

    def _holders(self, pool: Pool, need: Need) -> list[str]:
        """Of those with the model and room, the largest batch first, so that small ones drain."""
        warm, cached = self._last.get(need.version), self._last.get(need.prefix)
        workers = _first(self._shelves[pool, need.model].roomy, reverse=True)
        for worker in (warm, cached):
            if worker and (report := self.reports.get(worker)):
                fits = POOLS[report.device] == pool and need.model in report.models
                workers += [worker] if fits and report.spare > 0 else []

        def rank(worker: str) -> tuple[int, bool, bool, float]:
            report = self.reports[worker]
            is_warm = worker in (warm, cached)
            size = report.models[need.model].bit_length()
            return -size, not is_warm, worker != cached, report.load

        return sorted(workers, key=rank)


class Search:
    """One request's offers. If all decline, it goes where it would do the least harm."""

    def __init__(self, placement: Placement, need: Need) -> None:
        self._placement = placement
        self._need = need
        self._untried = placement.candidates(need)
        self._harms_s: dict[str, float] = {}
        self._counted: LoadReport | None = None

    def next(self) -> Candidate | None:
        """None if no worker can run it."""
        reports = self._placement.reports
        self._untried = [worker for worker in self._untried if worker in reports]
        willing = [w for w, harm_s in self._harms_s.items() if w in reports and harm_s < math.inf]
        if willing and not self._untried and all(reports[w].is_full for w in willing):
            # In a burst, those that it began with can fill up before they have all declined.
            fresh = (w for w in self._placement.candidates(self._need) if w not in self._harms_s)
            self._untried = [w for w in fresh if not reports[w].is_full][:1]
        if self._untried:
            worker = self._untried.pop(0)
            has_room = any(reports[other].spare > 0 for other in self._untried)
            offer = Candidate(worker, not self._untried and not self._harms_s, has_room)
        elif declined := willing or [worker for worker in self._harms_s if worker in reports]:
            worker = min(declined, key=lambda w: (reports[w].is_full, self._harms_s[w]))
            offer = Candidate(worker, is_final=True)
        else:
            return None
        self._counted = self._placement.placed(offer.worker, self._need)
        return offer

    def declined(self, worker: str, harm_s: float) -> None:
        self._harms_s[worker] = harm_s
        self._placement.declined(worker, self._counted)


def _first(shelves: dict[int, dict[str, None]], reverse: bool = False) -> list[str]:
    workers: Iterator[str] = (w for key in sorted(shelves, reverse=reverse) for w in shelves[key])
    return list(islice(workers, OFFERS))
