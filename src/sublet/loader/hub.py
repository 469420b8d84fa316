"""Downloads a model or an adapter from the Hugging Face hub, or from the mirror in HF_ENDPOINT.

Files stream straight into the caller's folder, on a connection of their own. The hub library's
downloader would share its cache, its session and its stored token between tenants.
"""

import hashlib
import os
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, BinaryIO
from urllib.parse import quote

import msgspec
from huggingface_hub import constants, errors, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    hf_raise_for_status,
    httpx,
    validate_repo_id,
)

from sublet import limits
from sublet.errors import InvalidInput, SubletError, TooLarge, Unavailable
from sublet.loader import files
from sublet.loader.config import read_architecture
from sublet.loader.selection import weight_names
from sublet.store.artifacts import Progress

SOURCE = re.compile(r"([\w.-]{1,96}/[\w.-]{1,96})(?:@(\w[\w./-]{0,127}))?", re.ASCII)
TOKEN = re.compile(r"[!-~]{1,4096}")
TIMEOUT_S = 120  # of silence
RETRY_DELAYS_S = (0.1, 1, 4)


class Blob(msgspec.Struct):
    sha256: str


class File(msgspec.Struct):
    """Mirrors may list the name alone."""

    name: str = msgspec.field(name="rfilename")
    size: int | None = None
    lfs: Blob | None = None


class Listing(msgspec.Struct):
    sha: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{40,64}$")]
    siblings: list[File]


def check_id(source: str) -> None:
    """Refuse all but `owner/name` and `owner/name@revision`."""
    _split(source)


def fetch(
    repo_id: str,
    into: Path,
    token: str | None,
    progress: Progress,
    check: Callable[[Path], object] = read_architecture,
) -> None:
    """Download one commit's wanted files. With no `token`, the hub is sent none.

    `check` sees a whole model's folder before its weights come, and may refuse it.
    """
    repo, revision = _split(repo_id)
    if token and not TOKEN.fullmatch(token := token.strip()):
        raise InvalidInput("The hub token has characters that no token has.")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    into.mkdir(parents=True, exist_ok=True)
    try:
        with httpx.Client(headers=headers, follow_redirects=True, timeout=TIMEOUT_S) as client:
            _Download(client, repo, revision, into, progress).run(check)
    except errors.HfHubHTTPError as error:
        raise _refusal(error, repo, revision, has_token=bool(token)) from None
    except (httpx.HTTPError, msgspec.DecodeError) as error:
        cause = type(error).__name__
        raise Unavailable(f"Reading {repo} from the hub failed ({cause}). Try again.") from None
    progress(1.0)


