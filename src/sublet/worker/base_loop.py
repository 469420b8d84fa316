"""What both sorts of worker loop share: an inbox, and the way that a request is taken or not."""

import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import TypeVar

from sublet.errors import SubletError
from sublet.protocol.messages import (
    QUERY_TIMEOUT_S,
    Cancel,
    Command,
    Failure,
    Finish,
    Generate,
    LoadReport,
    Output,
    Status,
)
from sublet.store.artifacts import Store
from sublet.worker.downloads import Downloads
from sublet.worker.request_table import RequestTable, Session
from sublet.worker.timeline import Timeline

Value = TypeVar("Value")


class WorkerLoop(ABC):
    """Its state belongs to one thread. Others may call only `post`, `ask` and `profile`."""

    _answers: RequestTable

    def __init__(self, artifacts: Store) -> None:
        self.timeline = Timeline()
        self._counters: Counter[str] = Counter()
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._downloads = Downloads(artifacts, self.post, self._consider, self._refuse)
        self._is_stopping = False

    def post(self, work: Callable[[], object]) -> None:
        """Have the loop do this when it next listens."""
        self._inbox.put(work)

    def ask(
        self, question: Callable[[], Value], timeout_s: float | None = QUERY_TIMEOUT_S
    ) -> Value:
        reply: Future[Value] = Future()
        self.post(lambda: reply.set_result(question()))
        return reply.result(timeout_s)

    def stop(self) -> None:
        """End `run` once no request is left."""
        self._is_stopping = True

    def obey(self, session: Session, commands: list[Command]) -> None:
        for command in commands:
            if isinstance(command, Generate):
                if self._has_files(command) or not self._downloads.hold(session, command):
                    self._consider(session, command)
            elif request := session.requests.get(command.id):
                self._answers.cancel(request)
            elif self._downloads.cancel(session, command.id):
                self._answers.tell(session, Output(id=command.id, finish=Finish("cancelled")))

    def hang_up(self, session: Session) -> None:
        self.obey(session, [Cancel(id) for id in session.requests])
        self._downloads.hang_up(session)

    def profile(self, digest: str) -> Future[bool] | None:
        """Time a model's passes, if this sort of worker needs that."""
        return None

    def reserve(self, size_bytes: int) -> bool:
        """Lend memory to a job. Only a worker that keeps a budget has to make room."""
        return True

    def unreserve(self, size_bytes: int) -> None:
        return None

    @abstractmethod
    def run(self) -> None: ...

    @abstractmethod
    def report(self) -> LoadReport: ...

    @abstractmethod
    def status(self, targets: list[str] | None) -> Status: ...

    @abstractmethod
    def release(self, targets: list[str], tenant: str | None) -> None: ...

    @abstractmethod
    def _has_files(self, command: Generate) -> bool:
        """True if that is known without a look at the disk."""

    @abstractmethod
    def _accept(self, session: Session, command: Generate) -> float | None:
        """Open its answer, or else give the harm that it would do here, or raise a refusal."""

    def _consider(self, session: Session, command: Generate) -> None:
        try:
            if (harm_s := self._accept(session, command)) is not None:
                self._decline(session, command, harm_s)
        except SubletError as error:
            self._refuse(session, command, error)

    def _refuse(self, session: Session, command: Generate, error: SubletError) -> None:
        if command.may_decline:  # another worker may have more memory, a shorter queue or the file
            self._decline(session, command, math.inf)
        else:
            finish = Finish("error", failure=Failure.of(error))
            self._answers.tell(session, Output(id=command.id, finish=finish))

    def _decline(self, session: Session, command: Generate, harm_s: float) -> None:
        self._counters["declined"] += 1
        self._answers.tell(session, Output(id=command.id, harm_s=harm_s))

    def _listen(self) -> None:
        """Do what has been posted, and send the outputs that are due."""
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        self._answers.send(time.monotonic())

    def _wait(self, timeout_s: float) -> None:
        """Do the next thing that is posted, if that is soon enough."""
        self._answers.send()
        with contextlib.suppress(Empty):
            self._inbox.get(timeout=max(0, timeout_s))()
