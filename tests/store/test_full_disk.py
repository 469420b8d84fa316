"""A real disk fills up: a tmpfs, in a mount namespace that this file enters as a script."""

import contextlib
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from sublet import limits
from sublet.errors import SubletError
from sublet.store.disk import SPARE_BYTES
from testbed import models
from testbed.batches import check_accounted, jsonl, strict_client, submit, wait_for
from testbed.server import Server, wait_until
from tests.support.processes import suspend_between_writes

PRIVATELY = ["unshare", "--map-root-user", "--mount"]
ROOMY = "size=2g"  # more than the reserve. Only what is written takes memory
ROOM_BYTES = 12 << 20  # above the reserve, for a batch to fill
SHORT = {"model": "tiny", "prompt": "Hello", "max_tokens": 2}
LARGE = SHORT | {"prompt": list(range(5, 205)), "echo": True, "n": 128, "max_tokens": 1}


def test_a_full_disk_gives_clear_errors_and_corrupts_nothing(tmp_path, tiny_llama, request):
    probe = [*PRIVATELY, "mount", "-t", "tmpfs", "none", tmp_path]
    if not shutil.which("unshare") or subprocess.run(probe).returncode:
        pytest.skip("This system gives no mount namespace, in which to make a small disk.")
    adapter = models.tiny_adapter(tmp_path / "adapter", tiny_llama)
    script = [sys.executable, "-m", "tests.store.test_full_disk", tmp_path, tiny_llama, adapter]
    subprocess.run([*PRIVATELY, *script], check=True, cwd=request.config.rootpath)


def resize(disk, free_bytes):
    size = f"remount,size={shutil.disk_usage(disk).used + free_bytes}"
    subprocess.run(["mount", "-o", size, "none", disk], check=True)


def fill(disk):
    with pytest.raises(OSError, match="No space"), (disk / "ballast").open("ab") as ballast:
        ballast.write(bytes(16 << 20))


@contextlib.contextmanager
def filled(disk):
    resize(disk, 256 << 10)
    fill(disk)
    yield
    (disk / "ballast").unlink()
    subprocess.run(["mount", "-o", f"remount,{ROOMY}", "none", disk], check=True)


def blob_bytes(server):
    with contextlib.suppress(FileNotFoundError):
        return sum(path.stat().st_size for path in server.data.glob("blobs/files/*"))


def a_batch_stops_short_of_the_reserve(server, adapter):
    tenant, other = server.tenant(), server.tenant()
    client = strict_client(tenant)
    resize(server.data, limits.DISK_RESERVE_BYTES + ROOM_BYTES - SPARE_BYTES)
    batch = wait_for(client, submit(client, jsonl([LARGE] * 400)))
    assert (batch.status, batch.errors.data[0].code) == ("failed", "disk_full"), batch
    assert all(check_accounted(tenant, client, batch))
    assert ROOM_BYTES / 2 < client.files.retrieve(batch.output_file_id).bytes < ROOM_BYTES
    assert (server.data / "sublet.db").stat().st_size < ROOM_BYTES / 4
    assert httpx.get(f"{server.url}/readyz").status_code == 200
    other.call("POST", "/v1/completions", json=SHORT)
    other.call("POST", "/v1/keys", json={"name": "still works"})
    megabyte = {"data": {"purpose": "batch"}, "files": {"file": bytes(1 << 20)}}
    assert tenant.http.post("/v1/files", **megabyte).json()["error"]["code"] == "disk_full"
    # What the batch has left may hold a tiny adapter, but not a megabyte.
    large = shutil.copytree(adapter, adapter.with_name("large"))
    (large / "adapter_model.safetensors").write_bytes(bytes(1 << 20))
    with pytest.raises(SubletError, match="nearly full"):
        tenant.deploy(large, "tuned")
    assert other.deploy(adapter, "tuned")["status"] == "ready"
    theirs = strict_client(other)
    assert wait_for(theirs, submit(theirs, jsonl([SHORT] * 4))).request_counts.completed == 4
    server.admin.call("DELETE", f"/admin/tenants/{other.name}")
    server.admin.call("DELETE", f"/admin/tenants/{tenant.name}")
    wait_until(lambda: blob_bytes(server) == 0)


def a_batch_is_cancelled_on_a_full_disk(server):
    tenant = server.tenant()
    client = strict_client(tenant)
    batch = submit(client, jsonl([SHORT] * 4 + [SHORT | {"max_tokens": 200}] * 500))
    wait_for(client, batch, lambda batch: batch.request_counts.completed)
    attempts = server.child("jobs").children()
    suspend_between_writes(server, attempts)  # or they would end the batch by themselves
    with filled(server.data):
        assert client.batches.cancel(batch.id).status == "cancelling"
        for attempt in attempts:
            attempt.resume()
        assert (ended := wait_for(client, batch)).status == "cancelled"
        assert all(check_accounted(tenant, client, ended))
        server.admin.call("DELETE", f"/admin/tenants/{tenant.name}")


def room_is_given_back_on_a_full_disk(server, adapter):
    tenant = server.tenant()
    client, backbones = strict_client(tenant), set(server.data.glob("artifacts/*"))
    tenant.deploy(adapter, "tuned")
    file = client.files.create(file=b"{}", purpose="batch")
    batch = submit(client, jsonl([SHORT] * 4 + [SHORT | {"max_tokens": 200}] * 2000))
    wait_for(client, batch, lambda batch: batch.request_counts.completed)
    server.stop()
    with filled(server.data):
        server.start()
        fill(server.data)
        ready = httpx.get(f"{server.url}/readyz")
        assert (ready.status_code, ready.json()["error"]["code"]) == (503, "disk_full")
        assert all(check_accounted(tenant, client, wait_for(client, batch)))
        fill(server.data)
        client.files.delete(file.id)
        tenant.call("DELETE", "/v1/functions/tuned")
        server.admin.call("DELETE", f"/admin/tenants/{tenant.name}")
        wait_until(lambda: blob_bytes(server) == 0)
        wait_until(lambda: set(server.data.glob("artifacts/*")) == backbones)
    assert httpx.get(f"{server.url}/readyz").status_code == 200


def fill_under_a_server(folder, backbone, adapter):
    server = Server(folder, SUBLET_THREADS="1")
    server.data.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", ROOMY, "none", server.data], check=True)
    with server:
        server.add_backbone("tiny", backbone)
        a_batch_stops_short_of_the_reserve(server, adapter)
        a_batch_is_cancelled_on_a_full_disk(server)
        room_is_given_back_on_a_full_disk(server, adapter)
        tenant, answered = server.tenant(), 0

        def call():
            nonlocal answered
            tenant.call("POST", "/v1/completions", json=SHORT)
            answered += 1

        call()
        server.cli_json("backup", folder / "backup")
        with filled(server.data):
            for attempt in (call, server.tenant, lambda: server.add_backbone("more", backbone)):
                with pytest.raises(SubletError, match=r"disk is (nearly )?full"):
                    attempt()
            assert "no room" in server.cli("backup", server.data / "backup").stderr
            restore = ("restore", folder / "backup", "--data", server.data / "copy")
            assert "No space" in server.cli(*restore).stderr
        call()
        server.cli_json(*restore)
        assert tenant.usage()["requests"] == answered
        assert server.cli_json("ledger", "verify")["ok"]
    with contextlib.closing(sqlite3.connect(server.data / "sublet.db")) as plain:
        assert plain.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert "Traceback" not in server.log, server.log


if __name__ == "__main__":
    fill_under_a_server(*map(Path, sys.argv[1:]))
