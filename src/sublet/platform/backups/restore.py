"""Restores a backup into an empty data folder, or an empty cluster.

The database comes last and all at once. Until then the place counts as empty, so a restore that
was cut short can be run again.
"""

import contextlib
import hashlib
import shutil
from pathlib import Path

from sqlalchemy import Connection

from sublet import limits, system
from sublet.billing import journal, verify
from sublet.errors import Conflict, InvalidInput, SubletError, Unavailable
from sublet.platform.backups.manifest import ARTIFACTS, BLOBS, DATABASE, JOURNAL, Manifest
from sublet.settings import Settings
from sublet.store import disk, migrate, postgres, rows
from sublet.store.database import Database
from sublet.store.opening import open_blobs

WORK = "restoring"  # in the data folder


def check(settings: Settings, manifest: Manifest) -> None:
    """Refuse, changing nothing, unless the backup and the place suit each other."""
    if manifest.schema not in migrate.revisions():
        raise InvalidInput(f"The backup has schema {manifest.schema}: it needs a newer Sublet.")
    if settings.database_url:
        with contextlib.closing(Database.open(settings)) as database, database.reading() as reader:
            if migrate.revision(reader):
                migrate.check_schema(settings, exactly=True)
                _check_no_rows(reader)
    data, stored = Path(settings.data), open_blobs(settings, "")
    if settings.database_url or settings.s3_url:
        names = [blob.key for folder in (ARTIFACTS, BLOBS) for blob in stored.list(folder)]
        _check_no_others(settings.s3_url or settings.data, names, manifest)
    if not settings.database_url:
        names = [str(path.relative_to(data)) for path in data.rglob("*") if not path.is_dir()]
        ours = [name for name in names if name == "lock" or name.startswith(f"{WORK}/")]
        _check_no_others(settings.data, sorted({*names} - {*ours}), manifest)


def restore(settings: Settings, folder: Path, manifest: Manifest) -> verify.VerifyReport:
    """Gives the restored ledger's report. The caller holds the data folder's lock."""
    check(settings, manifest)
    work = Path(settings.data) / WORK
    shutil.rmtree(work, ignore_errors=True)
    _check_room(settings, manifest)
    work.mkdir()
    try:
        staged = _stage_database(folder, manifest, work)
        _restore_files(settings, folder, manifest)
        if settings.database_url:
            _load(staged, settings.database_url)
        else:
            staged.replace(settings.database_path)
            system.sync(Path(settings.data))
    finally:
        shutil.rmtree(work)
    with contextlib.closing(Database.open(settings)) as database, database.reading() as connection:
        return verify.verify(connection)


def _check_room(settings: Settings, manifest: Manifest) -> None:
    """What an interrupted restore has stored will be replaced."""
    data = Path(settings.data)
    names = [DATABASE] if settings.s3_url else manifest.files
    coming_bytes = sum(manifest.files[n].size_bytes for n in names if not (data / n).exists())
    if disk.free_bytes(data) < (needed_bytes := coming_bytes + limits.DISK_FLOOR_BYTES):
        message = f"No space for the restore: the disk of {data} needs {needed_bytes:,} free bytes."
        raise Unavailable(message, code=disk.FULL)


def _stage_database(folder: Path, manifest: Manifest, work: Path) -> Path:
    """A copy at this release's schema, with the journal's charges in it."""
    staged = work / DATABASE
    staged.touch(mode=0o600)
    for name in manifest.files:
        if name == DATABASE or name.startswith(JOURNAL):
            shutil.copyfile(folder / name, work / Path(name).name)
    migrate.migrate(staged)
    with contextlib.closing(Database(staged)) as database:
        with database.reading() as connection:
            verdict = connection.exec_driver_sql("PRAGMA integrity_check(1)").scalar()
        if verdict != "ok":
            raise InvalidInput(f"The backup's database is damaged: {verdict}.")
        journal.replay(work, database, manifest.created_at)
    if Path(f"{staged}-wal").exists():  # closing folds it in, unless the disk is full
        raise Unavailable(f"The disk of {work.parent} is full.", code=disk.FULL)
    system.sync(staged)
    return staged


def _restore_files(settings: Settings, folder: Path, manifest: Manifest) -> None:
    """Each is read back, so that what was stored is known to be what was saved."""
    stored = open_blobs(settings, "")
    for name, entry in manifest.files.items():
        if name.startswith((ARTIFACTS, BLOBS)):
            stored.upload(folder / name, name)
            with stored.open(name) as copy:
                if hashlib.file_digest(copy, "sha256").hexdigest() != entry.sha256:
                    raise SubletError(f"{name} was stored wrongly. Restore again.")


def _load(staged: Path, url: str) -> None:
    migrate.migrate(url)
    with (
        contextlib.closing(Database(staged)) as source,
        contextlib.closing(Database(url)) as target,
        source.reading() as reader,
    ):
        expected = rows.counts(reader)
        with target.writing() as writer:
            postgres.take_long(writer)
            _check_no_rows(writer)
            rows.copy(reader, writer)
            if rows.counts(writer) != expected:
                raise SubletError("The database did not take every row, and was left empty.")


def _check_no_rows(connection: Connection) -> None:
    if used := [name for name, count in rows.counts(connection).items() if count]:
        raise Conflict(
            f"The database is not empty: it has rows in {', '.join(used)}. Restore into a new one."
        )


def _check_no_others(place: str, names: list[str], manifest: Manifest) -> None:
    for name in names:
        if name == DATABASE or name not in manifest.files:
            raise Conflict(f"{place} is not empty: it has {name}. Restore into a new place.")
