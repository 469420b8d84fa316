"""The last of a data folder's disk, in three steps.

    the reserve   nothing more is stored for tenants, so that the ledger can go on
    the floor     no call begins, so that the running ones can be charged
    the spare     a file that shrinks once the disk is full, so that deletes can be written

Sublet itself stops at the floor. The spare is for a disk that something else has filled.
"""

import contextlib
import os
import shutil
from pathlib import Path

from sublet import limits
from sublet.errors import Unavailable

FULL = "disk_full"
SPARE = "spare"
SPARE_BYTES = 24 * limits.MIB  # less than the floor, or giving it up would let calls in
WRITE_BYTES = 4 * limits.MIB  # what SQLite's log grows to between two checkpoints


def free_bytes(data: Path) -> int:
    return shutil.disk_usage(data).free


def room_bytes(data: Path) -> int:
    """What may yet be stored. The spare is part of the reserve."""
    return free_bytes(data) + _spare_bytes(data) - limits.DISK_RESERVE_BYTES


def check_room(needed_bytes: int, room_bytes: float) -> None:
    if needed_bytes > room_bytes:
        raise Unavailable(
            "The server's disk is nearly full: this would take room that it keeps for its ledger "
            "and its other tenants. Delete what you no longer need, or tell its operator.",
            code=FULL,
        )


def check_floor(data: Path) -> None:
    if free_bytes(data) < limits.DISK_FLOOR_BYTES:
        raise full()


def full() -> Unavailable:
    message = "The server's disk is full. Deleting and cancelling still work. Tell its operator."
    return Unavailable(message, code=FULL)


def make_room(data: Path, coming_bytes: int = 0) -> None:
    """For a write that must not fail. What filled the disk may go on, so little is given up."""
    with contextlib.suppress(FileNotFoundError):
        if (lacking_bytes := coming_bytes + WRITE_BYTES - free_bytes(data)) > 0:
            os.truncate(data / SPARE, max(0, _spare_bytes(data) - lacking_bytes))


def keep_spare(data: Path) -> None:
    """Make the spare whole, if the disk can afford it."""
    lacking_bytes = SPARE_BYTES - _spare_bytes(data)
    if lacking_bytes > 0 and free_bytes(data) - lacking_bytes > 2 * limits.DISK_FLOOR_BYTES:
        block = os.urandom(limits.MIB)  # some file systems would store zeros in no room
        with (data / SPARE).open("ab") as spare:
            for start in range(0, lacking_bytes, len(block)):
                spare.write(block[: lacking_bytes - start])


def _spare_bytes(data: Path) -> int:
    try:
        return (data / SPARE).stat().st_size
    except FileNotFoundError:
        return 0
