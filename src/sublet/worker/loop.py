"""A worker's one loop, for any engine. All of the worker's state belongs to its thread."""

import logging
import math
import sys
import time
from dataclasses import dataclass
from weakref import WeakValueDictionary

import msgspec

from sublet.allocator.request import Prompt
from sublet.engine.core import EngineCore
from sublet.engine.request_state import Arrival, Session
from sublet.errors import SubletError
from sublet.protocol.events import Aborted, Declined, Failure, Finish
from sublet.protocol.requests import Abort, Add, Command, Embed, Input, Recall, decode_input
from sublet.store.artifacts import Store
from sublet.worker.downloads import Downloads

# What a queued input takes for each token, with its share of a cache key, and for each
# log-probability of its prompt that a choice gathers.
TOKEN_BYTES, LOGPROB_BYTES = 10, 120

log = logging.getLogger(__name__)


@dataclass(eq=False, kw_only=True)
class SharedInput(Prompt):
    input: Input


class WorkerLoop:
    def __init__(self, engine: EngineCore, artifacts: Store) -> None:
        self.engine = engine
        self._inputs: WeakValueDictionary[tuple[Session, str], SharedInput] = WeakValueDictionary()
        self._downloads = Downloads(artifacts, engine.inbox.post, self._admit, self._refuse)
        self._is_stopping = False

    def run(self) -> None:
        engine = self.engine
        try:
            while engine.requests or not self._is_stopping:
                self._downloads.review(time.monotonic())
                if until_s := engine.step():
                    engine.wait(until_s - time.monotonic())
                engine.listen()
        finally:
            engine.close()

    def stop(self) -> None:
        """End `run` once no request is left."""
        self._is_stopping = True

    def obey(self, session: Session, commands: list[Command]) -> None:
        for command in commands:
            if isinstance(command, Add):
                self._add(session, command)
            elif isinstance(command, Recall):
                if request := session.requests.get(command.id):
                    self.engine.recall(request)
            elif request := session.requests.get(command.id):
                self.engine.abort(request)
            elif self._downloads.cancel(session, command.id):
                self.engine.requests.tell(session, Aborted(command.id, Finish("cancelled")))

    def hang_up(self, session: Session) -> None:
        self.obey(session, [Abort(id) for id in session.requests])
        self._downloads.hang_up(session)

    def _add(self, session: Session, command: Add) -> None:
        if (shared := self._inputs.get((session, command.input_id))) is None:
            try:
                input = decode_input(command.input)
            except msgspec.DecodeError:
                log.exception("Request %s could not be read", command.input_id)
                unreadable = SubletError("The worker could not read this request.")
                for offer in command.offers:
                    self._fail(session, offer.id, unreadable)
                return
            size_bytes = _size_bytes(input, len(command.offers))
            shared = SharedInput(input.tokens, size_bytes, input=input)
            self._inputs[session, command.input_id] = shared
        for offer in command.offers:
            arrival = Arrival(session, shared.input, shared, offer)
            if self.engine.has_files(shared.input) or not self._downloads.hold(arrival):
                self._admit(arrival)

    def _admit(self, arrival: Arrival) -> None:
        try:
            decision = self.engine.add(arrival)
        except SubletError as error:
            self._refuse(arrival, error)
        else:
            if decision.verdict == "decline":
                self._decline(arrival, decision.harm_s)

    def _refuse(self, arrival: Arrival, error: SubletError) -> None:
        if arrival.offer.may_decline:  # another may have more memory, a shorter queue or the file
            self._decline(arrival, math.inf)
        else:
            self._fail(arrival.session, arrival.offer.id, error)

    def _fail(self, session: Session, id: str, error: SubletError) -> None:
        self.engine.requests.tell(session, Aborted(id, Finish("error", failure=Failure.of(error))))

    def _decline(self, arrival: Arrival, harm_s: float) -> None:
        self.engine.scheduler.counters["declined"] += 1
        self.engine.requests.tell(arrival.session, Declined(arrival.offer.id, harm_s))


def _size_bytes(input: Input, choices: int) -> int:
    tokens = len(input.tokens)
    if isinstance(input, Embed):
        return tokens * TOKEN_BYTES
    numbers = len(input.sampling.logit_bias) + len(input.stop_tokens)
    if input.score_prompt:
        numbers += choices * tokens * (1 + (input.top_logprobs or 0))
    texts_bytes = sum(map(sys.getsizeof, [input.grammar, *input.stop, *input.framing]))
    if restrictions := input.restrictions:
        numbers += sum(len(first) + len(last) for first, last in restrictions.bad_tokens.items())
        texts_bytes += choices * restrictions.vocab_size // 8  # each one's mask
    return tokens * TOKEN_BYTES + numbers * LOGPROB_BYTES + texts_bytes
