"""A job's private folder: its uploaded or downloaded files, and its scratch space.

In a cluster, an upload goes from its gateway to its runner through the bucket.

A tenant's hub token travels with the files, masked by a random pad that is in the job's row until
the job ends. So neither a copy of the database nor an old version in the bucket reveals it.
"""

import contextlib
import fcntl
import operator
import os
import secrets
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from sublet import system
from sublet.errors import SubletError
from sublet.functions import releases
from sublet.platform.jobs import jobs
from sublet.platform.jobs.jobs import Job
from sublet.settings import Settings
from sublet.store import disk
from sublet.store.blobs import Blobs
from sublet.store.database import Database
from sublet.store.opening import open_blobs

UPLOADS = "uploads"  # their folder among the blobs
SHARING_S = 6 * 3600.0  # how long an upload there may wait for its job to be added


class Staging:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = root / "files"
        self.scratch = root / "scratch"
        self.token = root / "token"
        self.calibration = root / "calibration.jsonl"

    def create(self) -> None:
        self.root.mkdir(mode=0o700, parents=True)
        self.files.mkdir()

    def keep_token(self, token: str) -> bytes:
        """Gives the pad."""
        pad = secrets.token_bytes(len(token.encode()))
        self.token.write_bytes(bytes(map(operator.xor, token.encode(), pad)))
        return pad

    def read_token(self, pad: bytes) -> str:
        return bytes(map(operator.xor, self.token.read_bytes(), pad)).decode()

    def sync(self) -> None:
        for path in (*self.root.rglob("*"), self.root):
            system.sync(path)

    def check_disk(self, coming_bytes: int = 0) -> None:
        """The ledger is on the same disk, and no call is answered if it cannot write."""
        disk.check_room(coming_bytes, disk.room_bytes(self.root.parents[1]))

    def remove(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)


class Meter:
    """The bytes that each tenant is uploading here, so that uploads at once share one quota.

    This only spares the disk. The quota itself is checked when a job is added and when it ends.
    """

    def __init__(self) -> None:
        self._sizes_bytes: dict[str, dict[object, int]] = defaultdict(dict)

    @contextlib.contextmanager
    def metered(
        self, tenant_id: str, room_bytes: int, disk_bytes: float
    ) -> Iterator[Callable[[int], None]]:
        """The tenant's room in its quota, and in its share of the disk."""
        sizes_bytes, upload = self._sizes_bytes[tenant_id], object()

        def grow(size_bytes: int) -> None:
            sizes_bytes[upload] += size_bytes
            total_bytes = sum(sizes_bytes.copy().values())
            releases.check_room(total_bytes, room_bytes)
            disk.check_room(total_bytes, disk_bytes)

        sizes_bytes[upload] = 0
        try:
            yield grow
        finally:
            del sizes_bytes[upload]


def arriving(settings: Settings, job_id: str = "") -> Staging:
    """Where a request's files go until it has a job; with no id, the folder of all of those."""
    return Staging(Path(settings.data) / "uploads" / job_id)


def of_job(settings: Settings, job_id: str) -> Staging:
    return Staging(_jobs_folder(settings) / job_id)


def secure(settings: Settings, blobs: Blobs, job_id: str) -> None:
    """Put what has arrived where it survives a crash, and where every runner can reach it."""
    folder = arriving(settings, job_id)
    if settings.s3_url is None:
        folder.sync()
        return
    for path in [path for path in folder.root.rglob("*") if path.is_file()]:
        blobs.put(path, f"{UPLOADS}/{job_id}/{path.relative_to(folder.root)}")


def hand_over(settings: Settings, job_id: str) -> None:
    """Call inside the transaction that adds the job, so that `sweep` sees both or neither."""
    if settings.s3_url is None:
        _jobs_folder(settings).mkdir(exist_ok=True)
        arriving(settings, job_id).root.rename(of_job(settings, job_id).root)
        system.sync(_jobs_folder(settings))


def withdraw(blobs: Blobs, job_id: str) -> None:
    for blob in list(blobs.list(f"{UPLOADS}/{job_id}")):
        blobs.delete(blob.key)


@contextlib.contextmanager
def claimed(settings: Settings, job_id: str) -> Iterator[Staging]:
    """The job's folder, with empty scratch space, once any earlier attempt here has gone."""
    folder = of_job(settings, job_id)
    folder.root.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(folder.root, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        shutil.rmtree(folder.scratch, ignore_errors=True)
        folder.scratch.mkdir(parents=True)
        yield folder
    finally:
        os.close(descriptor)


def fetch(settings: Settings, job: Job, folder: Staging) -> None:
    """Bring the job's upload here, unless it is. `files` appears last, and all at once."""
    if folder.files.exists():
        return
    blobs, prefix = open_blobs(settings), f"{UPLOADS}/{job.id}/"
    found = {blob.key.removeprefix(prefix): blob.size_bytes for blob in blobs.list(prefix)}
    if sum(found.values()) != job.upload_bytes + len(job.token_pad or b""):
        raise SubletError(
            "The upload did not reach the job worker. Deploy again, and if it keeps happening, "
            "ask the operator whether gateways and job workers have the same SUBLET_S3_URL.",
            code="upload_lost",
        )
    folder.check_disk(job.upload_bytes)
    copy = Staging(folder.scratch / "upload")
    copy.create()
    for name in found:
        blobs.get(prefix + name, copy.root / name)
    copy.sync()
    for path in sorted(copy.root.iterdir(), key=lambda path: path == copy.files):
        path.replace(folder.root / path.name)


def collect(database: Database, blobs: Blobs, now: float) -> None:
    """Remove the shared uploads of jobs that have ended, or were never added."""
    found = sorted(blobs.list(UPLOADS), key=lambda blob: blob.modified_at)
    shared_at = {blob.key.split("/")[1]: blob.modified_at for blob in found}
    for id, at in shared_at.items():
        with database.reading() as connection:
            job = jobs.find(connection, id)
        if job.finished_at if job else at < now - SHARING_S:
            withdraw(blobs, id)


def sweep(settings: Settings, database: Database) -> None:
    """Remove this machine's folders of jobs that have ended."""
    with contextlib.suppress(FileNotFoundError):
        if ids := {folder.name for folder in _jobs_folder(settings).iterdir()}:
            with database.writing() as connection:
                ids -= jobs.unfinished(connection).keys()
            for id in ids:
                of_job(settings, id).remove()


def remove_scratch(settings: Settings) -> None:
    """While no process runs: what the last ones were in the middle of, and will not use again."""
    arriving(settings).remove()
    for root in _jobs_folder(settings).glob("*"):
        shutil.rmtree(Staging(root).scratch, ignore_errors=True)


def _jobs_folder(settings: Settings) -> Path:
    return Path(settings.data) / "builds"
