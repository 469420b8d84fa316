"""Backs up one moment of a running server, with no lock that its calls or its deletes wait for.

A backup is of a snapshot whose files have all been copied. Should one be deleted first, a later
snapshot is taken. Files never change, so each round copies only what is new.
"""

import contextlib
import shutil
import time
from pathlib import Path

from sqlalchemy import Connection, select

from sublet import limits
from sublet.errors import InvalidInput, NotFound, Unavailable
from sublet.platform.backups import manifest
from sublet.platform.backups.manifest import (
    ARTIFACTS,
    BLOBS,
    DATABASE,
    JOURNAL,
    Manifest,
    ManifestEntry,
)
from sublet.platform.batch.files import key
from sublet.settings import Settings
from sublet.store import disk, migrate, rows, sqlite_file
from sublet.store.database import Database
from sublet.store.opening import open_blobs
from sublet.store.tables.batches import batches, files, parts
from sublet.store.tables.functions import artifact_uses as uses
from sublet.store.tables.functions import backbones, versions

MAX_ROUNDS = 20


def backup(settings: Settings, folder: Path) -> Manifest:
    """`folder` must be new or empty, and is empty again after a failure."""
    if settings.database_url:
        migrate.check_schema(settings, exactly=True)
    elif settings.database_path.exists():
        migrate.check_file(settings.database_path)
    else:
        raise InvalidInput(f"{settings.data} is not a Sublet data folder. Name yours with --data.")
    if folder.exists() and not (folder.is_dir() and not _contents(folder)):
        raise InvalidInput(f"{folder} is not an empty folder. Name a new one for the backup.")
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    try:
        with contextlib.closing(Database.open(settings)) as database:
            made = _Backup(settings, folder).run(database)
    except BaseException:
        for path in _contents(folder):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        raise
    with contextlib.suppress(OSError):  # for the server to name, should its database be lost
        (Path(settings.data) / sqlite_file.LAST_BACKUP).write_text(f"{folder.resolve()}\n")
    return made


def needed(connection: Connection) -> set[str]:
    """The files that the database refers to. An unfinished build's are not among them."""
    owners = select(versions.c.id).union_all(select(backbones.c.id))
    digests = connection.scalars(select(uses.c.digest).where(uses.c.owner_id.in_(owners)))
    being_read = select(batches.c.input_file_id).where(batches.c.finished_at.is_(None))
    is_kept = (files.c.expires_at > time.time()) | files.c.id.in_(being_read)
    kept = select(files.c.id).where(files.c.is_stored, is_kept)
    whole = kept.where(files.c.id.not_in(select(parts.c.owner_id)))
    unfinished = select(batches.c.id).where(batches.c.finished_at.is_(None))
    is_owned = parts.c.owner_id.in_(kept) | parts.c.owner_id.in_(unfinished)
    ids = connection.scalars(
        whole.union(select(parts.c.id).where(is_owned, parts.c.discard_at.is_(None)))
    )
    return {ARTIFACTS + digest for digest in digests} | {BLOBS + key(id) for id in ids}


class _Backup:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self._settings, self._folder = settings, folder
        self._stored = open_blobs(settings, "")
        self._copied: dict[str, ManifestEntry] = {}

    def run(self, database: Database) -> Manifest:
        with database.reading() as connection:
            names = needed(connection)
        absent = self._copy(names)  # with no snapshot open, as one keeps the log from shrinking
        for _ in range(MAX_ROUNDS):
            journal = self._read_journal()  # first, as a charge leaves it for the database
            with database.reading() as connection:
                names, created_at = needed(connection), time.time()
                absent, absent_before = self._copy(names), absent
                # A file goes after its row. So one that a later snapshot still needs was lost.
                if absent <= absent_before:
                    schema = self._copy_database(connection)
                    break
        else:
            raise Unavailable("Files are deleted faster than they can be copied. Try again.")
        for name in self._copied.keys() - names:
            del self._copied[name]
            (self._folder / name).unlink()
        for name, content in journal.items():
            self._target(name).write_bytes(content)
        self._copied |= {n: manifest.measure(self._folder / n) for n in (DATABASE, *journal)}
        made = Manifest(manifest.FORMAT_VERSION, created_at, schema, self._copied, sorted(absent))
        manifest.write(self._folder, made)
        return made

    def _copy(self, names: set[str]) -> set[str]:
        """Gives those that could not be had."""
        for name in sorted(names - self._copied.keys()):
            with contextlib.suppress(NotFound):
                self._spare_reserve(Path(self._settings.data) / name)
                self._stored.get(name, self._target(name))
                entry = manifest.measure(self._folder / name)
                if name.startswith(ARTIFACTS) and name != ARTIFACTS + entry.sha256:
                    (self._folder / name).unlink()
                else:
                    self._copied[name] = entry
        return names - self._copied.keys()

    def _copy_database(self, connection: Connection) -> str:
        target = self._folder / DATABASE
        if self._settings.database_url:
            with contextlib.closing(Database(target)) as copy, copy.writing() as writer:
                migrate.upgrade(writer)
                rows.copy(connection, writer)
        else:
            self._spare_reserve(self._settings.database_path)
            sqlite_file.copy(connection, target)
        return str(migrate.revision(connection))

    def _read_journal(self) -> dict[str, bytes]:
        pages = {}
        for path in Path(self._settings.data).glob(f"{JOURNAL}*.json"):
            with contextlib.suppress(FileNotFoundError):
                pages[JOURNAL + path.name] = path.read_bytes()
        return pages

    def _target(self, name: str) -> Path:
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self._folder / name

    def _spare_reserve(self, source: Path) -> None:
        """A backup on the server's own disk must not take the room that the ledger needs."""
        with contextlib.suppress(FileNotFoundError):
            found = source.stat()
            left_bytes = shutil.disk_usage(self._folder).free - found.st_size
            is_own_disk = found.st_dev == self._folder.stat().st_dev
            if left_bytes < (limits.DISK_RESERVE_BYTES if is_own_disk else 0):
                message = f"The disk of {self._folder} has no room for the backup. Choose another."
                raise Unavailable(message, code=disk.FULL)


def _contents(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name != "lost+found"]
