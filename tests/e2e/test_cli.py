"""The `sublet` command and the documented curl calls, against a running server."""

import json
import os
import re
import shutil
import socket
import stat
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import httpx
import pytest

from sublet.errors import SubletError
from sublet_client import builds
from testbed import models
from testbed.hub import MockHub
from testbed.server import Server, Tenant, wait_until
from tests.support.streams import answer

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, tiny_llama):
    return models.tiny_adapter(tmp_path_factory.mktemp("cli") / "my-adapter", tiny_llama)


def assert_fails(done, cause):
    assert done.returncode != 0
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
    assert done.stdout == ""


def test_deploy_call_and_see_the_charge(server, adapter):
    made = server.cli_json("tenant", "create", "acme", "--credit", "5", "--weight", "2")
    assert made == {
        "name": "acme",
        "api_key": made["api_key"],
        "base_url": f"{server.url}/t/acme/v1",
    }
    tenant = Tenant(server.url, "acme", made["api_key"])

    deployed = server.cli_json("deploy", adapter, "--name", "support", tenant=tenant)
    assert deployed.pop("size_bytes") > 0
    assert deployed == {"name": "support", "version": 1, "kind": "lora", "status": "ready"}
    assert server.cli_json("function", "show", "support", tenant=tenant)["state"] == "cold"
    used = tenant.openai.completions.create(model="support", prompt="Hello", max_tokens=5).usage
    assert server.cli_json("function", "show", "support", tenant=tenant)["state"] == "warm"

    prices = server.cli_json("backbone", "show", "tiny")
    cost = used.prompt_tokens * Decimal(prices["price_input"]) / 10**6
    cost += used.completion_tokens * Decimal(prices["price_output"]) / 10**6
    usage = server.cli_json("usage", tenant=tenant)
    assert (Decimal(usage.pop("cost")), Decimal(usage.pop("balance"))) == (cost, 5 - cost)
    assert usage == {
        "requests": 1,
        "input_tokens": used.prompt_tokens,
        "cached_tokens": 0,
        "output_tokens": used.completion_tokens,
        "refunded": "0.00",
    }
    assert server.cli_json("ledger", "verify")["ok"]


def test_function_commands(server, adapter):
    tenant = server.tenant()
    tenant.deploy(adapter, "f")
    flags = ("--name", "f", "--backbone", "tiny", "--isolated", "--keep-alive", "7.5")
    done = server.cli("deploy", adapter, *flags, tenant=tenant)
    assert done.stdout.startswith("f@2 is live")
    assert "f: uploading" in done.stderr
    [listed] = server.cli_json("function", "list", tenant=tenant)
    assert (listed["version"], listed["isolated"], listed["keep_alive_s"]) == (2, True, 7.5)

    assert server.cli_json("function", "rollback", "f", tenant=tenant)["version"] == 1
    assert server.cli("function", "delete", "f@2", tenant=tenant).returncode == 0
    assert_fails(server.cli("function", "rollback", "f", "--to", 2, tenant=tenant), "no version 2")
    shown = server.cli("function", "show", "f", tenant=tenant).stdout
    assert re.search(r"^VERSION +LIVE.*\n1 +yes[^\n]*\n\Z", shown, re.MULTILINE)
    assert server.cli_json("function", "delete", "f", tenant=tenant)["deleted"]
    assert tenant.get("/v1/functions")["data"] == []


def test_backbone_commands(server, tmp_path):
    # Of another width, so that no other test's adapter fits it.
    folder = models.tiny_model(tmp_path, hidden_size=40)
    flags = ("--precision", "int8", "--price-input", "0.07", "--context-tokens", "100")
    added = server.cli_json("backbone", "add", "narrow", folder, *flags)
    assert [added[k] for k in ("precision", "price_input", "context_tokens")] == [
        "int8",
        "0.07",
        100,
    ]
    updated = server.cli_json("backbone", "update", "narrow", "--price-output", "1.25")
    assert updated == added | {"price_output": "1.25"}
    assert updated in server.cli_json("backbone", "list")
    assert answer(server.tenant(), "narrow")
    assert server.cli("backbone", "remove", "narrow").stdout == "Removed narrow.\n"
    assert_fails(server.cli("backbone", "show", "narrow"), "narrow")


