"""One attempt at a batch, from wherever the last one got to. It runs in a process of its own."""

import asyncio
import contextlib
import time

from sqlalchemy import Connection

from sublet.errors import Forbidden, NotFound, Unauthorized
from sublet.functions import releases
from sublet.platform import clock, faults
from sublet.platform.batch import batches, files, inputs, outputs
from sublet.platform.batch.batches import Ending
from sublet.platform.batch.inputs import Line, Problem, Survey
from sublet.platform.batch.line_calls import LineCall, LineHandler
from sublet.platform.jobs import jobs, staging
from sublet.platform.jobs.jobs import Job
from sublet.platform.jobs.staging import Staging
from sublet.platform.services import Services
from sublet.platform.tenants import keys
from sublet.platform.tenants.keys import Caller
from sublet.settings import Settings

LINES_PER_WORKER = 64  # at once
MAX_LINES_AT_ONCE = 512  # as one process prepares and charges them all
LOOK_EVERY_S = 0.5
TURN_S = 60.0  # after this long, a batch gives way to one that waits

KEY_GONE = Problem("invalid_api_key", "The API key that made this batch was revoked, or expired.")
INPUT_GONE = Problem("file_not_found", "The server has lost the input file. Upload it again.")
NO_ROOM = Problem(
    "storage_quota_exceeded",
    "The results have filled your storage quota. Delete files, or ask the operator for more.",
)


class Over(Exception):
    """No more lines are to be answered."""

    def __init__(self, ending: Ending, *errors: Problem) -> None:
        self.ending, self.errors = ending, errors


def attempt(settings: Settings, job: Job, answer: LineHandler) -> None:
    with staging.claimed(settings, job.id) as folder:
        asyncio.run(_attempt(settings, job, answer, folder))


async def _attempt(settings: Settings, job: Job, answer: LineHandler, folder: Staging) -> None:
    services = Services(settings, seat=job.id)  # which frees what the last attempt held
    await services.start()
    try:
        with contextlib.suppress(NotFound, jobs.Superseded):  # deleted with its tenant
            await BatchRun(services, job, answer, folder).run()
    finally:
        await services.stop()


class BatchRun:
    def __init__(self, services: Services, job: Job, answer: LineHandler, folder: Staging) -> None:
        self._services, self._job, self._answer, self._folder = services, job, answer, folder
        self._database = services.database
        self._source = folder.scratch / "input"
        self._began_s = time.monotonic()
        self._gives_way = False
        self._caller: Caller | None = None  # None while the tenant is suspended

    async def run(self) -> None:
        database, job = self._database, self._job
        self._batch = await database.read(batches.get, job.owner, job.id)
        if self._batch.finished_at is None:
            await asyncio.to_thread(self._prepare)
        if self._batch.status == "in_progress":
            try:
                await self._answer_for_a_turn()
            except Over as over:
                self._batch = await database.write(
                    batches.close, self._batch, over.ending, *over.errors
                )
            else:
                await database.write(jobs.requeue, job)
                return
        await asyncio.to_thread(self._end)

    def _prepare(self) -> None:
        survey = None
        try:
            self._services.blobs.get(files.key(self._batch.input_file_id), self._source)
        except NotFound:
            survey = Survey(0, None, [INPUT_GONE])
        if survey or self._batch.status == "validating":
            survey = survey or inputs.survey(self._source, self._batch.endpoint)
            with self._database.writing() as connection:
                self._batch = batches.begin(connection, self._batch, survey)

    def _end(self) -> None:
        batch, blobs = self._batch, self._services.blobs
        if batch.finished_at is None:
            outputs.publish(self._database, blobs, batch, self._source, self._folder)
        batches.forget_results(self._database, batch)
        with self._database.writing() as connection:
            jobs.succeed(connection, self._job, {})

    async def _answer_for_a_turn(self) -> None:
        """Returns if it is another batch's turn, and raises `Over` at the end."""
        answering: asyncio.Task[None] | None = None
        try:
            while True:
                if answering and answering.done():
                    with faults.despite_outage():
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
        quota_bytes = self._caller.tenant.max_storage_bytes
        if releases.stored_bytes(connection, batch.tenant_id) > quota_bytes:
            raise Over("failed", NO_ROOM)

    async def _answer_the_rest(self) -> None:
        answered = await self._database.read(batches.answered, self._batch)
        running: set[asyncio.Task[None]] = set()
        async with asyncio.TaskGroup() as group:
            for number, line in inputs.read(self._source):
                if number in answered:
                    continue
                while len(running) >= self._lines_at_once():
                    _, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                if self._gives_way or self._caller is None:
                    return
                running.add(group.create_task(self._answer_line(number, line)))

    def _lines_at_once(self) -> int:
        workers = max(1, len(self._services.nodes.clients))
        return min(workers * LINES_PER_WORKER, MAX_LINES_AT_ONCE)

    async def _answer_line(self, number: int, line: Line) -> None:
        call = LineCall(self._services, self._batch, number, line)
        while self._caller and not self._gives_way:
            if await call.attempt(self._answer, self._caller):
                return


async def _cancel(task: asyncio.Task[None] | None) -> None:
    if task:
        task.cancel()
        await asyncio.wait([task])
