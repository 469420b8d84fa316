"""While all is up: two gateways act as one, and a worker lets only them in.

Each file starts a cluster of its own when files run side by side, so these share one.
"""

import asyncio
import contextlib
from decimal import Decimal
from functools import partial

import anthropic
import grpc
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from msgspec.structs import replace
from playwright.sync_api import expect

from load import receipts
from load.cluster import certify
from load.cluster_faults import AT_ONCE, ONE_CALL, rush
from load.rig.client import Endpoint
from load.services import HOST
from sublet.errors import InvalidInput
from sublet.platform.batch.batch_run import LINES_PER_WORKER
from sublet.protocol import wire
from sublet.settings import Settings
from sublet.worker.rpc import security
from sublet.worker.rpc.client import WorkerClient
from testbed import batches, classifiers, models
from testbed.server import wait_until
from tests.support.cluster import drained, held, through, total
from tests.support.console import PATIENCE_MS, confirm, figure, follow, open_browser, press, sign_in


def test_what_one_gateway_deploys_and_deletes_holds_on_the_other(cluster, tiny_llama, adapter):
    tenant = cluster.tenant()
    other, prompt = through(cluster.gateways[1], tenant), [5, 80, 200, 31]
    tenant.deploy(adapter, "f")
    expected = models.reference_logprobs(tiny_llama, prompt, adapter)[-1].max()
    for idle in cluster.workers:
        with drained(cluster, idle):
            reply = other.openai.completions.create(
                model="f", prompt=prompt, max_tokens=1, temperature=0, logprobs=0
            )
        assert reply.choices[0].logprobs.token_logprobs == [pytest.approx(expected, abs=0.02)]
        assert tenant.get(f"/v1/usage/{reply._request_id}")["worker"] != idle.name
    tenant.call("DELETE", "/v1/functions/f")
    with pytest.raises(openai.NotFoundError):
        other.openai.completions.create(model="f", prompt=prompt)


def test_a_message_is_the_chat_that_the_other_gateway_gives(cluster):
    tenant = cluster.tenant()
    other = through(cluster.gateways[1], tenant)
    asked = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
    asked["extra_body"] = {"seed": 1, "ignore_eos": True}
    client = anthropic.Anthropic(base_url=other.base_url.removesuffix("/v1"), api_key=tenant.key)
    with client.messages.stream(**asked) as stream:
        message = stream.get_final_message()
    reply = tenant.openai.chat.completions.create(**asked)
    assert message.content[0].text == reply.choices[0].message.content
    first, second = (tenant.get(f"/v1/usage/{each.id}") for each in (message, reply))
    assert first["input_tokens"] == second["input_tokens"] and Decimal(first["cost"]) > 0


def test_classifiers_are_built_and_served_across_nodes(cluster, hub, tiny_llama, tmp_path):
    from transformers import AutoTokenizer

    tenant, texts = cluster.tenant(), ["one", "another"]
    peft = classifiers.tiny_decoder(tmp_path / "adapter", tiny_llama, lora={})
    hub.add("acme/encoder", encoder := classifiers.tiny_encoder(tmp_path / "encoder"))
    for source, logits in (
        (
            tmp_path / "adapter",
            classifiers.outputs(peft, AutoTokenizer.from_pretrained(tiny_llama), texts),
        ),
        ("acme/encoder", classifiers.reference(encoder, texts)),
    ):
        tenant.deploy(source, "judge", keep_alive_s=0)
        rows = tenant.call("POST", "/v1/classify", json={"model": "judge", "input": texts})["data"]
        assert [row["probs"] for row in rows] == pytest.approx(
            classifiers.softmax(logits), abs=0.005
        )


def test_credit_for_one_call_buys_one_of_fifty(cluster):
    tenant = cluster.tenant(credit=f"{ONE_CALL:f}")
    sent = rush(cluster, tenant, "tiny")
    assert receipts.errors(sent) == f"{AT_ONCE - 1} insufficient_quota"
    assert not receipts.mischarged(cluster.admin, sent)
    assert (tenant.usage()["balance"], held(tenant)) == ("0.00", 0)


