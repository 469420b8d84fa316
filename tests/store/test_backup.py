import contextlib
import json
import shutil
import threading
import time

import pytest
from sqlalchemy import select
from sqlalchemy.exc import IntegrityError

from sublet import limits
from sublet.billing import holds, journal
from sublet.billing.holds import Hold
from sublet.billing.usage import Usage
from sublet.errors import Conflict, InvalidInput, Unavailable
from sublet.platform.backups import manifest
from sublet.platform.backups.backup import backup
from sublet.platform.backups.restore import restore
from sublet.platform.tenants import tenants
from sublet.settings import Settings
from sublet.store import rows
from sublet.store.blobs import FolderBlobs
from sublet.store.database import Database
from sublet.store.opening import open_artifacts, open_blobs
from sublet.store.tables.batches import files
from sublet.store.tables.ledger import entries
from testbed.server import Server, Tenant, wait_until
from tests.support.control import Account, acme, open_plane, plane, two_adapters

__all__ = ["acme", "plane", "two_adapters"]

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@pytest.fixture
def saved(plane, acme, two_adapters, tmp_path):
    """A backup of the plane, which has a function and a file."""
    acme.deploy(two_adapters[0], "support")
    (line := plane.settings.database_path.with_name("line")).write_bytes(b"{}\n")
    open_blobs(plane.settings).put(line, "files/file-a")
    row = {"id": "file-a", "tenant_id": "t", "name": "a", "purpose": "batch", "size_bytes": 3}
    with plane.database.writing() as connection:
        connection.execute(
            files.insert().values(is_stored=True, created_at=0, expires_at=1e12), row
        )
    backup(plane.settings, tmp_path / "backup")
    return tmp_path / "backup"


def load(folder, data, **cluster):
    data.mkdir(exist_ok=True)
    settings = Settings(data=str(data), **cluster)
    return settings, restore(settings, folder, manifest.read(folder))


def everything(settings):
    """Every row and every stored byte."""
    with contextlib.closing(Database.open(settings)) as database, database.reading() as connection:
        found = {
            table.name: connection.execute(
                select(table, *(c.is_(None) for c in table.c)).order_by(*table.primary_key)
            ).all()
            for table in rows.TABLES
        }
    stored = open_blobs(settings, "")
    for blob in [*stored.list("artifacts"), *stored.list("blobs")]:
        with stored.open(blob.key) as content:
            found[blob.key] = content.read()
    return found


def test_everything_goes_to_a_cluster_and_back(plane, acme, saved, tmp_path, postgres, bucket):
    original, url = everything(plane.settings), postgres.create_database()
    cluster, report = load(saved, tmp_path / "node", database_url=url, **bucket)
    assert report.ok and everything(cluster) == original
    with pytest.raises(Conflict, match="not empty"):
        load(saved, tmp_path / "node", database_url=url, **bucket)
    backup(cluster, tmp_path / "again")
    assert everything(load(tmp_path / "again", tmp_path / "folder")[0]) == original
    with open_plane(tmp_path / "node", database_url=url, **bucket) as moved:
        assert Account(moved, acme.key, acme.prefix).ok("GET", "functions/support")["version"] == 1
        assert open_artifacts(cluster).path(moved.resolve("support").target.variant).exists()
        moved.tenant("new", credit="1")  # whose entry needs the next free number
        with pytest.raises(IntegrityError), moved.database.writing() as connection:
            connection.execute(entries.delete())


def test_a_backup_made_under_traffic_serves_the_same_from_a_clusters_stores(
    two_adapters, server, tmp_path, postgres_url, bucket, minio
):
    tenant, done, answers = server.tenant(), threading.Event(), []
    tenant.deploy(two_adapters[0], "support", backbone="tiny")
    call = {"model": "support", "prompt": "Hello", "max_tokens": 4, "temperature": 0}

    def keep_calling():
        while not done.is_set():
            answers.append(tenant.openai.completions.create(**call).choices[0].text)

    (caller := threading.Thread(target=keep_calling)).start()
    try:
        at_least = wait_until(lambda: len(answers))
        server.cli_json("backup", tmp_path / "backup")
    finally:
        done.set()
        caller.join()
    stores = bucket | {"database_url": postgres_url}
    other = Server(tmp_path / "other", **{f"SUBLET_{k.upper()}": v for k, v in stores.items()})
    other.cli_json("restore", tmp_path / "backup")
    with other:
        moved = Tenant(other.url, tenant.name, tenant.key)
        assert at_least <= moved.usage()["requests"] <= len(answers)
        assert moved.openai.completions.create(**call).choices[0].text == answers[0]
        assert "not empty" in other.cli("restore", tmp_path / "backup").stderr
        minio.kill()
        assert moved.openai.completions.create(**call).choices[0].text == answers[0]
        assert other.cli_json("ledger", "verify")["ok"]


