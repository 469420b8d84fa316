"""The lock on a data folder, and the file that tells local commands where its server listens.

The folder itself is locked, since a file could be deleted, and made anew by a second server.
"""

import contextlib
import fcntl
import os
import time
from pathlib import Path
from typing import Self, TextIO

from sublet.errors import Conflict
from sublet_client.local import LOCK_FILE

# The children of a server that was killed hold the lock for a moment longer.
PATIENCE_S = 2.0
RETRY_S = 0.05


class Lock:
    """The folder stays locked until every process that has the `descriptor` has ended."""

    def __init__(self, data: Path) -> None:
        data.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._data = data
        self.descriptor = os.open(data, os.O_RDONLY)
        try:
            self._take(self.descriptor)
            self._file = self._open_file()
        except BaseException:
            os.close(self.descriptor)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        os.close(self.descriptor)

    def announce(self, url: str) -> None:
        """Call it now and then, to make up for a deleted file or a disk that was full."""
        with contextlib.suppress(OSError, Conflict):
            if not (self._data / LOCK_FILE).exists():
                deleted, self._file = self._file, self._open_file()
                deleted.close()
            if not os.fstat(self._file.fileno()).st_size:
                os.write(self._file.fileno(), f"{os.getpid()} {url}\n".encode())

    def withdraw(self) -> None:
        self._file.truncate(0)

    def _open_file(self) -> TextIO:
        with contextlib.ExitStack() as undo:
            file = undo.enter_context((self._data / LOCK_FILE).open("a"))
            self._take(file.fileno())
            file.truncate(0)
            undo.pop_all()
        return file

    def _take(self, descriptor: int) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not _try(descriptor):
            if time.monotonic() > deadline:
                cure = "Stop it, or choose another --data"
                raise Conflict(f"Another server is using {self._data}. {cure}.")
            time.sleep(RETRY_S)


def _try(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
