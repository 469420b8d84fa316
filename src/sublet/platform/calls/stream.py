"""The one owner of a choice in the gateway: one unbroken stream, however many workers serve it."""

import asyncio
import time
from array import array
from collections import deque
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from sublet import limits
from sublet.allocator.placement.router import ANY_POOL, Need, Pool, Search
from sublet.errors import InvalidInput, SubletError
from sublet.protocol import wire
from sublet.protocol.events import Aborted, Failure, Finish, Generated, Outcome
from sublet.protocol.requests import Input, Target, encode_input
from sublet.worker import tracing

PREFIX_TOKENS = 64  # prompts that agree this far are likely to share cached KV
BATCH_EVENTS = 1024
LOGPROB_BYTES = 64  # about what one takes in a reply

Events = list[tuple[int, Outcome]]  # each with the index of its stream


class EncodedInput:
    """A prompt with all that its choices share, ready for any worker."""

    def __init__(self, id: str, input: Input) -> None:
        self.id, self.prompt_tokens = id, len(input.tokens)
        self.encoded = encode_input(input)
        if len(self.encoded) > wire.MAX_INPUT_BYTES:
            raise InvalidInput(
                f"A prompt and its schemas may take {wire.MAX_INPUT_BYTES // limits.MIB} MiB once "
                "they are compiled. Make them smaller."
            )
        target, version = input.target, (input.tenant.id, input.target.id)
        prefix = hash((version, *input.tokens[:PREFIX_TOKENS]))
        self.need = Need(target.model, hash(version), prefix, pools_for(target))
        self.trace_parent = tracing.parent()


class Backlog:
    """A call's events wait here, so that no client slows a worker. A slow reader's are packed."""

    def __init__(self) -> None:
        self.is_wanted = True  # if not, only the news that something has come is kept
        self.refusal: SubletError | None = None  # why it takes no more
        self._reserve: Callable[[int], None] = lambda _: None
        self._is_kept, self._reserved_bytes = True, 0
        self._packed: deque[bytes] = deque()
        self._events: Events = []
        self._arrived = asyncio.Event()

    def __bool__(self) -> bool:
        return bool(self._packed or self._events)

    def count_in(self, reserve: Callable[[int], None], is_kept: bool) -> None:
        """Its text and scores count until they are taken, or for good if the reply keeps them."""
        self._reserve, self._is_kept = reserve, is_kept

    def put(self, index: int, event: Outcome) -> None:
        if self.is_wanted and not self.refusal:
            self._count(event)
            if len(self._events) >= BATCH_EVENTS:
                self._packed.append(msgspec.msgpack.encode(self._events))
                self._events = []
            self._events.append((index, event))
        self._arrived.set()

    async def wait(self) -> None:
        """Until there is something to take, or else until the next event."""
        if self and self.is_wanted:
            await asyncio.sleep(0)
        else:
            self._arrived.clear()
            await self._arrived.wait()

    def take(self) -> Events:
        """The oldest."""
        if self._packed:
            return msgspec.msgpack.decode(self._packed.popleft(), type=Events)
        if not self._is_kept:
            self._reserve(-self._reserved_bytes)
            self._reserved_bytes = 0
        events, self._events = self._events, []
        return events

    def _count(self, event: Outcome) -> None:
        if isinstance(event, Generated):
            scores = [*event.prompt_logprobs, *(t.logprobs for t in event.tokens if t.logprobs)]
            size_bytes = sum(len(token.text.encode()) for token in event.tokens)
            size_bytes += LOGPROB_BYTES * sum(len(score.top) + 1 for score in scores)
            try:
                self._reserve(size_bytes)
                self._reserved_bytes += size_bytes
            except SubletError as refusal:
                self.refusal = refusal


class Stream:
    """Work that a worker repeats, to get to where another stopped, is not counted."""

    def __init__(self, input: EncodedInput, choice: int, index: int, backlog: Backlog) -> None:
        self.id = f"{input.id}.{choice}"
        self.input, self.choice, self.index = input, choice, index
        self.tokens = array("I")
        self.finish: Finish | None = None
        self.served_by: str | None = None  # the last worker to do so
        self.cached_tokens: int | None = None  # once it has started
        self._backlog = backlog
        self._is_late = self._has_moved = False

        # Its place, which the dispatcher keeps
        self.arrival_s = time.monotonic()
        self.worker: str | None = None
        self.search: Search | None = None
        self.pending_s = 0.0  # since when it has waited for any worker
        self.crashes = self.failovers = 0
        self.trial_end = 0  # it is on trial until it has this many tokens
        self.is_cancelled = False

    def move(self, worker: str) -> None:
        self.worker, self._has_moved = worker, self.cached_tokens is not None

    def take(self, event: Outcome) -> None:
        if not isinstance(event, Aborted) and event.start:
            if self.cached_tokens is None:
                self.cached_tokens = event.start.cached_tokens
            elif isinstance(event, Generated):
                event.start = None
        if isinstance(event, Generated):
            self.tokens.extend([token.id for token in event.tokens])
            self._is_late |= event.is_late
        if event.finish:
            self.finish = event.finish = self._whole(event.finish)
        self._backlog.put(self.index, event)

    def end(self, error: SubletError | None = None) -> None:
        """For one that is on no worker: it is cancelled, or has failed."""
        finish = Finish("error", failure=Failure.of(error)) if error else Finish("cancelled")
        self.take(Aborted(self.id, finish))

    def _whole(self, finish: Finish) -> Finish:
        """The last worker counted only its own part."""
        if self.cached_tokens is None:
            return finish
        if finish.input_tokens and not self._has_moved:
            self.cached_tokens = finish.cached_tokens  # vLLM knows only at the end
        return replace(
            finish,
            input_tokens=self.input.prompt_tokens,
            cached_tokens=self.cached_tokens,
            output_tokens=len(self.tokens),
            slo_met=finish.slo_met and not self._is_late,
        )


def pools_for(target: Target) -> tuple[Pool, ...]:
    if target.needs_vllm:
        return ("vllm",)
    if target.isolated:
        return ("cpu",)
    return ("cpu", "cuda") if target.has_head else ANY_POOL
