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
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from sublet import limits
from sublet.allocator.request import Prompt
from sublet.engine.generation import GenerationState
from sublet.engine.request_table import RequestTable
from sublet.errors import InvalidInput, SubletError
from sublet.loader.packed import PackedFile
from sublet.protocol.requests import Generate
from sublet.sandbox.confined import Confined, Failed
from sublet.store.artifacts import Artifacts
from sublet.text.detokenizer import TokenizerIndex

# A step waits for masks that are likely to come soon, rather than go without their requests.
WAIT_SHARE = 0.25  # of the last step's time
LEAST_WAIT_S, MOST_WAIT_S = 0.002, 0.05

Reply = tuple[int, bytes | None] | str  # as in mask_process.py, which would bring llguidance here
REPLIES = list[Reply]
Round = dict[int, bytes | SubletError]  # by the answers' numbers

log = logging.getLogger(__name__)


class Numbered(NamedTuple):
    state: GenerationState
    grammar: int  # the number that the choices of its input share


class Matchers:
    """One tenant's process. Its methods run on one thread, which is not the step loop's."""

    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts
        self._process: Confined | None = None
        self._consumed: dict[int, int] = {}  # how many of each answer's tokens the process has
        # For each grammar that it has. An open file stays in the node's cache.
        self._files: dict[int, PackedFile] = {}
        self._known: dict[int, bytes] = {}  # masks, by the keys of mask_process.py

    def masks(self, due: dict[int, Numbered], live: set[int]) -> Round:
        """`live` has the numbers of all answers under way, and of their grammars."""
        grammars = {one.grammar for one in due.values()}
        is_fresh = self._process is None
        try:
            return self._ask(due, live)
        except Exception as error:
            self._process, self._consumed, self._files = None, {}, {}
            if len(grammars) == 1 and is_fresh:
                return dict.fromkeys(due, _failure(error))
        # Call by call and from their tokens, so that the one at fault fails alone.
        masks: Round = {}
        for grammar in grammars:
            masks |= self.masks({n: one for n, one in due.items() if one.grammar == grammar}, live)
        return masks

    def _ask(self, due: dict[int, Numbered], live: set[int]) -> Round:
        if self._process is None:
            self._process = Confined("sublet.worker.grammar.mask_process")
        ended = list((self._consumed.keys() | self._files.keys()) - live)
        for number in ended:
            self._consumed.pop(number, None)
            self._files.pop(number, None)
        setups, steps = [], []
        for number, (state, grammar) in due.items():
            if grammar not in self._files:
                setups.append([grammar, self._setup(grammar, state.input)])
            output = state.request.output
            steps.append([number, grammar, output[self._consumed.get(number, 0) :]])
            self._consumed[number] = len(output)
        masks = msgspec.convert(self._process.ask(setups, steps, ended), REPLIES)
        return {number: self._mask(reply) for number, reply in zip(due, masks, strict=True)}

    def _mask(self, reply: Reply) -> bytes | SubletError:
        if isinstance(reply, str):
            return _failure(reply)
        key, mask = reply
        if mask is not None:
            self._known[key] = mask
        return self._known[key]

    def _setup(self, grammar: int, input: Generate) -> list[Any]:
        path = self._artifacts.path(input.target.tokenizer)
        file = self._files[grammar] = PackedFile.open(path)
        return [input.grammar, input.end_tokens, str(path), *places(file)]


class Lane:
    def __init__(self, artifacts: Artifacts) -> None:
        self.answers: dict[int, Numbered] = {}
        self.matchers = Matchers(artifacts)
        self.thread = futures.ThreadPoolExecutor(1, "masks")
        self.round: futures.Future[Round] | None = None
        self.round_s = math.inf  # how long the last one took
        self.kept_until_s = 0.0

    def run(self, due: dict[int, Numbered], live: set[int]) -> Round:
        began_s = time.monotonic()
        masks = self.matchers.masks(due, live)
        self.round_s = time.monotonic() - began_s
        return masks


class Masks:
    def __init__(
        self,
        artifacts: Artifacts,
        requests: RequestTable,
        post: Callable[[Callable[[], object]], None],
    ) -> None:
        """`post` wakes the step loop."""
        self._artifacts = artifacts
        self._requests = requests
        self._post = post
        self._lanes: dict[str, Lane] = {}  # by tenant, the least recently used first
        self._numbers = itertools.count()
        self._grammars: WeakKeyDictionary[Prompt, int] = WeakKeyDictionary()
        self._refreshed_s = 0.0

    def add(self, state: GenerationState) -> None:
        if state.input.grammar is not None:
            tenant, prompt = state.input.tenant.id, state.request.prompt
            lane = self._lanes.pop(tenant) if tenant in self._lanes else Lane(self._artifacts)
            self._lanes[tenant] = lane
            grammar = self._grammars.setdefault(prompt, next(self._numbers))
            lane.answers[next(self._numbers)] = Numbered(state, grammar)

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
            keep_s = max(one.state.input.target.keep_alive_s for one in lane.answers.values())
            lane.kept_until_s = now_s + keep_s
        answers = lane.answers = {
            n: one for n, one in lane.answers.items() if one.state.request in self._requests
        }
        due = {n: one for n, one in answers.items() if one.state.request.is_masking}
        if lane.round or not due:
            return None
        live = {*answers, *(one.grammar for one in answers.values())}
        lane.round = lane.thread.submit(lane.run, due, live)
        return lane.round

    def _collect(self, lane: Lane) -> None:
        if not lane.round or not lane.round.done():
            return
        masks, lane.round = lane.round.result(), None
        for number, mask in masks.items():
            one = lane.answers.get(number)
            if one is None or one.state.request not in self._requests:
                continue
            if isinstance(mask, SubletError):
                self._requests.fail(one.state.request, mask)
            else:
                one.state.allow(mask)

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
