"""One attempt at a batch, from wherever the last one got to. It runs in a process of its own."""

import asyncio
import contextlib
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from sqlalchemy import Connection

from sublet import limits
from sublet.errors import Forbidden, NotFound, Unauthorized
from sublet.platform import clock, faults
from sublet.platform.batch import batches, files, inputs, old_results, parts, room
from sublet.platform.batch.batches import Ending
from sublet.platform.batch.inputs import Line, Problem, Survey
from sublet.platform.batch.line_calls import LineCall, LineHandler
from sublet.platform.batch.outputs import Outputs
from sublet.platform.batch.results import Keeper, Result
from sublet.platform.jobs import jobs, staging
from sublet.platform.jobs.jobs import Job
from sublet.platform.jobs.staging import Staging
from sublet.platform.services import Services
from sublet.platform.tenants import keys
from sublet.platform.tenants.keys import Caller
from sublet.settings import Settings

LINES_PER_WORKER = 64  # at once
MAX_LINES_AT_ONCE = 512  # as one process prepares and charges them all
CHOICES_PER_WORKER = limits.MAX_QUEUED_PER_TENANT // 4  # the tenant's calls need the rest
SORT_EVERY_PARTS = 128
LOOK_EVERY_S = 0.5
TURN_S = 60.0  # after this long, a batch gives way to one that waits

KEY_GONE = Problem("invalid_api_key", "The API key that made this batch was revoked, or expired.")
INPUT_GONE = Problem("file_not_found", "The server has lost the input file. Upload it again.")


class Over(Exception):
    """No more lines are to be answered."""

    def __init__(self, ending: Ending, *errors: Problem) -> None:
        self.ending, self.errors = ending, errors


def attempt(settings: Settings, job: Job, answer: LineHandler) -> None:
    with staging.claimed(settings, job.id) as folder:
        try:
            asyncio.run(_attempt(settings, job, answer, folder))
        finally:
            shutil.rmtree(folder.scratch, ignore_errors=True)  # its next turn may be far off


async def _attempt(settings: Settings, job: Job, answer: LineHandler, folder: Staging) -> None:
    services = Services(settings, seat=job.id)  # which frees what the last attempt held
    await services.start()
    try:
        with (
            # It was deleted with its tenant, or is another attempt's now.
            contextlib.suppress(NotFound, jobs.Superseded, parts.Unwanted),
            ThreadPoolExecutor(1, "outputs") as sorting,
        ):
            await BatchRun(services, job, answer, folder.scratch, sorting).run()
    finally:
        await services.stop()


