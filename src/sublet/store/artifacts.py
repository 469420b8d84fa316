"""Immutable files, named by the SHA-256 of their content.

A file that is known to match its name is sealed: it is read-only, and its modification time is one
that the digest gives. A write undoes that even for root, and another artifact in its place has
another time. So one `stat` tells any process that a file is right. One with no seal, as after a
restore, is read whole once.
"""

import contextlib
import hashlib
import logging
import os
import re
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from sublet import system
from sublet.errors import DamagedArtifact

DIGEST = re.compile(r"[0-9a-f]{64}")
FIRST_SEAL_S = 946_684_800  # the year 2000. The last is in 2008
CHUNK_BYTES = 1 << 20

Progress = Callable[[float], None]  # of making one, from 0 to 1
Stamp = tuple[int, int, int, int]

log = logging.getLogger(__name__)


class Stored(NamedTuple):
    digest: str
    size_bytes: int


class Artifacts(Protocol):
    @property
    def scratch(self) -> Path:
        """A local folder to write files in before `put` takes them."""

    def put(self, source: Path, digest: str) -> None:
        """Take `source` away. Once this returns, the artifact survives a crash."""

    def path(self, digest: str) -> Path:
        """A local file that holds the artifact, to open at once. It may wait, unless `has`."""


class Store(Artifacts, Protocol):
    def has(self, digest: str) -> bool:
        """Whether `path` will answer at once, now and for the next minute. This never waits."""

    def delete(self, digest: str) -> None:
        """Artifacts are shared, so this is for their collector alone."""

    def trim(self) -> None:
        """Drop this node's copies of those that have been deleted. Call it now and then."""


class FolderArtifacts:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.scratch = root / "scratch"
        self.scratch.mkdir(parents=True, exist_ok=True)
        # On files that were read whole and have no seal, as they are damaged or not ours to seal.
        self._verdicts: dict[str, tuple[Stamp, bool]] = {}

    def put(self, source: Path, digest: str) -> None:
        """An equal file stays, as workers may have it mapped. A damaged one is replaced."""
        target = self.place(digest)
        if self.is_sound(digest) and _are_equal(source, target):
            source.unlink()
        else:
            _seal(source, digest)
            system.sync(source)
            source.replace(target)
        system.sync(self._root)

    def path(self, digest: str) -> Path:
        with contextlib.suppress(OSError):  # whoever opens it says why that fails
            is_sound = self._verdict(digest)
            if not (self._check(digest) if is_sound is None else is_sound):
                raise damaged("does not match its digest")
        return self.place(digest)

    def has(self, digest: str) -> bool:
        try:
            return self._verdict(digest) is not None
        except OSError:
            return True

    def delete(self, digest: str) -> None:
        self.place(digest).unlink(missing_ok=True)
        self._verdicts.pop(digest, None)

    def trim(self) -> None:
        pass

    def place(self, digest: str) -> Path:
        if not DIGEST.fullmatch(digest):
            raise DamagedArtifact(f"{digest!r} is not the digest of an artifact.")
        return self._root / digest

    def is_sound(self, digest: str) -> bool:
        """Whether it is there, and known to be right without reading it."""
        try:
            return self._verdict(digest) is True
        except OSError:
            return False

    def _verdict(self, digest: str) -> bool | None:
        found = self.place(digest).stat()
        if found.st_mtime == _sealed_at(digest):
            return True
        stamp, is_sound = self._verdicts.get(digest, (None, None))
        return is_sound if stamp == stamp_of(found) else None

    def _check(self, digest: str) -> bool:
        with self.place(digest).open("rb") as file:
            stamp = stamp_of(os.fstat(file.fileno()))
            is_sound = hashlib.file_digest(file, "sha256").hexdigest() == digest
            if is_sound and stamp == stamp_of(os.fstat(file.fileno())):
                _seal(file.fileno(), digest)
            self._verdicts[digest] = stamp, is_sound
        if not is_sound:
            log.error("%s is damaged: it does not match its digest.", self.place(digest))
        return is_sound


def stamp_of(found: os.stat_result) -> Stamp:
    """Differs after any change, even one that puts the old size and modification time back."""
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def unseal(path: Path) -> None:
    """For a file that was found damaged, so that its store checks it, and fetches it if it can."""
    with contextlib.suppress(OSError):
        os.utime(path)


def damaged(cause: str) -> DamagedArtifact:
    return DamagedArtifact(f"A stored file of this model {cause}. Deploy it again to repair it.")


def _seal(file: Path | int, digest: str) -> None:
    with contextlib.suppress(OSError):  # it is another user's, or on a read-only volume
        os.utime(file, (time.time(), _sealed_at(digest)))
        os.chmod(file, stat.S_IMODE(os.stat(file).st_mode) & 0o444)  # noqa: PTH101, PTH116


def _sealed_at(digest: str) -> int:
    return FIRST_SEAL_S + int(digest[:7], 16)


def _are_equal(one: Path, other: Path) -> bool:
    with one.open("rb") as first, other.open("rb") as second:
        while (chunk := first.read(CHUNK_BYTES)) == second.read(CHUNK_BYTES):
            if not chunk:
                return True
    return False
