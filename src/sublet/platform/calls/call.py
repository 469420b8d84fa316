"""A call's life: checked, its worst cost held, run on workers, and then charged exactly once."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, Self

import msgspec

from sublet import limits
from sublet.billing import caps
from sublet.billing.holds import Hold
from sublet.billing.prices import Scope
from sublet.billing.usage import Usage
from sublet.errors import Conflict, InvalidInput, SubletError
from sublet.functions.routing import Model
from sublet.platform.calls import costs
from sublet.platform.calls.records import CLIENT_LEFT, CallRecord
from sublet.platform.calls.requests import Request
from sublet.platform.calls.stream import Backlog, EncodedInput, Events, Stream
from sublet.platform.services import Services
from sublet.platform.tenants.keys import Caller
from sublet.protocol.events import Aborted, Finish, Generated, Start
from sublet.protocol.requests import Input
from sublet.protocol.sampling import Logprobs


class Output(msgspec.Struct, kw_only=True):
    """One token of a choice, as a reply is written from it. A choice's last may have no token."""

    start: Start | None = None
    prompt_scores: list[Logprobs] = []  # with `start`: for each prompt token but the first
    token: int | None = None
    score: Logprobs | None = None
    text_offset: int = 0
    text: str = ""
    finish: Finish | None = None


# Each output with the index of its choice, which counts through the prompts, n for each.
Outputs = list[tuple[int, Output]]


