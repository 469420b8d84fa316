"""Files and batches on a real server, through the official client."""

import contextlib
import sqlite3
from decimal import Decimal

import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from sublet import limits
from testbed import models
from testbed.batches import (
    CHAT,
    COMPLETIONS,
    check_accounted,
    jsonl,
    line,
    rows,
    strict_client,
    submit,
    wait_for,
)
from testbed.server import wait_until

SHORT = {"model": "tiny", "prompt": "Hello", "max_tokens": 2, "ignore_eos": True}
ENDLESS = jsonl([SHORT] * 4 + [SHORT | {"max_tokens": 200}] * 3000)


@pytest.fixture
def tenant(server):
    return server.tenant()


@pytest.fixture
def client(tenant):
    return strict_client(tenant)


def under_way(client):
    return wait_for(client, submit(client, ENDLESS), lambda batch: batch.request_counts.completed)


def sql(server, statement, *values):
    connection = sqlite3.connect(server.data / "sublet.db", timeout=30, isolation_level=None)
    with contextlib.closing(connection):
        return connection.execute(statement, values).fetchall()


def is_stored(server, file_id):
    return (server.data / "blobs" / "files" / file_id).exists()


def test_files_are_kept_listed_and_deleted_for_their_tenant_alone(server, tenant, client):
    names = ["a.jsonl", "../é b.jsonl", "9.41\u202fAM\u3000c"]
    made = [client.files.create(file=(name, name.encode()), purpose="batch") for name in names]
    assert [file.filename for file in made] == names
    assert made[0].expires_at - made[0].created_at == limits.MAX_FILE_LIFETIME_S
    assert list(client.files.list(limit=2, order="asc")) == made == list(client.files.list())[::-1]
    assert list(client.files.list(purpose="batch_output")) == []
    assert client.files.retrieve(made[1].id) == made[1]
    assert client.files.content(made[1].id).text == names[1]
    other = strict_client(server.tenant())
    assert list(other.files.list()) == []
    for reach in (other.files.retrieve, other.files.content, other.files.delete):
        with pytest.raises(openai.NotFoundError):
            reach(made[0].id)
    with pytest.raises(openai.NotFoundError):
        other.batches.create(input_file_id=made[0].id, endpoint=CHAT, completion_window="24h")
    assert client.files.delete(made[0].id).deleted and not is_stored(server, made[0].id)
    assert list(client.files.list(order="asc")) == made[1:]
    stored_bytes = server.admin.get(f"/admin/tenants/{tenant.name}")["storage_bytes"]
    assert stored_bytes == made[1].bytes + made[2].bytes


def test_a_file_expires_when_it_was_asked_to(server, client):
    expiry = {"anchor": "created_at", "seconds": 3600}
    file = client.files.create(file=b"{}", purpose="batch", expires_after=expiry)
    assert file.expires_at - file.created_at == 3600
    sql(server, "UPDATE files SET expires_at = created_at WHERE id = ?", file.id)
    with pytest.raises(openai.NotFoundError):
        client.files.content(file.id)
    wait_until(lambda: not is_stored(server, file.id))


def test_bad_requests_are_refused_by_name_and_leave_nothing(server):
    tenant = server.tenant(max_storage_bytes=100)
    client = strict_client(tenant)
    with pytest.raises(openai.BadRequestError, match="purpose 'batch'"):
        client.files.create(file=b"{}", purpose="fine-tune")
    with pytest.raises(openai.APIStatusError, match="storage quota"):
        client.files.create(file=b" " * 101, purpose="batch")
    for request in ({"json": {}}, {"files": {"purpose": (None, "batch")}}):
        assert tenant.http.post("/v1/files", **request).status_code == 400
    assert list(client.files.list()) == [] == list((server.data / "uploads").glob("file_*"))
    file = client.files.create(file=b"{}", purpose="batch")
    good = {"input_file_id": file.id, "endpoint": CHAT, "completion_window": "24h"}
    bad = {"endpoint": "/v1/videos", "completion_window": "1h", "metadata": {"k": "v" * 513}}
    for name, value in bad.items():
        with pytest.raises(openai.BadRequestError, match=name):
            client.batches.create(**good | {name: value})
    assert list(client.batches.list()) == []


