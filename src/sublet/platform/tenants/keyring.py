"""The keys in use on this gateway, kept in memory so that a call does not wait for the database.

They are read again every second, and never trusted for longer than `limits.MAX_KEY_CACHE_S`. So a
change reaches every gateway with no message between them, and ends the calls that it forbids.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import NamedTuple

from sublet import limits
from sublet.errors import SubletError, Unavailable
from sublet.platform.tenants import keys
from sublet.platform.tenants.keys import Caller
from sublet.store.database import Database

REFRESH_S = 1.0
IDLE_S = 30.0  # after which a key is forgotten
QUERY_KEYS = 500


class CachedKey(NamedTuple):
    caller: Caller | None
    read_at: float  # before the query began


class Keyring:
    def __init__(self, database: Database) -> None:
        self._database = database
        # All by digest.
        self._entries: dict[str, CachedKey] = {}
        self._used_at: dict[str, float] = {}
        self._watched: dict[str, dict[asyncio.Timeout, SubletError | None]] = defaultdict(dict)
        self._changed_at: dict[str, float] = {}  # by tenant name

    async def find(self, digest: str) -> Caller | None:
        """With the expired and the suspended, which `keys.check` refuses."""
        now, entry = time.monotonic(), self._entries.get(digest)
        if entry is None or self._is_stale(entry, now):
            entry = CachedKey(
                (await self._database.look_up(keys.find_callers, [digest])).get(digest), now
            )
        if entry.caller:  # or wrong keys would fill the memory
            self._entries[digest], self._used_at[digest] = entry, now
        return entry.caller

    def forget(self, tenant_name: str) -> None:
        """After a change through this gateway, which then holds here at once."""
        self._changed_at[tenant_name] = time.monotonic()

    @contextlib.asynccontextmanager
    async def watching(self, digest: str) -> AsyncIterator[None]:
        """Cancel the block, and raise the cause, if the key or its tenant is withdrawn."""
        watched, block = self._watched[digest], asyncio.timeout(None)
        watched[block] = None
        try:
            async with block:
                yield
        except TimeoutError as error:
            raise watched[block] or error from None
        finally:
            del watched[block]
            if not watched:
                del self._watched[digest]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_S)
            for digest, used_at in list(self._used_at.items()):
                if used_at < time.monotonic() - IDLE_S and digest not in self._watched:
                    del self._used_at[digest], self._entries[digest]
            lapsed = time.monotonic() - limits.MAX_KEY_CACHE_S
            self._changed_at = {name: at for name, at in self._changed_at.items() if at > lapsed}
            digests = list(self._entries)
            with contextlib.suppress(Unavailable):  # the entries lapse, and running calls go on
                for first in range(0, len(digests), QUERY_KEYS):
                    await self._refresh(digests[first : first + QUERY_KEYS])

    def _is_stale(self, entry: CachedKey, now: float) -> bool:
        changed_at = self._changed_at.get(entry.caller.tenant.name, 0) if entry.caller else 0
        return entry.read_at <= max(changed_at, now - limits.MAX_KEY_CACHE_S)

    async def _refresh(self, digests: list[str]) -> None:
        now = time.monotonic()
        found = await self._database.look_up(keys.find_callers, digests)
        for digest in digests:
            self._entries[digest] = CachedKey(found.get(digest), now)
            watched = self._watched.get(digest, {})
            for block in watched:
                if watched[block] is None and (error := keys.withdrawal(found.get(digest))):
                    watched[block] = error
                    block.reschedule(0)
