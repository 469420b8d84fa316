"""The workers that a gateway can reach, with a session open to each."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from sublet.errors import InvalidInput, NotFound, Unavailable
from sublet.platform.calls.dispatch import Dispatcher
from sublet.protocol.control import State, Status
from sublet.protocol.requests import Command
from sublet.settings import Settings
from sublet.store.pools import Pool
from sublet.worker.rpc.client import WorkerClient, if_up
from sublet.worker.rpc.registry import Listed, open_registry

LOOK_EVERY_S = 0.5
LOOK_S = 5.0  # Redis has timeouts of its own, but the look-up of its name has none
RECONNECT_S = 0.1
DRAIN_LOOK_S = 1.0

log = logging.getLogger(__name__)


class Nodes:
    def __init__(self, settings: Settings, is_drained: Callable[[str], Awaitable[bool]]) -> None:
        self._is_drained = is_drained
        self.dispatcher = Dispatcher(self._send, settings.worker_wait_seconds)
        self.clients: dict[str, WorkerClient] = {}
        self._settings = settings
        self._registry = open_registry(settings)
        self._lookers = Pool("Redis", threads=1, share=1, wait_s=LOOK_S, code="no_worker")
        self._leased: dict[str, str] = {}
        self._refused: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        await self._look()
        self._tasks.add(asyncio.create_task(self._keep_reviewing()))
        if not isinstance(self._registry, Listed):
            self._tasks.add(asyncio.create_task(self._keep_looking()))

    async def statuses(self, targets: list[str] | None = None) -> dict[str, Status | None]:
        """By worker; None for one that does not answer."""
        clients = dict(sorted(self.clients.items()))
        replies = await asyncio.gather(*(if_up(c.status(targets)) for c in clients.values()))
        return dict(zip(clients, replies, strict=True))

    async def states(self, targets: list[str]) -> dict[str, State]:
        """For those that are not cold. Warm on any worker counts as warm."""
        statuses = (await self.statuses(targets)).values()
        instances = [instance for status in statuses if status for instance in status.instances]
        return {i.target: i.state for i in sorted(instances, key=lambda i: i.state == "warm")}

    async def release(self, target_ids: list[str], tenant_id: str | None = None) -> None:
        """Free deleted targets. A worker that misses this frees them after their keep-alive."""
        clients = self.clients.values()
        await asyncio.gather(*(if_up(c.release(target_ids, tenant_id)) for c in clients))

    def client(self, name: str) -> WorkerClient:
        if name not in self.clients:
            raise NotFound(f"There is no worker {name[:200]!r}. GET /admin/workers lists them.")
        return self.clients[name]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _send(self, worker: str, command: Command) -> None:
        self.clients[worker].send(command)

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            await self._look()

    async def _keep_reviewing(self) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            self.dispatcher.review()

    async def _look(self) -> None:
        leased = None
        with contextlib.suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(LOOK_S):  # Python 3.11's `wait_for` can lose a cancellation
                leased = await self._lookers.run("", self._registry.live)
        if leased is None:
            return
        self._leased = leased
        for name in leased.keys() - self.clients.keys():
            try:
                self.clients[name] = WorkerClient(leased[name], self._settings, name)
            except InvalidInput as error:
                if name not in self._refused:
                    log.error("%s", error)
                self._refused.add(name)
                continue
            task = asyncio.create_task(self._stay_connected(name))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _keep_drain(self, name: str) -> bool:
        """A restarted worker has forgotten its drain. False if it must be told, and is not up."""
        try:
            async with asyncio.timeout(DRAIN_LOOK_S):
                is_drained = await self._is_drained(name)
        except (TimeoutError, Unavailable):  # running calls need a worker more than that
            return True
        try:
            if is_drained:
                await self.clients[name].drain(True)
        except Unavailable:
            return False
        return True

    async def _stay_connected(self, name: str) -> None:
        """A worker that answers is kept even with no lease, as Redis may have lost that."""
        client = self.clients[name]
        try:
            while self._leased.get(name) == client.address:
                if await self._keep_drain(name):
                    is_clean = await client.run_session(partial(self.dispatcher.receive, name))
                    self.dispatcher.lost(name, has_crashed=not is_clean)
                await asyncio.sleep(RECONNECT_S)
        finally:
            del self.clients[name]
            self.dispatcher.lost(name, has_crashed=False)
            await client.close()