def test_tenant_commands(server):
    name = server.tenant(credit="1", max_resident_bytes=5).name
    caps = ("--max-keep-alive", 30, "--max-isolated", 2, "--max-storage", "1GiB")
    server.cli_json("tenant", "update", name, *caps, "--max-resident", "none", "--max-tier", "flex")
    for _ in range(2):
        server.cli_json("tenant", "credit", name, "0.25", "--id", "invoice-1")
    shown = server.cli_json("tenant", "show", name)
    assert shown.items() >= {
        ("max_keep_alive_s", 30),
        ("max_isolated", 2),
        ("max_storage_bytes", 1 << 30),
        ("max_resident_bytes", None),
        ("max_tier", "flex"),
        ("balance", "1.25"),
    }
    assert re.search(rf"^{name} +active +1\.25 ", server.cli("tenant", "list").stdout, re.MULTILINE)
    key = server.cli_json("tenant", "key", name)["api_key"]
    assert Tenant(server.url, name, key).usage()["balance"] == "1.25"
    assert re.search(r"^cpu-0 +yes +no +cpu", server.cli("workers").stdout, re.MULTILINE)


def test_key_commands_show_a_name_as_it_is(server):
    tenant, name = server.tenant(), "[bold]ci[/] :key:"
    made = server.cli_json("key", "create", "--name", name, tenant=tenant)
    second = Tenant(server.url, tenant.name, made["api_key"])
    listed = server.cli("key", "list", tenant=second).stdout
    assert name in listed
    assert made["api_key"] not in listed
    server.cli_json("key", "revoke", made["id"], tenant=tenant)
    assert_fails(server.cli("usage", tenant=second), "revoked")


def test_control_codes_never_reach_the_terminal(server, tmp_path):
    file = tmp_path / "\x1b[2Jweights"
    file.touch()
    done = server.cli("deploy", file, "--name", "f", tenant=server.tenant())
    assert_fails(done, "\\x1b[2Jweights is a file")


def test_a_login_is_checked_stored_privately_and_kept_for_its_server(server, tmp_path):
    tenant, home = server.tenant(credit="3"), {"XDG_CONFIG_HOME": str(tmp_path)}
    assert_fails(server.cli("usage", **home), "sublet login")
    assert_fails(server.cli("login", server.url, "--key", "wrong", **home), "API key")
    assert not any(tmp_path.iterdir())

    stored = server.cli_json("login", tenant.base_url, stdin=f"{tenant.key}\n", **home)
    assert stat.S_IMODE(Path(stored["file"]).stat().st_mode) == 0o600
    assert Decimal(server.cli_json("usage", **home)["balance"]) == 3
    with MockHub() as other:
        assert_fails(server.cli("usage", SUBLET_URL=other.url, **home), "No key for")
        assert other.requests == []


def test_the_data_folders_admin_key_goes_only_to_its_own_server(server):
    assert server.cli_json("workers", SUBLET_URL=f"http://localhost:{server.port}/")
    with MockHub() as other:
        assert_fails(server.cli("workers", SUBLET_URL=other.url), "SUBLET_ADMIN_KEY")
        assert server.cli_json("workers", http_proxy=other.url, no_proxy="", NO_PROXY="")
        assert other.requests == []
        given = {"SUBLET_URL": other.url, "SUBLET_ADMIN_KEY": "given"}
        assert_fails(server.cli("workers", **given), "not as Sublet does")


def test_the_admin_key_can_be_given_or_reset(tmp_path):
    assert_fails(Server(tmp_path).cli("admin-key", "reset"), "not a Sublet data folder")
    with Server(tmp_path, SUBLET_ADMIN_KEY="chosen-by-the-operator") as own:
        assert own.cli_json("workers")
        assert not (own.data / "admin-key").exists()
        assert "SUBLET_ADMIN_KEY" not in own.child("worker").environ()
    with Server(tmp_path) as own:
        new_key = own.cli_json("admin-key", "reset")["admin_key"]
        with pytest.raises(SubletError, match="not the admin key"):
            own.worker_status()
        assert own.cli_json("workers", SUBLET_ADMIN_KEY=new_key)
    assert_fails(own.cli("workers"), "No server is running")


def test_only_the_files_that_serving_needs_are_uploaded(server, adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "checkpoint-500")
    os.mkfifo(folder / "optimizer.pt")  # opening it would never return
    (folder / "training_args.bin").write_bytes(bytes(5_000_000))
    (folder / "runs").mkdir()
    done = server.cli("deploy", folder, "--name", "f", tenant=server.tenant())
    assert done.returncode == 0, done.stderr
    assert re.search(r"uploading [\d.]+ kB", done.stderr)


