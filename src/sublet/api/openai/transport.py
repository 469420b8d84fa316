"""Runs a call, and sends its reply: whole, or as server-sent events."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec
from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from sublet import limits
from sublet.api.common.bodies import EVENT_STREAM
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
OUTPUTS_AT_ONCE = 64  # a few milliseconds' work at most, which other streams wait for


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
            await self._send(_start(STREAM_HEADERS | fields))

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
                await run(self._reply)
                await _send_whole(self._reply, send)
        finally:
            watcher.cancel()

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._reply.call.cancel()


async def run(reply: Reply) -> None:
    """Until the reply is whole."""
    async with reply.call as call:
        async for batch in call:
            for part in _parts(batch):
                await _format(reply.take, part)
        await reply.keep()


async def _send_whole(reply: Reply, send: Send) -> None:
    slices = reply.slices()
    body, following = next(slices), next(slices, None)
    fields = {"content-type": "application/json"} | _headers(reply.last_report())
    await send(_start(fields if following else fields | {"content-length": str(len(body))}))
    while following:
        await send({"type": "http.response.body", "body": body, "more_body": True})
        await asyncio.sleep(0)
        body, following = following, next(slices, None)
    await send({"type": "http.response.body", "body": body})


async def _stream(reply: TextReply, stream: Stream) -> None:
    call = reply.call
    try:
        with contextlib.suppress(TimeoutError):  # the client stalled, and is dropped
            async with call:
                await stream.begin(_headers(reply.report()))
                async for batch in call:
                    parts = _parts(batch)
                    for part in parts:
                        is_last = call.settled and part is parts[-1]
                        events = await _format(
                            functools.partial(reply.events, is_last=is_last), part
                        )
                        if is_last:
                            await reply.keep()
                            await stream.write(events, more=False)
                        elif events:
                            call.delivered = True
                            async with asyncio.timeout(limits.MAX_READ_PAUSE_S):
                                await stream.write(events, more=True)
    except SubletError as error:
        if not stream.has_begun:
            raise
        await stream.write(reply.encode_error(error), more=False)
    finally:
        stream.close()


def _parts(batch: Outputs) -> list[Outputs]:
    starts = range(0, max(1, len(batch)), OUTPUTS_AT_ONCE)
    return [batch[start : start + OUTPUTS_AT_ONCE] for start in starts]


async def _format(format: Callable[[Outputs], Result], part: Outputs) -> Result:
    """A prompt's scores come in one output, and take too long for the event loop."""
    if any(output.prompt_scores for _, output in part):
        return await asyncio.to_thread(format, part)
    if len(part) == OUTPUTS_AT_ONCE:
        await asyncio.sleep(0)
    return format(part)


def _start(fields: dict[str, str]) -> Message:
    headers = [(name.encode(), value.encode()) for name, value in fields.items()]
    return {"type": "http.response.start", "status": 200, "headers": headers}


def _headers(report: Json) -> dict[str, str]:
    return {
        f"x-sublet-{name.replace('_', '-')}": msgspec.json.encode(value).decode()
        for name, value in report.items()
    }