class _Download:
    def __init__(
        self, client: httpx.Client, repo: str, revision: str, into: Path, progress: Progress
    ) -> None:
        self._client, self._repo, self._into, self._progress = client, repo, into, progress
        self._endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        url = f"{self._endpoint}/api/models/{repo}/revision/{quote(revision, safe='')}"
        response = client.get(url, params={"blobs": "true"})
        hf_raise_for_status(response)
        self._listing = msgspec.json.decode(response.content, type=Listing)
        listed = {file.name: file for file in self._listing.siblings}
        self._wanted = {name: listed[path] for name, path in files.wanted_paths(listed).items()}
        self._room_bytes = limits.MAX_UPLOAD_BYTES

    def run(self, check: Callable[[Path], object]) -> None:
        files.check_listing(file.name for file in self._listing.siblings)
        if len(self._wanted) > limits.MAX_UPLOAD_FILES:
            raise TooLarge(f"{self._repo} has more than {limits.MAX_UPLOAD_FILES} files.")
        for name in sorted(files.SETTINGS_FILES & {*self._wanted}):
            self._save(name, limits.MAX_TOKENIZER_BYTES, lambda _: None)
        weights = weight_names(self._wanted, self._into, self._repo, check)
        if sum(self._wanted[name].size or 0 for name in weights) > self._room_bytes:
            raise TooLarge(f"{self._repo} is over the limit of {limits.MAX_UPLOAD_BYTES:,} bytes.")
        for index, name in enumerate(weights):
            self._save(name, limits.MAX_UPLOAD_BYTES, partial(self._advance, index, len(weights)))

    def _advance(self, files_done: int, file_count: int, share: float) -> None:
        self._progress((files_done + share) / file_count)

    def _save(self, name: str, max_bytes: int, advance: Progress) -> None:
        files.check_name(name)
        file = self._wanted[name]
        url = hf_hub_url(self._repo, file.name, revision=self._listing.sha, endpoint=self._endpoint)
        with (self._into / name).open("w+b") as target:
            for delay_s in (*RETRY_DELAYS_S, None):
                try:
                    self._append(url, target, min(max_bytes, self._room_bytes), advance)
                    break
                except httpx.TransportError:
                    if delay_s is None:
                        raise
                    time.sleep(delay_s)
            size_bytes = target.tell()
            target.seek(0)
            if file.size not in (None, size_bytes) or (
                file.lfs and hashlib.file_digest(target, "sha256").hexdigest() != file.lfs.sha256
            ):
                raise Unavailable(f"{file.name} of {self._repo} arrived damaged. Try again.")
        self._room_bytes -= size_bytes

    def _append(self, url: str, target: BinaryIO, max_bytes: int, advance: Progress) -> None:
        """Carry on from wherever a broken connection left `target`."""
        headers = {"Accept-Encoding": "identity"}
        if target.tell():
            headers["Range"] = f"bytes={target.tell()}-"
        with self._client.stream("GET", url, headers=headers) as response:
            hf_raise_for_status(response)
            if response.status_code != httpx.codes.PARTIAL_CONTENT:
                target.seek(0)
                target.truncate()
            size_bytes = target.tell() + int(response.headers.get("Content-Length", 0))
            for chunk in response.iter_bytes(limits.MIB):
                size_bytes = max(size_bytes, target.tell() + len(chunk))
                if size_bytes > max_bytes:
                    name = Path(target.name).name
                    raise TooLarge(f"{name} of {self._repo} is over the limit on size.")
                target.write(chunk)
                advance(target.tell() / size_bytes)


def _split(source: str) -> tuple[str, str]:
    match = SOURCE.fullmatch(source)
    try:
        if match and ".." not in source:
            validate_repo_id(match[1])
            return match[1], match[2] or "main"
    except errors.HFValidationError:
        pass
    raise InvalidInput(
        f"{files.quoted([source])} is not a hub id such as owner/name or owner/name@revision. "
        "The server reads no paths or URLs: upload a folder instead."
    )


def _refusal(
    error: errors.HfHubHTTPError, repo: str, revision: str, has_token: bool
) -> SubletError:
    status = error.response.status_code
    no_token = "no hub token was given (HF_TOKEN)"
    if isinstance(error, errors.GatedRepoError):
        cause = "the token's account has no access to it" if has_token else no_token
        return InvalidInput(f"{repo} is gated, and {cause}. Accept its terms on the hub first.")
    if isinstance(error, errors.RevisionNotFoundError):
        return InvalidInput(f"{repo} has no branch, tag or commit called {revision}.")
    if status == httpx.codes.UNAUTHORIZED and has_token:
        return InvalidInput(f"The hub rejected the token for {repo}. It may have expired.")
    if isinstance(error, errors.RepositoryNotFoundError) or status == httpx.codes.NOT_FOUND:
        cause = "the token has no access to it" if has_token else no_token
        return InvalidInput(f"The hub has no model {repo}. If it is private: {cause}.")
    if status < httpx.codes.INTERNAL_SERVER_ERROR and status != httpx.codes.TOO_MANY_REQUESTS:
        return InvalidInput(f"The hub refuses access to {repo} (HTTP {status}).")
    return Unavailable(f"The hub could not serve {repo} (HTTP {status}). Try again later.")
