"""The client's Python API against a running server, and what its command imports."""

import re
import socket
import subprocess
import sys
import tomllib
from datetime import date
from decimal import Decimal
from pathlib import Path

import pytest
import typer

import sublet_client
from sublet.cli.main import app
from sublet_client import Client
from sublet_client.cli import main
from testbed import models
from tests.support.streams import answer

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, tiny_llama):
    return models.tiny_adapter(tmp_path_factory.mktemp("api") / "my-adapter", tiny_llama)


def run(script, server, tenant, **options):
    login = {"SUBLET_URL": server.url, "SUBLET_API_KEY": tenant.key}
    command = [sys.executable, "-c", script]
    environment = server.environment | login
    return subprocess.run(command, env=environment, capture_output=True, text=True, **options)


def test_deploy_try_promote_and_see_the_charge(server, adapter):
    tenant, stages = server.tenant(), []
    with Client(tenant.base_url, tenant.key) as client:
        assert client.base_url == tenant.base_url
        first = client.deploy(adapter, "f", keep_alive_s=7, on_progress=lambda *s: stages.append(s))
        assert (first.model, first.kind, first.backbone, first.live) == (
            "f@1",
            "lora",
            "tiny",
            True,
        )
        assert stages[0][0].startswith("uploading")
        assert client.deploy(str(adapter), "f").unchanged
        second = client.deploy(adapter, "f", promote=False, keep_alive_s=None, labels={"a": "b"})
        assert (second.version, second.live, tenant.function("f")["keep_alive_s"]) == (2, False, 7)
        assert answer(tenant, second.model) != answer(tenant, "tiny")
        client.promote("f", 2)
        live = tenant.function("f")
        assert (live["version"], live["keep_alive_s"]) == (2, 60)
        usage = client.usage()
        assert (usage.requests, usage.cost) == (2, Decimal(tenant.usage()["cost"]))
        assert 0 < usage.cost == 10 - usage.balance
        assert client.usage(model="f@2").requests == 1
        assert client.usage(end=date(2020, 1, 1)).requests == 0


def test_refusals_are_raised_by_their_kind(server, adapter, tmp_path):
    tenant = server.tenant()
    client = Client(server.url, tenant.key)
    only_calls = tenant.call("POST", "/v1/keys", json={"scopes": ["infer"]})["api_key"]
    (tmp_path / "adapter_config.json").write_text("{")
    (tmp_path / "adapter_model.safetensors").write_text("")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        down = Client(f"http://127.0.0.1:{reserved.getsockname()[1]}", "any")
        for kind, cause, act in [
            ("InvalidInput", "no folder", lambda: client.deploy(Path("runs/step-9"), "f")),
            ("InvalidInput", "adapter_", lambda: client.deploy(tmp_path, "f")),
            ("InvalidInput", "keepalive", lambda: client.deploy(adapter, "f", keepalive=1)),
            ("InvalidInput", "name must", lambda: client.promote("../keys", 1)),
            ("NotFound", "absent", lambda: client.promote("absent", 1)),
            ("Unauthorized", "key", Client(server.url, "sk-wrong").usage),
            ("Unauthorized", "No key", lambda: Client(server.url, "")),
            ("Forbidden", "billing", Client(server.url, only_calls).usage),
            ("Unavailable", down.url, down.usage),
        ]:
            with pytest.raises(getattr(sublet_client, kind), match=cause):
                act()


def test_the_manuals_script(server, adapter, tiny_llama, tmp_path):
    tenant = server.tenant()
    tenant.deploy(models.tiny_adapter(tmp_path / "first", tiny_llama, seed=9), "support")
    [script] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/client.md").read_text(), re.DOTALL)
    done = run(script, server, tenant, cwd=adapter.parent)
    assert done.stdout.split() == ["support@2", "0.00"], done.stderr
    assert tenant.function("support")["version"] == 2


def test_a_remote_command_imports_none_of_the_server(server, adapter):
    script = f"""
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
sys.argv = ["sublet", "deploy", {str(adapter)!r}, "--name", "f"]
from sublet_client.cli.main import main
main()"""
    done = run(script, server, server.tenant())
    assert done.stdout.startswith("f@1 is live")
    assert {"httpx", "sublet", "msgspec", "numpy"} & set(done.stderr.split()) == {"httpx"}


def test_the_two_packages_agree():
    whole, remote = (typer.main.get_command(each).commands for each in (app, main.create_app()))
    assert whole.keys() - remote.keys() == set(main.SERVER_COMMANDS)
    server, client = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "client")
    )
    assert set(client["dependencies"]) <= set(server["dependencies"])
    assert (server["version"], server["scripts"]) == (sublet_client.__version__, client["scripts"])
