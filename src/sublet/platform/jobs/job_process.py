"""The loop of a job process: it finds what is due, recovers what was lost, and does the chores.

On one machine it runs the jobs itself. With Redis, it sends their ids to Celery, and has a Celery
worker as its child. With S3, the chores that need it are another child's, so that no job waits.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import time
from typing import Protocol

from sublet import system
from sublet.errors import SubletError
from sublet.platform.jobs import chores, jobs, staging
from sublet.platform.jobs.chores import Chores
from sublet.platform.jobs.runner import Lapses, Runner, Work, patiently
from sublet.settings import Settings
from sublet.store.database import Database

SWEEP_EVERY_S = 2.0


class Pool(Protocol):
    """Where this process has its jobs run."""

    def offer(self, job_id: str) -> None: ...

    def wait(self) -> bool:
        """Wait a moment. Gives whether more jobs may be due."""

    def stop(self) -> None: ...


class LocalPool:
    def __init__(self, settings: Settings, runner: Runner) -> None:
        self._announcements = jobs.LocalQueue(settings).listen()
        self._runner = runner

    def offer(self, job_id: str) -> None:
        self._runner.start(job_id)

    def wait(self) -> bool:
        has_news = self._runner.tend(self._announcements)
        if has_news:
            with contextlib.suppress(BlockingIOError):
                os.read(self._announcements, 1 << 16)
        return has_news

    def stop(self) -> None:
        """Its attempts are the runner's to end."""


class BucketChores:
    """In a process, since one that forks attempts may have no threads."""

    def __init__(self, settings: Settings, database: Database) -> None:
        database.close()
        self._process = multiprocessing.get_context("fork").Process(
            target=self._run, args=(settings, database, os.getpid())
        )
        self._process.start()

    def check(self) -> None:
        if (status := self._process.exitcode) is not None:
            raise SubletError(f"The process of S3's chores ended with status {status}.")

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    @staticmethod
    def _run(settings: Settings, database: Database, parent_pid: int) -> None:
        system.die_with_parent(parent_pid)
        own = Chores(chores.of_the_store(settings), database)
        while True:
            own.run_due()
            time.sleep(SWEEP_EVERY_S)


class JobProcess:
    def __init__(self, settings: Settings, parent_pid: int | None, work: Work) -> None:
        self._settings, self._parent_pid = settings, parent_pid
        self._runner = Runner(settings, work)
        self._lapses = Lapses(self._runner.database)
        local = [] if settings.s3_url else chores.of_the_store(settings)
        self._chores = Chores(local + chores.of_the_database(settings), self._runner.database)
        self._sweep_at_s = 0.0
        self._stopping = False

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._request_stop)
        while self._goes_on():
            with patiently():
                self._runner.recover()
                break
        gc.freeze()  # or each child's collector would copy every page that it shares with us
        settings = self._settings
        bucket_chores = BucketChores(settings, self._runner.database) if settings.s3_url else None
        pool = self._open_pool()
        try:
            while self._goes_on():
                with patiently():
                    self._step(pool)
                if bucket_chores:
                    bucket_chores.check()
        finally:
            if bucket_chores:
                bucket_chores.stop()
            pool.stop()
            self._runner.stop()

    def _open_pool(self) -> Pool:
        if self._settings.redis_url is None:
            return LocalPool(self._settings, self._runner)
        # Here, so that one machine does without Celery.
        from sublet.platform.jobs import celery_pool

        return celery_pool.CeleryPool(self._settings.redis_url, self._runner)

    def _step(self, pool: Pool) -> None:
        has_news = pool.wait()
        sweeps = time.monotonic() >= self._sweep_at_s
        if sweeps:
            self._sweep_at_s = time.monotonic() + SWEEP_EVERY_S
            self._lapses.interrupt(time.monotonic())
        if sweeps or has_news:
            for job_id in self._runner.due():
                pool.offer(job_id)
        if sweeps:
            staging.sweep(self._settings, self._runner.database)
            self._chores.run_due()

    def _goes_on(self) -> bool:
        return not self._stopping and self._parent_pid in (None, os.getppid())

    def _request_stop(self, *_: object) -> None:
        self._stopping = True
