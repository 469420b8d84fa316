"""Downloads a model or an adapter from an `s3://` folder, with the server's own credentials."""

import itertools
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from sublet import limits
from sublet.errors import Forbidden, InvalidInput, NotFound, TooLarge
from sublet.loader.selection import weight_names
from sublet.settings import Settings
from sublet.store.artifacts import Progress
from sublet.store.bucket import Bucket, split_url
from sublet_client.folders import SETTINGS_FILES, check_listing, check_name, wanted_paths

MAX_LISTED = 16 * limits.MAX_UPLOAD_FILES  # wanted or not, subfolders included


def check_source(settings: Settings, source: str, granted: str | None) -> None:
    """Refuse all that is outside the prefix `granted`. For the operator, that is `source`."""
    if granted is None:
        raise Forbidden("The operator has granted you no prefix in S3.", param="source")
    if not _is_within(source, granted):
        raise Forbidden(f"The source is outside your prefix in S3, {granted}.", param="source")
    # Tenants' uploads wait there, so no grant may reach it.
    own = f"{settings.s3_url.removesuffix('/')}/blobs" if settings.s3_url else None
    if own and (_is_within(source, own) or _is_within(own, source)):
        raise Forbidden("The source overlaps the server's own part of S3.", param="source")


def fetch(
    settings: Settings,
    source: str,
    granted: str | None,
    into: Path,
    progress: Progress,
    check: Callable[[Path], object],
) -> None:
    """Download the wanted files. `check` sees a whole model's folder before its weights come."""
    check_source(settings, source, granted)
    bucket = Bucket(source, settings.s3_endpoint)
    wanted = _wanted(bucket, source)
    shutil.rmtree(into, ignore_errors=True)  # what an earlier attempt left may have changed since
    into.mkdir(parents=True)
    for name in sorted(SETTINGS_FILES & {*wanted}):
        _save(bucket, wanted[name], into / name, limits.MAX_TOKENIZER_BYTES, lambda _: None)
    weights = weight_names(wanted, into, source, check)

    def advance(files_done: int, share: float) -> None:
        progress((files_done + share) / len(weights))

    for index, name in enumerate(weights):
        _save(bucket, wanted[name], into / name, limits.MAX_UPLOAD_BYTES, partial(advance, index))


def _save(bucket: Bucket, key: str, target: Path, max_bytes: int, progress: Progress) -> None:
    check_name(target.name)
    room_bytes = limits.MAX_UPLOAD_BYTES - sum(p.stat().st_size for p in target.parent.iterdir())

    def watch(done: float) -> None:
        if target.stat().st_size > min(max_bytes, room_bytes):
            raise TooLarge(f"{target.name} is over the limit on size.")
        progress(done)

    try:
        bucket.get(key, target, watch)
    except NotFound:
        raise InvalidInput(f"{target.name} was deleted while its folder was read.") from None


def _wanted(bucket: Bucket, source: str) -> dict[str, str]:
    names = [blob.key for blob in itertools.islice(bucket.list(""), MAX_LISTED + 1)]
    wanted = wanted_paths(names)
    if len(names) > MAX_LISTED or len(wanted) > limits.MAX_UPLOAD_FILES:
        raise TooLarge(f"{source} has too many files. Give the model's own folder.")
    if not names:
        raise InvalidInput(f"There is no folder {source}.", param="source")
    check_listing(names)
    return wanted


def _is_within(url: str, outer: str) -> bool:
    (bucket, prefix), (outer_bucket, outer_prefix) = split_url(url), split_url(outer)
    return bucket == outer_bucket and prefix.startswith(outer_prefix)
