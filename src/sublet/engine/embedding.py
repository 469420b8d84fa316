"""A request for embeddings: a few texts, which run whole in one step."""

from itertools import accumulate, pairwise

from sublet.allocator.request import Request
from sublet.allocator.residency.instances import Instance
from sublet.engine.request_state import Arrival, RequestState
from sublet.engine.step import Pooled, Texts
from sublet.protocol.events import Embedded
from sublet.protocol.requests import Embed


class EmbeddingState(RequestState[Texts, Pooled]):
    input: Embed

    def __init__(self, arrival: Arrival, instance: Instance, is_cold: bool, now_s: float) -> None:
        input, offer = arrival.input, arrival.offer
        arrival_s, terms = now_s - offer.waited_s, (input.tier, input.slo, input.workflow)
        request = Request(offer.id, instance, arrival.prompt, 0, arrival_s, *terms, known_length=0)
        super().__init__(arrival, request, is_cold)
        self._vectors = b""

    def work(self, rows: int, variant: str | None, draft: list[int]) -> Texts:
        bounds = pairwise(accumulate(self.input.lengths, initial=0))
        return [self.request.span(start, end) for start, end in bounds]

    def accept(self, output: Pooled) -> list[int]:
        self._vectors = output.vectors
        return []

    def event(self, now_s: float) -> Embedded:
        return Embedded(self.request.id, self._vectors, self._start(now_s), self.finish("stop"))
