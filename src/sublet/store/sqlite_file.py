"""SQLite's file as a whole: checked before use, copied, and made to give freed room back."""

import contextlib
import logging
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import Connection

from sublet import limits, system
from sublet.errors import InvalidInput, Unavailable
from sublet.store import disk
from sublet.store.database import BUSY_TIMEOUT_S, PRAGMAS

SNAPSHOT = "before-migration.db"
LAST_BACKUP = "last-backup"  # a file with that backup's path
HEADER_BYTES = 100
INCREMENTAL = 2  # of auto_vacuum
RETRY_S = 0.02
# The ledger waits for each step of shrinking, and for a rewrite.
SHRUNK_AT_ONCE_PAGES, SHRINKING_S = 256, 1.0
MAX_REWRITTEN_BYTES = 64 * limits.MIB  # while serving

log = logging.getLogger(__name__)


def read_revision(path: Path) -> str | None:
    """Refuses a database that is damaged or was lost, without changing a byte."""
    found = None
    if path.exists() and path.stat().st_size >= HEADER_BYTES:  # or SQLite would delete its log
        # Closing a writable connection folds a leftover log into the file; a read-only one would
        # leave a new log behind. Either would touch a folder that we may have to refuse.
        mode = "ro" if Path(f"{path}-wal").exists() else "rw"
        uri = f"{path.absolute().as_uri()}?mode={mode}"
        is_short = _is_short(path)
        try:
            with contextlib.closing(sqlite3.connect(uri, uri=True)) as plain:
                if is_short and plain.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
                    raise sqlite3.DatabaseError("its end is missing")
                if plain.execute("PRAGMA table_info(alembic_version)").fetchall():
                    (found,) = plain.execute("SELECT max(version_num) FROM alembic_version")
        except sqlite3.OperationalError as error:  # which says nothing against the file
            raise _unusable(path, error) from None
        except sqlite3.DatabaseError as error:
            raise InvalidInput(f"{path} cannot be opened: {error}. {_cure(path.parent)}") from None
    if found is None:
        check_unused(path.parent, f"{path} is {'empty' if path.exists() else 'missing'}")
    return found and str(found[0])


def check_unused(data: Path, cause: str) -> None:
    """A new database beside what an earlier one stored would hide the loss of every account."""
    for name in ("artifacts/*", "blobs/files/*", "journal/*.json"):
        if any(path.is_file() for path in data.glob(name)):
            evidence = f"{data / Path(name).parent} has files, so there was a database"
            raise InvalidInput(f"{cause}, but {evidence}. Nothing was changed. {_cure(data)}")


def make_ready(path: Path) -> None:
    """Create it if need be. An earlier release's is rewritten, so that it can shrink."""
    if not path.exists():
        path.touch(mode=0o600)
    with _opened(path) as plain:
        _allow_shrinking(plain, path, most_bytes=path.stat().st_size + MAX_REWRITTEN_BYTES)
        deadline = time.monotonic() + BUSY_TIMEOUT_S
        while True:  # SQLite does not wait for a turn at changing its journal mode
            try:
                plain.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorname != "SQLITE_BUSY" or time.monotonic() > deadline:
                    raise
                time.sleep(RETRY_S)


def can_shrink(path: Path) -> bool:
    with _opened(path) as plain:
        return _pragma(plain, "auto_vacuum") == INCREMENTAL


def shrink(path: Path) -> None:
    """Give the pages of deleted rows back to the disk, for about a second."""
    deadline = time.monotonic() + SHRINKING_S
    with _opened(path) as plain:
        if _pragma(plain, "freelist_count") < SHRUNK_AT_ONCE_PAGES:
            return  # new rows will soon use these
        _allow_shrinking(plain, path, MAX_REWRITTEN_BYTES)
        if _pragma(plain, "auto_vacuum") != INCREMENTAL:
            return
        while _pragma(plain, "freelist_count") and time.monotonic() < deadline:
            began_s = time.monotonic()
            disk.make_room(path.parent)
            plain.executescript(f"PRAGMA incremental_vacuum({SHRUNK_AT_ONCE_PAGES})")
            time.sleep(time.monotonic() - began_s)  # other writers poll for their turn
        plain.execute("PRAGMA wal_checkpoint(PASSIVE)")  # which is when the file is cut


