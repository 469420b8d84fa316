"""Files by name, such as `files/ID`, in the data folder or in the cluster's bucket."""

import contextlib
import io
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from sublet import system
from sublet.errors import InvalidInput, NotFound


class Listed(NamedTuple):
    key: str
    size_bytes: int
    modified_at: float


class Blobs(Protocol):
    """Every call may block. A missing key is NotFound, except to `delete`."""

    def put(self, source: Path, key: str) -> None:
        """Take `source`, a file in the data folder, away. The blob then survives a crash."""

    def upload(self, source: Path, key: str) -> None:
        """Store a copy of `source`, for a key that nobody reads yet."""

    def get(self, key: str, target: Path) -> None: ...

    def open(self, key: str) -> io.BufferedReader:
        """A stream to read once from its start, and to close."""

    def delete(self, key: str) -> None: ...

    def list(self, folder: str) -> Iterator[Listed]:
        """All that is under `folder`, at any depth. "" is the top."""


class FolderBlobs:
    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, source: Path, key: str) -> None:
        target = self._path(key)
        system.sync(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
        for folder in target.parents[: key.count("/") + 2]:  # any of them may be new
            system.sync(folder)

    def upload(self, source: Path, key: str) -> None:
        self._path(key).parent.mkdir(parents=True, exist_ok=True)
        self.put(shutil.copyfile(source, self._path(key)), key)

    def get(self, key: str, target: Path) -> None:
        with self.open(key) as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy)

    def open(self, key: str) -> io.BufferedReader:
        try:
            return self._path(key).open("rb")
        except FileNotFoundError:
            raise missing(key) from None

    def delete(self, key: str) -> None:
        path = self._path(key)
        path.unlink(missing_ok=True)
        if key.count("/") > 1:  # folders at the top stay, as others put files in them meanwhile
            with contextlib.suppress(OSError):
                path.parent.rmdir()

    def list(self, folder: str) -> Iterator[Listed]:
        for path in (self._path(folder.rstrip("/")) if folder else self._root).rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                if path.is_file():
                    found = path.stat()
                    yield Listed(str(path.relative_to(self._root)), found.st_size, found.st_mtime)

    def _path(self, key: str) -> Path:
        return self._root / check_key(key)


def check_key(key: str) -> str:
    """Refuse what a disk or an object store could take for a way out of its folder."""
    if not key.isprintable() or "\\" in key or {"", ".", ".."} & set(key.split("/")):
        raise InvalidInput(f"{key[:200]!r} is not a plain path: names, with one / between them.")
    return key


def missing(key: str) -> NotFound:
    return NotFound(f"The stored file {key!r} is gone.")
