"""Brings a database to this release's schema, and says whether this release may use one.

A revision only adds: tables, indexes, and columns that are nullable or have a default. So the
previous release's processes can go on beside it. What a release stops using is dropped a release
later, by a revision whose `floor` then names the oldest revision whose code still works.
"""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Column, Connection, MetaData, String, Table, inspect, select, text

from sublet.errors import InvalidInput
from sublet.settings import Settings
from sublet.store import disk, sqlite_file
from sublet.store.database import Database, Place

if TYPE_CHECKING:
    from alembic.config import Config

SCRIPTS = Path(__file__).with_name("migrations")

schema_floor = Table("schema_floor", MetaData(), Column("revision", String, primary_key=True))


def revisions() -> list[str]:
    """Oldest first. They are read from the files' names, which spares importing Alembic."""
    return sorted(path.name.partition("_")[0] for path in SCRIPTS.glob("versions/[0-9]*.py"))


def migrate(place: Place) -> str:
    """Gives the schema's revision. Migrations at once take turns, and the later finds no work."""
    if isinstance(place, Path):
        place.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        disk.make_room(place.parent)
        check_file(place)
        sqlite_file.make_ready(place)
    with contextlib.closing(Database(place)) as database, database.writing() as connection:
        found = revision(connection)
        if found is None or found in revisions()[:-1]:
            if found and isinstance(place, Path):
                with database.reading() as reader:
                    sqlite_file.snapshot(reader, place)
            upgrade(connection)
        return _check(connection)


def check_schema(settings: Settings, exactly: bool = False) -> None:
    """Refuse a database that this release cannot use. Raises Unavailable if it is down.

    `exactly` refuses a newer schema too, for work that must know every table.
    """
    with contextlib.closing(Database.open(settings)) as database, database.reading() as connection:
        _check(connection, exactly)


def revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    found: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    return found


def upgrade(connection: Connection) -> None:
    from alembic import command
    from alembic.script import ScriptDirectory

    if connection.dialect.name == "postgresql":
        from sublet.store import postgres

        postgres.take_long(connection)
    config = alembic_config(connection)
    command.upgrade(config, "head")
    floor = ScriptDirectory.from_config(config).get_revision("head").module.floor
    schema_floor.create(connection, checkfirst=True)
    connection.execute(schema_floor.delete())
    connection.execute(schema_floor.insert(), {"revision": floor})


def alembic_config(connection: Connection) -> "Config":
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(SCRIPTS).replace("%", "%%"))
    return config


def check_file(path: Path) -> None:
    """Refuse a newer release's database, or one that is damaged, without changing a byte."""
    if (found := sqlite_file.read_revision(path)) and found not in revisions():
        raise InvalidInput(
            f"{path.parent} was written by a newer Sublet (schema {found}), and was left "
            "untouched. Upgrade Sublet, or choose another folder with --data."
        )


def _check(connection: Connection, exactly: bool = False) -> str:
    found, known = revision(connection), revisions()
    if found is None or found in known[:-1]:
        state = f"has schema {found}" if found else "is empty"
        raise InvalidInput(
            f"The database {state}, and this Sublet needs schema {known[-1]}. "
            "Run `sublet migrate` first."
        )
    if found not in known and (exactly or connection.scalar(select(schema_floor)) not in known):
        raise InvalidInput(
            f"The database has schema {found}, from a newer Sublet, which this one cannot use. "
            "It was left untouched. Upgrade Sublet."
        )
    return found
