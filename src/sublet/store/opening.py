"""The stores that the settings name: folders, or a cluster's bucket."""

from pathlib import Path

from sublet.settings import Settings
from sublet.store.artifact_cache import CachedArtifacts
from sublet.store.artifacts import FolderArtifacts, Store
from sublet.store.blobs import Blobs, FolderBlobs
from sublet.store.bucket import Bucket
from sublet_client.sizes import parse_size


def open_artifacts(settings: Settings) -> Store:
    if settings.s3_url is None:
        return FolderArtifacts(settings.artifacts_folder)
    bucket, capacity_bytes = Bucket.of(settings, "artifacts"), parse_size(settings.artifact_cache)
    return CachedArtifacts(bucket, Path(settings.data) / "cache", capacity_bytes)


def open_blobs(settings: Settings, folder: str = "blobs") -> Blobs:
    """The data folder and the bucket are laid out alike, and "" is the top of either."""
    if settings.s3_url is None:
        return FolderBlobs(Path(settings.data) / folder)
    return Bucket.of(settings, folder)
