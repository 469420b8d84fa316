"""The gateway's HTTP server: uvicorn, with the bounds on connections that it lacks."""

import asyncio
import contextlib
import ctypes
import gc
import resource
import socket
import time
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from sublet import limits
from sublet.api.app import create_app
from sublet.api.common.failures import error_response
from sublet.errors import SubletError, TooLarge, Unavailable
from sublet.settings import Settings

SPARE_FILES = 256  # for the database, workers, uploads and tokenizers
TICKS_PER_SWEEP = 10  # uvicorn ticks ten times a second
LAST_REQUEST_S = 2.0  # at a shutdown, for a connection that has sent nothing yet
# Left to itself, glibc raises both to the size of the largest block that was freed, and then keeps
# the memory of a large call for ever. By their numbers in malloc.h:
MALLOC_OPTIONS = {-3: limits.MIB, -1: 4 * limits.MIB}  # M_MMAP_THRESHOLD, M_TRIM_THRESHOLD


class Connection(HttpToolsProtocol):
    # Those that have no request in progress, longest first, each with when it will be closed.
    _waiting: dict["Connection", float] = {}  # noqa: RUF012 (shared on purpose)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._head_bytes = 0
        self._unsent_bytes, self._progress_at = 0, time.monotonic()
        if len(self.connections) > _most_connections():
            if not self._waiting:
                self._refuse(Unavailable("The server has as many connections as it can hold."))
                return
            next(iter(self._waiting)).drop()  # so that idle connections keep nobody out
        self._waiting[self] = time.monotonic() + limits.MAX_HEAD_S

    def connection_lost(self, exc: Exception | None) -> None:
        self._waiting.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """The parser keeps an unfinished header to itself, so count what gave nothing yet."""
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > limits.MAX_HEAD_BYTES:
            self._refuse_head()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self in self._waiting:
            self._waiting[self] = time.monotonic() + limits.MAX_HEAD_S

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if len(self.url) + sum(len(k) + len(v) for k, v in self.headers) > limits.MAX_HEAD_BYTES:
            self._refuse_head()
        elif len(self.pipeline) >= limits.MAX_PIPELINED_REQUESTS:
            self.drop()
        if self.transport.is_closing():
            raise ConnectionAbortedError  # stops the parser
        self._waiting.pop(self, None)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        """This also bounds the time for the rest of a body that was refused unread."""
        if not self.pipeline:
            self._waiting[self] = time.monotonic() + limits.MAX_IDLE_S
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        if not self.transport.is_closing():
            super().send_400_response(msg)

    def sweep(self, now: float) -> int:
        """Drop a client that is overdue. Gives the bytes of reply that wait for it here."""
        unsent_bytes = self.transport.get_write_buffer_size()
        if not unsent_bytes or unsent_bytes < self._unsent_bytes:
            self._progress_at = now
        self._unsent_bytes = unsent_bytes
        is_idle = not unsent_bytes and now > self._waiting.get(self, now)
        if is_idle or now - self._progress_at > limits.MAX_READ_PAUSE_S:
            self.drop()
            return 0
        return unsent_bytes

    def drop(self) -> None:
        """Closing would wait for the client to read what is unsent."""
        self._waiting.pop(self, None)
        self.transport.abort()

    def _refuse_head(self) -> None:
        self._refuse(TooLarge(f"The URL and headers are over {limits.MAX_HEAD_BYTES:,} bytes."))

    def _refuse(self, error: SubletError) -> None:
        if self.transport.is_closing():
            return
        if self.cycle is None or self.cycle.response_complete:
            reply = error_response(error)
            head = b"".join(b"%s: %s\r\n" % header for header in reply.raw_headers)
            status = STATUS_LINE[error.status]
            self.transport.write(b"%s%sconnection: close\r\n\r\n%s" % (status, head, reply.body))
        self.transport.close()


class Server(uvicorn.Server):
    async def on_tick(self, counter: int) -> bool:
        if counter % TICKS_PER_SWEEP == 0:
            now, connections = time.monotonic(), list(self.server_state.connections)
            unsent = {
                c: n for c in connections if isinstance(c, Connection) and (n := c.sweep(now))
            }
            total_bytes = 0
            for connection in sorted(unsent, key=unsent.__getitem__):
                total_bytes += unsent[connection]
                if total_bytes > limits.MAX_UNSENT_BYTES:
                    connection.drop()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Whoever has connected gets an answer: a proxy can retry a refusal, but not a reset."""
        listeners, accepted = [each.dup() for each in sockets or ()], []
        for server in self.servers:
            server.close()
        for original, listener in zip(sockets or (), listeners, strict=True):
            original.close()
            with listener, contextlib.suppress(OSError):
                listener.setblocking(False)
                for _ in range(limits.MAX_CONNECTIONS):
                    accepted.append(listener.accept()[0])
        for connection in accepted:
            with contextlib.suppress(OSError):
                await asyncio.get_running_loop().connect_accepted_socket(self._protocol, connection)
        deadline = time.monotonic() + LAST_REQUEST_S
        while time.monotonic() < deadline and any(c.cycle is None for c in Connection._waiting):
            await asyncio.sleep(0.02)
        await super().shutdown(sockets)

    def _protocol(self) -> Connection:
        return Connection(self.config, self.server_state, self.lifespan.state)


def create_server(settings: Settings) -> Server:
    config = uvicorn.Config(
        create_app(settings),
        loop="uvloop",
        http=Connection,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=limits.MAX_IDLE_S,
        timeout_graceful_shutdown=settings.drain_seconds,
    )
    return Server(config)


def serve(settings: Settings, listener: socket.socket) -> None:
    with contextlib.suppress(AttributeError):  # only glibc has it
        for option, value in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
    server = create_server(settings)
    gc.freeze()  # or each full collection, which a large body brings on, walks every module
    server.run([listener])


def _most_connections() -> int:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY:
        return limits.MAX_CONNECTIONS
    return min(limits.MAX_CONNECTIONS, max(files - SPARE_FILES, files // 2))