class BatchRun:
    def __init__(
        self,
        services: Services,
        job: Job,
        answer: LineHandler,
        scratch: Path,
        sorting: ThreadPoolExecutor,
    ) -> None:
        """`sorting` has one thread, so the files' parts are written in order."""
        self._services, self._job, self._answer, self._scratch = services, job, answer, scratch
        self._database, self._sorting = services.database, sorting
        self._source: Path | None = None  # the input, unless it is lost
        self._began_s = time.monotonic()
        self._gives_way = False
        self._caller: Caller | None = None  # None while the tenant is suspended
        self._unsorted_parts = 0
        self._sort: Future[None] | None = None

    async def run(self) -> None:
        database, job = self._database, self._job
        self._batch = await database.read(batches.get, job.owner, job.id)
        if self._batch.finished_at is None:
            await asyncio.wrap_future(self._sorting.submit(self._prepare))
        if self._batch.status == "in_progress":
            try:
                await self._answer_for_a_turn()
            except Over as over:
                await self._close(over.ending, *over.errors)
            except room.NoRoom as error:
                await self._close("failed", error.problem)
            else:
                await database.write(jobs.requeue, job)
                return
        if self._batch.finished_at is None:
            outputs = Outputs(self._services, self._batch, self._scratch)
            await asyncio.wrap_future(self._sorting.submit(outputs.publish, self._source))
        await database.write(jobs.succeed, job, {})

    def _prepare(self) -> None:
        batch, services = self._batch, self._services
        with contextlib.suppress(NotFound):
            self._source = _fetch(services, files.key(batch.input_file_id), self._scratch)
        if batch.status != "validating":
            old_results.move(
                services.settings, self._database, services.blobs, batch, self._scratch
            )
            return
        survey = Survey(0, None, [INPUT_GONE])
        if self._source:
            survey = inputs.survey(self._source, batch.endpoint)
        with self._database.writing() as connection:
            try:
                room.measure(connection, services.settings, batch.tenant_id).check()
            except room.NoRoom as error:
                survey.problems.append(error.problem)
            self._batch = batches.begin(connection, batch, survey)

    async def _close(self, ending: Ending, *errors: Problem) -> None:
        self._batch = await self._database.write(batches.close, self._batch, ending, *errors)

    async def _answer_for_a_turn(self) -> None:
        """Returns if it is another batch's turn, and raises `Over` or `NoRoom` at the end."""
        answering: asyncio.Task[None] | None = None
        try:
            while True:
                if answering and answering.done():
                    with faults.despite_outage(), contextlib.suppress(parts.Unwanted):
                        answering.result()
                    answering = None
                with faults.despite_outage():
                    await self._database.read(self._look)
                    if answering is None and self._gives_way:
                        return
                    if self._caller is None:
                        await _cancel(answering)
                        answering = None
                    elif answering is None:
                        answering = asyncio.create_task(self._answer_the_rest())
                if answering:
                    await asyncio.wait([answering], timeout=LOOK_EVERY_S)
                else:
                    await asyncio.sleep(LOOK_EVERY_S)
        finally:
            await _cancel(answering)

    def _look(self, connection: Connection) -> None:
        batch = batches.get(connection, self._job.owner, self._job.id)
        if batch.ending or batch.completed + batch.failed == batch.total:
            raise Over(batch.ending or "completed")
        if self._source is None:
            raise Over("failed", INPUT_GONE)
        if clock.now() >= batch.expires_at:
            raise Over("expired")
        if time.monotonic() - self._began_s >= TURN_S:
            self._gives_way |= any(job.lane == "batch" for job in jobs.startable(connection))
        try:
            self._caller = keys.caller_of(connection, batch.key_id)
        except Unauthorized:
            raise Over("failed", KEY_GONE) from None
        except Forbidden:
            self._caller = None
            return
        room.measure(connection, self._services.settings, batch.tenant_id).check()

    async def _answer_the_rest(self) -> None:
        """Lines run while the results of others are kept, and those that end meanwhile go next."""
        assert self._source
        keeper = Keeper(self._services, self._batch, self._scratch)
        await self._database.read(keeper.look)
        lines = (each for each in inputs.read(self._source) if not keeper.was_kept(each[0]))
        running: dict[asyncio.Task[Result | None], int] = {}  # the choices of each
        ended: list[Result] = []
        unkept: dict[int, None] = {}  # the numbers of the lines that were begun, in order
        try:
            while True:
                while self._has_a_place(running) and (following := next(lines, None)):
                    number, line = following
                    unkept[number] = None
                    running[asyncio.create_task(self._answer_line(number, line))] = inputs.choices(
                        line
                    )
                while ended:
                    for result in await keeper.keep_some(ended):
                        del unkept[result.number]
                    self._sort_now_and_then(next(iter(unkept), number + 1) - 1)
                if not running:
                    return
                done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                ended += sorted(filter(None, (task.result() for task in done)))
                running = {task: choices for task, choices in running.items() if task not in done}
        except OSError as error:
            if faults.is_disk_full(error):
                raise room.NoRoom(room.NO_DISK) from error
            raise
        finally:
            for task in running:
                task.cancel()
            late = await asyncio.gather(*running, return_exceptions=True)
            await keeper.drop([*ended, *(each for each in late if isinstance(each, Result))])

    def _has_a_place(self, running: dict[Any, int]) -> bool:
        workers = max(1, len(self._services.nodes.clients))
        if self._gives_way or sum(running.values()) >= workers * CHOICES_PER_WORKER:
            return False
        return len(running) < min(workers * LINES_PER_WORKER, MAX_LINES_AT_ONCE) and bool(
            self._caller
        )

    async def _answer_line(self, number: int, line: Line) -> Result | None:
        call, result = LineCall(self._services, number, line), None
        while self._caller and not self._gives_way and not result:
            result = await call.attempt(self._answer, self._caller)
        return result

    def _sort_now_and_then(self, last_line: int) -> None:
        """So that little is left for the end, which also makes up for a sort that failed."""
        self._unsorted_parts += 1
        if self._unsorted_parts >= SORT_EVERY_PARTS and (not self._sort or self._sort.done()):
            outputs = Outputs(self._services, self._batch, self._scratch)
            self._unsorted_parts, self._sort = 0, self._sorting.submit(outputs.sort, last_line)


def _fetch(services: Services, key: str, scratch: Path) -> Path:
    """A local file with a blob's content. One that is on this disk is not copied."""
    if services.settings.s3_url:
        services.blobs.get(key, scratch / "input")
        return scratch / "input"
    with services.blobs.open(key) as blob:
        return Path(blob.name)


async def _cancel(task: asyncio.Task[None] | None) -> None:
    if task:
        task.cancel()
        await asyncio.wait([task])