def test_upload_progress_rises_to_the_whole(server, adapter):
    seen = []
    fields = {"name": "f"}
    builds.build(server.tenant(), "/v1/functions", str(adapter), fields, lambda *s: seen.append(s))
    shares = [done for stage, done in seen if stage.startswith("uploading")]
    assert shares == sorted(shares)
    assert shares[0] < 0.5
    assert shares[-1] == 1


@pytest.mark.parametrize(
    ("arguments", "environment", "cause"),
    [
        ("deploy ./no-such-folder --name f", {}, "no folder './no-such-folder'"),
        ("deploy {adapter}/adapter_config.json --name f", {}, "Give the folder"),
        ("deploy {empty} --name f", {}, "no weights"),
        ("deploy s3://bucket/prefix --name f", {}, "granted you no prefix"),
        ("deploy {adapter} --name f --backbone huge", {}, "'huge'"),
        ("deploy {adapter} --name f", {"SUBLET_API_KEY": "wrong"}, "API key"),
        ("function delete ../keys", {}, "letters, digits"),
        ("usage", {"SUBLET_API_KEY": "“pasted”"}, "characters that no key has"),
        ("usage", {"SUBLET_URL": "127.0.0.1"}, "not a server's URL"),
        ("tenant create poor --credit lots", {}, "credit"),
        ("tenant create light --weight nan", {}, "finite"),
        ("tenant list", {"SUBLET_ADMIN_KEY": "wrong"}, "not the admin key"),
    ],
)
def test_a_failure_names_its_cause(server, adapter, tmp_path, arguments, environment, cause):
    words = [word.format(adapter=adapter, empty=tmp_path) for word in arguments.split()]
    assert_fails(server.cli(*words, "--json", tenant=server.tenant(), **environment), cause)


def test_a_server_that_is_down_is_named(server):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        assert_fails(server.cli("usage", SUBLET_URL=url, SUBLET_API_KEY="any"), f"from {url}")


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        (
            "sublet.cli.processes.supervisor",
            {"httpx", "rich", "numpy", "sqlalchemy", "grpc", "typer"},
        ),
        (
            "sublet.cli.processes.roles, sublet.worker.service",
            {"httpx", "rich", "typer", "sqlalchemy"},
        ),
    ],
)
def test_processes_import_only_what_they_need(module, unwanted):
    command = [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"]
    assert not unwanted & set(subprocess.check_output(command, text=True).split())


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_documented_curl_upload(server, adapter):
    tenant = server.tenant()
    [script] = re.findall(r"```sh\n(curl [^`]*-F [^`]*)```", (DOCS / "deploying.md").read_text())
    environment = os.environ | {"SUBLET_URL": server.url, "SUBLET_API_KEY": tenant.key}

    def upload():
        return json.loads(
            subprocess.check_output(script, shell=True, cwd=adapter.parent, env=environment)
        )

    job = upload()
    wait_until(lambda: tenant.get(job["status_url"])["status"] == "ready")
    assert upload()["id"] == job["id"]
    assert tenant.function("support")["version"] == 1
    assert answer(tenant, "support") != answer(tenant, "tiny")


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_demo_prints_a_curl_line_that_works_and_can_be_repeated(tmp_path, tiny_llama):
    def run_demo(own):
        earlier = len(own.log) if own.port else 0
        own.start()
        line = wait_until(lambda: re.search(r"^  (curl .*)\n", own.log[earlier:], re.MULTILINE))[1]
        assert subprocess.check_output(line, shell=True, text=True).endswith("data: [DONE]\n\n")
        return line

    with MockHub() as hub:
        hub.add(models.SMOL_INSTRUCT, tiny_llama)
        own = Server(tmp_path, "--demo", HF_ENDPOINT=hub.url)
        try:
            first = run_demo(own)
            own.stop()
            hub.requests.clear()
            assert run_demo(own) == first
            usage = own.cli_json("usage")
        finally:
            own.kill()
        assert hub.requests == []
    assert usage["requests"] == 2
    assert Decimal(usage["balance"]) == 10 - Decimal(usage["cost"])


def test_a_demo_that_cannot_reach_its_model_leaves_the_server_running(tmp_path):
    with MockHub() as hub, Server(tmp_path, "--demo", HF_ENDPOINT=hub.url) as own:
        wait_until(lambda: "The demo could not be set up" in own.log)
        assert f"no model {models.SMOL_INSTRUCT}" in own.log
        assert httpx.get(f"{own.url}/readyz").status_code == 200
