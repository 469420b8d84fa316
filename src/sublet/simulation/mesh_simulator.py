"""Several simulated devices behind the real placement, with a whole model for each function."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sublet.allocator.admission import ACCEPT, Decision
from sublet.allocator.cache.blocks import BlockPool
from sublet.allocator.placement.router import Need, Placement
from sublet.allocator.prediction.latency import Costs, Latency
from sublet.allocator.request import Request
from sublet.allocator.residency.instances import Instance
from sublet.allocator.residency.memory import Item
from sublet.allocator.slo_tracker import TBT_S, default_ttft_s
from sublet.simulation.simulator import KEEP_ALIVE_S, Device, Simulation
from sublet.simulation.workload import Outcome, WorkloadCall

TICK_S = 0.25  # between two reports, and two tries of a call that waits


class ModelOnDevice(NamedTuple):
    costs: Costs
    size_bytes: int
    block_bytes: int
    load_s: float


@dataclass(eq=False)
class SimulatedRequest:
    call: WorkloadCall
    token_times_s: list[float] = field(default_factory=list)
    cold_s: float = 0.0  # that it waited for its model to load

    def is_within_slo(self, forgives_cold: bool) -> bool:
        call, times_s = self.call, self.token_times_s
        first_s = call.arrival_s + default_ttft_s(call.prompt_tokens) + forgives_cold * self.cold_s
        is_on_time = all(at_s <= first_s + TBT_S * index for index, at_s in enumerate(times_s))
        return is_on_time and len(times_s) == call.output_tokens


class Node(Simulation):
    def __init__(self, device: str, memory_bytes: int, models: Mapping[str, ModelOnDevice]) -> None:
        super().__init__(Device(memory_bytes=memory_bytes, swap_bytes=0, yields=1))
        self.device = device
        self.answers: dict[Request, SimulatedRequest] = {}
        self.items = {name: self._item(name, model) for name, model in models.items()}

    def run_until(self, time_s: float) -> None:
        """To the end of the pass that runs then."""
        while self.now_s < time_s:
            self.step(time_s)

    def request_of(self, answer: SimulatedRequest) -> Request:
        request = self.request_for(answer.call, generated=len(answer.token_times_s))
        request.arrival_s = answer.call.arrival_s
        return request

    def take(self, answer: SimulatedRequest, request: Request, decision: Decision) -> None:
        model = request.instance.model
        if model.state != "ready" and not answer.token_times_s:
            answer.cold_s = model.load_s
        self.scheduler.add(request, 1.0, self.now_s, decision)
        outcome = Outcome(answer.call, answer.call.arrival_s, answer.token_times_s)
        self.live[request], self.answers[request] = (outcome, answer.token_times_s, ()), answer

    def _item(self, name: str, model: ModelOnDevice) -> Item:
        pool = BlockPool(model.block_bytes, self.memory.capacity_bytes)
        item = Item("model", name, model.size_bytes, pool=pool, latency=Latency(model.costs))
        item.load_s, self._truths[item] = model.load_s, Latency(model.costs)
        return item

    def _instance(self, call: WorkloadCall) -> Instance:
        key, item = (call.tenant, call.function), self.items[call.function]
        return self.instances.known.get(key) or Instance(*key, (item,), item, KEEP_ALIVE_S)


class Mesh:
    """Sublet's way: offers in the placement's order, each decided by its worker."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = {str(index): node for index, node in enumerate(nodes)}
        self._placement = Placement()

    def run(self, calls: Iterable[WorkloadCall], end_s: float) -> list[SimulatedRequest]:
        """The calls are in order of arrival. Nothing counts that is unfinished at `end_s`."""
        answers, tick_s = [SimulatedRequest(call) for call in calls], 0.0
        for answer in [*answers, None]:
            at_s = answer.call.arrival_s if answer else end_s
            while tick_s <= at_s:
                self._advance(tick_s)
                self._tick(tick_s)
                tick_s += TICK_S
            if answer:
                self._advance(at_s)
                self._place(answer)
        return answers

    def _advance(self, time_s: float) -> None:
        for node in self.nodes.values():
            node.run_until(time_s)

    def _tick(self, now_s: float) -> None:
        for name, node in self.nodes.items():
            self._placement.update(name, node.scheduler.report(node.device))

    def _place(self, answer: SimulatedRequest) -> None:
        name = answer.call.function
        search = self._placement.search(Need(name, hash(name), id(answer)))
        while offer := search.next():
            node = self.nodes[offer.worker]
            request, admission = node.request_of(answer), node.scheduler.admission
            decision = admission.decide(request, node.now_s, not offer.is_final, offer.may_evict)
            if decision.verdict == "decline":
                search.declined(offer.worker, decision.harm_s)
                continue
            node.take(answer, request, decision)
            for victim in decision.victims:
                node.end(victim)
            for victim in decision.victims:
                self._place(node.answers.pop(victim))
            return


class OneModelEach(Mesh):
    """The baseline. It sees every device as it is now, and drops a call that can only be late."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        super().__init__(nodes)
        self._waiting: list[SimulatedRequest] = []

    def _tick(self, now_s: float) -> None:
        waiting, self._waiting = self._waiting, []
        for answer in waiting:
            if now_s < answer.call.arrival_s + default_ttft_s(answer.call.prompt_tokens):
                self._place(answer)

    def _place(self, answer: SimulatedRequest) -> None:
        def rank(node: Node) -> tuple[float, ...]:
            is_cold = node.items[answer.call.function].state == "absent"
            return is_cold, -len(node.live), node.device != "cpu", _last_use_s(node)

        for node in sorted(self.nodes.values(), key=rank):
            request = node.request_of(answer)
            model = request.instance.model
            if node.scheduler.admission.runners.keys() - {model}:
                continue
            if not node.scheduler.admission.decide(request, node.now_s, may_decline=True).harm_s:
                for other in [item for item in node.memory.resident if item is not model]:
                    node.instances.delete([other.name], node.now_s)
                node.take(answer, request, ACCEPT)
                return
        self._waiting.append(answer)


def _last_use_s(node: Node) -> float:
    return max((one.idle_since_s for one in node.instances.known.values()), default=-math.inf)
