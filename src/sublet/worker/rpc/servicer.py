"""The gateways' sessions with a worker: their commands in, reports out, and draining."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

import grpc
import msgspec

from sublet.engine.request_state import Session
from sublet.protocol import wire
from sublet.protocol.events import Declined, LoadReport
from sublet.protocol.requests import Abort, Add, Command
from sublet.worker.loop import WorkerLoop
from sublet.worker.tracing import Spans

REPORT_EVERY_S = 0.25
DECODER = msgspec.msgpack.Decoder(list[Command])


class WorkerServicer:
    def __init__(self, loop: WorkerLoop, beat: Callable[[], None]) -> None:
        self.is_draining = False
        self.largest_message_bytes = 0
        self._loop = loop
        self._inbox = loop.engine.inbox
        self._beat = beat
        self._sessions: dict[Session, LoadReport | None] = {}  # with what each was last told
        self._stop_s = math.inf

    def session(self, messages: Iterator[bytes], _: object) -> Iterator[bytes]:
        session, inbox, spans = Session(), self._inbox, Spans()

        def read() -> None:
            with contextlib.suppress(grpc.RpcError):
                for commands in map(DECODER.decode, map(self._measured, messages)):
                    spans.begin(commands)
                    inbox.post(partial(self._obey, session, commands))
            inbox.post(partial(self._close, session))

        inbox.post(partial(self._open, session))
        threading.Thread(target=read, name="session", daemon=True).start()
        with contextlib.closing(spans):
            for news in iter(session.outbox.get, None):
                if isinstance(news, LoadReport):
                    yield from wire.messages([news])
                else:
                    spans.follow(news)
                    yield from map(self._measured, wire.messages(news))

    def watch(self) -> None:
        while True:
            self._inbox.ask(self._review, timeout_s=None)
            self._beat()
            time.sleep(REPORT_EVERY_S)

    def drain(self, is_draining: bool) -> None:
        """Running requests go on, and new ones go elsewhere."""
        self.is_draining = is_draining or self._stop_s < math.inf
        self._review()

    def stop_within(self, seconds: float) -> None:
        """From any thread. What still runs after that long is resumed on other workers."""
        self._stop_s = min(self._stop_s, time.monotonic() + seconds)
        self._inbox.post(partial(self.drain, True))
        self._inbox.post(self._loop.stop)

    def close_sessions(self) -> None:
        """A stream that ends cleanly tells its gateway that nothing crashed."""
        for session in list(self._sessions):
            self._close(session)

    def _measured(self, message: bytes) -> bytes:
        self.largest_message_bytes = max(self.largest_message_bytes, len(message))
        return message

    def _open(self, session: Session) -> None:
        self._sessions[session] = None
        self._review()

    def _close(self, session: Session) -> None:
        session.outbox.put(None)  # first, so that no gateway takes the cancels for its client's
        self._sessions.pop(session, None)
        self._loop.hang_up(session)

    def _obey(self, session: Session, commands: list[Command]) -> None:
        if session not in self._sessions:
            return
        new = [offer.id for one in commands if isinstance(one, Add) for offer in one.offers]
        if self.is_draining:
            session.outbox.put([Declined(id, math.inf) for id in new])
            commands = [command for command in commands if isinstance(command, Abort)]
        self._loop.obey(session, commands)
        if new:
            self._sessions[session] = None  # its gateway has counted them in, perhaps wrongly

    def _review(self) -> None:
        if time.monotonic() > self._stop_s:
            self.close_sessions()
        report = self._loop.engine.load()
        report.is_draining = self.is_draining
        for session, told in self._sessions.items():
            if report != told:
                self._sessions[session] = report
                session.outbox.put(report)
