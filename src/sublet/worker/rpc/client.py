"""A gateway's end of the worker protocol."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from typing import TypeVar

import grpc
import msgspec

from sublet.errors import Unavailable
from sublet.protocol import control, wire
from sublet.protocol.control import Status, TimelinePage
from sublet.protocol.events import Event
from sublet.protocol.requests import Add, Command
from sublet.settings import Settings
from sublet.worker.rpc import security

OPTIONS = [
    *wire.CHANNEL_OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.enable_http_proxy", 0),
]

GONE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)

Reply = TypeVar("Reply")

log = logging.getLogger(__name__)


class WorkerClient:
    def __init__(self, address: str, settings: Settings, name: str = "") -> None:
        self.address = address
        self._problem: grpc.StatusCode | None = None  # that has been logged
        self._channel = security.channel(address, settings, OPTIONS)
        self._metadata = security.metadata(settings, name)
        self._unsent: list[Command] = []
        self._unsent_inputs: dict[str, Add] = {}
        self._has_unsent = asyncio.Event()

    def send(self, command: Command) -> None:
        """Only while a session runs. Commands of one turn of the event loop go together."""
        if isinstance(command, Add):
            first = self._unsent_inputs.setdefault(command.input_id, command)
            if first is not command:
                first.offers += command.offers
                return
        self._unsent.append(command)
        self._has_unsent.set()

    async def run_session(self, receive: Callable[[list[Event]], None]) -> bool:
        """Until the stream ends, and the worker drops its requests. False if it broke."""
        call: grpc.aio.StreamStreamCall[bytes, list[Event]] = self._channel.stream_stream(
            f"/{wire.SERVICE}/Session",
            response_deserializer=msgspec.msgpack.Decoder(list[Event]).decode,
        )(metadata=self._metadata)

        async def write() -> None:
            with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
                while await self._has_unsent.wait():
                    self._has_unsent.clear()
                    commands, self._unsent, self._unsent_inputs = self._unsent, [], {}
                    for message in wire.messages(commands):
                        await call.write(message)

        writer = asyncio.create_task(write())
        try:
            async for message in call:
                self._problem = None
                receive(message)
        except grpc.aio.AioRpcError as error:
            # `sublet serve` has its own word for a worker that has died, or is starting.
            is_told = self.address.startswith("unix:") and error.code() in GONE
            if error.code() != self._problem and not is_told:
                log.error("The worker on %s cannot be used: %s", self.address, error.details())
            self._problem = error.code()
            return False
        finally:
            writer.cancel()
            call.cancel()
            self._unsent, self._unsent_inputs = [], {}
        return True

    async def status(self, targets: list[str] | None = None) -> Status:
        return await self._ask("Status", control.StatusQuery(targets), Status)

    async def events(self, after: str, limit: int) -> TimelinePage:
        return await self._ask("TimelinePage", control.TimelineQuery(after, limit), TimelinePage)

    async def release(self, targets: list[str], tenant: str | None) -> None:
        await self._ask("Release", control.Release(targets, tenant), bool)

    async def drain(self, is_draining: bool) -> None:
        await self._ask("Drain", control.Drain(is_draining), bool)

    async def profile(self, model: str) -> None:
        await self._ask("Profile", control.Profile(model), bool, wire.PROFILE_WAIT_S)

    @contextlib.asynccontextmanager
    async def reserve(self, size_bytes: int) -> AsyncIterator[None]:
        """Wait until the worker has freed this much of its budget, and keep it for the block."""
        call: grpc.aio.UnaryStreamCall[control.Reserve, bytes] = self._channel.unary_stream(
            f"/{wire.SERVICE}/Reserve", msgspec.msgpack.encode
        )(control.Reserve(size_bytes), metadata=self._metadata)
        try:
            # With no worker, all the memory is free.
            with contextlib.suppress(Unavailable), _reaching():
                await call.read()
            yield
        finally:
            call.cancel()

    async def close(self) -> None:
        await self._channel.close()

    async def _ask(
        self,
        method: str,
        query: msgspec.Struct,
        reply: type[Reply],
        timeout_s: float = wire.QUERY_TIMEOUT_S,
    ) -> Reply:
        call: grpc.aio.UnaryUnaryMultiCallable[msgspec.Struct, Reply] = self._channel.unary_unary(
            f"/{wire.SERVICE}/{method}",
            msgspec.msgpack.encode,
            partial(msgspec.msgpack.decode, type=reply),
        )
        with _reaching():
            return await call(query, timeout=timeout_s, metadata=self._metadata)


@contextlib.contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except (grpc.RpcError, grpc.aio.UsageError, asyncio.CancelledError):
        # A channel that is closed cancels its calls, though nobody has cancelled their tasks.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise Unavailable("The worker does not answer. Try again shortly.") from None


async def if_up(reply: Awaitable[Reply]) -> Reply | None:
    try:
        return await reply
    except Unavailable:
        return None