def test_a_batch_gives_what_calls_give_at_the_flex_price(
    server, tenant, client, tiny_llama, tmp_path
):
    caller, adapter = server.tenant(), models.tiny_adapter(tmp_path, tiny_llama)
    for each in (tenant, caller):
        each.deploy(adapter, "tuned")
    bodies = [
        {"model": model, "messages": [{"role": "user", "content": f"{n} é"}], "seed": n}
        | {"max_tokens": 6}
        for n, model in enumerate(["tiny", "tuned"] * 3)
    ]
    refused = [bodies[0] | change for change in ({"model": "gone"}, {"stream": True}, {"n": 0})]
    content = b"\xef\xbb\xbf" + jsonl(bodies + refused, CHAT).replace(b"\n", b"\r\n\r\n").rstrip()
    made = submit(client, content, CHAT, metadata={"run": "nightly"})
    assert (made.status, made.expires_at - made.created_at) == ("validating", 86_400)
    batch = wait_for(client, made)
    assert (batch.status, batch.metadata, batch.model) == ("completed", {"run": "nightly"}, None)
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    answers, errors = check_accounted(tenant, client, batch)
    for body, row in zip(bodies, answers, strict=True):
        reply = ChatCompletion.model_validate(row["response"]["body"], strict=True)
        called = caller.openai.chat.completions.create(**body)
        assert reply.service_tier == "flex"
        assert row["id"] == f"batch_{row['response']['request_id']}"
        assert reply.choices[0].message.content == called.choices[0].message.content
    assert 2 * Decimal(tenant.usage()["cost"]) == Decimal(caller.usage()["cost"])
    failures = [(row["line"], row["response"]) for row in errors]
    assert [(n, r["status_code"], r["body"]["error"]["param"]) for n, r in failures] == [
        (13, 404, "model"),
        (15, 400, "stream"),
        (17, 400, "n"),
    ]
    assert list(client.batches.list()) == [batch]
    outputs = {file.id for file in client.files.list(purpose="batch_output")}
    assert outputs == {batch.output_file_id, batch.error_file_id}
    with pytest.raises(openai.ConflictError, match="completed"):
        client.batches.cancel(batch.id)
    with pytest.raises(openai.NotFoundError):
        caller.openai.batches.retrieve(batch.id)


def test_responses_can_be_batched(client):
    body = {"model": "tiny", "input": "Hello", "max_output_tokens": 16}
    batch = wait_for(client, submit(client, jsonl([body], "/v1/responses"), "/v1/responses"))
    [row] = rows(client, batch.output_file_id)
    reply = Response.model_validate(row["response"]["body"])
    assert (batch.model, batch.usage.total_tokens) == ("tiny", reply.usage.total_tokens)


def test_a_strict_slo_that_cannot_be_met_does_not_hold_a_batch_up(client):
    late = SHORT | {"max_tokens": 200, "slo": {"strict": True, "deadline_ms": 1}}
    lines = [late | {"prompt": [token] * 50} for token in range(5, 13)]
    batch = wait_for(client, submit(client, jsonl(lines)), timeout_s=60)
    assert (batch.status, batch.request_counts.completed) == ("completed", 8)


def test_a_bad_line_fails_the_batch_before_anything_is_spent(tenant, client):
    content = b"\n".join([line(0, SHORT), b"{", b"", line(0, SHORT)])
    batch = wait_for(client, submit(client, content, COMPLETIONS))
    assert (batch.status, batch.output_file_id, tenant.usage()["requests"]) == ("failed", None, 0)
    found = [(error.line, error.code) for error in batch.errors.data]
    assert found == [(2, "invalid_json_line"), (4, "duplicate_custom_id")]


def test_cancelling_keeps_what_was_answered_even_if_the_input_was_deleted(server, tenant, client):
    running = under_way(client)
    client.files.delete(running.input_file_id)
    cancelling = client.batches.cancel(running.id)
    assert cancelling.status == "cancelling"
    batch = wait_for(client, running)
    assert (batch.status, batch.usage) == ("cancelled", cancelling.usage)
    answers, errors = check_accounted(tenant, client, batch)
    assert answers and {row["error"]["code"] for row in errors} == {"batch_cancelled"}
    assert client.batches.cancel(batch.id) == batch
    wait_until(lambda: not sql(server, "SELECT 1 FROM parts WHERE owner_id = ?", batch.id))
    files = (batch.output_file_id, batch.error_file_id)
    parts = sql(server, "SELECT id FROM parts WHERE owner_id IN (?, ?)", *files)
    assert len(parts) == 2 and all(is_stored(server, id) for (id,) in parts)
    for id in files:
        client.files.delete(id)
    assert not any(is_stored(server, id) for (id,) in parts)


