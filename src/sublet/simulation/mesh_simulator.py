"""Several simulated devices behind the real placement."""

import contextlib
import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sublet.allocator.admission import ACCEPT, Decision
from sublet.allocator.cache.blocks import BlockPool
from sublet.allocator.placement.moves import Moves
from sublet.allocator.placement.router import Need, Placement
from sublet.allocator.prediction.latency import Costs, Latency
from sublet.allocator.request import Request
from sublet.allocator.residency.instances import Instance
from sublet.allocator.residency.memory import Item
from sublet.allocator.slo_tracker import default_ttft_s
from sublet.errors import Overloaded
from sublet.simulation.simulator import KEEP_ALIVE_S, Device, Simulation
from sublet.simulation.workload import Outcome, WorkloadCall, is_inside_slo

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
        outcome = Outcome(self.call, self.call.arrival_s, self.token_times_s)
        return is_inside_slo(outcome, forgives_cold * self.cold_s)


class Worker(Simulation):
    """Each function is an adapter of its one backbone, which it has loaded."""

    def __init__(self, device: Device) -> None:
        super().__init__(device._replace(yields=1))
        self.device = device.name
        self.answers: dict[Request, SimulatedRequest] = {}
        self._model.load_s = 0.0

    def model_of(self, call: WorkloadCall) -> str:
        return self._model.name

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
        with contextlib.suppress(Overloaded):
            self.scheduler.add(request, 1.0, self.now_s, decision)
            outcome = Outcome(answer.call, answer.call.arrival_s, answer.token_times_s)
            self.live[request], self.answers[request] = (outcome, answer.token_times_s, ()), answer


class Node(Worker):
    """Each function is a whole model."""

    def __init__(self, device: str, memory_bytes: int, models: Mapping[str, ModelOnDevice]) -> None:
        super().__init__(Device(memory_bytes=memory_bytes, swap_bytes=0, name=device))
        self.items = {name: self._item(name, model) for name, model in models.items()}

    def model_of(self, call: WorkloadCall) -> str:
        return call.function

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

    def __init__(self, nodes: Iterable[Worker]) -> None:
        self.nodes = {str(index): node for index, node in enumerate(nodes)}
        self._placement = Placement()
        self._moves: Moves[SimulatedRequest] = Moves(self._placement)
        self._requests: dict[SimulatedRequest, Request] = {}  # of those that had to queue

    def run(self, calls: Iterable[WorkloadCall], end_s: float) -> list[SimulatedRequest]:
        """The calls are in order of arrival. Nothing counts that is unfinished at `end_s`."""
        answers, tick_s = [SimulatedRequest(call) for call in calls], 0.0
        for answer in [*answers, None]:
            at_s = answer.call.arrival_s if answer else end_s
            while tick_s <= at_s:
                self._advance(tick_s)
                self._tick(tick_s)
                tick_s += TICK_S
                if self._is_idle():
                    tick_s = max(tick_s, at_s)
            if answer:
                self._advance(at_s)
                self._place(answer)
        return answers

    def _is_idle(self) -> bool:
        return not any(node.live for node in self.nodes.values())

    def _advance(self, time_s: float) -> None:
        for node in self.nodes.values():
            node.run_until(time_s)

    def _tick(self, now_s: float) -> None:
        for name, node in self.nodes.items():
            self._placement.update(name, node.scheduler.report(node.device))
        for answer, request in list(self._requests.items()):
            if answer.token_times_s or not request.instance.requests:
                self._moves.forget(answer)
                del self._requests[answer]
        for name in self.nodes:
            for answer, holder in self._moves.recalls(name):
                node, request = self.nodes[holder], self._requests[answer]
                if request in node.live and node.scheduler.is_only_queued(request):
                    node.end(request)
                    self._place(node.answers.pop(request))

    def _place(self, answer: SimulatedRequest) -> None:
        call = answer.call
        model = next(iter(self.nodes.values())).model_of(call)
        need = Need(model, zlib.crc32(call.function.encode()), id(answer))
        search = self._placement.search(need)
        while offer := search.next():
            node = self.nodes[offer.worker]
            if not node.has_room_for(call):
                if offer.is_final:
                    return
                search.declined(offer.worker, math.inf)
                continue
            request, admission = node.request_of(answer), node.scheduler.admission
            decision = admission.decide(request, node.now_s, not offer.is_final, offer.may_evict)
            if decision.verdict == "decline":
                search.declined(offer.worker, decision.harm_s)
                continue
            node.take(answer, request, decision)
            if offer.is_final and not answer.token_times_s:
                self._moves.queued(answer, offer.worker, need)
                self._requests[answer] = request
            for victim in decision.victims:
                node.end(victim)
            for victim in decision.victims:
                self._place(node.answers.pop(victim))
            return


class OneModelEach(Mesh):
    """The baseline. It sees every device as it is now, and drops a call that can only be late."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._nodes = list(nodes)
        super().__init__(self._nodes)
        self._waiting: list[SimulatedRequest] = []

    def _is_idle(self) -> bool:
        return not self._waiting and super()._is_idle()

    def _tick(self, now_s: float) -> None:
        waiting, self._waiting = self._waiting, []
        for answer in waiting:
            if now_s < answer.call.arrival_s + default_ttft_s(answer.call.prompt_tokens):
                self._place(answer)

    def _place(self, answer: SimulatedRequest) -> None:
        def rank(node: Node) -> tuple[float, ...]:
            is_cold = node.items[answer.call.function].state == "absent"
            return is_cold, -len(node.live), node.device != "cpu", _last_use_s(node)

        for node in sorted(self._nodes, key=rank):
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
