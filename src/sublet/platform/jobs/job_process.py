"""The loop of a job process: it finds what is due, recovers what was lost, and does the chores.

On one machine it runs the jobs itself. With Redis, it sends their ids to Celery, and has a Celery
worker as its child.
"""

import contextlib
import gc
import os
import signal
import time
from typing import Protocol

from sublet.platform.jobs import jobs, staging
from sublet.platform.jobs.chores import Chores
from sublet.platform.jobs.runner import Lapses, Runner, Work, patiently
from sublet.settings import Settings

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


class JobProcess:
    def __init__(self, settings: Settings, parent_pid: int | None, work: Work) -> None:
        self._settings, self._parent_pid = settings, parent_pid
        self._runner = Runner(settings, work)
        self._lapses = Lapses(self._runner.database)
        self._chores = Chores(settings, self._runner.database)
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
        pool = self._open_pool()
        try:
            while self._goes_on():
                with patiently():
                    self._step(pool)
        finally:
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
