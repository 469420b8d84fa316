"""A tenant's limits on requests and tokens a minute, and on calls at once."""

import contextlib
import math
from collections.abc import AsyncIterator

from sublet import limits
from sublet.errors import InsufficientQuota, Overloaded
from sublet.platform.tenants.counts import Counts, LocalCounts
from sublet.platform.tenants.tenants import Tenant
from sublet.settings import Settings


class Meter:
    """Hears of a call's tokens. This one counts nothing: it is for the lines of a batch."""

    async def admit(self, input_tokens: int) -> None:
        """Before any work. It may refuse the call."""

    def record(self, total_tokens: int) -> None:
        """When the call is charged. The total includes the admitted tokens."""


class RateMeter(Meter):
    """One HTTP request's use of its tenant's limits.

    An answer's length is not known beforehand, so it counts afterwards, and can overdraw the
    minute. Later calls then wait until that is made up.
    """

    def __init__(self, counts: Counts, tenant: Tenant) -> None:
        self._counts, self._tenant = counts, tenant
        self._limits = {
            "requests": tenant.max_requests_per_minute,
            "tokens": tenant.max_tokens_per_minute,
        }
        self._used: dict[str, float] = {}
        self._admitted_tokens = 0

    @contextlib.asynccontextmanager
    async def running(self, request_id: str) -> AsyncIterator[None]:
        name, limit = f"{self._tenant.id}:calls", self._tenant.max_concurrency
        try:
            if not await self._counts.enter(name, request_id, limit):
                raise Overloaded(f"Rate limit reached: you may have {limit:,} calls at once.")
            await self._take("requests", 1)
            yield
        except (Overloaded, InsufficientQuota):
            for unit in self._limits.keys() - self._used.keys():  # for the refusal's headers
                taken = await self._counts.take(self._name(unit), 0, self._limits[unit])
                self._used[unit] = taken.used
            raise
        finally:
            self._counts.leave(name, request_id)

    async def admit(self, input_tokens: int) -> None:
        if input_tokens > self._limits["tokens"]:  # so no retry can help
            raise InsufficientQuota(
                f"Request too large: it has {input_tokens:,} tokens, and you may use "
                f"{self._limits['tokens']:,} a minute. Shorten it, or send it in a batch.",
                code=Overloaded.code,
            )
        await self._take("tokens", input_tokens)
        self._admitted_tokens = input_tokens

    def record(self, total_tokens: int) -> None:
        if (more := total_tokens - self._admitted_tokens) > 0:
            self._counts.add(self._name("tokens"), more, self._limits["tokens"])
            self._used["tokens"] = self._used.get("tokens", 0) + more

    def headers(self) -> dict[str, str]:
        """OpenAI's. A reset is the time until the whole allowance is back."""
        headers = {}
        for unit, used in self._used.items():
            limit = self._limits[unit]
            headers[f"x-ratelimit-limit-{unit}"] = str(limit)
            headers[f"x-ratelimit-remaining-{unit}"] = str(max(0, math.floor(limit - used)))
            headers[f"x-ratelimit-reset-{unit}"] = _duration(60 * used / limit)
        return headers

    async def _take(self, unit: str, amount: int) -> None:
        limit = self._limits[unit]
        granted, self._used[unit] = await self._counts.take(self._name(unit), amount, limit)
        if not granted:
            raise _refusal(unit, limit, self._used[unit] + amount)

    def _name(self, unit: str) -> str:
        return f"{self._tenant.id}:{unit}"


async def count_change(counts: Counts, tenant_id: str, scope: str | None) -> None:
    """Each change is a durable write, which the ledger's writes wait for.

    Scopes count apart, and so do keys that lack theirs: a leaked key must not hold off its
    own revocation.
    """
    limit = limits.MAX_CHANGES_PER_MINUTE
    granted, used = await counts.take(f"{tenant_id}:changes:{scope}", 1, limit)
    if not granted:
        raise _refusal("changes", limit, used + 1)


def _refusal(unit: str, limit: int, wanted: float) -> Overloaded:
    wait_s = 60 * (wanted - limit) / limit
    return Overloaded(
        f"Rate limit reached: you may use {limit:,} {unit} a minute. "
        f"Please try again in {_duration(wait_s)}.",
        retry_after_s=wait_s,
    )


def _duration(duration_s: float) -> str:
    """As OpenAI writes it: 20ms, 1.5s or 6m0s."""
    minutes, ms = divmod(math.ceil(duration_s * 1000), 60_000)
    if minutes:
        return f"{minutes}m{ms / 1000:g}s"
    return f"{ms}ms" if 0 < ms < 1000 else f"{ms / 1000:g}s"


def open_counts(settings: Settings) -> Counts:
    if settings.redis_url is None:
        return LocalCounts()
    # One machine does without redis.
    from sublet.platform.tenants.shared_counts import SharedCounts

    return SharedCounts(settings.redis_url)
