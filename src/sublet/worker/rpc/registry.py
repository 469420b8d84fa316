"""Where the workers are: named by `sublet serve`, or holding leases in Redis."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import Protocol

from sublet.settings import Settings

LEASES_KEY = "sublet:workers"
RENEW_S, LEASE_S = 1.0, 10
REDIS_TIMEOUT_S = 2.0

log = logging.getLogger(__name__)


class Registry(Protocol):
    def live(self) -> dict[str, str] | None:
        """Each worker's gRPC address, by its name. None if that cannot be known just now."""


def open_registry(settings: Settings) -> Registry:
    if settings.redis_url and not settings.worker_addresses:
        return Leases(settings.redis_url)
    return Listed(settings.worker_addresses)


class Listed:
    def __init__(self, pairs: str) -> None:
        self._addresses = dict(pair.split("=", 1) for pair in pairs.split())

    def live(self) -> dict[str, str]:
        return self._addresses


class Leases:
    """A sorted set, scored by each lease's end. Only Redis's own clock is asked."""

    def __init__(self, url: str) -> None:
        import redis

        self._failure = redis.RedisError
        self._redis = redis.Redis.from_url(
            url,
            decode_responses=True,
            socket_timeout=REDIS_TIMEOUT_S,
            socket_connect_timeout=REDIS_TIMEOUT_S,
        )

    def live(self) -> dict[str, str] | None:
        try:
            members = self._redis.zrangebyscore(LEASES_KEY, self._now_s(), "+inf")
        except self._failure:
            return None
        # The newest lease comes last, so it wins if a name has moved to another address.
        return dict(str(member).split("=", 1) for member in members)

    @contextlib.contextmanager
    def holding(self, name: str, address: str) -> Iterator[None]:
        member, ended = f"{name}={address}", threading.Event()
        renewing = threading.Thread(target=self._renew, args=(member, ended), daemon=True)
        renewing.start()
        try:
            yield
        finally:
            ended.set()
            renewing.join()
            with contextlib.suppress(self._failure):
                self._redis.zrem(LEASES_KEY, member)

    def _renew(self, member: str, ended: threading.Event) -> None:
        has_failed = False
        while not ended.is_set():
            try:
                now_s = self._now_s()
                self._redis.zadd(LEASES_KEY, {member: now_s + LEASE_S})
                self._redis.zremrangebyscore(LEASES_KEY, 0, now_s)
                has_failed = False
            except self._failure as error:
                if not has_failed:
                    log.warning("Gateways that start now will not find this worker: %s", error)
                has_failed = True
            ended.wait(RENEW_S)

    def _now_s(self) -> int:
        return self._redis.time()[0]
