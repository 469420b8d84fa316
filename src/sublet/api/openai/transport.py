"""Runs a call, and sends its reply: whole, or as server-sent events."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from sublet import limits
from sublet.api.common.bodies import EVENT_STREAM, json_response
from sublet.api.openai.replies import Json, Reply, TextReply
from sublet.errors import SubletError
from sublet.platform.calls.call import Outputs

Result = TypeVar("Result")

STREAM_HEADERS = {
    "content-type": EVENT_STREAM,
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
KEEP_ALIVE_S = 30.0  # proxies commonly close a connection that is silent for a minute
INLINE_TOKENS = 256


class Stream:
    """Begins with its first event, or when it has been silent for too long."""

    def __init__(self, send: Send) -> None:
        self.has_begun = False
        self._send = send
        self._sent_s = time.monotonic()
        self._keeper = asyncio.create_task(self._keep_alive())

    async def begin(self, fields: dict[str, str]) -> None:
        if not self.has_begun:
            self.has_begun = True
            headers = [(k.encode(), v.encode()) for k, v in (STREAM_HEADERS | fields).items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, body: bytes, *, more: bool) -> None:
        if not more:
            self.close()
        self._sent_s = time.monotonic()
        await self._send({"type": "http.response.body", "body": body, "more_body": more})

    def close(self) -> None:
        self._keeper.cancel()

    async def _keep_alive(self) -> None:
        while True:
            if (wait_s := self._sent_s + KEEP_ALIVE_S - time.monotonic()) > 0:
                await asyncio.sleep(wait_s)
            else:
                await self.begin({})
                await self.write(b": keep-alive\n\n", more=True)


class CallResponse(Response):
    """Only a keep-alive comment precedes the first output, so a quick refusal is an HTTP error."""

    def __init__(self, reply: Reply) -> None:
        super().__init__()
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            if isinstance(self._reply, TextReply) and self._reply.streams:
                await _stream(self._reply, Stream(send))
            else:
                body = await whole(self._reply)
                await json_response(body, headers=_headers(body["sublet"]))(scope, receive, send)
        finally:
            watcher.cancel()

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._reply.call.cancel()


async def whole(reply: Reply) -> Json:
    async with reply.call as call:
        body = await _format(reply, reply.whole, [item async for batch in call for item in batch])
        await reply.keep()
        return body


async def _stream(reply: TextReply, stream: Stream) -> None:
    call = reply.call
    try:
        with contextlib.suppress(TimeoutError):  # the client stalled, and is dropped
            async with call:
                await stream.begin(_headers(reply.report()))
                async for batch in call:
                    events = await _format(reply, reply.events, batch)
                    if call.settled:
                        await reply.keep()
                        await stream.write(reply.encode(events), more=False)
                    elif events:
                        call.delivered = True
                        async with asyncio.timeout(limits.MAX_READ_PAUSE_S):
                            await stream.write(reply.encode(events), more=True)
    except SubletError as error:
        if not stream.has_begun:
            raise
        await stream.write(reply.encode_error(error), more=False)
    finally:
        stream.close()


async def _format(reply: Reply, format: Callable[[Outputs], Result], batch: Outputs) -> Result:
    """Many tokens take long enough to hold up other streams, so a thread does those."""
    echoing = reply.echoes and any(output.start for _, output in batch)
    if echoing or reply.is_bulky or len(batch) > INLINE_TOKENS:
        return await asyncio.to_thread(format, batch)
    return format(batch)


def _headers(report: Json) -> dict[str, str]:
    return {
        f"x-sublet-{name.replace('_', '-')}": msgspec.json.encode(value).decode()
        for name, value in report.items()
    }
