import os

import pytest
from typer.testing import CliRunner

from sublet.cli import serving
from sublet.cli.main import app


@pytest.mark.parametrize("command", ["gateway", "worker", "jobs"])
def test_a_clusters_process_is_given_the_data_folder_of_its_flag(command, tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(os, "execve", lambda _, __, environment: started.append(environment))
    monkeypatch.setattr(serving, "_check_services", lambda *_: None)
    monkeypatch.setattr(serving, "_check_security", lambda _: None)
    variables = {"SUBLET_DATA": "elsewhere", "SUBLET_ADMIN_KEY": "key"}
    CliRunner().invoke(app, [command, "--data", str(tmp_path)], env=variables)
    assert [environment["SUBLET_DATA"] for environment in started] == [str(tmp_path)]