def test_a_rate_limit_counts_both_gateways(cluster):
    key = cluster.tenant(max_requests_per_minute=2).key
    sent = [receipts.call(gateway.url, key, "tiny", 0, 1) for gateway in 2 * cluster.gateways]
    assert [receipt.error for receipt in sent] == [None, None, *2 * ["rate_limit_exceeded"]]


@pytest.mark.parametrize("by", ["tier", "fairness"])
def test_a_call_overtakes_a_flood_that_came_through_the_other_gateway(cluster, by):
    """By its tier within one tenant, or as another tenant's in one tier."""
    flooder, calls, prompts = cluster.tenant(), 4, 128
    late, tier = (flooder, "priority") if by == "tier" else (cluster.tenant(), "default")

    def unanswered():
        return total(cluster, lambda status: status["running"] + status["waiting"])

    # The flood is far more work than the test waits for: closing its connections cancels it.
    with drained(cluster, cluster.workers[1]), contextlib.ExitStack() as connections:
        for call in range(calls):
            different = [[3 + call, 3 + index, *[7] * 1998] for index in range(prompts)]
            body = {"model": "tiny", "prompt": different, "max_tokens": 1}
            connections.enter_context(Endpoint(cluster.url, flooder.key).post(body))
        wait_until(lambda: unanswered() > 2 * prompts)
        probe = receipts.call(cluster.gateways[1].url, late.key, "tiny", 0, 1, service_tier=tier)
        assert probe.usage and unanswered() > prompts
    wait_until(lambda: held(flooder) == 0)


def test_a_batch_runs_lines_enough_for_every_worker(cluster):
    tenant, at_once = cluster.tenant(), len(cluster.workers) * LINES_PER_WORKER
    client, each = batches.strict_client(tenant), Decimal("0.00000025")  # a token in, and one out
    lines = batches.jsonl([{"model": "tiny", "prompt": [5], "max_tokens": 1}] * (at_once + 1))
    with drained(cluster, cluster.workers[0]), drained(cluster, cluster.workers[1]):
        batch = batches.submit(client, lines)
        wait_until(lambda: held(tenant) == at_once * each)
    answers, _ = batches.check_accounted(tenant, client, batches.wait_for(client, batch))
    assert len(answers) == at_once + 1


@pytest.fixture
def refusal(cluster, caplog):
    """What a gateway with other settings logs of the first worker, or None if it is let in."""
    worker = cluster.workers[0]
    right = Settings(cluster_token=cluster.token, tls_authority=str(cluster.certificate))

    async def attempt(name=worker.name, **changes):
        client = WorkerClient(f"{HOST}:{worker.port}", replace(right, **changes), name)
        reported = asyncio.get_running_loop().create_future()
        session = asyncio.create_task(client.run_session(reported.set_result))
        await asyncio.wait([session, reported], return_when=asyncio.FIRST_COMPLETED)
        session.cancel()
        await client.close()
        return None if reported.done() else caplog.messages[-1]

    return lambda **changes: asyncio.run(attempt(**changes))


def test_a_worker_wants_the_token_tls_and_its_own_protocol(refusal, monkeypatch, tmp_path):
    assert refusal() is None
    assert "token is wrong" in refusal(cluster_token="not-the-token-of-this-cluster")
    assert "token is wrong" in refusal(cluster_token=None)
    assert "cannot be used" in refusal(tls_authority=None)
    assert "CERTIFICATE_VERIFY_FAILED" in refusal(tls_authority=str(certify(tmp_path)[0]))
    assert "Another worker has its address" in refusal(name="its-predecessor")
    monkeypatch.setattr(wire, "VERSION", wire.VERSION + 1)
    assert "Run the same release" in refusal()


@pytest.mark.parametrize("address", ["0.0.0.0:9000", "[::]:9000", "worker.invalid:9000"])
@pytest.mark.parametrize("lacking", ["cluster_token", "tls_certificate", "tls_key"])
def test_a_worker_off_loopback_needs_a_token_and_tls(address, lacking):
    whole = {"cluster_token": "x" * 16, "tls_certificate": "a.pem", "tls_key": "a.key"}
    with pytest.raises(InvalidInput, match="other machines"):
        security.listen(None, Settings(worker_address=address, **whole | {lacking: None}))


