"""Keeps the results of the lines that have ended, and charges for them.

A group of results is stored as a loose part. Then one transaction confirms the part and makes its
charges. Killed before that, the lines are free and are run again. That transaction also requires
the batch's count of lines to be the one that this attempt knows, so no line is kept twice.
"""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from sqlalchemy import Connection

from sublet.billing.usage import Usage
from sublet.errors import SubletError
from sublet.platform import faults
from sublet.platform.batch import batches, parts, room
from sublet.platform.batch.batches import Batch, Counts
from sublet.platform.batch.parts import LineEntry, Part
from sublet.platform.services import Services

RETRY_S = 1.0

Value = TypeVar("Value")


class Result(NamedTuple):
    number: int
    content: bytes  # a line of the output or the error file
    counts: Counts
    charges: dict[str, Usage]  # by request id. Their holds are open

    @property
    def entry(self) -> LineEntry:
        return LineEntry(
            self.number, "error" if self.counts.failed else "output", len(self.content)
        )


def encode(id: str, custom_id: str | None, number: int, **outcome: Any) -> bytes:
    """`outcome` is a `response`, or the `error` that kept the request from having one."""
    head = {"id": id, "custom_id": custom_id, "line": number, "response": None, "error": None}
    return msgspec.json.encode(head | outcome) + b"\n"


class Keeper:
    """For one run through a batch's lines. After any failure, the next run needs a new one."""

    def __init__(self, services: Services, batch: Batch, scratch: Path) -> None:
        self._services, self._batch, self._scratch = services, batch, scratch
        self._last_sorted_line = self._count = 0
        self._loose_lines: set[int] = set()

    def look(self, connection: Connection) -> None:
        """Learn what earlier runs have kept."""
        batch = batches.get(connection, self._batch.tenant_id, self._batch.id)
        self._count = batch.completed + batch.failed
        self._last_sorted_line = parts.last_sorted_line(connection, batch.id)
        loose = parts.of(connection, batch.id, "loose")
        self._loose_lines = {entry.number for part in loose for entry in part.lines}

    def was_kept(self, number: int) -> bool:
        return number <= self._last_sorted_line or number in self._loose_lines

    async def keep_some(self, waiting: list[Result]) -> list[Result]:
        """Take a part's worth from the start of `waiting`. Raises `NoRoom` or `Unwanted`."""
        services = self._services
        group = await _patiently(lambda: services.database.write(self._admit, waiting))
        part = parts.loose(self._batch.id, [result.entry for result in group])
        content = [result.content for result in group]
        store = functools.partial(
            parts.store, services.database, services.blobs, part, content, self._scratch
        )
        await _patiently(lambda: services.transfers.run(self._batch.tenant_id, store))
        charges = {id: usage for result in group for id, usage in result.charges.items()}
        confirm = functools.partial(self._confirm, part, [result.counts for result in group])
        await _patiently(lambda: services.ledger.post_with(confirm, charges))
        self._count += len(group)
        del waiting[: len(group)]
        return group

    async def drop(self, results: Iterable[Result]) -> None:
        """They are free, unless they were kept after all."""
        voids = (self._void(id) for result in results for id in result.charges)
        await asyncio.gather(*voids)

    async def _void(self, id: str) -> None:
        with contextlib.suppress(SubletError):
            await self._services.ledger.void(id)

    def _admit(self, connection: Connection, waiting: list[Result]) -> list[Result]:
        """They count in the quota from now, so that batches at once cannot pass it together."""
        left = room.measure(connection, self._services.settings, self._batch.tenant_id)
        count, size_bytes = 1, len(waiting[0].content)
        left.check(size_bytes)
        for result in waiting[1:]:
            if size_bytes + len(result.content) > min(parts.MAX_BYTES, *left):
                break
            count, size_bytes = count + 1, size_bytes + len(result.content)
        batches.count(connection, self._batch, self._count, [Counts(result_bytes=size_bytes)])
        return waiting[:count]

    def _confirm(self, part: Part, counts: list[Counts], connection: Connection) -> None:
        if not parts.is_confirmed(connection, part):  # by a commit that gave no answer
            batches.count(connection, self._batch, self._count, counts)
            parts.confirm(connection, part)


async def _patiently(step: Callable[[], Awaitable[Value]]) -> Value:
    """Running the lines again would cost more than waiting for the database or the bucket."""
    while True:
        with faults.despite_outage():
            return await step()
        await asyncio.sleep(RETRY_S)
