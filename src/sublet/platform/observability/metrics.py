"""The Prometheus pages. One is a gateway's own, and asks nobody. The other is the same from every
gateway, and asks the database and each worker, so it is to be scraped from only one at a time.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client import Counter as Total
from sqlalchemy import Connection, select

from sublet.allocator.placement.router import ANY_POOL, POOLS
from sublet.billing import low_credit
from sublet.billing.money import USD_DECIMALS
from sublet.billing.verify import open_holds
from sublet.errors import NotFound, Unavailable
from sublet.functions import routing
from sublet.platform.calls import demand
from sublet.platform.calls.stream import pools_for
from sublet.platform.jobs import jobs
from sublet.platform.services import Services
from sublet.platform.tenants import tenants
from sublet.protocol.control import Status
from sublet.store.tables.batches import batches
from sublet.worker.rpc.client import WorkerClient, if_up

DATABASE_WAIT_S = 3.0
WORKERS_AT_ONCE = 64  # so that their replies do not hold up the streams
LOW_TENANTS = 1000  # the lowest, which get a series
WORKER_GAUGES = {
    "memory_bytes": "The worker's memory budget",
    "resident_bytes": "Weights, tokenizers and isolated processes in memory",
    "preloaded_bytes": "Resident bytes that no instance uses",
    "kv_bytes": "KV cache in memory",
    "swap_bytes": "KV cache in the lower tier",
    "latency_error": "Mean relative error of recent steps' predicted times",
    "length_coverage": "Share of recent answers within their predicted length",
    "waiting": "Choices in the queue",
    "running": "Choices being generated",
    "load": "At 1, its waiting prompts and a step for everybody take a token's SLO",
}


class Page(CollectorRegistry):
    def gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"sublet_{name}", meaning, labels, registry=self)

    def total(self, name: str, meaning: str, *labels: str) -> Total:
        return Total(f"sublet_{name}", meaning, labels, registry=self)


def of_gateway(services: Services) -> bytes:
    page, dispatcher = Page(), services.nodes.dispatcher
    wanted = page.total("demand_seconds", "Its rate is the workers that calls here need", "pool")
    held = page.gauge("held_choices", "Choices that wait for a worker to exist", "pool")
    counts = services.demand.held()
    for pool in demand.LABELS:
        wanted.labels(pool).inc(services.demand.worker_s[pool])
        held.labels(pool).set(counts[pool])
    workers = page.gauge("workers", "Workers that take calls from this gateway", "pool")
    pools = Counter(POOLS[report.device] for report in dispatcher.placement.reports.values())
    for pool in ANY_POOL:
        workers.labels(pool).set(pools[pool])
    page.total("failovers", "Choices whose worker was lost").inc(dispatcher.failovers)
    journal = page.gauge("journal_files", "Files of charges that the database lacks", "state")
    for state, pattern in (("waiting", "*.json"), ("refused", "*.refused")):
        files = (Path(services.settings.data) / "journal").glob(pattern)
        journal.labels(state).set(sum(1 for _ in files))
    return generate_latest(services.metrics.registry) + generate_latest(page)


async def of_cluster(services: Services) -> bytes:
    page, names = Page(), None
    up = page.gauge("database_up", "Whether the database answers")
    with contextlib.suppress(Unavailable, TimeoutError):
        async with asyncio.timeout(DATABASE_WAIT_S):
            tables, names = await services.database.read(_describe_tables, services)
        page.register(tables)
        up.set(1)
    turns = asyncio.Semaphore(WORKERS_AT_ONCE)

    async def ask(name: str, client: WorkerClient) -> tuple[str, Status | None]:
        async with turns:
            return name, await if_up(client.status())

    statuses = dict(await asyncio.gather(*(ask(*pair) for pair in services.nodes.clients.items())))
    await asyncio.to_thread(_describe_workers, page, statuses, names)
    return await asyncio.to_thread(generate_latest, page)


def _describe_tables(connection: Connection, services: Services) -> tuple[Page, Mapping[str, str]]:
    """With the tenants' names."""
    page = Page()
    page.gauge("open_holds", "Calls not settled yet").set(open_holds(connection))
    builds = page.gauge("builds", "Unfinished builds and batches", "status")
    counts = Counter(jobs.unfinished(connection).values())
    for state in ("queued", "building"):
        builds.labels(state).set(counts[state])
    lows = low_credit.find(connection, services.low_credit_picousd, time.time())
    page.gauge("tenants_low_on_credit", "Tenants under their threshold").set(len(lows))
    left = page.gauge("low_credit_usd", "What such a tenant may yet spend", "tenant")
    for low in lows[:LOW_TENANTS]:
        left.labels(low.tenant).set(low.left_picousd / 10**USD_DECIMALS)
    # Job workers make a batch's calls, so no gateway's demand has them.
    running = page.gauge("batches", "Batches that have lines to answer", "pool")
    for pool in demand.LABELS:
        running.labels(pool)
    unfinished = select(batches.c.tenant_id, batches.c.model).filter_by(
        finished_at=None, status="in_progress"
    )
    for (tenant_id, name), count in Counter(map(tuple, connection.execute(unfinished))).items():
        with contextlib.suppress(NotFound):
            target = routing.resolve(
                connection, tenant_id, name or "", 0, services.whole_prices
            ).target
            running.labels(demand.label(pools_for(target))).inc(count)
    return page, tenants.names(connection)


def _describe_workers(
    page: Page, statuses: dict[str, Status | None], names: Mapping[str, str] | None
) -> None:
    up = page.gauge("worker_up", "Whether the worker answers", "worker")
    instances = page.gauge("worker_instances", "Instances that are not cold", "worker", "state")
    gauges = {n: page.gauge(f"worker_{n}", text, "worker") for n, text in WORKER_GAUGES.items()}
    events = page.total("worker_events", "Steps, loads and so on", "worker", "event")
    device = page.total("worker_device_seconds", "Device time", "worker", "tenant")
    for worker, status in statuses.items():
        up.labels(worker).set(status is not None)
        if status is None:
            continue
        for name, metric in gauges.items():
            if (value := getattr(status, name)) is not None:
                metric.labels(worker).set(value)
        for state in ("loading", "warm"):
            instances.labels(worker, state).set(sum(i.state == state for i in status.instances))
        for event, count in status.counters.items():
            events.labels(worker, event).inc(count)
        if names is not None:  # or each tenant's series would go on under another label
            for tenant_id, seconds in status.device_s.items():
                device.labels(worker, names.get(tenant_id, tenant_id)).inc(seconds)
