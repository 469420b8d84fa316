"""Makes a data folder ready, before any process uses it."""

import contextlib
from pathlib import Path

from sublet import limits
from sublet.errors import InvalidInput, Unavailable
from sublet.platform.jobs import staging
from sublet.platform.tenants import admin_key
from sublet.settings import Settings
from sublet.store import disk, sqlite_file
from sublet.store.database import Database, locate
from sublet.store.migrate import migrate, revision


def prepare(settings: Settings) -> str | None:
    """Create or migrate the folder, under its lock. Gives the admin key if it was made just now."""
    try:
        Path(settings.data).mkdir(mode=0o700, parents=True, exist_ok=True)
        if disk.free_bytes(Path(settings.data)) < limits.DISK_FLOOR_BYTES:
            staging.remove_scratch(settings)
        if settings.database_url and _is_new(settings.database_url):
            sqlite_file.check_unused(Path(settings.data), "SUBLET_DATABASE_URL's database is empty")
        migrate(locate(settings))
        return None if admin_key.current(settings) else admin_key.reset(settings)
    except Unavailable as error:
        if error.code == disk.FULL and not settings.database_url:
            raise sqlite_file.no_room(settings.database_path) from None
        raise
    except OSError as error:
        raise InvalidInput(f"{settings.data} cannot be the data folder: {error}.") from None


def _is_new(url: str) -> bool:
    with contextlib.closing(Database(url)) as database, database.reading() as connection:
        return revision(connection) is None
