import contextlib
import json
import os
import re
import shutil
import sqlite3
import subprocess

import pytest
from sqlalchemy.exc import DBAPIError

from sublet.errors import InvalidInput, Unavailable
from sublet.platform.data_folder import prepare
from sublet.settings import Settings
from sublet.store import migrate as migrations
from sublet.store import sqlite_file
from sublet.store.database import Database
from sublet.store.migrate import check_schema, migrate
from sublet.store.tables import metadata
from sublet.store.tables.ledger import gateways
from testbed import guards
from testbed.server import SUBLET

GATEWAY = {"id": "a", "seat": "a", "beats": 0}


def definitions(path):
    """Each table, index and trigger as a set of lines, since constraints come in any order."""
    with contextlib.closing(sqlite3.connect(path)) as plain:
        rows = plain.execute(
            "SELECT name, sql FROM sqlite_master WHERE sql IS NOT NULL "
            "AND tbl_name NOT IN ('alembic_version', 'schema_floor')"
        )
        return {name: {x.strip(" \t,") for x in re.split(r"\n|, ", sql)} for name, sql in rows}


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def next_release(tmp_path, monkeypatch):
    """A block inside which there is one more revision, which runs `statements`."""

    @contextlib.contextmanager
    def release(*statements, floor="0001"):
        scripts = shutil.copytree(migrations.SCRIPTS, tmp_path / "scripts", dirs_exist_ok=True)
        (scripts / "versions/9000_next.py").write_text(
            f"from alembic import op\nrevision, floor = '9000', {floor!r}\n"
            f"down_revision = {migrations.revisions()[-1]!r}\n"
            f"def upgrade():\n    for statement in {statements!r}: op.execute(statement)\n"
        )
        with monkeypatch.context() as patch:
            patch.setattr(migrations, "SCRIPTS", scripts)
            yield

    return release


def test_the_migration_creates_exactly_the_tables_and_guards(sqlite_template, tmp_path):
    with contextlib.closing(Database(tmp_path / "declared.db")) as new, new.writing() as connection:
        metadata.create_all(connection)
        for statement in guards.statements("sqlite"):
            connection.exec_driver_sql(statement)
    declared = definitions(tmp_path / "declared.db")
    assert declared.keys() >= metadata.tables.keys()
    assert definitions(sqlite_template) == declared


def test_migrations_at_once_take_turns(database_url, request, tmp_path):
    url = database_url and request.getfixturevalue("postgres").create_database()
    settings = Settings(data=str(tmp_path / "data"), database_url=url)
    if url:
        with pytest.raises(InvalidInput, match=r"is empty.*sublet migrate"):
            check_schema(settings)
    command, environment = [SUBLET, "migrate", "--json"], os.environ | settings.environment()
    both = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(2)]
    schemas = [json.loads(process.communicate()[0])["schema"] for process in both]
    assert schemas == migrations.revisions()[-1:] * 2
    check_schema(settings)


def test_the_previous_release_goes_on_beside_a_newer_schema(postgres_url, next_release):
    settings = Settings(database_url=postgres_url)
    addition = "ALTER TABLE gateways ADD COLUMN region VARCHAR"
    with contextlib.closing(Database.open(settings)) as running, next_release(addition):
        with pytest.raises(InvalidInput, match=r"needs schema 9000.*sublet migrate"):
            check_schema(settings)
        for number in range(10):  # by which time its statements have been prepared
            if number == 8:
                assert migrate(postgres_url) == "9000"
            with running.writing() as connection:
                connection.execute(gateways.insert(), GATEWAY | {"id": str(number)})
                assert len(connection.execute(gateways.select()).all()) == number + 1
    check_schema(settings)
    assert migrate(postgres_url) == "9000"  # as when that release is rolled back


def test_a_schema_that_has_dropped_what_this_release_uses_is_refused(postgres_url, next_release):
    with next_release("DROP TABLE gateways", floor="9000"):
        migrate(postgres_url)
    with pytest.raises(InvalidInput, match="newer Sublet"):
        check_schema(Settings(database_url=postgres_url))


def test_a_failed_migration_changes_nothing(database, database_url, tmp_path, next_release):
    with next_release("DROP TABLE gateways", "nonsense"), pytest.raises((Unavailable, DBAPIError)):
        migrate(database_url or tmp_path / "sublet.db")
    with database.reading() as connection:
        assert migrations.revision(connection) == migrations.revisions()[-1]
        assert connection.execute(gateways.select()).all() == []


def test_a_migration_takes_a_snapshot_first(tmp_path, next_release):
    path, saved = tmp_path / "data/sublet.db", tmp_path / "data" / sqlite_file.SNAPSHOT
    before = migrate(path)
    with contextlib.closing(Database(path)) as database:
        with database.writing() as connection:
            connection.execute(gateways.insert(), GATEWAY)  # which is in the log alone
        assert migrate(path) == before and not saved.exists()
        with next_release("DROP TABLE gateways"):
            assert migrate(path) == "9000"
    assert sorted(path.parent.iterdir()) == [saved, path]
    with contextlib.closing(Database(saved)) as database, database.reading() as connection:
        assert migrations.revision(connection) == before
        assert connection.scalar(gateways.select()) == GATEWAY["id"]


def test_commits_are_durable_and_failures_leave_nothing(tmp_path):
    path = tmp_path / "odd name?#%20.db"
    migrate(path)
    migrate(path)
    with contextlib.closing(Database(path)) as database:
        with pytest.raises(ZeroDivisionError), database.writing() as connection:
            connection.execute(gateways.insert(), GATEWAY)
            raise ZeroDivisionError
        with database.reading() as connection:
            assert connection.execute(gateways.select()).all() == []
            pragmas = ("journal_mode", "synchronous", "foreign_keys")
            values = [connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in pragmas]
    assert values == ["wal", 2, 1]


def test_a_folder_from_a_newer_release_is_refused_untouched(tmp_path):
    settings = Settings(data=str(tmp_path))
    prepare(settings)
    (tmp_path / "admin-key").unlink(missing_ok=True)
    with contextlib.closing(sqlite3.connect(settings.database_path)) as plain, plain:
        plain.execute("UPDATE alembic_version SET version_num = '9999'")
    before = snapshot(tmp_path)
    with pytest.raises(InvalidInput, match="newer Sublet"):
        prepare(settings)
    assert snapshot(tmp_path) == before


def test_a_file_that_is_no_database_is_refused_untouched(tmp_path):
    (tmp_path / "sublet.db").write_text("notes " * 100)
    before = snapshot(tmp_path)
    with pytest.raises(InvalidInput, match="cannot be opened"):
        prepare(Settings(data=str(tmp_path)))
    assert snapshot(tmp_path) == before
