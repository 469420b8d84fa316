"""Which tokens each constrained answer may go on with.

A tenant's masks are computed in a process of its own, so a slow grammar delays nobody else. While
its rounds are quick, they run during the pass, which needs its masks only at its end. Otherwise a
request is not ready until its mask is there.
"""

import itertools
import logging
import math
import time
from collections.abc import Callable, Collection
from concurrent import futures
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from sublet import limits
from sublet.allocator.request import Prompt, Request
from sublet.engine.generation import GenerationState
from sublet.engine.request_table import RequestTable
from sublet.engine.step import Slice
from sublet.errors import InvalidInput, SubletError
from sublet.loader.packed import PackedFile
from sublet.protocol.requests import Generate
from sublet.sandbox.confined import Confined, Failed
from sublet.store.artifacts import Artifacts
from sublet.text.detokenizer import TokenizerIndex

# A step waits for masks that are likely to come soon, rather than go without their requests.
WAIT_SHARE = 0.25  # of the last step's time
LEAST_WAIT_S, MOST_WAIT_S = 0.002, 0.05

Keyed = tuple[int, bytes | None]  # as in mask_process.py, which would bring llguidance here
REPLIES = list[list[Keyed] | str]
Round = dict[int, list[bytes] | SubletError]  # by the answers' numbers
Drafts = dict[Request, list[int]]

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

    def masks(self, due: dict[int, Numbered], live: set[int], drafts: Drafts) -> Round:
        """`live` has the numbers of all answers under way, and of their grammars."""
        grammars = {one.grammar for one in due.values()}
        is_fresh = self._process is None
        try:
            return self._ask(due, live, drafts)
        except Exception as error:
            self._process, self._consumed, self._files = None, {}, {}
            if len(grammars) == 1 and is_fresh and not drafts:
                return dict.fromkeys(due, _failure(error))
        # Call by call and from their tokens, so that the one at fault fails alone.
        masks: Round = {}
        for grammar in grammars:
            own = {n: one for n, one in due.items() if one.grammar == grammar}
            masks |= self.masks(own, live, {})
        return masks

    def _ask(self, due: dict[int, Numbered], live: set[int], drafts: Drafts) -> Round:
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
            new = output[self._consumed.get(number, 0) :]
            steps.append([number, grammar, new, drafts.get(state.request, [])])
            self._consumed[number] = len(output)
        replies = msgspec.convert(self._process.ask(setups, steps, ended), REPLIES)
        return {
            number: _failure(reply) if isinstance(reply, str) else list(map(self._mask, reply))
            for number, reply in zip(due, replies, strict=True)
        }

    def _mask(self, keyed: Keyed) -> bytes:
        key, mask = keyed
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
        self.failures: dict[int, SubletError] = {}  # that wait for their requests' pass to end
        self.matchers = Matchers(artifacts)
        self.thread = futures.ThreadPoolExecutor(1, "masks")
        self.round: futures.Future[Round] | None = None
        self.round_s = math.inf  # how long the last one took
        self.kept_until_s = 0.0

    def due(self) -> dict[int, Numbered]:
        answers = self.answers.items()
        return {n: one for n, one in answers if not one.state.masks and n not in self.failures}

    def collect(self) -> None:
        if self.round and self.round.done():
            masks, self.round = self.round.result(), None
            for number in masks.keys() & self.answers.keys():
                if isinstance(own := masks[number], SubletError):
                    self.failures[number] = own
                else:
                    self.answers[number].state.allow(own)

    def run(self, due: dict[int, Numbered], live: set[int], drafts: Drafts) -> Round:
        began_s = time.monotonic()
        masks = self.matchers.masks(due, live, drafts)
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
        self._wait_s = LEAST_WAIT_S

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
        self._wait_s = min(max(LEAST_WAIT_S, WAIT_SHARE * (now_s - self._refreshed_s)), MOST_WAIT_S)
        likely = []
        for lane in self._lanes.values():
            self._review(lane, now_s)
            due = lane.due()
            is_deferred = not lane.round and all(self._may_defer(lane, one) for one in due.values())
            for one in due.values():
                one.state.request.is_masking = not is_deferred
            if not is_deferred and not lane.round:
                started = self._start(lane, due, {})
                # A round that is not waited for runs beside a pass, which slows it. Were that
                # enough to leave it out again, a tenant's answers would split into two batches.
                likely += [started] if lane.round_s * WAIT_SHARE <= self._wait_s else []
        if likely:
            futures.wait(likely, self._wait_s)
            for lane in self._lanes.values():
                self._review(lane, now_s)
        self._drop_idle(now_s)
        self._refreshed_s = time.monotonic()

    def begin(self, requests: Collection[Request], drafts: Drafts) -> None:
        """A pass begins. The masks that it still lacks are computed meanwhile."""
        for lane in self._lanes.values():
            due = {n: one for n, one in lane.due().items() if one.state.request in requests}
            if due and not lane.round:
                self._start(lane, due, drafts)

    def fill(self, slices: dict[Request, Slice]) -> None:
        """Give these their masks. One whose mask is late is computed again."""
        own = [
            (lane, one.state)
            for lane in self._lanes.values()
            for one in lane.answers.values()
            if one.state.request in slices
        ]
        rounds = {lane.round for lane, state in own if lane.round and not state.masks}
        futures.wait(rounds, self._wait_s)
        for lane, state in own:
            lane.collect()
            slices[state.request].masks = state.masks

    def _may_defer(self, lane: Lane, answer: Numbered) -> bool:
        """An isolated process is sent its masks with its step, so no pass hides their time."""
        share = 1 if answer.state.input.target.isolated else WAIT_SHARE
        return answer.state.request.is_decoding and lane.round_s * share <= self._wait_s

    def _start(self, lane: Lane, due: dict[int, Numbered], drafts: Drafts) -> futures.Future[Round]:
        live = {*lane.answers, *(one.grammar for one in lane.answers.values())}
        lane.round = lane.thread.submit(lane.run, due, live, drafts)
        post = self._post
        lane.round.add_done_callback(lambda _: post(lambda: None))
        return lane.round

    def _review(self, lane: Lane, now_s: float) -> None:
        lane.collect()
        if lane.answers:
            keep_s = max(one.state.input.target.keep_alive_s for one in lane.answers.values())
            lane.kept_until_s = now_s + keep_s
        for number, error in lane.failures.items():
            request = lane.answers[number].state.request
            if request in self._requests and not request.is_in_pass:
                self._requests.fail(request, error)
        lane.answers = {n: a for n, a in lane.answers.items() if a.state.request in self._requests}
        lane.failures = {n: error for n, error in lane.failures.items() if n in lane.answers}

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
