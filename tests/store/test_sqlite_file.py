"""A lost database is noticed, and one that has lost rows gets smaller."""

import contextlib
import os
import sqlite3
import time

import pytest

from sublet import limits
from sublet.errors import InvalidInput
from sublet.platform.backups.backup import backup
from sublet.platform.data_folder import prepare
from sublet.settings import Settings
from sublet.store import disk, sqlite_file
from sublet.store.migrate import migrate
from tests.store.test_migrate import snapshot

ROWS = 8 << 20  # bytes


@pytest.fixture
def settings(tmp_path):
    """Of a folder that has an artifact."""
    made = Settings(data=str(tmp_path / "data"))
    prepare(made)
    made.artifacts_folder.mkdir(exist_ok=True)
    (made.artifacts_folder / ("0" * 64)).write_bytes(b"weights")
    return made


def run(path, script):
    with contextlib.closing(sqlite3.connect(path)) as plain:
        plain.executescript(script)


@pytest.mark.parametrize("kept_bytes", [None, 0, 1, 4096, 100_000])
@pytest.mark.parametrize("was_killed", [False, True])
def test_a_database_that_was_cut_or_deleted_is_refused_with_its_backups_name(
    settings, tmp_path, kept_bytes, was_killed
):
    path = settings.database_path
    backup(settings, tmp_path / "monday")
    if was_killed:  # which leaves a log
        with contextlib.closing(sqlite3.connect(path)) as plain:
            plain.executescript("CREATE TABLE later (a)")
            log = path.with_name("sublet.db-wal").read_bytes()
        path.with_name("sublet.db-wal").write_bytes(log)
    path.unlink() if kept_bytes is None else os.truncate(path, kept_bytes)
    before = snapshot(path.parent)
    for command in (prepare, lambda _: migrate(path)):
        with pytest.raises(InvalidInput, match=f"sublet restore {tmp_path}/monday"):
            command(settings)
    assert before.items() <= snapshot(path.parent).items()


def test_an_empty_postgresql_beside_artifacts_is_refused(settings, postgres):
    with pytest.raises(InvalidInput, match=r"database is empty.*sublet restore"):
        prepare(Settings(data=settings.data, database_url=postgres.create_database()))


@pytest.mark.parametrize("start", ["new", "older", "older, on a full disk"])
def test_the_room_of_deleted_rows_returns_to_the_disk(settings, monkeypatch, start):
    path = settings.database_path
    empty_bytes = path.stat().st_size
    if start != "new":
        run(path, "PRAGMA auto_vacuum = NONE; VACUUM")
    run(path, f"INSERT INTO batch_results VALUES ('b', 1, 1, randomblob({ROWS}))")
    with monkeypatch.context() as patch:
        if "full" in start:
            patch.setattr(disk, "free_bytes", lambda _: ROWS)
        migrate(path)
    monkeypatch.setattr(sqlite_file, "SHRINKING_S", 60)
    with contextlib.closing(sqlite3.connect(path)) as server:
        assert server.execute("PRAGMA auto_vacuum").fetchall() == [(0 if "full" in start else 2,)]
        server.executescript("DELETE FROM batch_results")
        assert path.stat().st_size > ROWS
        sqlite_file.shrink(path)
        assert path.stat().st_size <= empty_bytes + 16384


def test_the_copy_from_before_a_migration_goes_when_it_is_old_or_in_the_way(settings, monkeypatch):
    path, now = settings.database_path, time.time()
    (saved := path.with_name(sqlite_file.SNAPSHOT)).write_bytes(b"rows")
    monkeypatch.setattr(disk, "room_bytes", lambda _: -1)
    sqlite_file.expire_snapshot(path, now)
    os.truncate(saved, 2 * limits.DISK_FLOOR_BYTES)
    sqlite_file.expire_snapshot(path, now)
    assert not saved.exists()
    saved.touch()
    sqlite_file.expire_snapshot(path, now + 2 * limits.SNAPSHOT_RETENTION_S)
    assert not saved.exists()
