"""One line of a batch, answered and billed once.

Its charge waits until its result is ready, and both are written in one transaction. Killed before
that, the line is free and is run again. A second result for it is refused, and so is its charge.
"""

import asyncio
import contextlib
import functools
import random
from collections.abc import Awaitable, Callable
from typing import Any

from sqlalchemy import Connection

from sublet.billing.usage import Usage
from sublet.errors import Overloaded, SubletError
from sublet.platform import faults
from sublet.platform.batch import batches, outputs
from sublet.platform.batch.batches import Batch, Counts
from sublet.platform.batch.inputs import Line
from sublet.platform.services import Services
from sublet.platform.tenants.keys import Caller
from sublet.store.database import new_id

FIRST_PAUSE_S, MAX_PAUSE_S = 0.1, 5.0
MAX_FAULTS = 5  # the server's, for one line, which may be what brings them about

Json = dict[str, Any]
# The whole reply to a url and a body, on the flex tier. The last argument is the request's id.
LineHandler = Callable[[Services, Caller, str, bytes, str], Awaitable[Json]]


class LineCall:
    def __init__(self, services: Services, batch: Batch, number: int, line: Line) -> None:
        self._services, self._batch, self._number, self._line = services, batch, number, line
        self._faults = 0
        self._pause_s = FIRST_PAUSE_S

    async def attempt(self, answer: LineHandler, caller: Caller) -> bool:
        """Whether the line needs no more. If it does, this has paused first."""
        id, asked_s = new_id("req"), None
        with faults.despite_outage():
            try:
                await self._call(answer, caller, id)
                return True
            except batches.Unwanted:
                return True
            except Exception as raised:
                error = faults.explain(raised, id)
            if self._is_final(error):
                keep = self._keeper(id, error.status, {"error": error.fields()}, Counts(failed=1))
                with contextlib.suppress(batches.Unwanted):
                    await asyncio.to_thread(self._keep_free, keep)
                return True
            asked_s = error.retry_after_s
        await asyncio.sleep(min(asked_s or self._pause_s, MAX_PAUSE_S) * random.uniform(1, 1.5))
        self._pause_s = min(2 * self._pause_s, MAX_PAUSE_S)
        return False

    async def _call(self, answer: LineHandler, caller: Caller, id: str) -> None:
        services, line = self._services, self._line
        owed: list[Usage] = []
        try:
            with services.ledger.deferring(id) as owed:
                reply = await answer(services, caller, line.url, bytes(line.body), id)
            keep = self._keeper(id, 200, reply, _counts(reply, owed))
            if owed:
                await services.ledger.post(id, owed[0], also=keep)
            else:
                await asyncio.to_thread(self._keep_free, keep)
        except BaseException:
            if owed:
                with contextlib.suppress(SubletError):  # it may have been posted after all
                    await services.ledger.void(id)
            raise

    def _is_final(self, error: SubletError) -> bool:
        if isinstance(error, Overloaded) or faults.is_outage(error) or error.code == "no_worker":
            return False
        self._faults += 1
        return error.status < 500 or self._faults == MAX_FAULTS

    def _keeper(
        self, id: str, status: int, body: Json, counts: Counts
    ) -> Callable[[Connection], None]:
        batch, number = self._batch, self._number
        response = {"status_code": status, "request_id": id, "body": body}
        content = outputs.result(batch, number, self._line, response=response)
        return functools.partial(
            batches.keep, batch=batch, line=number, content=content, counts=counts
        )

    def _keep_free(self, keep: Callable[[Connection], None]) -> None:
        """Needs no sync: if a power cut loses it, the line is run again."""
        with self._services.database.writing(serial=False, durable=False) as connection:
            keep(connection)


def _counts(reply: Json, owed: list[Usage]) -> Counts:
    usage = reply.get("usage") or {}
    details = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
    return Counts(
        completed=1,
        input_tokens=sum(each.input_tokens for each in owed),
        cached_tokens=sum(each.cached_tokens for each in owed),
        output_tokens=sum(each.output_tokens for each in owed),
        reasoning_tokens=details.get("reasoning_tokens") or 0,
    )