@pytest.mark.parametrize(
    ("command", "variables", "cause"),
    [
        (["worker"], {"SUBLET_CLUSTER_TOKEN": "short"}, "16 or more"),
        (["worker"], {"SUBLET_WORKER_ADDRESS": f"{HOST}:70000"}, "a host and a port"),
        (["jobs"], {"SUBLET_REDIS_URL": "localhost"}, "redis://"),
        (["gateway", "--port", "0"], {"SUBLET_TLS_AUTHORITY": __file__}, "no certificate"),
        (["gateway", "--port", "0", "--public-url", "llm.example.com"], {}, "https://host"),
    ],
)
def test_a_bad_setting_stops_the_start_with_its_cause(cluster, command, variables, cause):
    done = cluster.cli(*command, **variables)
    assert done.returncode == 1 and cause in done.stderr and "Traceback" not in done.stderr


def test_a_worker_answers_the_standard_health_check(cluster):
    worker, reply = cluster.workers[0], health_pb2.HealthCheckResponse
    trust = grpc.ssl_channel_credentials(cluster.certificate.read_bytes())
    options = [("grpc.ssl_target_name_override", "sublet-worker"), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(f"{HOST}:{worker.port}", trust, options) as channel:

        def check(service):
            query = health_pb2.HealthCheckRequest(service=service)
            return health_pb2_grpc.HealthStub(channel).Check(query, timeout=30).status

        assert check("") == check("sublet.Worker") == reply.SERVING
        with drained(cluster, worker):
            assert check("") == reply.NOT_SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            check("another")


def test_the_console_releases_from_s3_and_a_gated_hub_and_finds_the_other_gateways_calls(
    cluster, hub, adapter, tiny_llama, tmp_path
):
    bucket, second = (
        cluster.minio.create_bucket(),
        models.tiny_adapter(tmp_path, tiny_llama, seed=8),
    )
    for path in adapter.iterdir():
        cluster.minio.client().upload_file(
            str(path), bucket.removeprefix("s3://"), f"a/{path.name}"
        )
    hub.add("acme/gated", second, token="hf_granted", gated=True)
    tenant = cluster.tenant(s3_prefix=f"{bucket}/a")
    other = through(cluster.gateways[1], tenant)
    with open_browser() as browser:
        page = browser.new_page(base_url=cluster.url)
        page.set_default_timeout(PATIENCE_MS)
        sign_in(page, tenant.key, "deploy?name=f")
        page.get_by_label("Or a source").fill(f"{bucket}/a ")
        press(page, "Deploy")
        follow(page, "Open the function")
        follow(page, "Deploy a new version")
        page.get_by_label("Or a source").fill("acme/gated ")
        page.get_by_label("Hold it back").check()
        press(page, "Deploy")
        expect(page.get_by_role("alert")).to_contain_text("gated")
        page.get_by_label("Hub token").fill("hf_granted")
        press(page, "Deploy")
        follow(page, "Open the function")
        press(page, "Split traffic")
        confirm(page, "Split", {"Version 1": "50", "Version 2": "50"})

        def versions(client):
            ask = partial(client.openai.completions.create, model="f", prompt=[5], max_tokens=1)
            return [ask(user=f"u{number}").sublet["version"] for number in range(20)]

        assert (reached := versions(other)) == versions(tenant) and {*reached} == {1, 2}
        refused = other.http.post("/v1/completions", json={"model": "f@3", "prompt": "a"})
        path = f"calls/{refused.headers['x-request-id']}"
        wait_until(lambda: tenant.http.get(f"/v1/{path}").is_success)
        page.goto(f"console#/{path}")
        expect(figure(page, "Error code")).to_have_text("model_not_found")
    assert sum(row["calls"] for row in tenant.get("/v1/functions/f/stats")["data"]) == 40
