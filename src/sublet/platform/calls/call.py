"""A call's life: checked, its worst cost held, run on a worker, and then charged exactly once."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any, Self

from sublet.billing.holds import Hold
from sublet.billing.usage import Usage
from sublet.errors import Conflict, InvalidInput, SubletError
from sublet.functions.routing import Model
from sublet.loader.packed import PackedFile
from sublet.platform.calls import costs
from sublet.platform.calls.generation import Generation
from sublet.platform.calls.requests import Request, answer_limits, generates, sampling_of
from sublet.platform.services import Services
from sublet.platform.tenants.keys import Caller
from sublet.protocol.messages import Finish, Generate, Output, Start
from sublet.text.detokenizer import Vocabulary
from sublet.text.tool_formats import Layout

# Each output with the index of its choice, which counts through the prompts, n for each.
Outputs = list[tuple[int, Output]]


class Call:
    """Entering gives a call that has its first output, or raises the refusal.

    However the block is left, the hold has ended: with a charge for the work done, or with none
    if no work began, a worker failed, or a choice was refused before anything was delivered.
    """

    model: Model
    prompts: list[list[int]]
    layout: Layout
    start: Start
    usage: Usage  # once the last batch has been given out

    def __init__(self, services: Services, caller: Caller, request: Request) -> None:
        self.request = request
        self.tier = caller.tenant.tier_for(request.tier)
        self.affordable_tokens: int | None = None  # for each choice, if the balance set the limit
        self.delivered = False  # set by whoever sends the client outputs ahead of the charge
        self._services, self._caller, self._ledger = services, caller, services.ledger
        self._received_at = time.monotonic()
        self._choices: dict[str, int] = {}
        self._finishes: dict[int, Finish] = {}
        self._generation: Generation | None = None
        self._unread: Outputs = []
        self._beginning: dict[str, Any] = {}  # the timings of its first output
        self._tokenizer: PackedFile | None = None
        self._cancelled = False
        self._holding = False

    async def __aenter__(self) -> Self:
        self.model = await self._services.resolve(self._caller, self.request.model)
        self._tariff = costs.tariff(self._services, self._caller, self.model, self.tier)
        try:
            await self._begin()
        except BaseException as error:
            if isinstance(error, SubletError) and error.param:
                error.param = self.request.spellings.get(error.param, error.param)
            await self.__aexit__(None, error, None)
            raise
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._holding:
            self._cancelled |= not isinstance(error, SubletError)
            await asyncio.shield(self._abandon())
        if self._cancelled:
            outcome = "cancelled"
        elif error is None:
            outcome = "completed"
        else:
            outcome = "refused" if getattr(error, "status", 500) < 500 else "failed"
        usage = getattr(self, "usage", None)
        self._services.metrics.ended(self.model.backbone or "", outcome, usage)

    async def __aiter__(self) -> AsyncIterator[Outputs]:
        """Whatever arrived since the last batch. The charge is on disk before the last one."""
        batch, self._unread = self._unread, []
        while self._holding:
            yield batch
            batch = await self._next()
        yield batch

    @property
    def settled(self) -> bool:
        return not self._holding

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer or self._open_tokenizer())

    def cancel(self) -> None:
        """The client has gone. The call still runs to its end, which now comes at once."""
        self._cancelled = self._holding or self._generation is None
        if self._generation:
            self._generation.cancel()

    async def _begin(self) -> None:
        commands = await self._commands()
        if self._cancelled:
            await self._void()
        else:
            self._choices = {command.id: index for index, command in enumerate(commands)}
            self._generation = self._services.nodes.dispatcher.generate(commands)
        while not self._beginning:
            if not self._holding:
                raise InvalidInput("The call was cancelled before any work began.")
            self._unread += await self._next()
        ttft_s = self._beginning["ttft_ms"] / 1000
        self._services.metrics.started(self.model.backbone or "", self.start.cold, ttft_s)

    async def _commands(self) -> list[Generate]:
        """Check the call, and hold its worst cost. `EmbeddingCall` has its own."""
        request, model, tenant_id = self.request, self.model, self._caller.tenant.id
        if model.target.embeds:
            message = f"The model {model.name!r} gives embeddings, not text. Call /embeddings."
            raise InvalidInput(message, param="model")
        sampling = sampling_of(request, model)
        if request.top_logprobs is not None:  # it may need a download, which must not block
            self._tokenizer = await asyncio.to_thread(self._open_tokenizer)
        self.prompts, self.layout = await self._services.prompts.prepare(
            tenant_id, model, request.prompts
        )
        most = await self._hold(answer_limits(request, model, self.prompts))
        tenant = self._caller.tenant.for_worker()
        return generates(
            request, model, tenant, self.tier, sampling, self.prompts, most, self.layout
        )

    def _open_tokenizer(self) -> PackedFile:
        return PackedFile.open(self._services.artifacts.path(self.model.text.tokenizer))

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
        held = await self._ledger.hold(hold)
        self._holding = True
        if held == hold.amount_picousd:
            return most
        self.affordable_tokens = 1 + tariff.output_tokens_for(held - least) // choices
        return [min(tokens, self.affordable_tokens) for tokens in most]

    async def _next(self) -> Outputs:
        """The next outputs. The last ones settle the call, and a choice's failure is raised."""
        assert self._generation
        batch = [(self._choices[output.id], output) for output in await self._generation.next()]
        if not self._beginning and (starts := [each.start for _, each in batch if each.start]):
            self.start = starts[0]
            self._beginning = costs.timings(self.start, self._elapsed_ms())
        finishes = {index: output.finish for index, output in batch if output.finish}
        self._finishes |= finishes
        errors = [finish.failure.error() for finish in finishes.values() if finish.failure]
        error = max(errors, key=lambda error: error.status, default=None)
        # A caller can bring about a refusal at will, so one must not make delivered tokens free.
        if error and (error.status >= 500 or not self.delivered):
            await self._void()
        elif len(self._finishes) == len(self._choices):
            await self._charge()
        if error:
            raise error
        return batch

    async def _abandon(self) -> None:
        """Nobody will read on, but the worker's counts are needed for the charge."""
        if self._generation is None:
            await self._void()
            return
        self._generation.cancel()
        try:
            while self._holding:
                with contextlib.suppress(SubletError):
                    await self._next()
        finally:
            if self._holding:
                await self._void()

    async def _void(self) -> None:
        self._holding = False
        if self._generation:
            self._generation.cancel()
        await self._ledger.void(self.request.id)

    async def _charge(self) -> None:
        usage = self._count()
        self._caller.meter.record(usage.input_tokens + usage.output_tokens)
        if usage.input_tokens or usage.output_tokens:
            self._holding = False
            try:
                await self._ledger.post(self.request.id, usage, delivered=self.delivered)
            except Conflict:  # a worker counted more than it was asked for
                await self._void()
                raise
        else:
            await self._void()
        self.usage = usage

    def _count(self) -> Usage:
        finishes = [self._finishes[index] for index in range(len(self._choices))]
        return Usage(
            key_id=self._caller.key_id,
            model=self.model.name,
            version=self.model.version,
            worker=self._generation.worker if self._generation else None,
            tier=self.tier,
            total_ms=self._elapsed_ms(),
            **self._beginning,
            **costs.counts(finishes, self.request.n, self._tariff),
        )

    def _elapsed_ms(self) -> float:
        return 1000 * (time.monotonic() - self._received_at)