def test_deletes_and_deploys_meanwhile_leave_a_backup_whole(
    plane, acme, two_adapters, tmp_path, monkeypatch
):
    acme.deploy(two_adapters[0], "support")
    adapters, get = list(two_adapters), FolderBlobs.get

    def replace_first(self, key, target):
        if adapters and key.endswith(plane.resolve("support").target.variant):
            acme.ok("DELETE", "functions/support")
            plane.collect()
            acme.deploy(adapters.pop(), "support")
            plane.tenant(f"later-{len(adapters)}")
        get(self, key, target)

    monkeypatch.setattr(FolderBlobs, "get", replace_first)
    assert backup(plane.settings, tmp_path / "backup").lost == []
    restored, _ = load(tmp_path / "backup", tmp_path / "data")
    assert not adapters and everything(restored) == everything(plane.settings)


@on_sqlite
def test_journalled_charges_are_restored(plane, acme, tmp_path):
    tenant_id = plane.read(tenants.get, "acme").id
    hold = Hold(id="call", tenant_id=tenant_id, target_id="base", amount_picousd=10**12)
    plane.write(holds.apply, [hold], "gateway", time.time())
    counts = {"input_tokens": 1, "cached_tokens": 0, "output_tokens": 1, "cost_picousd": 10**11}
    usage = Usage(key_id="key", model="base", version=None, tier="default", **counts)
    journal.append(plane.settings.database_path.parent / "journal", {"call": usage}, time.time())
    backup(plane.settings, tmp_path / "backup")
    _, report = load(tmp_path / "backup", tmp_path / "data")
    assert (report.ok, report.balance, report.open_holds) == (True, "0.90", 0)


@on_sqlite
def test_a_damaged_or_newer_backup_is_refused_before_anything_is_written(saved, tmp_path):
    def edit(**changes):
        return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    artifact = f"artifacts/{next((saved / 'artifacts').iterdir()).name}"
    outside = {"artifacts/../../x": {"sha256": "", "size_bytes": 0}}
    for name, damage, cause in (
        (artifact, lambda path: path.write_bytes(path.read_bytes()[::-1]), "fails its checksum"),
        ("sublet.db", lambda path: path.unlink(), "sublet.db is missing"),
        ("manifest.json", lambda path: path.unlink(), "cut short"),
        ("manifest.json", lambda path: path.write_bytes(b"\xff{"), "damaged"),
        ("manifest.json", edit(files=outside), "damaged"),
        ("manifest.json", edit(format=2, files=None), "newer Sublet"),
        ("manifest.json", edit(schema="9999"), "newer Sublet"),
    ):
        copy = shutil.copytree(saved, tmp_path / "copy", dirs_exist_ok=True)
        damage(copy / name)
        with pytest.raises(InvalidInput, match=cause):
            load(copy, tmp_path / "data")
        assert not list((tmp_path / "data").iterdir())


@on_sqlite
def test_only_empty_places_are_written_to(plane, saved, tmp_path, monkeypatch):
    with pytest.raises(InvalidInput, match="not an empty folder"):
        backup(plane.settings, saved)
    assert manifest.read(saved)
    with pytest.raises(Conflict, match="not empty"):
        load(saved, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(FolderBlobs, "put", lambda *_: 1 / 0)
        load(saved, tmp_path / "data")
    assert load(saved, tmp_path / "data")[1].ok  # what an interrupted restore left does not count
    monkeypatch.setattr(limits, "DISK_RESERVE_BYTES", 1 << 60)
    with pytest.raises(Unavailable, match="no room"):
        backup(plane.settings, tmp_path / "full")
    assert not list((tmp_path / "full").iterdir())


@on_sqlite
def test_files_that_were_lost_are_named_and_the_rest_is_saved(plane, acme, tmp_path):
    target, folder = plane.resolve("base").target, plane.settings.artifacts_folder
    (folder / target.model).unlink()
    (folder / target.tokenizer).write_bytes(b"rotten")
    made = backup(plane.settings, tmp_path / "backup")
    assert set(made.lost) == {f"artifacts/{target.model}", f"artifacts/{target.tokenizer}"}
    assert load(tmp_path / "backup", tmp_path / "data")[1].balance == "1.00"
