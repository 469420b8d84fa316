"""Which tokens each constrained answer may go on with.

A tenant's masks are computed in a process of its own, so a slow grammar delays nobody else. A
request is not ready until its mask is there.
"""

import itertools
import logging
import math
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

import msgspec

from sublet import limits
from sublet.errors import InvalidInput, SubletError
from sublet.loader.packed import PackedFile
from sublet.sandbox.confined import Confined, Failed
from sublet.store.artifacts import Artifacts
from sublet.text.detokenizer import TokenizerIndex
from sublet.worker.request_state import RequestState
from sublet.worker.request_table import RequestTable

# A step waits for masks that are likely to come soon, rather than go without their requests.
WAIT_SHARE = 0.25  # of the last step's time
LEAST_WAIT_S, MOST_WAIT_S = 0.002, 0.05

Reply = tuple[int, bytes | None] | str  # as in mask_process.py, which would bring llguidance here
REPLIES = list[Reply]
Round = dict[int, bytes | SubletError]  # by the answers' numbers

log = logging.getLogger(__name__)


class Matchers:
    """One tenant's process. Its methods run on one thread, which is not the step loop's."""

    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts
        self._process: Confined | None = None
        self._consumed: dict[int, int] = {}  # how many of each request's tokens the process has
        self._files: dict[int, PackedFile] = {}  # an open one stays in the node's cache
        self._known: dict[int, bytes] = {}  # masks, by the keys of mask_process.py

    def masks(self, due: dict[int, RequestState], live: set[int]) -> Round:
        try:
            return self._ask(due, live)
        except Exception as error:
            is_fresh = not self._consumed
            self._process, self._consumed = None, {}
            if len(due) == 1 and is_fresh:
                return dict.fromkeys(due, _failure(error))
        # One by one and from their tokens, so that the answer at fault fails alone.
        return {number: self.masks({number: due[number]}, live)[number] for number in due}

    def _ask(self, due: dict[int, RequestState], live: set[int]) -> Round:
        if self._process is None:
            self._process = Confined("sublet.worker.grammar.mask_process")
        steps = [self._step(number, answer) for number, answer in due.items()]
        replies = self._process.ask(steps, list(self._consumed.keys() - live))
        self._consumed = {number: n for number, n in self._consumed.items() if number in live}
        self._files = {number: file for number, file in self._files.items() if number in live}
        self._consumed |= {number: len(answer.request.tokens) for number, answer in due.items()}
        masks = msgspec.convert(replies, REPLIES)
        return {number: self._mask(reply) for number, reply in zip(due, masks, strict=True)}

    def _mask(self, reply: Reply) -> bytes | SubletError:
        if isinstance(reply, str):
            return _failure(reply)
        key, mask = reply
        if mask is not None:
            self._known[key] = mask
        return self._known[key]

    def _step(self, number: int, answer: RequestState) -> list[Any]:
        command, tokens = answer.command, answer.request.tokens
        if number in self._consumed:
            return [number, tokens[self._consumed[number] :], None]
        path = self._artifacts.path(command.target.tokenizer)
        file = self._files[number] = PackedFile.open(path)
        setup = [command.grammar, command.end_tokens, str(path), *places(file)]
        return [number, tokens[len(command.prompt) :], setup]


class Lane:
    def __init__(self, artifacts: Artifacts) -> None:
        self.answers: dict[int, RequestState] = {}
        self.matchers = Matchers(artifacts)
        self.thread = futures.ThreadPoolExecutor(1, "masks")
        self.round: futures.Future[Round] | None = None
        self.round_s = math.inf  # how long the last one took
        self.kept_until_s = 0.0

    def run(self, due: dict[int, RequestState], live: set[int]) -> Round:
        began_s = time.monotonic()
        masks = self.matchers.masks(due, live)
        self.round_s = time.monotonic() - began_s
        return masks


class Masks:
    def __init__(
        self,
        artifacts: Artifacts,
        answers: RequestTable,
        post: Callable[[Callable[[], object]], None],
    ) -> None:
        """`post` wakes the step loop."""
        self._artifacts = artifacts
        self._answers = answers
        self._post = post
        self._lanes: dict[str, Lane] = {}  # by tenant, the least recently used first
        self._numbers = itertools.count()
        self._refreshed_s = 0.0

    def add(self, answer: RequestState) -> None:
        if answer.command.grammar is not None:
            tenant = answer.command.tenant.id
            lane = self._lanes.pop(tenant) if tenant in self._lanes else Lane(self._artifacts)
            self._lanes[tenant] = lane
            lane.answers[next(self._numbers)] = answer

    def refresh(self) -> None:
        """Call this before each plan."""
        if not self._lanes:
            return
        now_s = time.monotonic()
        wait_s = min(max(LEAST_WAIT_S, WAIT_SHARE * (now_s - self._refreshed_s)), MOST_WAIT_S)
        started = {lane: one for lane in self._lanes.values() if (one := self._start(lane, now_s))}
        # A round that is not waited for runs beside a pass, which slows it. Were that enough to
        # leave it out again, a tenant's answers would split into two batches that take turns.
        likely = [one for lane, one in started.items() if lane.round_s * WAIT_SHARE <= wait_s]
        futures.wait(likely, wait_s)
        for lane, one in started.items():
            self._collect(lane)
            if lane.round:
                one.add_done_callback(lambda _: self._post(lambda: None))
        self._drop_idle(now_s)
        self._refreshed_s = time.monotonic()

    def _start(self, lane: Lane, now_s: float) -> futures.Future[Round] | None:
        self._collect(lane)
        if lane.answers:
            keep_s = max(answer.command.target.keep_alive_s for answer in lane.answers.values())
            lane.kept_until_s = now_s + keep_s
        lane.answers = {n: a for n, a in lane.answers.items() if a.request in self._answers}
        due = {n: answer for n, answer in lane.answers.items() if answer.request.is_masking}
        if lane.round or not due:
            return None
        lane.round = lane.thread.submit(lane.run, due, set(lane.answers))
        return lane.round

    def _collect(self, lane: Lane) -> None:
        if not lane.round or not lane.round.done():
            return
        masks, lane.round = lane.round.result(), None
        for number, mask in masks.items():
            answer = lane.answers.get(number)
            if answer is None or answer.request not in self._answers:
                continue
            if isinstance(mask, SubletError):
                self._answers.end(answer.request, "error", mask)
            else:
                answer.mask, answer.request.is_masking = mask, False

    def _drop_idle(self, now_s: float) -> None:
        """A process and a thread end with the last reference to them."""
        idle = [name for name, lane in self._lanes.items() if not lane.answers and not lane.round]
        for place, tenant in enumerate(reversed(idle)):
            if place >= limits.MAX_IDLE_MASK_PROCESSES or now_s > self._lanes[tenant].kept_until_s:
                del self._lanes[tenant]


def places(file: PackedFile) -> list[tuple[int, int]]:
    """Where a tokenizer's file has the arrays that `grammar_process` reads, and their sizes."""
    index = file.index(TokenizerIndex)
    arrays = (index.spellings, index.bounds, index.controls)
    return [(array.offset_bytes, file.array(array).nbytes) for array in arrays]


def _failure(cause: Exception | str) -> SubletError:
    if isinstance(cause, SubletError):
        return cause
    if not isinstance(cause, Failed | str):
        log.error("A mask could not be computed", exc_info=cause)
        return SubletError("The engine failed on this request's schema.")
    message = f"The answer could not be kept to its schema: {str(cause).removesuffix('.')}."
    return InvalidInput(message, code="grammar_failed")
