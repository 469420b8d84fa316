"""Each tenant's share of one gateway: open requests, their bodies, and the time to parse them."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator
from weakref import WeakValueDictionary

from sublet import limits
from sublet.errors import Overloaded, Unavailable

REST_RATIO = 2  # large bodies get a third of the event loop at most


class Shares:
    """Of all tenants, by id. The operator has the empty one."""

    def __init__(self) -> None:
        self.requests: Counter[str] = Counter()
        self.body_bytes: Counter[str] = Counter()
        self.total_bytes = 0
        self.readers: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._parsing = asyncio.Lock()
        self._rest_until = 0.0

    @contextlib.asynccontextmanager
    async def turn(self, tenant_id: str) -> AsyncIterator[None]:
        """To parse a large body. Tenants take turns, and the loop does other work in between."""
        async with self._turns.setdefault(tenant_id, asyncio.Lock()), self._parsing:
            await asyncio.sleep(self._rest_until - time.monotonic())
            began_s = time.thread_time()
            try:
                yield
            finally:
                self._rest_until = time.monotonic() + REST_RATIO * (time.thread_time() - began_s)


class Share:
    """What one request holds until its reply has ended."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._tenant_id = ""
        self._size_bytes = 0

    def open(self, tenant_id: str) -> None:
        if self._shares.requests[tenant_id] >= limits.MAX_TENANT_REQUESTS:
            raise Overloaded(f"You may have {limits.MAX_TENANT_REQUESTS:,} requests open at once.")
        self._shares.requests[tenant_id] += 1
        self._tenant_id = tenant_id

    def grow(self, size_bytes: int) -> None:
        """For its body, what that loads or repeats, and its answers. Less than 0 gives back."""
        shares = self._shares
        held_bytes = shares.body_bytes[self._tenant_id] + size_bytes
        if held_bytes > limits.MAX_TENANT_BUFFERED_BYTES:
            raise Overloaded(
                f"Your open requests may take {limits.MAX_TENANT_BUFFERED_BYTES:,} bytes of memory "
                "together. Send fewer at once."
            )
        # A tenant that holds little is let in whatever the others hold.
        is_full = shares.total_bytes + size_bytes > limits.MAX_BUFFERED_BYTES
        if is_full and size_bytes > 0 and held_bytes > limits.MIB:
            raise Unavailable("The server holds as many large requests as it can. Try again.")
        shares.body_bytes[self._tenant_id] = held_bytes
        shares.total_bytes += size_bytes
        self._size_bytes += size_bytes

    def turn(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._shares.turn(self._tenant_id)

    def reading(self) -> asyncio.Semaphore:
        """Lists and reports share the database's threads with everybody's calls."""
        places = asyncio.Semaphore(limits.MAX_TENANT_READS)
        return self._shares.readers.setdefault(self._tenant_id, places)

    def close(self) -> None:
        shares = self._shares
        shares.requests[self._tenant_id] -= bool(self._tenant_id)
        shares.body_bytes[self._tenant_id] -= self._size_bytes
        shares.total_bytes -= self._size_bytes
        if not shares.requests[self._tenant_id] and not shares.body_bytes[self._tenant_id]:
            del shares.requests[self._tenant_id], shares.body_bytes[self._tenant_id]
