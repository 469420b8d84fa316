"""Makes a data folder ready, before any process uses it."""

from pathlib import Path

from sublet.errors import InvalidInput
from sublet.platform.tenants import admin_key
from sublet.settings import Settings
from sublet.store.database import locate
from sublet.store.migrate import migrate


def prepare(settings: Settings) -> str | None:
    """Create or migrate the folder, under its lock. Gives the admin key if it was made just now."""
    try:
        Path(settings.data).mkdir(mode=0o700, parents=True, exist_ok=True)
        migrate(locate(settings))
        return None if admin_key.current(settings) else admin_key.reset(settings)
    except OSError as error:
        raise InvalidInput(f"{settings.data} cannot be the data folder: {error}.") from None
