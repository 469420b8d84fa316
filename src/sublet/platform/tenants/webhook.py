"""Tells the operator's webhook of each tenant whose credit runs low, as Standard Webhooks says.

Every gateway looks, and the database says which of them sends. An event is sent at least once.
"""

import asyncio
import base64
import contextlib
import hmac
import logging
import os
import time
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

import msgspec
from sqlalchemy import Connection, select

from sublet import limits
from sublet.billing import low_credit
from sublet.billing.low_credit import Low
from sublet.billing.money import format_usd
from sublet.errors import InvalidInput, Unavailable
from sublet.store.database import Database, new_id, upsert
from sublet.store.tables.ledger import credit_alerts as alerts

URL_VARIABLE, SECRET_VARIABLE = "SUBLET_WEBHOOK_URL", "SUBLET_WEBHOOK_SECRET"
MIN_SECRET_BYTES = 24
LOOK_EVERY_S = 2.0
FIRST_RETRY_S, LAST_RETRY_S = 2.0, 3600.0
EVENTS_AT_ONCE = 16

log = logging.getLogger(__name__)


class Event(NamedTuple):
    id: str
    attempts: int
    created_at: float
    low: Low

    def body(self) -> bytes:
        low, limit = self.low, self.low.monthly_limit_picousd
        data = {
            "tenant": low.tenant,
            "left": format_usd(low.left_picousd),
            "threshold": format_usd(low.threshold_picousd),
            "monthly_limit": None if limit is None else format_usd(limit),
        }
        began = datetime.fromtimestamp(self.created_at, UTC)
        return msgspec.json.encode({"type": "credit.low", "timestamp": began, "data": data})


class Webhook(NamedTuple):
    url: str
    secret: bytes

    @classmethod
    def from_environment(cls) -> Self | None:
        """Neither is a field of the settings, which workers are handed."""
        url, secret = (os.environ.get(name, "").strip() for name in (URL_VARIABLE, SECRET_VARIABLE))
        if not url:
            return None
        with contextlib.suppress(ValueError):
            key = base64.b64decode(secret.removeprefix("whsec_"), validate=True)
            place = urlsplit(url)
            if (
                place.scheme in ("http", "https")
                and place.hostname
                and len(key) >= MIN_SECRET_BYTES
            ):
                return cls(url, key)
        raise InvalidInput(
            f"{URL_VARIABLE} must be an http:// or https:// URL, and {SECRET_VARIABLE} at least "
            f"{MIN_SECRET_BYTES} bytes in base64, as `openssl rand -base64 32` prints."
        )

    async def run(self, database: Database, default_picousd: int) -> None:
        while True:
            with contextlib.suppress(Unavailable):
                await self.look(database, default_picousd, time.time())
            await asyncio.sleep(LOOK_EVERY_S)

    async def look(self, database: Database, default_picousd: int, now: float) -> None:
        if await database.read(_has_news, default_picousd, now):  # the ledger waits for writers
            events = await database.write(_claim, default_picousd, now)
            await asyncio.gather(*(self._deliver(database, event) for event in events))

    async def _deliver(self, database: Database, event: Event) -> None:
        import httpx  # here, as most gateways never need it

        body, at = event.body(), str(int(time.time()))
        signature = hmac.digest(self.secret, f"{event.id}.{at}.".encode() + body, "sha256")
        headers = {
            "content-type": "application/json",
            "webhook-id": event.id,
            "webhook-timestamp": at,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        try:
            async with (
                asyncio.timeout(limits.WEBHOOK_TIMEOUT_S),
                await asyncio.to_thread(httpx.AsyncClient, timeout=None) as client,  # reads files
                client.stream("POST", self.url, content=body, headers=headers) as reply,
            ):
                problem = None if reply.is_success else f"HTTP {reply.status_code}"
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
            problem = type(error).__name__  # its text may quote the URL, which may be a secret
        due_at = None
        if problem:
            wait_s = min(FIRST_RETRY_S * 2 ** min(event.attempts, 20), LAST_RETRY_S)
            due_at = time.time() + wait_s
            log.warning(
                "The webhook gave %s for %s. Next try in %.0f s.", problem, event.id, wait_s
            )
        change = alerts.update().filter_by(id=event.id).values(due_at=due_at)
        await database.write(lambda connection: connection.execute(change))


def _state(
    connection: Connection, default_picousd: int, now: float
) -> tuple[dict[str, Low], dict[str, Any]]:
    """The tenants that are low, and the alerts, by tenant."""
    lows = {low.tenant_id: low for low in low_credit.find(connection, default_picousd, now)}
    return lows, {row.tenant_id: row for row in connection.execute(select(alerts))}


def _is_due(alert: Any, now: float) -> bool:
    """A time too far ahead was written by a clock that was wrong."""
    return alert.due_at is not None and not now < alert.due_at < now + 2 * LAST_RETRY_S


def _has_news(connection: Connection, default_picousd: int, now: float) -> bool:
    lows, known = _state(connection, default_picousd, now)
    return lows.keys() != known.keys() or any(_is_due(alert, now) for alert in known.values())


def _claim(connection: Connection, default_picousd: int, now: float) -> list[Event]:
    lows, known = _state(connection, default_picousd, now)
    for tenant_id in known.keys() - lows.keys():
        connection.execute(alerts.delete().filter_by(tenant_id=tenant_id))
    for tenant_id in lows.keys() - known.keys():
        new = {"tenant_id": tenant_id, "id": new_id("evt"), "attempts": 0}
        connection.execute(upsert(alerts).values(**new, due_at=now, created_at=now))
    due = [row for row in connection.execute(select(alerts)) if _is_due(row, now)][:EVENTS_AT_ONCE]
    taken = {"attempts": alerts.c.attempts + 1, "due_at": now + 2 * limits.WEBHOOK_TIMEOUT_S}
    connection.execute(
        alerts.update().where(alerts.c.id.in_([row.id for row in due])).values(taken)
    )
    return [Event(row.id, row.attempts, row.created_at, lows[row.tenant_id]) for row in due]
