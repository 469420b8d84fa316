"""A backup is a folder that is laid out as a data folder is, with a manifest of its files.

sublet.db         an SQLite database, also of a cluster
artifacts/DIGEST  those that its backbones and versions use
blobs/files/ID    tenants' files, and the parts of batches' results
journal/*.json    charges that were waiting for the database
manifest.json     written last, so a backup without one was cut short
"""

import hashlib
from pathlib import Path
from typing import Annotated

import msgspec

from sublet import system
from sublet.errors import InvalidInput

FORMAT_VERSION = 1
MANIFEST, DATABASE = "manifest.json", "sublet.db"
ARTIFACTS, BLOBS, JOURNAL = "artifacts/", "blobs/", "journal/"
NAME = rf"\A(sublet\.db|({ARTIFACTS}|{BLOBS}files/|{JOURNAL})\w[\w.-]*)\Z"


class ManifestEntry(msgspec.Struct, frozen=True):
    sha256: str
    size_bytes: int


class Stamp(msgspec.Struct, frozen=True):
    format: int


class Manifest(Stamp, frozen=True):
    created_at: float
    schema: str
    files: dict[Annotated[str, msgspec.Meta(pattern=NAME)], ManifestEntry]
    lost: list[str]  # the database uses these, but they were missing or damaged already

    @property
    def size_bytes(self) -> int:
        return sum(entry.size_bytes for entry in self.files.values())


def measure(path: Path) -> ManifestEntry:
    with path.open("rb") as file:
        return ManifestEntry(hashlib.file_digest(file, "sha256").hexdigest(), file.tell())


def write(folder: Path, manifest: Manifest) -> None:
    for path in {
        folder / part for name in manifest.files for part in (Path(name), *Path(name).parents)
    }:
        system.sync(path)
    (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
    for path in (folder / MANIFEST, folder, folder.absolute().parent):
        system.sync(path)


def read(folder: Path) -> Manifest:
    """The manifest of a backup whose every byte is as it was written."""
    try:
        text = (folder / MANIFEST).read_bytes()
        version = msgspec.json.decode(text, type=Stamp).format
        if version > FORMAT_VERSION:
            raise InvalidInput(f"{folder} has format {version}: it needs a newer Sublet.")
        manifest = msgspec.json.decode(text, type=Manifest)
    except (FileNotFoundError, NotADirectoryError):
        cause = f"it has no {MANIFEST}"
        raise InvalidInput(f"{folder} is no backup, or one that was cut short: {cause}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidInput(f"{folder / MANIFEST} is damaged: {error}.") from None
    for name in sorted({DATABASE, *manifest.files}):
        if not (folder / name).is_file():
            raise InvalidInput(f"The backup is damaged: {folder / name} is missing.")
        if measure(folder / name) != manifest.files.get(name):
            raise InvalidInput(f"The backup is damaged: {folder / name} fails its checksum.")
    return manifest
