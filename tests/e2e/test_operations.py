"""A release, a night on call and a manifest, by the command and against a real server."""

import json
import shutil
from decimal import Decimal

import openai
import pytest

from sublet_client import InvalidInput
from sublet_client.cli import manifest
from testbed import models
from testbed.batches import jsonl, submit, wait_for
from testbed.server import wait_until


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("adapters")
    return [models.tiny_adapter(folder / str(seed), tiny_llama, seed=seed) for seed in (1, 2)]


def test_a_split_keeps_each_user_on_a_version_and_the_record_explains_the_bill(server, adapters):
    tenant = server.tenant()

    def run(*arguments):
        return server.cli_json(*arguments, tenant=tenant)

    def ask(user):
        more = {"user": user, "extra_body": {"metadata": {"team": user[0]}}}
        return tenant.openai.completions.create(model="f", prompt="Hush", max_tokens=2, **more)

    tenant.deploy(adapters[0], "f")
    built = run("deploy", adapters[1], "--name", "f", "--no-promote", "--label", "commit=a=b")
    assert (built["version"], built["live"], ask("ann").sublet["version"]) == (2, False, 1)
    assert run("function", "split", "f", "1=50", "2=50%")["versions"][1]["labels"] == {
        "commit": "a=b"
    }
    users = [f"{team}{number}" for team in "xy" for number in range(12)]
    replies = {user: ask(user) for user in users}
    versions = {user: reply.sublet["version"] for user, reply in replies.items()}
    assert versions == {user: ask(user).sublet["version"] for user in users}
    old, new = run("function", "stats", "f")
    assert (old["calls"] + new["calls"], new["calls"]) == (49, 2 * [*versions.values()].count(2))
    assert Decimal(old["cost"]) + Decimal(new["cost"]) == Decimal(tenant.usage()["cost"])
    assert 0 < new["ttft_p50_ms"] <= new["ttft_p95_ms"]
    teams = {
        row["metadata"]["team"]: row["requests"] for row in run("usage", "--by", "metadata.team")
    }
    assert teams == {"a": 1, "x": 24, "y": 24}

    reply = replies["x0"]
    server.admin.call(
        "POST", f"/admin/tenants/{tenant.name}/refunds", json={"request_id": reply.id}
    )
    call = run("call", "show", reply.id)
    assert (call["id"], call["user"], call["version"]) == (reply._request_id, "x0", versions["x0"])
    assert (call["status"], call["finish_reason"]) == (200, reply.choices[0].finish_reason)
    assert (
        call["output_tokens"] == reply.usage.completion_tokens and call["refunded"] == call["cost"]
    )
    assert run("call", "list", "--refunded", "--since", "1h", "--function", "f") == [call]
    assert "Hush" not in json.dumps(call) + server.log
    assert run("function", "promote", "f", 2)["split"] is None
    assert {ask(user).sublet["version"] for user in users[:8]} == {2}


def test_cancelled_calls_tool_calls_and_batch_lines_are_found(server):
    tenant = server.tenant()
    long = {"max_tokens": 2000, "n": 16, "stream": True, "extra_body": {"ignore_eos": True}}
    with tenant.openai.completions.create(model="tiny", prompt=[5], **long) as stream:
        path = f"/v1/calls/{next(stream).id}"
    call = wait_until(lambda: (found := tenant.get(path))["status"] and found)
    assert (call["outcome"], call["finish_reason"], call["status"]) == (
        "cancelled",
        "cancelled",
        200,
    )
    assert Decimal(call["cost"]) > 0

    tool = {"name": "ping", "parameters": {"type": "object", "additionalProperties": False}}
    forced = {"type": "function", "function": {"name": "ping"}}
    reply = tenant.openai.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": "Hi"}],
        tools=[{"type": "function", "function": tool | {"strict": True}}],
        tool_choice=forced,
        n=2,
    )
    ids = {choice.message.tool_calls[0].id for choice in reply.choices}
    assert len(ids) == 2 and max(map(len, ids)) <= 40
    for id in ids:
        assert tenant.get(f"/v1/usage/{id}")["request_id"] == reply._request_id
        assert tenant.get(f"/v1/calls/{id}")["finish_reason"] == "tool_calls"

    line = {"model": "tiny", "prompt": "Hi", "max_tokens": 1, "user": "nightly"}
    wait_for(tenant.openai, submit(tenant.openai, jsonl([line, line | {"max_tokens": 10**6}])))
    lines = wait_until(
        lambda: len(found := tenant.get("/v1/calls", user="nightly")["data"]) == 2 and found
    )
    ends = {(line["tier"], line["status"], line["error_code"]) for line in lines}
    assert ends == {("flex", 200, None), ("flex", 400, "context_length_exceeded")}


def test_a_header_warns_of_low_credit_before_an_answer_is_cut_short(server):
    tenant = server.tenant(credit="12")
    rule = {"tenant": tenant.name, "price_input": 0, "price_output": 10**6}  # a dollar a token
    server.admin.call("POST", "/admin/prices", json=rule)
    server.cli_json("billing", "low-credit", tenant.name, 5)
    body = {"model": "tiny", "prompt": [5], "max_tokens": 4, "ignore_eos": True}
    replies = [tenant.http.post("/v1/completions", json=body) for _ in range(4)]
    seen = [(reply.status_code, reply.headers.get("x-sublet-low-credit")) for reply in replies]
    assert seen == [(200, None), (200, "8.00"), (200, "4.00"), (429, "0.00")]
    [credit] = server.cli_json("billing", "transfers", "--tenant", tenant.name)
    assert server.cli_json("billing", "reverse", tenant.name, credit["id"])["balance"] == "-12.00"
    assert "1000000.00" in server.cli("invoice", "show", tenant=tenant).stdout
    with pytest.raises(openai.RateLimitError):
        tenant.openai.completions.create(model="tiny", prompt=[5])


