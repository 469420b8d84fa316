"""Counts, logs and stores every call that ends.

No call waits for this. Records are written together a few times a second, in a transaction that
is not synced, so a gateway that is killed loses the last of them. The ledger loses nothing.
"""

import asyncio
import logging
import time
from collections import Counter

from sublet import limits
from sublet.errors import Unavailable
from sublet.platform.calls.records import CallRecord
from sublet.platform.observability.call_metrics import CallMetrics
from sublet.store.database import Database, disk_room_bytes, upsert
from sublet.store.prepared import Prepared
from sublet.store.tables.calls import calls

WRITE_EVERY_S = 0.5
ROWS_AT_ONCE = 256  # a few milliseconds, for which SQLite's other writers wait

_COLUMNS = calls.c.keys()
_INSERT = Prepared(upsert(calls).on_conflict_do_nothing())  # a commit can be lost and yet happen

log = logging.getLogger(__name__)
log.setLevel(logging.INFO)


class Recorder:
    def __init__(self, database: Database, metrics: CallMetrics) -> None:
        self._database, self._metrics = database, metrics
        self._unwritten: list[CallRecord] = []
        self._writing = asyncio.Lock()
        self._errors: Counter[tuple[str, str]] = Counter()  # this minute's, by tenant and outcome
        self._minute_ends_s = 0.0

    def add(self, record: CallRecord) -> None:
        record.total_ms = 1000 * (time.monotonic() - record.began_s)
        self._metrics.ended(record)
        errors = 0 if record.outcome == "completed" else self._log(record)
        is_full = len(self._unwritten) >= limits.MAX_UNWRITTEN_CALLS
        if is_full or errors > limits.MAX_RECORDED_ERRORS_PER_MINUTE:
            self._metrics.unrecorded.inc()
        else:
            self._unwritten.append(record)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(WRITE_EVERY_S)
            await self.flush()

    async def flush(self) -> None:
        """Write what has ended by now. If the database is away, it waits for the next time."""
        async with self._writing:
            for _ in range(0, len(self._unwritten), ROWS_AT_ONCE):
                some = self._unwritten[:ROWS_AT_ONCE]
                try:
                    await asyncio.to_thread(self._write, some)
                except Unavailable:
                    return
                except Exception:
                    log.exception("%d calls could not be recorded", len(some))
                    self._metrics.unrecorded.inc(len(some))
                del self._unwritten[: len(some)]

    def _write(self, records: list[CallRecord]) -> None:
        rows = [{name: getattr(record, name) for name in _COLUMNS} for record in records]
        with self._database.writing(serial=False, durable=False) as connection:
            if disk_room_bytes(connection) > 0:  # the reserve is the ledger's
                _INSERT.run(connection, rows)
            else:
                self._metrics.unrecorded.inc(len(rows))

    def _log(self, record: CallRecord) -> int:
        """Gives how many calls of its tenant have ended so in this minute."""
        if time.monotonic() > self._minute_ends_s:
            self._errors, self._minute_ends_s = Counter(), time.monotonic() + 60
        self._errors[record.tenant_id, record.outcome] += 1
        count = self._errors[record.tenant_id, record.outcome]
        if count <= limits.MAX_LOGGED_ERRORS_PER_MINUTE:
            names = ("status", "error_code", "tenant", "key_id", "model", "version")
            facts = (f"{name}={value}" for name in names if (value := getattr(record, name)))
            is_last = count == limits.MAX_LOGGED_ERRORS_PER_MINUTE
            more = " (more like it are not logged in this minute)" if is_last else ""
            level = logging.WARNING if record.outcome == "failed" else logging.INFO
            log.log(level, "%s %s: %s%s", record.id, record.outcome, " ".join(facts), more)
        return count
