"""Celery on Redis. A task carries a job's id and nothing else, and may be lost or repeated.

Gateways send to a queue that all job workers share. Each of those also has a queue of its own,
where it sends what it has room for.
"""

import contextlib
import logging
import queue
import ssl
import threading

from celery import Celery  # type: ignore[import-untyped]

TASK = "sublet.run_job"
SHARED_QUEUE = "sublet-jobs"
TIMEOUT_S = 2.0
MAX_UNSENT = 256

log = logging.getLogger(__name__)


def open_app(redis_url: str) -> Celery:
    app = Celery("sublet", set_as_current=False)
    checks_certificate = redis_url.startswith("rediss:") and "ssl_" not in redis_url
    app.conf.update(
        broker_url=redis_url.replace("unix://", "redis+socket://", 1),
        broker_use_ssl=checks_certificate and {"ssl_cert_reqs": ssl.CERT_REQUIRED},
        broker_transport_options={"socket_connect_timeout": TIMEOUT_S, "socket_keepalive": True},
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        task_default_queue=SHARED_QUEUE,
        task_ignore_result=True,
        # Redis would hand a long task out again after an hour. The sweep knows better when to.
        task_acks_late=False,
        worker_cancel_long_running_tasks_on_connection_loss=True,  # only those acked late
        worker_prefetch_multiplier=1,
    )
    return app


def send(app: Celery, job_id: str, to: str = SHARED_QUEUE) -> None:
    """One try. Whatever is lost, a job process sends again at its next sweep."""
    options = {"max_retries": 0, "socket_timeout": TIMEOUT_S}
    try:
        with app.connection_for_write(transport_options=options) as connection:
            app.send_task(TASK, [job_id], queue=to, connection=connection, retry=False)
    except Exception as error:  # kombu lets some of the driver's errors through
        log.warning("%s waits for Redis: %s", job_id, error)


class CeleryQueue:
    """Sends from a thread, so that nobody waits for Redis."""

    def __init__(self, redis_url: str, name: str = SHARED_QUEUE) -> None:
        self._app, self._name = open_app(redis_url), name
        self._unsent: queue.Queue[str] = queue.Queue(MAX_UNSENT)
        threading.Thread(target=self._send_all, name="announcer", daemon=True).start()

    def announce(self, job_id: str) -> None:
        with contextlib.suppress(queue.Full):
            self._unsent.put_nowait(job_id)

    def _send_all(self) -> None:
        while True:
            send(self._app, self._unsent.get(), self._name)
