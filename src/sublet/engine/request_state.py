"""The one owner of a request in a worker: where it came from, and what it has given so far."""

from abc import ABC, abstractmethod
from queue import SimpleQueue
from typing import Generic, NamedTuple

from sublet.allocator.request import Prompt, Request
from sublet.engine.step import StepOutput, Work
from sublet.errors import SubletError
from sublet.protocol.events import Failure, Finish, LoadReport, Outcome, Reason, RequestEvent, Start
from sublet.protocol.requests import Input, Offer


class Session:
    """One gateway's requests, and the events on their way to it."""

    def __init__(self) -> None:
        self.requests: dict[str, Request] = {}
        self.outbox: SimpleQueue[list[RequestEvent] | LoadReport | None] = SimpleQueue()


class Arrival(NamedTuple):
    session: Session
    input: Input
    prompt: Prompt  # the input's, as the scheduler sees it
    offer: Offer


class RequestState(ABC, Generic[Work, StepOutput]):
    def __init__(self, arrival: Arrival, request: Request, is_cold: bool) -> None:
        self.session, self.input, _, self.offer = arrival
        self.request = request
        self.crashes = 0
        self.is_cancelled = False
        self.is_leaving = False  # for another worker
        # A gateway judges a suspect by the tokens that reached it before a crash.
        self.is_urgent = bool(
            request.tier == "priority" or request.slo.tbt_ms or self.offer.is_suspect
        )
        self.load_s = 0.0
        self.began_s: float | None = None  # the first work on it
        self._is_cold = is_cold

    @abstractmethod
    def work(self, rows: int, variant: str | None, draft: list[int]) -> Work:
        """What a runner needs to compute its next tokens. This changes nothing."""

    @abstractmethod
    def accept(self, output: StepOutput) -> list[int]:
        """Take in a step's output. Gives the tokens that it keeps, for the scheduler to commit."""

    @abstractmethod
    def event(self, now_s: float) -> Outcome | None:
        """What that commit means to its gateway. Nothing, while the prompt is still being read."""

    def finish(self, reason: Reason, error: SubletError | None = None) -> Finish:
        request = self.request
        return Finish(
            reason,
            input_tokens=min(request.reached, request.prompt_tokens),
            cached_tokens=request.cached_tokens,
            output_tokens=request.output_tokens - len(self.offer.generated),
            failure=Failure.of(error) if error else None,
            slo_met=request.is_on_time and reason in ("stop", "length"),
        )

    def _start(self, now_s: float) -> Start:
        began_s = self.began_s or now_s
        queue_s = max(0, began_s - self.request.arrival_s - self.load_s)
        times_ms = (round(1000 * seconds, 2) for seconds in (queue_s, self.load_s, now_s - began_s))
        queue_ms, load_ms, prefill_ms = times_ms
        return Start(self._is_cold, queue_ms, load_ms, prefill_ms, self.request.cached_tokens)
