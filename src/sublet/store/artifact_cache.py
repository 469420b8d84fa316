"""Artifacts in S3, and the cache of them that a node's processes share.

The least recently used go first, but never one that is in use: one that was asked for just now,
or on which any process has a shared lock, as it does while the file is mapped. Each use is noted on
an empty file in `used/`, as touching the artifact would look like a change to it. A copy that has
changed is fetched again.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import time
from pathlib import Path

from sublet import limits
from sublet.errors import DamagedArtifact, NotFound, Unavailable
from sublet.store.artifacts import FolderArtifacts, damaged
from sublet.store.bucket import Bucket

GRACE_S = 60.0  # for whoever was given a path to open it


class CachedArtifacts:
    def __init__(self, bucket: Bucket, root: Path, capacity_bytes: int) -> None:
        self._bucket, self._root, self._capacity_bytes = bucket, root, capacity_bytes
        self._local = FolderArtifacts(root)
        self.scratch = self._local.scratch
        for folder in ("locks", "used"):
            (root / folder).mkdir(exist_ok=True)

    def put(self, source: Path, digest: str) -> None:
        self._bucket.upload(source, digest)
        _note_use(self._local.place(digest))
        self._local.put(source, digest)
        self._make_room()

    def has(self, digest: str) -> bool:
        path = self._local.place(digest)
        try:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)  # or it could be on its way out
                _note_use(path)
                return self._local.is_sound(digest)
        except FileNotFoundError:
            return False

    def path(self, digest: str) -> Path:
        if not self.has(digest):
            with (self._root / "locks" / digest[:3]).open("w") as turn:
                fcntl.flock(turn, fcntl.LOCK_EX)
                with contextlib.suppress(DamagedArtifact):
                    self._local.path(digest)  # a copy may have lost nothing but its seal
                if not self.has(digest):
                    self._download(digest)
        return self._local.place(digest)

    def delete(self, digest: str) -> None:
        self._bucket.delete(digest)
        self._local.delete(digest)
        _use_note(self._local.place(digest)).unlink(missing_ok=True)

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
                _note_use(self._local.place(digest))
                self._local.put(partial, digest)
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
                files.append((_used_at(path), path.stat().st_size, path))
        return sorted(files)


def _use_note(path: Path) -> Path:
    return path.parent / "used" / path.name


def _note_use(path: Path) -> None:
    now = time.time()  # finer than the file system's own clock
    with contextlib.suppress(OSError):  # what is cached is served from a full disk too
        _use_note(path).touch()
        os.utime(_use_note(path), (now, now))


def _used_at(path: Path) -> float:
    try:
        return _use_note(path).stat().st_mtime
    except FileNotFoundError:
        return path.stat().st_ctime


def _evict(path: Path) -> bool:
    """Whether it is gone."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if time.time() - _used_at(path) < GRACE_S:
                return False
            path.unlink()
            _use_note(path).unlink(missing_ok=True)
    except BlockingIOError:
        return False
    except FileNotFoundError:
        pass
    return True
