"""Artifacts in S3, and the cache of them that a node's processes share.

The least recently used go first, but never one that is in use: one that was asked for just now,
or on which any process has a shared lock, as it does while the file is mapped.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import time
from pathlib import Path

from sublet import limits, system
from sublet.errors import NotFound, Unavailable
from sublet.store.artifacts import FolderArtifacts, damaged
from sublet.store.bucket import Bucket

GRACE_S = 60.0  # for whoever was given a path to open it


class CachedArtifacts:
    def __init__(self, bucket: Bucket, root: Path, capacity_bytes: int) -> None:
        self._bucket, self._root, self._capacity_bytes = bucket, root, capacity_bytes
        self._local = FolderArtifacts(root)
        self.scratch = self._local.scratch
        (root / "locks").mkdir(exist_ok=True)

    def put(self, source: Path, digest: str) -> None:
        self._bucket.upload(source, digest)
        _touch(source)
        self._local.put(source, digest)
        self._make_room()

    def has(self, digest: str) -> bool:
        try:
            with self._local.path(digest).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)  # or it could be on its way out
                _touch(file.fileno())
                return os.fstat(file.fileno()).st_nlink > 0
        except FileNotFoundError:
            return False

    def path(self, digest: str) -> Path:
        if not self.has(digest):
            with (self._root / "locks" / digest[:3]).open("w") as turn:
                fcntl.flock(turn, fcntl.LOCK_EX)
                if not self.has(digest):
                    self._download(digest)
        return self._local.path(digest)

    def delete(self, digest: str) -> None:
        self._bucket.delete(digest)
        self._local.delete(digest)

    def trim(self) -> None:
        self._make_room()
        stored = {blob.key for blob in self._bucket.list("")}
        for _, _, path in self._files():
            if path.name not in stored:
                _evict(path)

    def _download(self, digest: str) -> None:
        partial = self._root / f"{digest}.partial"

        def watch(done: float) -> None:
            if not done:
                self._make_room(coming_bytes=partial.stat().st_size)

        try:
            with partial.open("w+b") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                self._bucket.get(digest, partial, watch)
                if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                    raise damaged("does not match its digest")
                system.sync(partial)
                _touch(partial)
                partial.replace(self._local.path(digest))
        except NotFound:
            raise damaged("is not in S3") from None
        finally:
            partial.unlink(missing_ok=True)

    def _make_room(self, coming_bytes: int = 0) -> None:
        """Files in use may exceed the capacity, but no download takes the disk's reserve."""
        files = self._files()
        free_bytes = shutil.disk_usage(self._root).free - coming_bytes - limits.DISK_RESERVE_BYTES
        excess_bytes = sum(size_bytes for _, size_bytes, _ in files) - self._capacity_bytes
        for _, size_bytes, path in files:
            if (excess_bytes > 0 or free_bytes < 0) and _evict(path):
                excess_bytes, free_bytes = excess_bytes - size_bytes, free_bytes + size_bytes
        if coming_bytes and free_bytes < 0:
            message = "The server's disk has no room for this model. Tell its operator."
            raise Unavailable(message, code="disk_full")

    def _files(self) -> list[tuple[float, int, Path]]:
        """The time of last use, the size and the path of each, oldest first."""
        files = []
        for path in self._root.glob("[0-9a-f]*"):
            with contextlib.suppress(FileNotFoundError):
                found = path.stat()
                files.append((found.st_mtime, found.st_size, path))
        return sorted(files)


def _touch(file: Path | int) -> None:
    now = time.time()  # finer than the file system's own clock
    os.utime(file, (now, now))


def _evict(path: Path) -> bool:
    """Whether it is gone."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if time.time() - path.stat().st_mtime < GRACE_S:
                return False
            path.unlink()
    except BlockingIOError:
        return False
    except FileNotFoundError:
        pass
    return True
