"""Calls that are charged and whose replies have not left yet. If one never does, it is refunded.

A charge is on disk before its reply's last byte, so a gateway can die between the two. Each call's
id is in a small file meanwhile, which the next gateway in this folder reads. The file is written
in place, so that it needs no room, and is never synced: it has only to outlive the process.

An id goes just before its reply's last write, with nothing between the two. Only a death in those
microseconds leaves a charge with no answer. The other order would leave a far longer gap, since
that write wakes the client, and a death in it would refund an answer that was delivered.
"""

import contextlib
import itertools
import logging
import os
from pathlib import Path

from sqlalchemy import Connection, select

from sublet.billing import transfers
from sublet.errors import Conflict, InvalidInput
from sublet.store.database import Database
from sublet.store.tables.ledger import holds

SLOT_BYTES, FIRST_SLOTS = 64, 1024

log = logging.getLogger(__name__)


class UnsentReplies:
    """`refund` is for the ledger's thread, and the rest for the event loop."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self._file, content = path.open("r+b", buffering=0), path.read_bytes()
        with contextlib.suppress(OSError):  # a full disk must not stop a start
            self._file.write(content.ljust(FIRST_SLOTS * SLOT_BYTES))
        starts = range(0, len(content), SLOT_BYTES)
        ids = [
            content[at : at + SLOT_BYTES].strip(b" \0").decode("ascii", "ignore") for at in starts
        ]
        self._lost = {id: slot for slot, id in enumerate(ids) if id}
        self._free = [slot for slot, id in enumerate(ids) if not id]
        self._further = itertools.count(len(ids))
        self._expected: dict[str, int | None] = {}  # with its slot, once it is being charged

    def expect(self, id: str) -> None:
        """A request has come. The caller must `conclude` it."""
        self._expected[id] = None

    def charging(self, id: str) -> None:
        if id in self._expected and not self.is_charged(id):
            slot = self._expected[id] = self._free.pop() if self._free else next(self._further)
            self._write(slot, id)

    def is_charged(self, id: str) -> bool:
        return self._expected.get(id) is not None

    def conclude(self, id: str, *, is_lost: bool) -> None:
        if (slot := self._expected.pop(id, None)) is None:
            return
        if is_lost:
            self._lost[id] = slot
        else:
            self._clear(slot)

    def refund(self, database: Database) -> None:
        """Call this after the journal's charges are in."""
        for id in list(self._lost):
            with database.writing(serial=False) as connection:
                is_settled = _refund(connection, id)
            if is_settled:
                self._clear(self._lost.pop(id))

    def close(self) -> None:
        self._file.close()

    def _clear(self, slot: int) -> None:
        self._write(slot, "")
        self._free.append(slot)

    def _write(self, slot: int, id: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # or closed: then the next gateway refunds
            os.pwrite(self._file.fileno(), id.encode().ljust(SLOT_BYTES), slot * SLOT_BYTES)


def _refund(connection: Connection, id: str) -> bool:
    """False if the call may yet be charged."""
    hold = connection.execute(select(holds).filter_by(id=id)).first()
    if hold and hold.state == "posted":
        with contextlib.suppress(InvalidInput, Conflict):  # it was free, or has been refunded
            transfers.refund(connection, hold.tenant_id, f"unsent-{id}", id, None)
            log.warning("%s is refunded, as its reply was not sent.", id)
    return not hold or hold.state != "open"
