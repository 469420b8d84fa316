"""A batch's output and error files, which hold each of its lines once, in the input's order.

They are made a part at a time, and a loose part goes as soon as its lines are in them. So they
take no room but that of one part, and of the lines that ended out of order.
"""

import heapq
import itertools
import logging
import time
from collections.abc import Iterable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, get_args

from sqlalchemy import Connection

from sublet import limits
from sublet.errors import NotFound
from sublet.platform.batch import batches, files, inputs, parts, results, room
from sublet.platform.batch.batches import Batch
from sublet.platform.batch.files import File
from sublet.platform.batch.inputs import Problem
from sublet.platform.batch.parts import Part, Target
from sublet.platform.services import Services
from sublet.store import disk
from sublet.store.database import new_id

# A list this short is written even on a full disk, unless its tenant could make many more.
SHORT_LIST_BYTES, FEW_BATCHES = 2 * limits.MIB, 64

UNANSWERED = {
    "expired": Problem("batch_expired", "The batch expired before this request was answered."),
    "cancelled": Problem("batch_cancelled", "The batch was cancelled before this request ended."),
}
UNLISTED = Problem(
    "unanswered_not_listed",
    "There was no room to list the requests that were not answered. They were not charged.",
)
LOST = Problem("result_lost", "The server has lost this result. Ask its operator for a refund.")

log = logging.getLogger(__name__)


class Row(NamedTuple):
    """A line of one of the files, and where its bytes are."""

    number: int
    target: Target
    size_bytes: int
    source: str | bytes  # a loose part's id, or the bytes themselves
    start: int = 0


class Outputs:
    def __init__(self, services: Services, batch: Batch, scratch: Path) -> None:
        self._settings, self._batch, self._scratch = services.settings, batch, scratch
        self._database, self._blobs = services.database, services.blobs

    def sort(self, last_line: int) -> None:
        """Of a batch that goes on, and has a result for every line up to this one."""
        after, rows = self._loose_rows()
        self._write(after, (row for row in rows if row.number <= last_line))

    def publish(self, source: Path | None) -> None:
        """End a batch that takes no more results. `source` is its input, unless that is lost."""
        batch, (after, rows) = self._batch, self._loose_rows()
        unanswered: Iterable[Row] = ()
        problems = []
        if source and batch.completed + batch.failed < batch.total:
            if self._has_room(sum(row.size_bytes for row in self._unanswered(source, after, rows))):
                unanswered = self._unanswered(source, after, rows)
            else:
                problems.append(UNLISTED)
        self._write(after, heapq.merge(rows, unanswered, key=attrgetter("number")))
        with self._database.writing() as connection:
            if batches.get(connection, batch.tenant_id, batch.id).finished_at is None:
                batches.finish(connection, batch, *problems, **self._make_files(connection))

    def _loose_rows(self) -> tuple[int, list[Row]]:
        """The last line that is in the files, and those after it that have a result."""
        with self._database.reading() as connection:
            after = parts.last_sorted_line(connection, self._batch.id)
            loose = parts.of(connection, self._batch.id, "loose")
        rows = []
        for part in loose:
            starts = itertools.accumulate((entry.size_bytes for entry in part.lines), initial=0)
            rows += [
                Row(*entry, part.id, at) for entry, at in zip(part.lines, starts, strict=False)
            ]
        return after, sorted(row for row in rows if row.number > after)

    def _unanswered(self, source: Path, after: int, answered: list[Row]) -> Iterator[Row]:
        numbers = {row.number for row in answered}
        cause = UNANSWERED.get(str(self._batch.ending)) or self._batch.errors[0]
        for number, line in inputs.read(source):
            if number > after and number not in numbers:
                content = self._failure(number, line.custom_id, cause)
                yield Row(number, "error", len(content), content)

    def _failure(self, number: int, custom_id: str | None, cause: Problem) -> bytes:
        id = f"batch_req_{self._batch.id.removeprefix('batch_')}_{number}"
        error = {"code": cause.code, "message": cause.message}
        return results.encode(id, custom_id, number, error=error)

    def _has_room(self, size_bytes: int) -> bool:
        """To list the unanswered lines, which a batch that ran out of room has too."""
        with self._database.reading() as connection:
            left = room.measure(connection, self._settings, self._batch.tenant_id)
            are_few = batches.count_open(connection, self._batch.tenant_id) <= FEW_BATCHES
        is_short = size_bytes <= SHORT_LIST_BYTES and are_few
        most_bytes = left.quota_bytes if is_short else min(left)
        return size_bytes <= most_bytes + limits.BATCH_OVERDRAFT_BYTES

    def _write(self, after: int, rows: Iterable[Row]) -> None:
        group: list[Row] = []
        size_bytes = 0
        for row in rows:
            if group and size_bytes + row.size_bytes > parts.MAX_BYTES:
                self._write_group(after, group)
                after, group, size_bytes = group[-1].number, [], 0
            group.append(row)
            size_bytes += row.size_bytes
        if group:
            self._write_group(after, group)

    def _write_group(self, after: int, rows: list[Row]) -> None:
        batch, last_line, made = self._batch, rows[-1].number, []
        for target, content in self._read(rows).items():
            if size_bytes := sum(map(len, content)):
                part = Part(
                    owner_id=batch.id, kind=target, last_line=last_line, size_bytes=size_bytes
                )
                disk.make_room(Path(self._settings.data), size_bytes)
                parts.store(self._database, self._blobs, part, content, self._scratch)
                made.append(part)
        with self._database.writing() as connection:
            is_over = batches.get(connection, batch.tenant_id, batch.id).finished_at
            if is_over or parts.last_sorted_line(connection, batch.id) != after:
                raise parts.Unwanted
            for part in made:
                parts.confirm(connection, part)
            parts.discard_sorted(connection, batch.id, last_line)
        parts.collect(self._database, self._blobs, 0.0, batch.id)

    def _read(self, rows: list[Row]) -> dict[Target, list[bytes]]:
        """Each loose part is read once, and only one is in memory."""
        found = {row.number: row.source for row in rows if isinstance(row.source, bytes)}
        stored = sorted((row for row in rows if row.number not in found), key=attrgetter("source"))
        for id, its_rows in itertools.groupby(stored, attrgetter("source")):
            content = self._read_part(id)
            for row in its_rows:
                if row.start + row.size_bytes <= len(content):
                    found[row.number] = content[row.start : row.start + row.size_bytes]
        contents: dict[Target, list[bytes]] = {"output": [], "error": []}
        for row in rows:
            if row.number in found:
                contents[row.target].append(found[row.number])
            else:  # which must not keep the tenant from all the others
                contents["error"].append(self._failure(row.number, None, LOST))
        return contents

    def _read_part(self, id: str) -> bytes:
        try:
            with self._blobs.open(parts.key(id)) as blob:
                return blob.read()
        except NotFound as error:
            log.error("%s has lost results: %s", self._batch.id, error)
            return b""

    def _make_files(self, connection: Connection) -> dict[str, str]:
        """Gives the batch's fields that name them."""
        batch, now, ids = self._batch, time.time(), {}
        for target in get_args(Target):
            if found := parts.of(connection, batch.id, target):
                file = File(
                    id=new_id("file"),
                    tenant_id=batch.tenant_id,
                    name=files.output_name(batch.id, target),
                    purpose="batch_output",
                    size_bytes=sum(part.size_bytes for part in found),
                    created_at=now,
                    expires_at=now + batch.output_lifetime_s,
                )
                files.add(connection, file, is_stored=True)
                parts.hand_over(connection, batch.id, target, file.id)
                ids[f"{target}_file_id"] = file.id
        return ids
