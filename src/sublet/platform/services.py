"""All that one gateway holds."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable
from pathlib import Path

from sublet import limits
from sublet.billing import low_credit, tiers
from sublet.billing.ledger import Ledger
from sublet.billing.unsent import UnsentReplies
from sublet.functions import routing
from sublet.platform.calls import drains
from sublet.platform.calls.demand import Demand
from sublet.platform.calls.nodes import Nodes
from sublet.platform.calls.prompts import Prompts
from sublet.platform.calls.recorder import Recorder
from sublet.platform.jobs import jobs, staging
from sublet.platform.observability.call_metrics import CallMetrics
from sublet.platform.tenants import removal
from sublet.platform.tenants.keyring import Keyring
from sublet.platform.tenants.keys import Caller
from sublet.platform.tenants.rates import open_counts
from sublet.platform.tenants.webhook import Webhook
from sublet.settings import Settings
from sublet.store import bucket
from sublet.store.database import Database
from sublet.store.opening import open_artifacts, open_blobs
from sublet.store.pools import Pool

# How long a stopping gateway waits for the worker's counts of the calls that it cut short.
SETTLE_S = 3.0

log = logging.getLogger(__name__)


class Services:
    def __init__(self, settings: Settings, seat: str | None = None) -> None:
        """A batch's process gives its `seat` in the ledger, and does none of a gateway's chores."""
        self._is_gateway = seat is None
        self.settings = settings
        self.database = Database.open(settings)
        self.artifacts = open_artifacts(settings)
        self.blobs = open_blobs(settings)
        # Every use of `blobs` goes through this. Tokenizers have their own, as calls wait for them.
        self.transfers = _storage_pool(threads=32)
        self._fetchers = _storage_pool(threads=16)
        self._fetching: dict[str, asyncio.Task[Path]] = {}
        seat = seat or _gateways_seat(settings)
        data = Path(settings.data)
        # A batch needs none, as its results are stored with their charges.
        self.unsent = UnsentReplies(data / "unsent") if self._is_gateway else None
        self.ledger = Ledger(self.database, seat, data / "journal", self.unsent)
        self.keyring = Keyring(self.database)
        self.counts = open_counts(settings)
        self.nodes = Nodes(settings, lambda name: self.database.look_up(drains.is_kept, name))
        self._webhook = Webhook.from_environment() if self._is_gateway else None
        self.demand = Demand(self.nodes.dispatcher)
        self.queue = jobs.open_queue(settings)
        self.uploads = staging.Meter()
        self.prompts = Prompts(self.artifacts)
        self.multipliers_percent = tiers.multipliers_percent(settings)
        self.whole_prices = tiers.whole_model_prices(settings)
        self.low_credit_picousd = low_credit.default_picousd(settings)
        self.metrics = CallMetrics()
        self.recorder = Recorder(self.database, self.metrics)
        self._chores: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await self.ledger.start()
        await self.nodes.start()
        self._chores = [asyncio.create_task(_logged(self.recorder.run()))]
        if not self._is_gateway:
            return
        staging.arriving(self.settings).remove()  # what a killed gateway was receiving
        chores = [self.keyring.run(), self.counts.run(), removal.run(self.database, self.nodes)]
        chores += [self.demand.run(), drains.report_held(self.database, self.nodes, self.ledger.id)]
        if self._webhook:
            chores.append(self._webhook.run(self.database, self.low_credit_picousd))
        if self.settings.preload:
            chores.append(self.prompts.preload(self.database))
        self._chores += [asyncio.create_task(_logged(chore)) for chore in chores]

    async def stop(self) -> None:
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)
        await self.ledger.wait_for_endings(SETTLE_S)
        await self.nodes.close()
        await self.ledger.stop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SETTLE_S):
                await self.recorder.flush()
        if self.unsent:
            self.unsent.close()
        self.database.close()

    async def resolve(self, caller: Caller, model: str, user: str | None = None) -> routing.Model:
        caller.check_use(model)
        tenant = caller.tenant
        return await self.database.look_up(
            routing.resolve, tenant.id, model, tenant.max_keep_alive_s, self.whole_prices, user
        )

    async def fetch(self, tenant_id: str, digest: str) -> None:
        """After this, `artifacts.path` answers at once for a minute. Callers share one download."""
        if self.artifacts.has(digest):
            return
        if digest not in self._fetching:
            fetching = self._fetchers.run(tenant_id, self.artifacts.path, digest)
            task = self._fetching[digest] = asyncio.create_task(fetching)
            task.add_done_callback(lambda _: self._fetching.pop(digest))
        await asyncio.shield(self._fetching[digest])

    async def models(self, caller: Caller) -> list[routing.Listed]:
        listed = await self.database.read(routing.callable_models, caller.tenant.id)
        return [model for model in listed if caller.may_use(model.name)]


def _storage_pool(threads: int) -> Pool:
    return Pool(
        "The server's file store",
        threads=threads,
        share=limits.MAX_TENANT_TRANSFERS,
        wait_s=limits.TRANSFER_WAIT_S,
        code=bucket.OUTAGE,
    )


def _gateways_seat(settings: Settings) -> str | None:
    """The data folder's lock allows one gateway, so a new one there has outlived the last."""
    if not settings.database_url:
        return "local"
    if settings.worker_addresses:  # `sublet serve`, whose database other servers may share
        return f"{socket.gethostname()}:{Path(settings.data).resolve()}"
    return None


async def _logged(chore: Awaitable[None]) -> None:
    try:
        await chore
    except Exception:
        log.exception("A background task of the gateway stopped")
