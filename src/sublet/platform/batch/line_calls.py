"""One line of a batch, tried until it has a result. Its charge waits until that is kept."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import Any

from sublet.billing.usage import Usage
from sublet.errors import Overloaded, SubletError
from sublet.platform import faults
from sublet.platform.batch import results
from sublet.platform.batch.batches import Counts
from sublet.platform.batch.inputs import Line
from sublet.platform.batch.results import Result
from sublet.platform.calls.records import CallRecord
from sublet.platform.services import Services
from sublet.platform.tenants.keys import Caller
from sublet.store.database import new_id

FIRST_PAUSE_S, MAX_PAUSE_S = 0.1, 5.0
MAX_FAULTS = 5  # the server's, for one line, which may be what brings them about

Json = dict[str, Any]
# The whole reply to a url and a body, on the flex tier.
LineHandler = Callable[[Services, Caller, str, bytes, CallRecord], Awaitable[Json]]


class LineCall:
    def __init__(self, services: Services, number: int, line: Line) -> None:
        self._services, self._number, self._line = services, number, line
        self._faults = 0
        self._pause_s = FIRST_PAUSE_S

    async def attempt(self, answer: LineHandler, caller: Caller) -> Result | None:
        """If the line needs another attempt, this has paused first."""
        id = new_id("req")
        record = CallRecord(id, self._line.url)
        record.identify(caller)
        try:
            result = await self._call(answer, caller, record)
            self._services.recorder.add(record)
            return result
        except Exception as raised:
            error = faults.explain(raised, id)
        if self._is_final(error):
            record.status = error.status
            record.fail(error)
            self._services.recorder.add(record)
            content = self._encode(id, error.status, {"error": error.fields()})
            return Result(self._number, content, Counts(failed=1), {})
        pause_s = min(error.retry_after_s or self._pause_s, MAX_PAUSE_S)
        await asyncio.sleep(pause_s * random.uniform(1, 1.5))
        self._pause_s = min(2 * self._pause_s, MAX_PAUSE_S)
        return None

    async def _call(self, answer: LineHandler, caller: Caller, record: CallRecord) -> Result:
        services, line, id = self._services, self._line, record.id
        owed: list[Usage] = []
        try:
            with services.ledger.deferring(id) as owed:
                reply = await answer(services, caller, line.url, bytes(line.body), record)
            content, charges = self._encode(id, 200, reply), {id: owed[0]} if owed else {}
            return Result(self._number, content, _counts(reply, owed), charges)
        except BaseException:
            if owed:
                await services.ledger.void(id)
            raise

    def _is_final(self, error: SubletError) -> bool:
        is_passing = faults.is_outage(error) or faults.is_disk_full(error)
        if isinstance(error, Overloaded) or is_passing or error.code == "no_worker":
            return False
        self._faults += 1
        return error.status < 500 or self._faults == MAX_FAULTS

    def _encode(self, id: str, status: int, body: Json) -> bytes:
        response = {"status_code": status, "request_id": id, "body": body}
        return results.encode(f"batch_{id}", self._line.custom_id, self._number, response=response)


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
