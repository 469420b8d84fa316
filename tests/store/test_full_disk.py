"""A real disk fills up: a tmpfs, in a mount namespace that this file enters as a script."""

import contextlib
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from sublet.errors import SubletError
from testbed.server import Server

PRIVATELY = ["unshare", "--map-root-user", "--mount"]
ROOMY = "size=2g"  # more than the reserve. Only what is written takes memory


def test_a_full_disk_gives_clear_errors_and_corrupts_nothing(tmp_path, tiny_llama, request):
    probe = [*PRIVATELY, "mount", "-t", "tmpfs", "none", tmp_path]
    if not shutil.which("unshare") or subprocess.run(probe).returncode:
        pytest.skip("This system gives no mount namespace, in which to make a small disk.")
    script = [sys.executable, "-m", "tests.store.test_full_disk", tmp_path, tiny_llama]
    subprocess.run([*PRIVATELY, *script], check=True, cwd=request.config.rootpath)


@contextlib.contextmanager
def filled(disk):
    size = f"remount,size={shutil.disk_usage(disk).used + (256 << 10)}"
    subprocess.run(["mount", "-o", size, "none", disk], check=True)
    with pytest.raises(OSError, match="No space"):
        (disk / "ballast").write_bytes(bytes(1 << 20))
    yield
    (disk / "ballast").unlink()
    subprocess.run(["mount", "-o", f"remount,{ROOMY}", "none", disk], check=True)


def fill_under_a_server(folder, backbone):
    server = Server(folder)
    server.data.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", ROOMY, "none", server.data], check=True)
    with server:
        server.add_backbone("tiny", backbone)
        tenant, answered = server.tenant(), 0

        def call():
            nonlocal answered
            tenant.call("POST", "/v1/completions", json={"model": "tiny", "prompt": "Hello"})
            answered += 1

        call()
        server.cli_json("backup", folder / "backup")
        with filled(server.data):
            for attempt in (call, server.tenant, lambda: server.add_backbone("more", backbone)):
                with pytest.raises(SubletError, match=r"disk is (nearly )?full"):
                    for _ in range(1000):  # the log may have room for a while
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
