"""Tells the ledger whether the reply to a call that was charged has left the gateway."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sublet.api.common.bodies import EVENT_STREAM
from sublet.billing.unsent import UnsentReplies

TAIL_BYTES = 4096  # of a reply, which the socket takes in one write


class Deliveries:
    """A reply is lost if its client still waited, and got an HTTP error or not all of it.

    A stream that has begun pays for what it delivered.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        unsent: UnsentReplies = scope["app"].state.services.unsent
        id, is_owed, is_answer = scope["request_id"], True, False

        async def watched_receive() -> Message:
            nonlocal is_owed
            message = await receive()
            is_owed &= message["type"] != "http.disconnect"
            return message

        async def watched_send(message: Message) -> None:
            nonlocal is_owed, is_answer
            if message["type"] == "http.response.start":
                is_answer = message["status"] < 400
                is_owed &= (b"content-type", EVENT_STREAM.encode()) not in message["headers"]
            elif is_answer and unsent.is_charged(id) and not message.get("more_body"):
                body = message.get("body", b"")
                for part in (body[:-TAIL_BYTES], b""):  # the second waits while much is buffered
                    await send({**message, "body": part, "more_body": True})
                unsent.conclude(id, is_lost=False)
                message = {**message, "body": body[-TAIL_BYTES:]}
            await send(message)

        unsent.expect(id)
        try:
            await self._app(scope, watched_receive, watched_send)
        finally:
            unsent.conclude(id, is_lost=is_owed)
