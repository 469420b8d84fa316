import fcntl
import hashlib
import os
import random
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import msgspec
import numpy as np
import pytest

from sublet import limits
from sublet.errors import DamagedArtifact, Forbidden, InvalidInput, NotFound, TooLarge, Unavailable
from sublet.loader import s3_source
from sublet.loader.config import read_architecture
from sublet.loader.packed import PackedFile, PackedWriter
from sublet.settings import Settings
from sublet.store import artifact_cache
from sublet.store import bucket as buckets
from sublet.store.bucket import Bucket
from sublet.store.opening import open_artifacts, open_blobs


@pytest.fixture
def node(bucket, tmp_path):
    return lambda name, **more: open_artifacts(Settings(data=str(tmp_path / name), **bucket | more))


def store(artifacts, content):
    digest = hashlib.sha256(content).hexdigest()
    (artifacts.scratch / "new").write_bytes(content)
    artifacts.put(artifacts.scratch / "new", digest)
    return digest


def test_a_large_artifact_travels_in_parts_and_is_fetched_once(node, bucket, minio, monkeypatch):
    monkeypatch.setattr(buckets, "PART_BYTES", 5 * limits.MIB)
    content = random.Random(0).randbytes(11 * limits.MIB)
    digest = store(node("builder"), content)
    name, prefix = buckets.split_url(bucket["s3_url"])
    head = minio.client().head_object(Bucket=name, Key=f"{prefix}artifacts/{digest}")
    assert head["ETag"].endswith('-3"')
    starts, get_part = [], Bucket._get_part
    monkeypatch.setattr(Bucket, "_get_part", lambda *a: starts.append(a[3]) or get_part(*a))
    sharers = [node("worker") for _ in range(3)]
    assert not sharers[0].has(digest)
    with ThreadPoolExecutor() as pool:
        (path,) = set(pool.map(lambda artifacts: artifacts.path(digest), sharers))
    assert path.read_bytes() == content and sharers[0].has(digest)
    assert sorted(starts) == [0, 5 * limits.MIB, 10 * limits.MIB]


@pytest.mark.parametrize("asked", [False, True])
def test_checksum_headers_are_sent_only_if_asked_for(node, monkeypatch, asked):
    sent, put_header = [], HTTPConnection.putheader
    monkeypatch.setattr(
        HTTPConnection, "putheader", lambda *a: sent.append(a[1:]) or put_header(*a)
    )
    monkeypatch.setattr(buckets, "PART_BYTES", 5 * limits.MIB)
    if asked:
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    builder, worker = node("builder"), node("worker")
    for content in (b"whole", bytes(6 * limits.MIB)):
        digest = store(builder, content)
        assert worker.path(digest).read_bytes() == content
        worker.delete(digest)
    headers = str(sent).lower()
    assert "x-amz-content-sha256" in headers
    assert any(word in headers for word in ("checksum", "aws-chunked", "trailer")) == asked


def test_a_wrong_or_missing_object_never_enters_the_cache(node, tmp_path):
    builder, worker = node("builder"), node("worker")
    (builder.scratch / "new").write_bytes(b"other")
    builder.put(builder.scratch / "new", "a" * 64)
    for digest, cause in (("a" * 64, "match its digest"), ("b" * 64, "not in S3")):
        with pytest.raises(DamagedArtifact, match=cause):
            worker.path(digest)
    assert not list((tmp_path / "worker/cache").glob("[ab]*"))


def test_the_cache_drops_the_least_recently_used_but_none_in_use(node, monkeypatch):
    builder, worker = node("builder"), node("worker", artifact_cache="3000")
    a, b, c, d, e = digests = [store(builder, bytes([n]) * 1000) for n in range(5)]
    with worker.path(a).open("rb") as in_use:
        fcntl.flock(in_use, fcntl.LOCK_SH)
        for digest in (b, c, d, b):
            worker.path(digest)
        assert len(worker._files()) == 4  # each was asked for just now
        monkeypatch.setattr(artifact_cache, "GRACE_S", 0)
        worker.path(e)
        assert list(filter(worker.has, digests)) == [a, b, e]
    builder.delete(a)
    worker.trim()
    assert list(filter(worker.has, digests)) == [b, e]
    monkeypatch.setattr(limits, "DISK_RESERVE_BYTES", 1 << 60)
    with pytest.raises(Unavailable, match="no room"):
        worker.path(c)


