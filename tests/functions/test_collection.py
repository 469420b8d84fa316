import hashlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

from sublet.functions import collection
from sublet.store.artifacts import FolderArtifacts
from tests.billing import books

CONTENT = b"weights"
DIGEST = hashlib.sha256(CONTENT).hexdigest()


def test_a_hung_delete_holds_up_only_a_build_and_loses_it_nothing(database, tmp_path, monkeypatch):
    store, hangs, answers = FolderArtifacts(tmp_path / "a"), threading.Event(), threading.Event()

    def build(id):
        (tmp_path / id).write_bytes(CONTENT)
        collection.ClaimingArtifacts(store, database, id, tmp_path).put(tmp_path / id, DIGEST)

    def delete(digest):
        hangs.set()
        answers.wait()
        FolderArtifacts.delete(store, digest)

    build("abandoned")
    collection.collect(database, store, time.time())
    monkeypatch.setattr(store, "delete", delete)
    with ThreadPoolExecutor() as threads:
        collecting = threads.submit(collection.collect, database, store, time.time() + 60)
        try:
            assert hangs.wait(60)
            building = threads.submit(build, "another")
            books.charge(database, "req_1", books.new_tenant(database, 10), 3)
            assert not wait([building], 0.1).done
        finally:
            answers.set()
        collecting.result()
        building.result()
    assert store.path(DIGEST).read_bytes() == CONTENT
    for later_s in (0, 60):
        collection.collect(database, store, time.time() + later_s)
    assert not store.path(DIGEST).exists()
