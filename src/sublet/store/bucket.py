"""Blobs under one prefix of an S3 bucket. boto3 finds its credentials in its usual ways."""

import contextlib
import io
import logging
import os
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from sublet import limits
from sublet.errors import InvalidInput, Unavailable
from sublet.settings import Settings
from sublet.store.artifacts import Progress
from sublet.store.blobs import Listed, check_key, missing

URL = re.compile(r"s3://([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(?:/(.{0,900}))?", re.DOTALL)
OUTAGE, DENIED = "storage_unavailable", "storage_denied"
PART_BYTES, PARTS_AT_ONCE, PART_ATTEMPTS = 16 * limits.MIB, 8, 3
CONNECT_TIMEOUT_S, READ_TIMEOUT_S = 3, 15
FEWEST = "when_required"  # Google's and other stores refuse the checksums that boto3 would add

log = logging.getLogger(__name__)


def split_url(url: str) -> tuple[str, str]:
    """The bucket, and a prefix that is empty or ends with a slash."""
    match = URL.fullmatch(url)
    if match is None:
        raise InvalidInput(f"{url[:200]!r} is not a place in S3, such as s3://bucket/folder.")
    return match[1], f"{check_key(match[2].removesuffix('/'))}/" if match[2] else ""


class Bucket:
    def __init__(self, url: str, endpoint: str | None) -> None:
        self._name, self._prefix = split_url(url)
        self._endpoint = endpoint
        self._clients: dict[int, Any] = {}  # by process, since a fork must not share sockets
        self._connecting = threading.Lock()

    @classmethod
    def of(cls, settings: Settings, folder: str) -> Self:
        return cls(f"{str(settings.s3_url).removesuffix('/')}/{folder}", settings.s3_endpoint)

    def put(self, source: Path, key: str) -> None:
        self.upload(source, key)
        source.unlink()

    def upload(self, source: Path, key: str) -> None:
        from boto3.s3.transfer import TransferConfig

        parts = TransferConfig(PART_BYTES, PARTS_AT_ONCE, PART_BYTES)
        with self._client(key) as client:
            client.upload_file(str(source), **self._at(key), Config=parts)

    def get(self, key: str, target: Path, progress: Progress = lambda _: None) -> None:
        """`target` has its full size by the first report, which comes before any of its bytes."""
        with self._client(key) as client:
            head = client.head_object(**self._at(key))
        starts = range(0, head["ContentLength"], PART_BYTES)
        with target.open("wb") as file, ThreadPoolExecutor(PARTS_AT_ONCE, "s3") as pool:
            file.truncate(head["ContentLength"])
            progress(0.0)
            try:
                parts = pool.map(lambda start: self._get_part(key, head, start, target), starts)
                for done, _ in enumerate(parts, 1):
                    progress(done / len(starts))
            finally:
                pool.shutdown(cancel_futures=True)

    def open(self, key: str) -> io.BufferedReader:
        with self._client(key) as client:
            return io.BufferedReader(_Body(client.get_object(**self._at(key))["Body"], key))

    def delete(self, key: str) -> None:
        with self._client(key) as client:
            client.delete_object(**self._at(key))

    def list(self, folder: str) -> Iterator[Listed]:
        prefix = self._prefix + (f"{check_key(folder.rstrip('/'))}/" if folder else "")
        with self._client(folder) as client:
            pages = client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._name, Prefix=prefix):
                for found in page.get("Contents", ()):
                    key = found["Key"].removeprefix(self._prefix)
                    yield Listed(key, found["Size"], found["LastModified"].timestamp())

    def _get_part(self, key: str, head: dict[str, Any], start: int, target: Path) -> None:
        """`IfMatch` keeps out the parts of an object that has been replaced meanwhile."""
        which = {"Range": f"bytes={start}-{start + PART_BYTES - 1}", "IfMatch": head["ETag"]}
        for attempts_left in reversed(range(PART_ATTEMPTS)):
            with self._client(key) as client:
                body = client.get_object(**self._at(key), **which)["Body"]
            try:
                with _Body(body, key) as part, target.open("r+b") as file:
                    file.seek(start)
                    while chunk := part.read(limits.MIB):
                        file.write(chunk)
                return
            except Unavailable:  # boto3 tries a request again, but not a body that broke off
                if not attempts_left:
                    raise

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self._name, "Key": self._prefix + check_key(key)}

    @contextlib.contextmanager
    def _client(self, key: str) -> Iterator[Any]:
        with _explained(key):
            with self._connecting:
                if os.getpid() not in self._clients:
                    self._clients[os.getpid()] = _connect(self._endpoint)
            yield self._clients[os.getpid()]


class _Body(io.RawIOBase):
    """A response's body, whose failures are ours."""

    def __init__(self, body: Any, key: str) -> None:
        self._body, self._key = body, key

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _explained(self._key):
            data = self._body.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._body.close()
        super().close()


def _connect(endpoint: str | None) -> Any:
    import boto3
    from botocore.config import Config

    config = Config(
        connect_timeout=CONNECT_TIMEOUT_S,
        read_timeout=READ_TIMEOUT_S,
        retries={"mode": "standard", "total_max_attempts": 2},
        max_pool_connections=4 * PARTS_AT_ONCE,
        request_checksum_calculation=os.environ.get("AWS_REQUEST_CHECKSUM_CALCULATION", FEWEST),
        response_checksum_validation=os.environ.get("AWS_RESPONSE_CHECKSUM_VALIDATION", FEWEST),
    )
    try:
        return boto3.Session().client("s3", endpoint_url=endpoint, config=config)
    except ValueError:
        raise InvalidInput("SUBLET_S3_ENDPOINT must look like https://host:port.") from None


@contextlib.contextmanager
def _explained(key: str) -> Iterator[None]:
    """S3's own words name hosts and buckets, so they go to the log alone."""
    from boto3.exceptions import S3UploadFailedError
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

    try:
        yield
    except (BotoCoreError, ClientError, S3UploadFailedError) as error:
        cause = error.__context__ if isinstance(error, S3UploadFailedError) else error
        response = getattr(cause, "response", None) or {}
        code = response.get("Error", {}).get("Code", type(error).__name__)
        if code in ("404", "NoSuchKey"):
            raise missing(key) from None
        log.warning("S3 failed: %s", error)
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if status in (301, 400, 401, 403, 404) or isinstance(error, NoCredentialsError):
            message = f"S3 refuses the server ({code}). Tell its operator."
            raise Unavailable(message, code=DENIED) from error
        raise Unavailable("The server cannot reach S3. Try again shortly.", code=OUTAGE) from error
