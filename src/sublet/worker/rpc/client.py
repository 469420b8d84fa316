"""A gateway's end of the worker protocol."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import TypeVar

import grpc
import msgspec

from sublet.errors import Unavailable
from sublet.protocol import messages
from sublet.protocol.messages import Command, Events, Message, Status
from sublet.settings import Settings
from sublet.worker.rpc import security

MESSAGE_COMMANDS = 256  # so that a large failover stays within a message's limit
OPTIONS = [
    *messages.CHANNEL_OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.enable_http_proxy", 0),
]

Reply = TypeVar("Reply")

log = logging.getLogger(__name__)


class WorkerClient:
    def __init__(self, address: str, settings: Settings, name: str = "") -> None:
        self.address = address
        self._problem: grpc.StatusCode | None = None  # that has been logged
        self._channel = security.channel(address, settings, OPTIONS)
        self._metadata = security.metadata(settings, name)
        self._unsent: list[Command] = []
        self._has_unsent = asyncio.Event()

    def send(self, command: Command) -> None:
        """Only while a session runs. Commands of one turn of the event loop go together."""
        self._unsent.append(command)
        self._has_unsent.set()

    async def run_session(self, receive: Callable[[Message], None]) -> bool:
        """Until the stream ends, and the worker drops its requests. False if it broke."""
        call: grpc.aio.StreamStreamCall[list[Command], Message] = self._channel.stream_stream(
            f"/{messages.SERVICE}/Session",
            msgspec.msgpack.encode,
            msgspec.msgpack.Decoder(Message).decode,
        )(metadata=self._metadata)

        async def write() -> None:
            with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
                while await self._has_unsent.wait():
                    self._has_unsent.clear()
                    commands, self._unsent = self._unsent, []
                    for first in range(0, len(commands), MESSAGE_COMMANDS):
                        await call.write(commands[first : first + MESSAGE_COMMANDS])

        writer = asyncio.create_task(write())
        try:
            async for message in call:
                self._problem = None
                receive(message)
        except grpc.aio.AioRpcError as error:
            # `sublet serve` has its own word for a worker that has died, or is starting.
            if error.code() != self._problem and not self.address.startswith("unix:"):
                log.error("The worker on %s cannot be used: %s", self.address, error.details())
            self._problem = error.code()
            return False
        finally:
            writer.cancel()
            call.cancel()
            self._unsent = []
        return True

    async def status(self, targets: list[str] | None = None) -> Status:
        return await self._ask("Status", messages.StatusQuery(targets), Status)

    async def events(self, after: str, limit: int) -> Events:
        return await self._ask("Events", messages.EventsQuery(after, limit), Events)

    async def release(self, targets: list[str], tenant: str | None) -> None:
        await self._ask("Release", messages.Release(targets, tenant), bool)

    async def drain(self, is_draining: bool) -> None:
        await self._ask("Drain", messages.Drain(is_draining), bool)

    async def profile(self, model: str) -> None:
        await self._ask("Profile", messages.Profile(model), bool, messages.PROFILE_WAIT_S)

    @contextlib.asynccontextmanager
    async def reserve(self, size_bytes: int) -> AsyncIterator[None]:
        """Wait until the worker has freed this much of its budget, and keep it for the block."""
        call: grpc.aio.UnaryStreamCall[messages.Reserve, bytes] = self._channel.unary_stream(
            f"/{messages.SERVICE}/Reserve", msgspec.msgpack.encode
        )(messages.Reserve(size_bytes), metadata=self._metadata)
        try:
            with contextlib.suppress(grpc.RpcError):  # with no worker, all the memory is free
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
        timeout_s: float = messages.QUERY_TIMEOUT_S,
    ) -> Reply:
        call: grpc.aio.UnaryUnaryMultiCallable[msgspec.Struct, Reply] = self._channel.unary_unary(
            f"/{messages.SERVICE}/{method}",
            msgspec.msgpack.encode,
            partial(msgspec.msgpack.decode, type=reply),
        )
        try:
            return await call(query, timeout=timeout_s, metadata=self._metadata)
        except (grpc.RpcError, grpc.aio.UsageError):
            raise Unavailable("The worker does not answer. Try again shortly.") from None


async def if_up(reply: Awaitable[Reply]) -> Reply | None:
    try:
        return await reply
    except Unavailable:
        return None