def copy(reader: Connection, target: Path) -> None:
    """Save what an SQLite transaction sees, as a single private file."""
    target.touch(mode=0o600)
    try:
        with contextlib.closing(sqlite3.connect(target)) as writer:
            reader.exec_driver_sql("SELECT 1 FROM sqlite_master").all()  # begins the snapshot
            reader.connection.backup(writer)
            writer.execute("PRAGMA journal_mode = DELETE")
    except sqlite3.Error as error:
        target.unlink()
        raise Unavailable(f"The database could not be copied to {target}: {error}.") from None
    system.sync(target)


def snapshot(reader: Connection, path: Path) -> None:
    """Only the last is kept. A server on a full disk must start, or nothing could be deleted."""
    saved, partial = path.with_name(SNAPSHOT), path.with_name(f"{SNAPSHOT}.partial")
    for older in (saved, partial):
        older.unlink(missing_ok=True)
    if disk.free_bytes(path.parent) - path.stat().st_size < 2 * limits.DISK_FLOOR_BYTES:
        log.warning("The disk has no room for %s, so the migration goes on without it.", saved)
        return
    copy(reader, partial)
    partial.replace(saved)
    system.sync(path.parent)


def expire_snapshot(path: Path, now: float) -> None:
    """It holds what tenants have deleted since. A large one also gives way to their new files."""
    with contextlib.suppress(FileNotFoundError):
        found = (saved := path.with_name(SNAPSHOT)).stat()
        is_in_the_way = found.st_size > limits.DISK_FLOOR_BYTES and disk.room_bytes(path.parent) < 0
        if is_in_the_way or found.st_mtime < now - limits.SNAPSHOT_RETENTION_S:
            saved.unlink()
            log.warning("%s was removed, to give its room back.", saved)


def no_room(path: Path) -> Unavailable:
    cure = f"Free {limits.DISK_FLOOR_BYTES >> 20} MiB there, which is enough to start and to delete"
    return Unavailable(f"The disk of {path} is full, and has no spare. {cure}.", code=disk.FULL)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with contextlib.closing(sqlite3.connect(path, BUSY_TIMEOUT_S)) as plain:
            for pragma in PRAGMAS:
                plain.execute(f"PRAGMA {pragma}")
            yield plain
    except sqlite3.Error as error:
        raise _unusable(path, error) from None


def _allow_shrinking(plain: sqlite3.Connection, path: Path, most_bytes: int) -> None:
    """It takes a rewrite, with room for the rows in a temporary file and again in the log."""
    if _pragma(plain, "auto_vacuum") == INCREMENTAL:
        return
    used_pages = _pragma(plain, "page_count") - _pragma(plain, "freelist_count")
    used_bytes = used_pages * _pragma(plain, "page_size")
    if used_bytes <= most_bytes and 2 * used_bytes < disk.free_bytes(path.parent):
        try:
            plain.executescript(f"PRAGMA auto_vacuum = {INCREMENTAL}; VACUUM")
        except sqlite3.OperationalError as error:
            log.warning("%s keeps its size for now: %s", path, error)


def _pragma(plain: sqlite3.Connection, name: str) -> int:
    return int(plain.execute(f"PRAGMA {name}").fetchall()[0][0])


def _is_short(path: Path) -> bool:
    """Than its header says. So is a sound one that was killed while folding its log in."""
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    return path.stat().st_size < int.from_bytes(header[16:18]) * int.from_bytes(header[28:32])


def _unusable(path: Path, error: sqlite3.Error) -> Unavailable:
    if disk.free_bytes(path.parent) < disk.WRITE_BYTES:
        return no_room(path)
    return Unavailable(f"{path} cannot be used: {error}.")


def _cure(data: Path) -> str:
    backup, note = "a backup", data / LAST_BACKUP
    folder = note.read_text(errors="replace").strip() if note.is_file() else ""
    if folder:
        backup = f"the last backup, {folder},"
    cure = f"Restore {backup} into a new folder: `sublet restore {folder or 'BACKUP'} --data NEW`."
    if (data / SNAPSHOT).exists():
        cure += f" {data / SNAPSHOT} is the database as it was before the last upgrade."
    return cure
