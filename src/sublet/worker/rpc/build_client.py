"""What a build asks of the workers. Import it after any fork, as gRPC does not survive one."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from sublet.allocator.placement.router import POOLS
from sublet.protocol.control import Status
from sublet.settings import Settings
from sublet.worker.rpc.client import WorkerClient, if_up
from sublet.worker.rpc.registry import open_registry


async def profile(settings: Settings, model: str) -> None:
    """Have a worker of each kind time a model before its first call. The others do so later."""
    async with _workers(settings) as workers:
        kinds = {(s.device, s.isa, s.threads): worker for worker, s in workers.items()}
        await asyncio.gather(*(if_up(worker.profile(model)) for worker in kinds.values()))


async def capacities(settings: Settings) -> list[tuple[str, int]]:
    """The device and the memory of each worker that answers."""
    async with _workers(settings) as workers:
        return [(status.device, status.memory_bytes) for status in workers.values()]


@contextlib.asynccontextmanager
async def reserve(settings: Settings, size_bytes: int) -> AsyncIterator[None]:
    """Borrow this much of the machine's memory budget. A cluster's job workers have their own."""
    is_local = bool(settings.worker_addresses)
    async with contextlib.AsyncExitStack() as stack:
        workers = await stack.enter_async_context(_workers(settings)) if is_local else {}
        lenders = [worker for worker, status in workers.items() if POOLS[status.device] == "cpu"]
        for worker in lenders:
            share_bytes = min(size_bytes // len(lenders), workers[worker].memory_bytes)
            await stack.enter_async_context(worker.reserve(share_bytes))
        yield


@contextlib.asynccontextmanager
async def _workers(settings: Settings) -> AsyncIterator[dict[WorkerClient, Status]]:
    addresses = open_registry(settings).live() or {}
    clients = [WorkerClient(address, settings, name) for name, address in addresses.items()]
    try:
        statuses = await asyncio.gather(*(if_up(client.status(targets=[])) for client in clients))
        yield {client: s for client, s in zip(clients, statuses, strict=True) if s}
    finally:
        await asyncio.gather(*(client.close() for client in clients))
