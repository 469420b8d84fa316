"""The operator's key: SUBLET_ADMIN_KEY if that is set, else a private file in the data folder."""

import os
import secrets
import tempfile
from pathlib import Path

from sublet import system
from sublet.errors import InvalidInput, Unauthorized
from sublet.settings import Settings
from sublet_client import local

VARIABLE = "SUBLET_ADMIN_KEY"


def path(settings: Settings) -> Path:
    return Path(settings.data) / local.ADMIN_KEY_FILE


def current(settings: Settings) -> str | None:
    """Read each time, so that a reset needs no restart."""
    return os.environ.get(VARIABLE, "").strip() or local.stored_admin_key(Path(settings.data))


def reset(settings: Settings) -> str:
    """Put a new key in the file. A server that was given the variable keeps using that."""
    if not (settings.database_url or settings.database_path.exists()):
        raise InvalidInput(f"{settings.data} is not a Sublet data folder. Name yours with --data.")
    key = f"sk-admin-{secrets.token_hex(32)}"
    with tempfile.NamedTemporaryFile("w", dir=settings.data, delete=False) as file:  # mode 0600
        file.write(f"{key}\n")
    system.sync(Path(file.name))
    Path(file.name).replace(path(settings))
    system.sync(Path(settings.data))
    return key


def check(settings: Settings, secret: str) -> None:
    key = current(settings)
    if key is None or not secrets.compare_digest(key.encode(), secret.encode()):
        raise Unauthorized(
            f"This is not the admin key, which is the server's {VARIABLE}, or else the file "
            "admin-key in its data folder."
        )