MANIFEST = """
[backbones.applied]
source = "base"
price_input = "0.10"
price_output = 0.5

[tenants.applied]
credit = 3
max_storage_bytes = "1GiB"
max_isolated = "none"
monthly_limit = "50"

[tenants.applied.functions.support]
source = "adapter"
slo = { ttft_ms = 300, strict = false }
labels = { team = "care" }
keep_versions = 3

[[prices]]
tenant = "applied"
price_input = 1
price_output = 2
effective_at = 2020-01-01

[[prices]]
tenant = "applied"
price_input = "0.5"
price_output = 1
effective_at = 2021-01-01T00:00:00Z

[[prices]]
tenant = "applied"
effective_at = 2999-01-01
"""


def test_apply_makes_what_a_file_says_and_then_nothing(server, tmp_path):
    base = models.tiny_model(tmp_path / "base", intermediate_size=48)
    models.tiny_adapter(tmp_path / "adapter", base)
    file, path = tmp_path / "sublet.toml", "/admin/tenants/applied"
    file.write_bytes(MANIFEST.replace("\n", "\r\n").encode("utf-8-sig"))

    def apply(*flags):
        changes = server.cli_json("apply", file, *flags)["changes"]
        return [(change["action"], change["kind"], *change["fields"][:1]) for change in changes]

    def last_action():
        return server.admin.get("/admin/audit", limit=1)["data"]

    before, planned = last_action(), apply("--dry-run")
    assert last_action() == before and len(planned) == 6
    try:
        assert apply() == planned
        before = last_action()
        assert apply() == [] and last_action() == before
        tenant, function = server.admin.get(path), server.admin.get(f"{path}/functions/support")
        caps = [tenant[name] for name in ("balance", "max_storage_bytes", "max_isolated")]
        assert (*caps, tenant["monthly_limit"]) == ("3.00", 1 << 30, None, "50.00")
        assert (function["slo"], function["deployed_by"]) == ({"ttft_ms": 300}, "operator")
        assert server.admin.get(f"{path}/prices")["data"][0]["price_input"] == "0.50"

        shutil.rmtree(tmp_path / "adapter")
        models.tiny_adapter(tmp_path / "adapter", base, seed=7)
        server.admin.call("PATCH", "/admin/backbones/applied", json={"price_cached": "0.01"})
        changed = MANIFEST.replace("0.5\n", "0.6\n").replace("1GiB", "2GiB")
        file.write_text(changed)
        assert apply() == [
            ("update", "tenant", "max_storage_bytes"),
            ("update", "backbone", "price_output"),
            ("deploy", "function", "files"),
        ]
        assert server.admin.get("/admin/backbones/applied")["price_cached"] == "0.01"
        split = {"split": {"1": 20, "2": 80}}
        server.admin.call("POST", f"{path}/functions/support/split", json=split)
        file.write_text(changed.replace("care", "sales"))
        assert apply() == [("update", "function", "labels")] and apply() == []
        assert server.admin.get(f"{path}/functions/support")["split"] == split["split"]
        before = last_action()
        file.write_text(MANIFEST.replace("ttft_ms", "ttft"))
        refused = server.cli("apply", file)
        assert refused.returncode and "tenants.applied.functions.support" in refused.stderr
        assert last_action() == before
    finally:
        server.admin.http.delete(path)
        server.admin.http.delete("/admin/backbones/applied")


def test_a_tenant_applies_its_own_functions(server, adapters, tmp_path):
    tenant, file = server.tenant(), tmp_path / "sublet.toml"
    sound = f'[functions.f]\nsource = "{adapters[0]}"\nkeep_alive_s = 5\nslo = {{}}\n'
    file.write_text(sound + '[functions.g]\nsource = "a/b"\nkeep_alive_s = "long"')
    refused = server.cli("apply", file, tenant=tenant)
    assert f"{file}: functions.g: Expected" in refused.stderr
    assert tenant.get("/v1/functions")["data"] == []
    file.write_text(sound)
    assert [len(server.cli_json("apply", file, tenant=tenant)["changes"]) for _ in "12"] == [1, 0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[function.f]", "'function' is none of"),
        ("[functions]\nsource = 'a/b'", "heading like \\[functions.NAME"),
        ("[prices]\ntier = 'flex'", "under the heading"),
        ("[tenants.a]\nfunctions = 1", "tenants.a.functions"),
        ("[tenants.a]\ncredit = nan", "tenants.a: credit cannot be"),
        ("[tenants.a]\nweight = 2031-01-01", "tenants.a: weight cannot be"),
        ("[tenants.a]\nlow_credit = 'much'", "tenants.a: low_credit"),
        ("[tenants.'a b']", "tenants.a b: name must be"),
        ("[[prices]]\nbackbone = []", "prices, rule 1: Expected"),
    ],
)
def test_a_fault_in_a_manifest_is_named_with_its_place(server, tmp_path, monkeypatch, text, cause):
    monkeypatch.setattr(manifest, "as_operator", lambda: server.admin)
    (tmp_path / "sublet.toml").write_text(text)
    with pytest.raises(InvalidInput, match=f"sublet.toml: .*{cause}"):
        manifest.read(tmp_path / "sublet.toml")
