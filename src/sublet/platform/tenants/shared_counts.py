"""Rate limits' counts in Redis, so that they hold across gateways.

A place is a lease that its gateway renews, so a dead gateway's lapse, and a Redis that came back
empty learns them again. Each gateway also keeps its own counts, which decide while Redis is away.
One task sends every command, so they arrive in order, and many share a round trip.
"""

import asyncio
import contextlib
import logging
import time
from typing import Any

from redis import RedisError
from redis.asyncio import Redis

from sublet.platform.tenants.counts import LocalCounts, Taken

LEASE_S = 10.0
RENEW_S = 2.0  # also how often a Redis that failed is tried again
TIMEOUT_S = 1.0
PREFIX = "sublet:counts:"

# Redis's clock is the only one that all gateways share.
_NOW = "local time = redis.call('TIME'); local now = time[1] + time[2] / 1e6\n"
TAKE = f"""{_NOW}
local amount, per_minute, forced = tonumber(ARGV[1]), tonumber(ARGV[2]), ARGV[3] == '1'
local old = redis.call('HMGET', KEYS[1], 'used', 'at')
local used = math.max(0, (old[1] or 0) - math.max(0, now - (old[2] or now)) * per_minute / 60)
if used + amount > per_minute and not forced then return {{0, tostring(used)}} end
used = used + amount
redis.call('HSET', KEYS[1], 'used', used, 'at', now)
redis.call('EXPIRE', KEYS[1], math.ceil(60 * used / per_minute) + 60)
return {{1, tostring(used)}}
"""
# With no limit, it renews.
ENTER = f"""{_NOW}
local lease_s, limit = tonumber(ARGV[1]), tonumber(ARGV[2])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
if limit and redis.call('ZCARD', KEYS[1]) >= limit then return 0 end
for i = 3, #ARGV do redis.call('ZADD', KEYS[1], now + lease_s, ARGV[i]) end
redis.call('EXPIRE', KEYS[1], math.ceil(lease_s))
return 1
"""

log = logging.getLogger(__name__)


class SharedCounts:
    def __init__(self, url: str) -> None:
        self._redis = Redis.from_url(url, socket_timeout=TIMEOUT_S)
        self._local = LocalCounts()
        self._waiting: list[tuple[tuple[Any, ...], asyncio.Future[Any]]] = []
        self._wake = asyncio.Event()
        self._is_up = True

    async def take(self, name: str, amount: int, per_minute: int) -> Taken:
        reply = await self._send("EVAL", TAKE, 1, PREFIX + name, amount, per_minute, 0)
        if reply is None:
            return await self._local.take(name, amount, per_minute)
        if reply[0]:
            self._local.add(name, amount, per_minute)
        return Taken(bool(reply[0]), float(reply[1]))

    def add(self, name: str, amount: int, per_minute: int) -> None:
        self._local.add(name, amount, per_minute)
        self._send("EVAL", TAKE, 1, PREFIX + name, amount, per_minute, 1)

    async def enter(self, name: str, id: str, limit: int) -> bool:
        reply = await self._send("EVAL", ENTER, 1, PREFIX + name, LEASE_S, limit, id)
        if reply is None:
            return await self._local.enter(name, id, limit)
        if reply:
            self._local.places[name].add(id)
        return bool(reply)

    def leave(self, name: str, id: str) -> None:
        self._local.leave(name, id)
        self._send("ZREM", PREFIX + name, id)

    async def run(self) -> None:
        renew_at, task = 0.0, asyncio.current_task()
        try:
            while task and not task.cancelling():  # the client can swallow a cancellation
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(renew_at - time.monotonic()):
                        await self._wake.wait()
                self._wake.clear()
                if renewing := time.monotonic() >= renew_at:
                    renew_at = time.monotonic() + RENEW_S
                await self._flush(renewing)
        finally:
            self._fall_back()
            await self._redis.aclose()

    def _send(self, *command: Any) -> asyncio.Future[Any]:
        """The reply, or None without Redis."""
        reply = asyncio.get_running_loop().create_future()
        if self._is_up:
            self._waiting.append((command, reply))
            self._wake.set()
        else:
            reply.set_result(None)
        return reply

    async def _flush(self, renewing: bool) -> None:
        pipeline, count = self._redis.pipeline(transaction=False), len(self._waiting)
        for command, _ in self._waiting:
            pipeline.execute_command(*command)
        if renewing:
            pipeline.ping()
            for name, ids in self._local.places.items():
                pipeline.execute_command("EVAL", ENTER, 1, PREFIX + name, LEASE_S, "", *ids)
        try:
            async with asyncio.timeout(TIMEOUT_S):
                results = await pipeline.execute()
        except (RedisError, OSError) as error:
            if self._is_up:
                log.warning("Rate limits are counted here until Redis is back: %r", error)
            self._fall_back()
            return
        self._is_up |= renewing
        self._answer(results[:count])

    def _fall_back(self) -> None:
        self._is_up = False
        self._answer([None] * len(self._waiting))

    def _answer(self, results: list[Any]) -> None:
        for (_, reply), result in zip(self._waiting, results, strict=False):
            if not reply.cancelled():
                reply.set_result(result)
        del self._waiting[: len(results)]