def test_a_batch_expires_with_what_it_has(server, tenant, client):
    running = under_way(client)
    sql(server, "UPDATE batches SET expires_at = created_at WHERE id = ?", running.id)
    batch = wait_for(client, running)
    answers, errors = check_accounted(tenant, client, batch)
    assert batch.status == "expired" and batch.expired_at and answers
    assert {row["error"]["code"] for row in errors} == {"batch_expired"}


def test_credit_is_spent_on_whole_lines_and_the_rest_say_that_it_ran_out(server):
    tenant = server.tenant(credit="0.000005")
    client = strict_client(tenant)
    batch = wait_for(client, submit(client, jsonl([SHORT] * 100)))
    answers, errors = check_accounted(tenant, client, batch)
    assert {row["response"]["body"]["error"]["code"] for row in errors} == {"insufficient_quota"}
    usage = tenant.usage()
    assert 0 <= Decimal(usage["balance"]) < 2 * Decimal(usage["cost"]) / len(answers)


def test_results_that_fill_the_quota_end_the_batch(server):
    tenant = server.tenant(max_storage_bytes=len(ENDLESS) + 1000)
    client = strict_client(tenant)
    batch = wait_for(client, submit(client, ENDLESS))
    assert (batch.status, batch.errors.data[0].code) == ("failed", "storage_quota_exceeded")
    assert check_accounted(tenant, client, batch)[0]
    assert client.files.retrieve(batch.output_file_id).bytes <= 1000
    fields = {"input_file_id": batch.input_file_id, "endpoint": COMPLETIONS}
    again = wait_for(client, client.batches.create(**fields, completion_window="24h"))
    assert (again.errors.data[0].code, again.error_file_id) == ("storage_quota_exceeded", None)


def test_a_batch_leaves_its_tenant_room_in_the_queue_and_credit(server):
    tenant = server.tenant(credit="0.002")  # 64 of these lines would hold more
    client = strict_client(tenant)
    running = submit(client, jsonl([SHORT | {"n": 16, "max_tokens": 200}] * 20_000))
    assert wait_until(lambda: Decimal(tenant.usage()["held"])) <= Decimal("0.001")
    for _ in range(10):
        assert client.completions.create(model="tiny", prompt="Hi", max_tokens=2).choices
    assert client.batches.cancel(running.id).status == "cancelling"


def test_revoking_its_key_ends_a_batch(tenant, client):
    key = tenant.call("POST", "/v1/keys", json={"name": "short-lived"})
    running = under_way(client.with_options(api_key=key["api_key"]))
    tenant.call("DELETE", f"/v1/keys/{key['id']}")
    batch = wait_for(client, running)
    assert (batch.status, batch.errors.data[0].code) == ("failed", "invalid_api_key")
    assert check_accounted(tenant, client, batch)[0]


def test_a_batch_waits_while_its_tenant_is_suspended_and_goes_with_it(server, tenant, client):
    running, path = under_way(client), f"/admin/tenants/{tenant.name}"
    [(tenant_id,)] = sql(server, "SELECT tenant_id FROM batches WHERE id = ?", running.id)
    held = "SELECT held_picousd FROM accounts WHERE tenant_id = ?"
    server.admin.call("POST", f"{path}/suspend")
    wait_until(lambda: sql(server, held, tenant_id) == [(0,)])
    [(completed,)] = sql(server, "SELECT completed FROM batches WHERE id = ?", running.id)
    server.admin.call("POST", f"{path}/resume")
    resumed = wait_for(client, running, lambda batch: batch.request_counts.completed > completed)
    assert (resumed.status, resumed.request_counts.failed) == ("in_progress", 0)
    server.admin.call("DELETE", path)
    wait_until(lambda: not server.child("jobs").children())
    wait_until(lambda: not sql(server, "SELECT 1 FROM parts WHERE owner_id = ?", running.id))
    wait_until(lambda: not is_stored(server, running.input_file_id))
