"""Tenants' limits and their ends, as the official client meets them on a real server."""

import contextlib
import re
import sqlite3
import time

import openai
import pytest

from sublet import limits
from testbed import models
from testbed.server import Tenant, wait_until

ENDLESS = {"n": limits.MAX_CHOICES, "stream": True, "extra_body": {"ignore_eos": True}}


def call(tenant, prompt=(5, 6, 7), max_tokens=2, model="tiny", **options):
    options.setdefault("extra_body", {"ignore_eos": True})
    completions = tenant.openai.completions.with_raw_response
    return completions.create(model=model, prompt=prompt, max_tokens=max_tokens, **options)


def refusal(*args, **options):
    with pytest.raises(openai.RateLimitError) as caught:
        call(*args, **options)
    assert caught.value.code == "rate_limit_exceeded"
    return caught.value.response.headers


def endless(tenant):
    """A stream that outlasts the test, since nobody reads it and it overfills the socket."""
    return call(tenant, max_tokens=None, **ENDLESS).parse()


def test_requests_a_minute(server):
    tenant = server.tenant(max_requests_per_minute=1)
    headers = call(tenant, stream=True).headers
    assert [headers[f"x-ratelimit-{name}-requests"] for name in ("limit", "remaining")] == [
        "1",
        "0",
    ]
    headers = refusal(tenant)
    assert 1 <= int(headers["retry-after"]) <= 60
    assert re.fullmatch(r"(1m)?[\d.]+m?s", headers["x-ratelimit-reset-requests"])
    assert "x-ratelimit-limit-tokens" in headers and tenant.openai.models.list().data
    call(server.tenant())


def test_tokens_a_minute_count_the_answer_too(server):
    tenant = server.tenant(max_tokens_per_minute=10)
    assert refusal(tenant, [5] * 11)["x-should-retry"] == "false"
    assert call(tenant, max_tokens=40).headers["x-ratelimit-remaining-tokens"] == "0"
    assert int(refusal(tenant)["retry-after"]) > 60
    assert (tenant.usage()["requests"], tenant.usage()["held"]) == (1, "0.00")


def test_calls_at_once(server):
    tenant = server.tenant(max_concurrency=1)
    for _ in range(3):
        call(tenant)
    with endless(tenant):
        refusal(tenant)
    body = {"model": "tiny", "prompt": [5], "max_tokens": 1}
    wait_until(lambda: tenant.http.post("/v1/completions", json=body).is_success)


def test_a_suspension_ends_a_stream_with_its_cause_and_one_charge(server):
    tenant = server.tenant()
    stream = endless(tenant)
    assert server.cli_json("tenant", "suspend", tenant.name)["status"] == "suspended"
    path = f"/admin/tenants/{tenant.name}"
    wait_until(lambda: server.admin.get(path)["balance"] != "10.00")
    with pytest.raises(openai.APIError, match="suspended"):
        list(stream)
    with pytest.raises(openai.PermissionDeniedError):
        call(tenant)
    server.cli_json("tenant", "resume", tenant.name)
    assert (tenant.usage()["requests"], tenant.usage()["held"]) == (1, "0.00")


def test_equal_bytes_look_new_to_each_tenant_and_a_deletion_clears_the_worker(
    server, tiny_llama, tmp_path
):
    adapter, seen = models.tiny_adapter(tmp_path, tiny_llama, seed=71), []

    def instances():
        return {(i["tenant"], i["target"]) for i in server.worker_status()["instances"]}

    for tenant in (server.tenant(), server.tenant()):
        others, loads = instances(), server.worker_status()["counters"].get("variant_loads", 0)
        build = tenant.deploy(adapter, "f")
        reply = call(tenant, [5] * 40, model="f").parse()
        assert server.worker_status()["counters"]["variant_loads"] > loads
        stored_bytes = server.admin.get(f"/admin/tenants/{tenant.name}")["storage_bytes"]
        seen.append((build["size_bytes"], stored_bytes, reply.usage, reply.sublet["cold"]))
    assert seen[0] == seen[1]
    call(tenant)
    own = instances() - others
    assert len(own) == 2
    stored = tenant.openai.responses.create(model="tiny", input="Hello", max_output_tokens=16)

    def is_stored():
        with contextlib.closing(sqlite3.connect(server.data / "sublet.db")) as database:
            return database.execute("SELECT 1 FROM responses WHERE id = ?", [stored.id]).fetchone()

    assert is_stored()
    server.cli_json("tenant", "delete", tenant.name)
    assert not is_stored()
    wait_until(lambda: not own & instances())


def test_keys_and_the_audit_log_from_the_command_line(server):
    tenant = server.tenant()
    made = server.cli_json("key", "create", "--scope", "infer", "--expires", "2d", tenant=tenant)
    assert made["scopes"] == ["infer"] and 86_400 < made["expires_at"] - time.time() < 3 * 86_400
    rotated = server.cli_json("key", "rotate", made["id"], "--grace", "1h", tenant=tenant)
    for key in (made, rotated):
        call(Tenant(server.url, tenant.name, key["api_key"]))
    actions = [entry["action"] for entry in server.cli_json("tenant", "audit", tenant.name)]
    assert actions == ["rotate_key", "create_key", "create_tenant"]


def test_neither_the_log_nor_the_database_holds_a_key_or_a_prompt(server):
    tenant, text = server.tenant(), "confidential-diagnosis"
    chat = {"model": "tiny", "messages": [{"role": "user", "content": text}], "max_tokens": 2}
    for change in ({}, {"stream": True}, {"n": text}, {"model": text}, {"max_tokens": 10**9}):
        tenant.http.post(f"/v1/chat/completions?key={tenant.key}", json=chat | change)
    tenant.http.post("/v1/completions", content=f'{{"prompt": "{text}')
    tenant.http.post("/v1/keys", json={text: tenant.key})
    tenant.http.get("/admin/tenants")
    tenant.http.delete(f"/v1/keys/{tenant.key}")
    endless(tenant).close()
    wait_until(lambda: tenant.usage()["requests"] == 3)
    kept = server.log.encode() + b"".join(p.read_bytes() for p in server.data.glob("sublet.db*"))
    assert not [s for s in (text, tenant.key, server.admin_key) if s.encode() in kept]
