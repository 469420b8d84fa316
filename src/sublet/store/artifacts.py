"""Immutable files, named by the SHA-256 of their content."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from sublet import system
from sublet.errors import DamagedArtifact

DIGEST = re.compile(r"[0-9a-f]{64}")

Progress = Callable[[float], None]  # of making one, from 0 to 1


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
        """A local file that holds the artifact, to open at once. This may wait for a download."""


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

    def put(self, source: Path, digest: str) -> None:
        system.sync(source)
        # Replacing an equal file is harmless, and replacing a damaged one repairs it.
        source.replace(self.path(digest))
        system.sync(self._root)

    def path(self, digest: str) -> Path:
        if not DIGEST.fullmatch(digest):
            raise DamagedArtifact(f"{digest!r} is not the digest of an artifact.")
        return self._root / digest

    def has(self, digest: str) -> bool:
        return True

    def delete(self, digest: str) -> None:
        self.path(digest).unlink(missing_ok=True)

    def trim(self) -> None:
        pass


def damaged(cause: str) -> DamagedArtifact:
    return DamagedArtifact(f"A stored file of this model {cause}. Deploy it again to repair it.")
