"""Runs each attempt at a job in a forked child, so that its memory returns, and watches over it.

A process that has a `Runner` starts no thread, and has no open database connection at a fork:
neither would survive one.
"""

import contextlib
import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import NoReturn

from sublet import system
from sublet.errors import Unavailable
from sublet.functions import pipeline
from sublet.platform import faults
from sublet.platform.jobs import jobs, lanes
from sublet.platform.jobs.jobs import Job
from sublet.platform.tenants import audit
from sublet.settings import Settings
from sublet.store.database import Database

BEAT_EVERY_S = 2.0
LAPSE_S = 10.0  # an attempt with no beat for this long has lost its runner
OUTAGE_DELAY_S = 3.0
EXHAUSTED = (-signal.SIGPROF, -signal.SIGABRT)  # a limit on time or memory, as it would be again

Work = Callable[[Settings, Job], None]  # one attempt. If it raises, the job is tried again

log = logging.getLogger(__name__)


class Attempt:
    def __init__(self, settings: Settings, job: Job, work: Work) -> None:
        self.job = job
        self.exit_status: int | None = None
        self.sentinel, held_by_child = os.pipe()  # readable once the child has gone
        parent_pid = os.getpid()
        try:
            # Not `multiprocessing`, which allows Celery's processes no children.
            self._pid = os.fork()
            if not self._pid:
                self._run(settings, work, parent_pid)
        except OSError:
            os.close(self.sentinel)
            raise
        finally:
            os.close(held_by_child)

    def end(self) -> None:
        """Kill the process if it still lives, and note how it ended."""
        if self.exit_status is None:
            os.kill(self._pid, signal.SIGKILL)
            self.exit_status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            os.close(self.sentinel)

    def _run(self, settings: Settings, work: Work, parent_pid: int) -> NoReturn:
        status = 1
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            system.die_with_parent(parent_pid)
            work(settings, self.job)
            status = 0
        except Exception as error:
            if faults.is_outage(error) or faults.is_disk_full(error):
                status = os.EX_TEMPFAIL
                log.error("%s must wait: %s", self.job.id, error)
            else:
                log.exception("%s failed", self.job.id)
        finally:
            os._exit(status)


class Runner:
    def __init__(self, settings: Settings, work: Work) -> None:
        # The same after a restart, and for all the processes of one Celery worker.
        self.name = f"{socket.gethostname()}:{Path(settings.data).resolve()}"
        self.database = Database.open(settings)
        self.attempts: list[Attempt] = []
        self._settings, self._work = settings, work
        self._beat_at_s = 0.0

    def due(self) -> list[str]:
        with self.database.reading() as connection:
            return lanes.due(connection, self.name)

    def start(self, job_id: str) -> None:
        """Nothing happens unless it is the job's turn, so asking twice or too soon is harmless."""
        with self.database.writing() as connection:
            is_due = job_id in lanes.due(connection, self.name)
            job = jobs.start(connection, job_id, self.name) if is_due else None
        if job is None:
            return
        self.database.close()
        try:
            self.attempts.append(Attempt(self._settings, job, self._work))
        except OSError:
            with self.database.writing() as connection:
                jobs.interrupt(connection, job)
            raise

    def tend(self, *descriptors: int) -> bool:
        """Wait a moment. Gives whether an attempt ended or a descriptor became readable."""
        living = {each.sentinel: each for each in self.attempts if each.exit_status is None}
        ready = wait([*descriptors, *living], system.PARENT_POLL_S)
        for sentinel, attempt in living.items():
            if sentinel in ready:
                attempt.end()
        if time.monotonic() >= self._beat_at_s:
            self._beat()
        ended = [attempt for attempt in self.attempts if attempt.exit_status is not None]
        for attempt in ended:
            self._record(attempt)
            self.attempts.remove(attempt)
        return bool(ready or ended)

    def recover(self) -> None:
        """Whatever the last runner of this name was doing died with it."""
        with self.database.writing() as connection:
            for job in jobs.building(connection, runner=self.name):
                jobs.interrupt(connection, job)

    def stop(self) -> None:
        """Leave this runner's jobs to the next, at no cost to them."""
        for attempt in self.attempts:
            attempt.end()
        with faults.despite_outage(), self.database.writing() as connection:
            for job in jobs.building(connection, runner=self.name):
                jobs.requeue(connection, job)
        self.database.close()

    def _beat(self) -> None:
        self._beat_at_s = time.monotonic() + BEAT_EVERY_S
        for attempt in self.attempts:
            with self.database.writing(serial=False, durable=False) as connection:
                is_wanted = jobs.beat(connection, attempt.job)
            if not is_wanted:  # cancelled, or given to another
                attempt.end()

    def _record(self, attempt: Attempt) -> None:
        if attempt.exit_status:
            with self.database.writing() as connection:
                if attempt.exit_status == os.EX_TEMPFAIL:
                    jobs.requeue(connection, attempt.job, OUTAGE_DELAY_S)
                elif attempt.exit_status in EXHAUSTED and attempt.job.lane != "batch":
                    jobs.fail(connection, attempt.job, pipeline.exhausted())
                    audit.settle(connection)
                else:
                    jobs.interrupt(connection, attempt.job)


class Lapses:
    """Finds the attempts whose runners have gone, by this process's clock and no other."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._first_seen_s: dict[tuple[str, int, int], float] = {}

    def interrupt(self, now_s: float) -> None:
        # If the database is down, nobody can beat, and so the count starts anew.
        earlier, self._first_seen_s = self._first_seen_s, {}
        with self._database.reading() as connection:
            building = jobs.building(connection)
        for job in building:
            sign = (job.id, job.attempts, job.beats)
            self._first_seen_s[sign] = earlier.get(sign, now_s)
            if now_s - self._first_seen_s[sign] >= LAPSE_S:
                log.warning("%s has lost its runner, %s", job.id, job.runner)
                with self._database.writing() as connection:
                    jobs.interrupt(connection, job)


@contextlib.contextmanager
def patiently() -> Iterator[None]:
    """A step of a loop that must outlive a full disk, and a database that is down."""
    try:
        yield
    except (Unavailable, OSError) as error:
        log.error("Jobs must wait: %s", error)
        time.sleep(BEAT_EVERY_S)
