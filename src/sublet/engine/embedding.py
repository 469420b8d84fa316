"""Requests that give a vector for each text: an embedding, or a classifier's scores."""

from itertools import accumulate, pairwise, repeat
from typing import Generic

from sublet.allocator.request import Request
from sublet.allocator.residency.instances import Instance
from sublet.engine.request_state import Arrival, RequestState
from sublet.engine.step import Averaging, Pooled, Sampled, Slice, StepOutput, Text, Texts, Work
from sublet.protocol.events import Embedded
from sublet.protocol.requests import Embed


class VectorState(RequestState[Work, StepOutput], Generic[Work, StepOutput]):
    input: Embed

    def __init__(self, arrival: Arrival, instance: Instance, is_cold: bool, now_s: float) -> None:
        input, offer = arrival.input, arrival.offer
        arrival_s, terms = now_s - offer.waited_s, (input.tier, input.slo, input.workflow)
        request = Request(offer.id, instance, arrival.prompt, 0, arrival_s, *terms, known_length=0)
        super().__init__(arrival, request, is_cold)
        self._vectors = b""

    def event(self, now_s: float) -> Embedded | None:
        if self.request.pending:
            return None
        return Embedded(self.request.id, self._vectors, self._start(now_s), self.finish("stop"))


class GraphState(VectorState[Texts, Pooled]):
    """A few texts, which run whole in one step."""

    def work(self, rows: int, variant: str | None, draft: list[int]) -> Texts:
        input = self.input
        bounds = pairwise(accumulate(input.lengths, initial=0))
        texts = (self.request.span(start, end) for start, end in bounds)
        return list(
            map(Text, texts, input.typed_from or repeat(None), input.pooled_from or repeat(0))
        )

    def accept(self, output: Pooled) -> list[int]:
        self._vectors = output.vectors
        return []


class DecoderState(VectorState[Slice, Sampled]):
    """One text, which is read as any prompt is: in pieces, and in the same steps as chats."""

    def __init__(self, arrival: Arrival, instance: Instance, is_cold: bool, now_s: float) -> None:
        super().__init__(arrival, instance, is_cold, now_s)
        self._first = self._next = self.input.pooled_from[0]  # of the states to average
        self._step_end = 0
        if self._first < self.request.prompt_tokens - 1:
            self.request.unscored_from = self._first

    def work(self, rows: int, variant: str | None, draft: list[int]) -> Slice:
        request = self.request
        start = request.computed
        end = self._step_end = start + rows
        part = Slice(request.span(start, end), start, request.blocks, variant)
        part.states, part.is_long = request.step_states(rows), request.is_long
        if end > self._next:  # after a preemption, some positions come again
            count = end - self._first if end == request.prompt_tokens else None
            part.averaging = Averaging(end - self._next, self._vectors, count)
        return part

    def accept(self, output: Sampled) -> list[int]:
        if output.vector:
            self._vectors, self._next = output.vector, self._step_end
        return []
