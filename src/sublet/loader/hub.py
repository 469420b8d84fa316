"""Downloads a model or an adapter from the Hugging Face hub, or from the mirror in HF_ENDPOINT.

Files stream straight into the caller's folder, on a connection of their own. The hub library's
downloader would share its cache, its session and its stored token between tenants.
"""

import contextlib
import hashlib
import io
import math
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from http import HTTPStatus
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
from sublet.loader import retries
from sublet.loader.config import read_architecture
from sublet.loader.retries import Deadlines, Retries
from sublet.loader.selection import weight_names
from sublet.store.artifacts import Progress
from sublet_client.folders import SETTINGS_FILES, check_listing, check_name, quoted, wanted_paths

SOURCE = re.compile(r"([\w.-]{1,96}/[\w.-]{1,96})(?:@(\w[\w./-]{0,127}))?", re.ASCII)
TOKEN = re.compile(r"[!-~]{1,4096}")
DEADLINES = Deadlines(
    silence_s=limits.HUB_SILENCE_S,
    stall_s=limits.HUB_STALL_S,
    asked_s=limits.HUB_RETRY_AFTER_S,
    delays_s=(0.1, 0.5, 1, 2, 4, 8),
)
BRIEF_DEADLINES = Deadlines(silence_s=5, stall_s=8, asked_s=10, delays_s=(0.1, 0.5))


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

    `check` sees a whole model's folder before its weights come, and may refuse it. What an earlier
    call left `into` is carried on.
    """
    with _open(repo_id, token, DEADLINES) as repository:
        check_listing(repository.files)
        paths = wanted_paths(repository.files)
        wanted = {name: repository.files[path] for name, path in paths.items()}
        if len(wanted) > limits.MAX_UPLOAD_FILES:
            raise TooLarge(f"{repo_id} has more than {limits.MAX_UPLOAD_FILES} files.")
        into.mkdir(parents=True, exist_ok=True)
        for path in into.iterdir():  # only a checksum can show that a part is of this commit
            if path.name not in wanted or not wanted[path.name].lfs:
                path.unlink()
        for name in sorted(SETTINGS_FILES & {*wanted}):
            repository.save(wanted[name], into / name, limits.MAX_TOKENIZER_BYTES)
        weights = weight_names(wanted, into, repo_id, check)
        if sum(wanted[name].size or 0 for name in weights) > repository.room_bytes:
            raise TooLarge(f"{repo_id} is over the limit of {limits.MAX_UPLOAD_BYTES:,} bytes.")

        def advance(files_done: int, share: float) -> None:
            progress((files_done + share) / len(weights))

        for done, name in enumerate(weights):
            most_bytes = limits.MAX_UPLOAD_BYTES
            repository.save(wanted[name], into / name, most_bytes, partial(advance, done))
    progress(1.0)


def fetch_settings(repo_id: str, paths: dict[str, str], into: Path) -> None:
    """Those of some small files that a public repository has. It gives up within seconds.

    `paths` has each one's path by the name that it gets in `into`.
    """
    with _open(repo_id, None, BRIEF_DEADLINES) as repository:
        into.mkdir(parents=True, exist_ok=True)
        for name, path in paths.items():
            if file := repository.files.get(path):
                (into / name).unlink(missing_ok=True)
                repository.save(file, into / name, limits.MAX_CONFIG_BYTES)


def _unseen(share: float) -> None:
    pass


class _Repository:
    """At the commit that its revision named when this was made."""

    def __init__(
        self, client: httpx.Client, repo: str, revision: str, deadlines: Deadlines
    ) -> None:
        self._client, self._repo, self._deadlines = client, repo, deadlines
        self._endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        url = f"{self._endpoint}/api/models/{repo}/revision/{quote(revision, safe='')}?blobs=true"
        body = io.BytesIO()
        self._get(url, "The list of files", body, limits.MAX_CONFIG_BYTES, _unseen)
        listing = msgspec.json.decode(body.getvalue(), type=Listing)
        self._commit = listing.sha
        self.files = {file.name: file for file in listing.siblings}
        self.room_bytes = limits.MAX_UPLOAD_BYTES

    def save(self, file: File, path: Path, max_bytes: int, advance: Progress = _unseen) -> None:
        check_name(path.name)
        url = hf_hub_url(self._repo, file.name, revision=self._commit, endpoint=self._endpoint)
        with path.open("a+b") as target:
            had_part = target.tell() > 0
            self._get(url, file.name, target, min(max_bytes, self.room_bytes), advance)
            size_bytes = target.tell()
            target.seek(0)
            is_sound = file.size in (None, size_bytes) and (
                not file.lfs or hashlib.file_digest(target, "sha256").hexdigest() == file.lfs.sha256
            )
        if is_sound:
            self.room_bytes -= size_bytes
        elif had_part:  # of an earlier commit
            path.unlink()
            self.save(file, path, max_bytes, advance)
        else:
            raise Unavailable(f"{file.name} of {self._repo} arrived damaged. Try again.")

    def _get(
        self, url: str, name: str, target: BinaryIO, max_bytes: int, advance: Progress
    ) -> None:
        tries, reported_bytes = Retries(self._deadlines), -limits.MIB
        while True:
            try:
                for size_bytes in self._append(url, target):
                    if size_bytes > max_bytes:
                        raise TooLarge(f"{name} of {self._repo} is over the limit on size.")
                    tries.reached(target.tell())
                    if target.tell() >= min(reported_bytes + limits.MIB, size_bytes):
                        reported_bytes = target.tell()
                        advance(reported_bytes / size_bytes)
                return
            except httpx.TransportError:
                if not tries.wait():
                    raise
            except errors.HfHubHTTPError as error:
                status, headers = error.response.status_code, error.response.headers
                if status not in retries.STATUSES or not tries.wait(retries.retry_after_s(headers)):
                    raise

    def _append(self, url: str, target: BinaryIO) -> Iterator[int]:
        """Carry on from the end of `target`. After each piece, gives the size that it will have."""
        start = max(target.tell() - 1, 0)  # a range that is empty would be refused
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
        with self._client.stream("GET", url, headers=headers) as response:
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and start:
                return  # `target` is longer than the file, as its checksum will show
            hf_raise_for_status(response)
            target.seek(start if response.status_code == httpx.codes.PARTIAL_CONTENT else 0)
            target.truncate()
            size_bytes = target.tell() + int(response.headers.get("Content-Length", 0))
            for piece in response.iter_bytes():
                target.write(piece)
                yield max(size_bytes, target.tell())


@contextlib.contextmanager
def _open(repo_id: str, token: str | None, deadlines: Deadlines) -> Iterator[_Repository]:
    """Whatever fails on the way to the hub is raised as what it means to the user."""
    repo, revision = _split(repo_id)
    if token and not TOKEN.fullmatch(token := token.strip()):
        raise InvalidInput("The hub token has characters that no token has.")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        with httpx.Client(
            headers=headers, follow_redirects=True, timeout=deadlines.silence_s
        ) as client:
            yield _Repository(client, repo, revision, deadlines)
    except errors.HfHubHTTPError as error:
        raise _refusal(error, repo, revision, has_token=bool(token)) from None
    except (httpx.TimeoutException, retries.Stalled):
        raise Unavailable(
            f"The hub stopped answering for {repo}: it sent less than 1 MiB in "
            f"{deadlines.stall_s:g} s. Try again later, or upload the folder."
        ) from None
    except (httpx.HTTPError, msgspec.DecodeError) as error:
        cause = type(error).__name__
        raise Unavailable(f"Reading {repo} from the hub failed ({cause}). Try again.") from None


def _split(source: str) -> tuple[str, str]:
    match = SOURCE.fullmatch(source)
    try:
        if match and ".." not in source:
            validate_repo_id(match[1])
            return match[1], match[2] or "main"
    except errors.HFValidationError:
        pass
    raise InvalidInput(
        f"{quoted([source])} is not a hub id such as owner/name or owner/name@revision. "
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
    if status < httpx.codes.INTERNAL_SERVER_ERROR and status not in retries.STATUSES:
        return InvalidInput(f"The hub refuses access to {repo} (HTTP {status}).")
    asked_s = math.ceil(retries.retry_after_s(error.response.headers))
    when = f"in {asked_s:,} s" if asked_s else "later"
    return Unavailable(f"The hub could not serve {repo} (HTTP {status}). Try again {when}.")
