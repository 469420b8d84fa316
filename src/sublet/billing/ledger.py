"""A gateway's way into the ledger. Whatever arrives during one commit shares the next."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace
from sqlalchemy import Connection

from sublet.billing import holds, journal, leases
from sublet.billing.holds import Ending, Hold, Operation
from sublet.billing.prices import PriceBook
from sublet.billing.unsent import UnsentReplies
from sublet.billing.usage import Usage
from sublet.errors import Unavailable
from sublet.store.database import OUTAGE, Database

MAX_GROUP = 512

Outcome = int | Exception | None

log = logging.getLogger(__name__)


class Ledger:
    """An operation is queued when it is called, and happens even if its caller is cancelled."""

    def __init__(
        self,
        database: Database,
        seat: str | None = None,
        journal_folder: Path | None = None,
        unsent: UnsentReplies | None = None,
    ) -> None:
        """Without a `seat`, a killed gateway's holds are released when its lease lapses."""
        self._database, self._journal_folder, self._unsent = database, journal_folder, unsent
        self._lease = leases.Lease(seat)
        self.id = self._lease.id
        self._book = PriceBook()
        self._waiting: list[tuple[Operation, asyncio.Future[Outcome]]] = []
        self._committing: asyncio.Task[None] | None = None
        self._open: set[str] = set()  # holds that have been given no ending yet
        self._ended = asyncio.Event()
        self._deferred: dict[str, list[Usage]] = {}
        self._given_up: set[str] = set()  # deferred calls whose usage nobody waits for
        self._writer = ThreadPoolExecutor(1, "ledger")
        # The rest is the writer's alone.
        self._unwritten: list[Ending] = []  # the database was down: tried again when it is back
        self._seated = False
        self._renewed_s = -math.inf

    @property
    def prices(self) -> PriceBook:
        if not self._book.is_loaded:
            raise Unavailable("The database has not answered yet. Try again shortly.", code=OUTAGE)
        return self._book

    async def start(self) -> None:
        """Charge and release what a killed predecessor left, now or when the database is back."""
        await self.refresh()
        self._renewing = asyncio.create_task(self._renew())

    async def refresh(self) -> None:
        """Do now what is done every few seconds, such as reading a change of prices."""
        try:
            await asyncio.get_running_loop().run_in_executor(self._writer, self._keep_up)
        except Unavailable as error:
            log.error("The ledger could not renew its lease: %s", error)

    async def wait_for_endings(self, timeout_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._open:
                    self._ended.clear()
                    await self._ended.wait()

    async def stop(self) -> None:
        self._renewing.cancel()
        while self._committing:
            await self._committing
        with contextlib.suppress(Unavailable):  # then the lease lapses, and the journal waits
            await asyncio.get_running_loop().run_in_executor(self._writer, self._leave)

    async def hold(self, hold: Hold) -> int:
        """The amount held, or the refusal. The caller must then `post` or `void` it."""
        self._database.check_disk()
        if hold.id in self._deferred:
            hold = replace(hold, can_wait=True)
        try:
            held = await self._perform(hold) or 0
        except asyncio.CancelledError:
            self._submit(Ending(hold.id, "voided"))
            raise
        self._open.add(hold.id)
        return held

    async def post(self, id: str, usage: Usage, *, delivered: Usage | None = None) -> None:
        """Charge at most the hold and release the rest. The charge is on disk on return.

        It goes to the journal if the database is down. If that fails too, the call gets no more,
        and once the database is back it pays only for what was `delivered` before.
        """
        if id in self._deferred:
            self._deferred[id].append(usage)
            return
        if id in self._given_up:
            await self.void(id)
            return
        if self._unsent:
            self._unsent.charging(id)
        await self._perform(Ending(id, "posted", usage, delivered))

    async def post_with(
        self, change: Callable[[Connection], None], charges: Mapping[str, Usage]
    ) -> None:
        """Write `change` and the charges, by request id, in one transaction.

        If that fails, the holds stay open: the caller must try again, or void them.
        """

        def commit() -> None:
            posts = [Ending(id, "posted", usage) for id, usage in charges.items()]
            with self._database.writing(serial=False) as connection:
                change(connection)
                outcomes = holds.end(connection, posts, time.time())
                for id, refusal in zip(charges, outcomes, strict=True):
                    if refusal:  # a worker counted more than it was asked for
                        log.error("%s is delivered free of charge: %s", id, refusal)
                        holds.end(connection, [Ending(id, "voided")], time.time())

        await asyncio.get_running_loop().run_in_executor(self._writer, commit)
        self._open -= charges.keys()
        self._ended.set()

    @contextlib.contextmanager
    def deferring(self, id: str) -> Iterator[list[Usage]]:
        """For a call that can wait. `post` only lists its usage, to be posted or voided later.

        One that is still ending when the block is left is free.
        """
        try:
            yield self._deferred.setdefault(id, [])
        finally:
            if not self._deferred.pop(id) and id in self._open:
                self._given_up.add(id)

    async def void(self, id: str) -> None:
        with contextlib.suppress(Unavailable):  # it is remembered
            await self._perform(Ending(id, "voided"))

    async def _perform(self, operation: Operation) -> int | None:
        outcome = await self._submit(operation)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _submit(self, operation: Operation) -> asyncio.Future[Outcome]:
        if isinstance(operation, Ending):
            self._open.discard(operation.id)
            self._given_up.discard(operation.id)
            self._ended.set()
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((operation, future))
        self._committing = self._committing or asyncio.create_task(self._commit_waiting())
        return future

    async def _commit_waiting(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            group, self._waiting = self._waiting[:MAX_GROUP], self._waiting[MAX_GROUP:]
            operations = [operation for operation, _ in group]
            outcomes = await loop.run_in_executor(self._writer, self._commit, operations)
            for (_, future), outcome in zip(group, outcomes, strict=True):
                if not future.cancelled():
                    future.set_result(outcome)
        self._committing = None

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(leases.RENEW_S)
            try:
                await self.refresh()
            except Exception:
                log.exception("The ledger could not renew its lease.")

    def _commit(self, operations: list[Operation]) -> Sequence[Outcome]:
        outcomes: Sequence[Outcome] = ()
        # On SQLite a hold needs no sync: the power cut that loses it ends its call too.
        durable = any(isinstance(each, Ending) and each.usage for each in operations)
        try:
            if time.monotonic() - self._renewed_s > leases.STALE_S:
                self._keep_up()  # or others would expire the new holds
            with self._database.writing(serial=False, durable=durable) as connection:
                outcomes = holds.apply(connection, operations, self._lease.id, time.time())
        except Unavailable as error:
            log.error("The ledger could not write: %s", error)
            self._renewed_s = -math.inf
            # A commit that gave no answer may have happened.
            made = (o for o, got in zip(operations, outcomes, strict=False) if isinstance(got, int))
            self._unwritten += [Ending(hold.id, "voided") for hold in made]
            return self._put_off(operations, error)
        except Exception as error:
            if len(operations) > 1:  # one of them broke a rule, and must fail alone
                return [self._commit([operation])[0] for operation in operations]
            if isinstance(operations[0], Ending):  # or its hold would last as long as the gateway
                self._unwritten.append(Ending(operations[0].id, "voided"))
            return [error]
        return outcomes

    def _put_off(self, operations: list[Operation], error: Unavailable) -> list[Outcome]:
        endings = [each for each in operations if isinstance(each, Ending)]
        charges = {e.id: e.usage for e in endings if e.usage}
        kept: set[str] = set()
        if charges and self._journal_folder:
            try:
                journal.append(self._journal_folder, charges, time.time())
                kept = set(charges)
            except OSError as failure:
                log.error("The ledger could not write its journal: %s", failure)
        self._unwritten += [
            Ending(e.id, "posted" if e.delivered else "voided", e.delivered)
            for e in endings
            if e.id not in kept
        ]
        return [None if isinstance(o, Ending) and o.id in kept else error for o in operations]

    def _keep_up(self) -> None:
        began_s = time.monotonic()
        with self._database.writing(serial=False) as connection:
            if not self._seated:
                self._lease.unseat_predecessor(connection)
            self._lease.renew(connection)
            self._book = self._book.updated(connection)
        self._seated = True
        self._catch_up()
        with self._database.writing(serial=False) as connection:
            self._lease.recover(connection, time.time(), time.monotonic())
        self._renewed_s = began_s

    def _catch_up(self) -> None:
        if self._journal_folder:
            journal.replay(self._journal_folder, self._database, time.time())
        while self._unwritten:
            try:
                with self._database.writing(serial=False) as connection:
                    holds.end(connection, self._unwritten[:1], time.time())
            except Unavailable:
                raise
            except Exception:
                log.exception("The hold %s could not be ended.", self._unwritten[0].id)
            del self._unwritten[0]
        if self._unsent:
            self._unsent.refund(self._database)

    def _leave(self) -> None:
        self._catch_up()
        with self._database.writing(serial=False) as connection:
            self._lease.give_up(connection, time.time())
