import os
import subprocess

import pytest

from sublet.cli import lock
from sublet.errors import Conflict
from sublet_client.local import holder_url


def test_only_a_live_holders_url_is_believed(tmp_path):
    with subprocess.Popen(["true"]) as dead:
        pass
    with lock.Lock(tmp_path):
        (tmp_path / "lock").write_text(f"{dead.pid} http://127.0.0.1:1\n")
        assert holder_url(tmp_path) is None
        (tmp_path / "lock").write_text(f"{os.getpid()} http://127.0.0.1:2\n")
        assert holder_url(tmp_path) == "http://127.0.0.1:2"
    assert holder_url(tmp_path) is None


def test_deleting_its_file_does_not_unlock_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "PATIENCE_S", 0)
    with lock.Lock(tmp_path) as held:
        (tmp_path / "lock").unlink()
        with pytest.raises(Conflict, match="Another server"):
            lock.Lock(tmp_path)
        held.announce("http://127.0.0.1:3")
        assert holder_url(tmp_path) == "http://127.0.0.1:3"
    with lock.Lock(tmp_path):
        assert holder_url(tmp_path) is None
