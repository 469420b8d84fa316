"""Ways to hold a local cluster still while a test does something to it."""

import contextlib
from decimal import Decimal

import psutil

from testbed.server import Tenant, wait_until

PUBLIC_URL = "https://llm.example.com/sublet"


def through(place, tenant) -> Tenant:
    """The same tenant, at another gateway or a proxy."""
    return Tenant(place.url, tenant.name, tenant.key)


def held(tenant) -> Decimal:
    return Decimal(tenant.usage()["held"])


def total(cluster, read) -> int:
    """Of a figure in each worker's status. On a busy machine, one may not answer at first."""
    statuses = wait_until(
        lambda: len(found := cluster.statuses()) == len(cluster.workers) and found
    )
    return sum(map(read, statuses.values()))


@contextlib.contextmanager
def frozen_workers(cluster):
    """Keep it short: gateways leave a worker that is silent for 8 seconds."""
    processes = [p for w in cluster.workers for p in psutil.Process(w.process.pid).children()]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


@contextlib.contextmanager
def drained(cluster, worker):
    path = f"/admin/workers/{worker.name}/drain"
    cluster.admin.call("POST", path)
    try:
        yield
    finally:
        cluster.admin.call("DELETE", path)
