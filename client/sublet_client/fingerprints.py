"""The digest of a deploy's files, which the command can work out as well as the server."""

import hashlib
from collections.abc import Mapping
from pathlib import Path


def files_digest(paths: Mapping[str, Path], calibration: Path | None) -> str:
    """The SHA-256 of what `sha256sum` would print for the files, in order of name."""
    listed = {**paths, **({"calibration": calibration} if calibration else {})}
    whole = hashlib.sha256()
    for name, path in sorted(listed.items()):
        with path.open("rb") as file:
            whole.update(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n".encode())
    return whole.hexdigest()