class Call(ABC):
    """Entering gives a call that has its first output, or raises the refusal.

    However the block is left, the hold has ended. A call that ends or is cancelled pays for the
    work done. One that fails pays for what its client has been given, if anything.
    """

    model: Model
    prompts: list[list[int]]
    start: Start
    usage: Usage  # once the last batch has been given out

    def __init__(
        self, services: Services, caller: Caller, request: Request, record: CallRecord
    ) -> None:
        self.request, self.record = request, record
        self.tier = caller.tenant.tier_for(request.tier)
        self.affordable_tokens: int | None = None  # for each choice, if the balance set the limit
        self.delivered = False  # set by whoever sends the client outputs ahead of the charge
        self._services, self._caller, self._ledger = services, caller, services.ledger
        self._received_at = time.monotonic()
        self._backlog = Backlog()
        self._streams: list[Stream] = []
        self._unstarted = deque[Stream]()
        self._given_tokens: dict[int, int] = {}  # by each stream that has begun
        self._unread: Outputs = []
        self._beginning: dict[str, Any] = {}  # the timings of its first output
        self._is_checked = self._is_started = self._cancelled = self._holding = False

    async def check(self) -> None:
        """Find the model, and make the refusals that cost nothing, ahead of any dear work."""
        if self._is_checked:
            return
        services, caller, record = self._services, self._caller, self.record
        model = await services.resolve(caller, self.request.model, record.user or record.id)
        self.model, record.version, record.tier = model, model.version, self.tier
        record.backbone = model.backbone or ""
        scope = Scope(caller.tenant.id, model.backbone, self.tier)
        self._tariff = costs.tariff(services, scope, model.prices)
        self._check_task()
        payer = caller.tenant.id, caller.key_id
        self._funds = await services.database.look_up(caps.funds, *payer, time.time())
        self._note_credit(0)
        self._funds.check(self._tariff.worst_cost(1, 0 if self.request.max_tokens == 0 else 1))
        await services.fetch(caller.tenant.id, model.text.tokenizer)
        self._is_checked = True

    def count_outputs(self, reserve: Callable[[int], None], are_kept: bool) -> None:
        """In its tenant's share of the gateway's memory. The call fails if that has no room."""
        self._backlog.count_in(reserve, are_kept)

    async def __aenter__(self) -> Self:
        await self.check()
        try:
            await self._begin()
        except BaseException as error:
            if isinstance(error, SubletError) and error.param:
                error.param = self.request.spellings.get(error.param, error.param)
            await self.__aexit__(None, error, None)
            raise
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._backlog.is_wanted = False
        if self._holding:
            self._cancelled |= not isinstance(error, SubletError)
            await asyncio.shield(self._abandon())
        self._record_end(error)

    async def __aiter__(self) -> AsyncIterator[Outputs]:
        """What has arrived, in batches. The charge is on disk before the last one."""
        batch, self._unread = self._unread, []
        while self._holding:
            yield batch
            batch = await self._next()
        yield batch

    @property
    def settled(self) -> bool:
        return not self._holding

    def cancel(self) -> None:
        """The client has gone. The call still runs to its end, which now comes at once."""
        self._cancelled = self._holding or not self._is_started
        if self._cancelled and not self.delivered:
            self.record.status = CLIENT_LEFT
        self._cancel_streams()

    @abstractmethod
    def _check_task(self) -> None:
        """Refuse a model that cannot do what is asked."""

    @abstractmethod
    async def _inputs(self) -> Iterable[Input]:
        """Set `prompts`, and `_hold` their worst cost. Each input gets `n` choices."""

    @abstractmethod
    def _outputs(self, events: Events) -> Outputs: ...

    async def _begin(self) -> None:
        for number, input in enumerate(await self._inputs()):
            encoded = EncodedInput(f"{self.request.id}.{number}", input)
            for choice in range(self.request.n):
                self._streams.append(Stream(encoded, choice, len(self._streams), self._backlog))
        if self._cancelled:
            await self._void()
        else:
            self._unstarted.extend(self._streams)
            self._start_streams(finished=0)
            self._is_started = True
        while not self._beginning:
            if not self._holding:
                raise InvalidInput("The call was cancelled before any work began.")
            self._unread += await self._next()
        ttft_s = self._beginning["ttft_ms"] / 1000
        self._services.metrics.started(self.model.backbone or "", self.start.cold, ttft_s)

    def _start_streams(self, finished: int) -> None:
        """So many at a time, so that a call of many texts fits in its tenant's queue."""
        running = len(self._streams) - len(self._unstarted) - finished
        count = min(len(self._unstarted), limits.MAX_RUNNING_INPUTS - running)
        self._services.nodes.dispatcher.start([self._unstarted.popleft() for _ in range(count)])

    def _cancel_streams(self) -> None:
        self._services.nodes.dispatcher.cancel(self._streams)
        while self._unstarted:
            self._unstarted.popleft().end()

    async def _hold(self, most: list[int]) -> list[int]:
        """Hold the worst cost, and give the limits on the answers that the hold covers."""
        tariff, n = self._tariff, self.request.n
        input_tokens, choices = sum(map(len, self.prompts)), len(self.prompts) * n
        await self._caller.meter.admit(input_tokens)
        least = tariff.worst_cost(input_tokens, choices)
        hold = Hold(
            id=self.request.id,
            tenant_id=self._caller.tenant.id,
            key_id=self._caller.key_id,
            target_id=self.model.target.id,
            amount_picousd=tariff.worst_cost(input_tokens, sum(most) * n),
            at_least_picousd=least if self.request.max_tokens is None else None,
        )
        self._note_credit(hold.amount_picousd)
        held = await self._ledger.hold(hold)
        self._holding = True
        if held == hold.amount_picousd:
            return most
        self.affordable_tokens = 1 + tariff.output_tokens_for(held - least) // choices
        return [min(tokens, self.affordable_tokens) for tokens in most]

    async def _next(self) -> Outputs:
        """The next outputs. The last ones settle the call, and a choice's failure is raised."""
        await self._backlog.wait()
        finishes = [stream.finish for stream in self._streams if stream.finish]
        if error := self._backlog.refusal or _worst_error(finishes):
            await self._settle_failure()
            raise error
        self._start_streams(len(finishes))
        events = self._backlog.take()
        for _, event in events:
            if not self._beginning and not isinstance(event, Aborted) and event.start:
                self.start = event.start
                self._beginning = costs.timings(self.start, self._elapsed_ms())
        if len(finishes) == len(self._streams) and not self._backlog:
            await self._charge(finishes)
        for index, event in events:  # after the charge, as they are not given if that fails
            if isinstance(event, Generated):
                self._given_tokens[index] = self._given_tokens.get(index, 0) + len(event.tokens)
        return self._outputs(events)

    async def _abandon(self) -> None:
        """Nobody will read on, but the workers' counts are needed for the charge."""
        try:
            if self._is_started:
                self._cancel_streams()
                while not all(stream.finish for stream in self._streams):
                    await self._backlog.wait()
                finishes = [stream.finish for stream in self._streams if stream.finish]
                with contextlib.suppress(SubletError):
                    await (
                        self._settle_failure() if _worst_error(finishes) else self._charge(finishes)
                    )
        finally:
            if self._holding:
                await self._void()

    async def _settle_failure(self) -> None:
        if not self.delivered:
            await self._void()
            return
        self._cancel_streams()
        await self._charge(self._given())

    def _given(self) -> list[Finish]:
        """The counts of what has been given out so far."""
        given = [Finish("error")] * len(self._streams)
        for index, tokens in self._given_tokens.items():
            stream = self._streams[index]
            given[index] = Finish(
                "error", stream.input.prompt_tokens, stream.cached_tokens or 0, tokens
            )
        return given

    async def _void(self) -> None:
        self._holding = False
        self._cancel_streams()
        await self._ledger.void(self.request.id)

    def _usage(self, finishes: list[Finish]) -> Usage:
        return Usage(
            key_id=self._caller.key_id,
            user=self.record.user,
            metadata=self.record.metadata,
            model=self.model.name,
            version=self.model.version,
            worker=self._worker() or "",
            tier=self.tier,
            total_ms=self._elapsed_ms(),
            **self._beginning,
            **costs.counts(finishes, self.request.n, self._tariff),
        )

    async def _charge(self, finishes: list[Finish]) -> None:
        usage = self._usage(finishes)
        delivered = self._usage(self._given()) if self.delivered else None
        self._caller.meter.record(usage.input_tokens + usage.output_tokens)
        if usage.input_tokens or usage.output_tokens:
            self._holding = False
            try:
                await self._ledger.post(self.request.id, usage, delivered=delivered)
            except Conflict:  # a worker counted more than it was asked for
                await self._void()
                raise
        else:
            await self._void()
        self.usage = usage

    def _note_credit(self, worst_picousd: int) -> None:
        if self._funds.is_low(worst_picousd, self._services.low_credit_picousd):
            self.record.low_credit_picousd = self._funds.left_picousd

    def _record_end(self, error: BaseException | None) -> None:
        record, streams = self.record, self._streams
        if self._cancelled:
            record.outcome = "cancelled"
        if isinstance(error, SubletError):
            record.fail(error)
        reasons = {stream.finish.reason for stream in streams if stream.finish}
        worst = (reason for reason in ("error", "cancelled", "length") if reason in reasons)
        record.finish_reason = next(worst, record.finish_reason or next(iter(reasons), None))
        record.worker, record.failovers = self._worker(), sum(s.failovers for s in streams)
        for name, value in self._beginning.items():
            setattr(record, name, value)
        if usage := getattr(self, "usage", None):
            record.usage, record.slo_met = usage, usage.slo_met

    def _worker(self) -> str | None:
        return next((s.served_by for s in reversed(self._streams) if s.served_by), None)

    def _elapsed_ms(self) -> float:
        return 1000 * (time.monotonic() - self._received_at)


def _worst_error(finishes: list[Finish]) -> SubletError | None:
    errors = (finish.failure.error() for finish in finishes if finish.failure)
    return max(errors, key=lambda error: error.status, default=None)