def test_a_copy_that_has_changed_is_fetched_again_and_use_is_no_change(node, monkeypatch):
    builder, worker = node("builder"), node("worker")
    with PackedWriter(builder) as writer:
        writer.array(np.arange(1000, dtype=np.uint32))
        digest = writer.finish(msgspec.defstruct("Index", [])()).digest
    content, mapped = builder.path(digest).read_bytes(), PackedFile.open(worker.path(digest))
    path = worker.path(digest)
    store(worker, content)
    assert worker.has(digest) and not mapped.has_changed
    for keeps_time in (False, True):
        found = path.stat()
        path.chmod(0o600)
        path.write_bytes(content[:500] + b"!" + content[501:])
        assert mapped.has_changed
        if keeps_time:  # as when the disk itself rots
            os.utime(path, (found.st_atime, found.st_mtime))
            with pytest.raises(DamagedArtifact):
                PackedFile.open(worker.path(digest)).verify()
        assert not worker.has(digest)
        assert worker.path(digest).read_bytes() == content
    monkeypatch.delattr(Bucket, "get")
    path.touch()
    assert worker.path(digest) == path and worker.has(digest)


def test_without_s3_what_is_cached_is_served_and_the_rest_comes_later(node, minio):
    builder, worker = node("builder"), node("worker")
    cached, other = store(builder, b"cached"), store(builder, b"other")
    worker.path(cached)
    minio.kill()
    assert worker.path(cached).read_bytes() == b"cached"
    for attempt in (lambda: worker.path(other), lambda: store(builder, b"new")):
        with pytest.raises(Unavailable) as refusal:
            attempt()
        assert (refusal.value.status, refusal.value.code) == (503, buckets.OUTAGE)
    minio.start()
    assert worker.path(other).read_bytes() == b"other"


def test_a_refusal_is_not_taken_for_an_outage(node, monkeypatch):
    with pytest.raises(Unavailable, match="NoSuchBucket"):
        store(node("builder", s3_url="s3://absent"), b"x")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(Unavailable) as refusal:
        node("worker").path("a" * 64)
    assert refusal.value.code == buckets.DENIED


@pytest.mark.parametrize("in_s3", [False, True])
def test_blobs(request, tmp_path, in_s3):
    where = request.getfixturevalue("bucket") if in_s3 else {}
    blobs, file = open_blobs(Settings(data=str(tmp_path), **where)), tmp_path / "file"
    contents = {"files/a": b"one\ntwo\n", "files2/b": b"", "uploads/job/é +%2F.json": b"{}"}
    for key, content in contents.items():
        file.write_bytes(content)
        blobs.put(file, key)
        assert not file.exists()
        blobs.get(key, file)
        assert file.read_bytes() == content
    with blobs.open("files/a") as stream:
        assert list(stream) == [b"one\n", b"two\n"]
    assert [blob[:2] for blob in blobs.list("files")] == [("files/a", 8)]
    assert {blob.key for blob in blobs.list("")} == contents.keys()
    for key in [*contents, "files/a"]:
        blobs.delete(key)
        with pytest.raises(NotFound):
            blobs.open(key)
    assert not list(blobs.list(""))
    with pytest.raises(InvalidInput):
        blobs.open("files/../../sublet.db")


@pytest.mark.parametrize(
    "source",
    [
        *(f"s3://models/{rest}" for rest in ("", "acme2/m", "acme/../bolt", "acme//m", "acme/./m")),
        *("s3://models/acme/..\\bolt", "s3://models/acme/m\n", "s3://other/acme/m", "/etc"),
        *("s3://models/acme/own/blobs/uploads/job", "s3://models/acme/own", "s3://models@x/acme"),
    ],
)
def test_a_source_outside_the_grant_is_refused(source):
    settings = Settings(s3_url="s3://models/acme/own")
    s3_source.check_source(settings, "s3://models/acme/m/", "s3://models/acme")
    with pytest.raises((Forbidden, InvalidInput)):
        s3_source.check_source(settings, source, "s3://models/acme")


def test_a_source_gives_its_wanted_files_alone(minio, tiny_llama, tmp_path, monkeypatch):
    granted = f"{minio.create_bucket()}/acme"
    folder = Bucket(f"{granted}/run", minio.url)
    for path in tiny_llama.iterdir():
        folder.upload(path, path.name)
    for unwanted in ("optimizer.pt", "checkpoint-5/model.safetensors", "a-1-of-2.safetensors"):
        folder.upload(tiny_llama / "config.json", unwanted)

    def fetch(name, into, grant=granted):
        settings, done = Settings(s3_endpoint=minio.url), []
        s3_source.fetch(settings, f"{granted}/{name}", grant, into, done.append, read_architecture)
        return done

    assert fetch("run", tmp_path / "a")[-1] == 1
    assert {path.name: path.read_bytes() for path in (tmp_path / "a").iterdir()} == {
        path.name: path.read_bytes() for path in tiny_llama.iterdir()
    }
    with pytest.raises(InvalidInput, match="no folder"):
        fetch("ru", tmp_path / "b")
    with pytest.raises(Forbidden):
        fetch("run", tmp_path / "b", None)
    weights_bytes = (tiny_llama / "model.safetensors").stat().st_size
    monkeypatch.setattr(limits, "MAX_UPLOAD_BYTES", weights_bytes)
    with pytest.raises(TooLarge):
        fetch("run", tmp_path / "b")
