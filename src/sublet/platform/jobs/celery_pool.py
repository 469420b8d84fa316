"""The Celery worker of a job process. Each of its tasks watches over one attempt."""

import gc
import multiprocessing
import os
import socket

from celery import signals  # type: ignore[import-untyped]

from sublet import system
from sublet.errors import SubletError
from sublet.platform.jobs import broker, lanes
from sublet.platform.jobs.runner import Runner, patiently


class CeleryPool:
    def __init__(self, redis_url: str, runner: Runner) -> None:
        runner.database.close()
        self._worker = multiprocessing.get_context("fork").Process(
            target=_work, args=(redis_url, runner, os.getpid())
        )
        self._worker.start()
        self._queue = broker.CeleryQueue(redis_url, _own_queue(runner))  # a thread: after the fork

    def offer(self, job_id: str) -> None:
        self._queue.announce(job_id)

    def wait(self) -> bool:
        self._worker.join(system.PARENT_POLL_S)
        if self._worker.exitcode is not None:
            raise SubletError(f"The Celery worker ended with status {self._worker.exitcode}.")
        return False

    def stop(self) -> None:
        """Celery's own shutdown would wait for a day's batch. Its processes follow this one."""
        self._worker.kill()
        self._worker.join()


def _work(redis_url: str, runner: Runner, parent_pid: int) -> None:
    system.die_with_parent(parent_pid)  # this thread holds no lock, so forks are safe beside it
    app, worker_pid = broker.open_app(redis_url), os.getpid()

    def run_job(job_id: str) -> None:
        with patiently():
            runner.start(job_id)
            while runner.attempts:
                if os.getppid() != worker_pid:
                    os._exit(1)
                with patiently():
                    runner.tend()
            for next_id in runner.due():
                broker.send(app, next_id, _own_queue(runner))

    app.task(run_job, name=broker.TASK)
    signals.setup_logging.connect(lambda **_: None, weak=False)  # leaves our logging as it is
    signals.worker_before_create_process.connect(lambda **_: gc.freeze(), weak=False)
    app.Worker(
        hostname=f"sublet-{parent_pid}@{socket.gethostname()}",
        queues=[broker.SHARED_QUEUE, _own_queue(runner)],
        pool="prefork",
        concurrency=sum(lanes.SLOTS.values()),
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    ).start()


def _own_queue(runner: Runner) -> str:
    return f"{broker.SHARED_QUEUE}:{runner.name}"
