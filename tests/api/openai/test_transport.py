"""Streams that are silent for a while."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from sublet.api.openai import transport
from sublet.api.openai.replies import TextReply
from sublet.errors import Overloaded


class SlowCall:
    """Each step waits until the stream has sent a comment."""

    settled = False

    def __init__(self, refusal):
        self.commented, self._refusal = asyncio.Semaphore(0), refusal

    async def __aenter__(self):
        await self.commented.acquire()
        if self._refusal:
            raise self._refusal

    async def __aexit__(self, *_):
        pass

    async def __aiter__(self):
        yield [(0, SimpleNamespace(text="first", prompt_scores=[]))]
        await self.commented.acquire()
        self.settled = True
        yield [(0, SimpleNamespace(text="last", prompt_scores=[]))]


@pytest.mark.parametrize(
    ("refusal", "expected"), [(None, [b"first", b"last"]), (Overloaded("late"), [b"late"])]
)
def test_comments_keep_a_silent_stream_open(monkeypatch, refusal, expected):
    monkeypatch.setattr(transport, "KEEP_ALIVE_S", 0.02)
    call, sent = SlowCall(refusal), []
    reply = Mock(TextReply, call=call, streams=True, report=dict)
    reply.keep = lambda: asyncio.sleep(0)
    reply.events = lambda batch, is_last: batch[0][1].text.encode()
    reply.encode_error = lambda error: error.message.encode()

    async def send(message):
        sent.append(message)
        if message.get("body", b"").startswith(b":"):
            call.commented.release()

    async def main():
        await transport.CallResponse(reply)({}, asyncio.Event().wait, send)
        await asyncio.sleep(0.05)

    asyncio.run(main())
    start, *bodies = sent
    assert (b"x-accel-buffering", b"no") in start["headers"]
    assert [m["body"] for m in bodies if m["body"] != b": keep-alive\n\n"] == expected
    assert [m["more_body"] for m in bodies] == [True] * (len(bodies) - 1) + [False]
