"""What a data folder tells commands on its server's machine: the server's URL, and its key."""

import os
from pathlib import Path

DEFAULT_DATA = ".sublet"
LOCK_FILE, ADMIN_KEY_FILE = "lock", "admin-key"


def stored_admin_key(data: Path) -> str | None:
    try:
        return (data / ADMIN_KEY_FILE).read_text().strip() or None
    except FileNotFoundError:
        return None


def holder_url(data: Path) -> str | None:
    """The URL of the server that runs on `data` now. A stopped one's port may be anybody's."""
    try:
        with (data / LOCK_FILE).open() as file:
            import fcntl  # Windows has neither this nor a server

            pid, url = file.read().split()
            # The lock alone would also vouch for the last server's line, until the next clears it.
            os.kill(int(pid), 0)
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return url
    except (ImportError, OSError, ValueError):
        pass
    return None
