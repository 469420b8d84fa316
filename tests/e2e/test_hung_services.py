"""An outside service that hangs stops only what needs it, and what is charged is delivered."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from load.rig.client import Endpoint
from testbed import models
from testbed.server import Server, wait_until
from tests.support.streams import answer

UPLOADS = 40  # more than asyncio's default pool ever has threads


@pytest.fixture(scope="module")
def own(tmp_path_factory, tiny_llama, shared_minio, shared_redis):
    """Its collector of traces hangs from the start."""
    with socket.create_server(("127.0.0.1", 0)) as collector:
        services = shared_minio.environment | {
            "SUBLET_S3_URL": shared_minio.create_bucket(),
            "SUBLET_S3_ENDPOINT": shared_minio.url,
            "SUBLET_REDIS_URL": shared_redis.url,
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.getsockname()[1]}",
            "OTEL_BSP_SCHEDULE_DELAY": "10",
        }
        with Server(tmp_path_factory.mktemp("hung"), **services) as running:
            running.add_backbone("tiny", tiny_llama)
            yield running


def test_calls_and_management_go_on_without_s3_and_redis(
    own, shared_minio, shared_redis, tiny_llama, tmp_path
):
    noisy, quiet = own.tenant(), own.tenant()
    quiet.deploy(models.tiny_adapter(tmp_path / "cached", tiny_llama, seed=1), "cached")
    before = set((own.data / "cache").iterdir())
    noisy.deploy(adapter := models.tiny_adapter(tmp_path / "gone", tiny_llama, seed=2), "uncached")
    for path in set((own.data / "cache").iterdir()) - before:
        path.unlink()
    file = noisy.openai.files.create(file=("first.jsonl", b"{}"), purpose="batch")

    def upload():
        return noisy.openai.files.create(file=("more.jsonl", b"{}"), purpose="batch")

    with ThreadPoolExecutor(UPLOADS + 4) as clients:
        with shared_minio.hung():
            waiting = [clients.submit(upload) for _ in range(UPLOADS)]
            waiting.append(clients.submit(noisy.openai.files.content, file.id))
            waiting.append(clients.submit(noisy.deploy, adapter, "new"))
            waiting.append(clients.submit(answer, noisy, "uncached"))
            wait_until(lambda: len(list((own.data / "uploads").iterdir())) > UPLOADS)
            with shared_redis.hung():
                assert answer(quiet, "cached") != answer(noisy, "tiny")
                # These two have work for a thread after their charge.
                quiet.openai.completions.create(model="cached", prompt="Hi", echo=True, logprobs=1)
                stored = quiet.openai.responses.create(
                    model="cached", input="Hi", max_output_tokens=16
                )
                assert quiet.openai.responses.retrieve(stored.id).id == stored.id
                key = quiet.call("POST", "/v1/keys", json={})
                quiet.call("DELETE", f"/v1/keys/{key['id']}")
                assert own.tenant().usage()["requests"] == 0
                assert quiet.usage()["requests"] == 3
            assert not any(future.done() for future in waiting)
        for future in waiting:
            future.result()
    assert len(noisy.openai.files.list().data) == UPLOADS + 1


def test_a_warm_adapters_damaged_copy_is_fetched_again(own, tiny_llama, tmp_path):
    tenant, before = own.tenant(), set((own.data / "cache").iterdir())
    tenant.deploy(models.tiny_adapter(tmp_path, tiny_llama, seed=3), "f")
    [path] = set((own.data / "cache").iterdir()) - before
    right, content = answer(tenant, "f"), path.read_bytes()
    path.chmod(0o600)
    path.write_bytes(content[:3000] + b"\x3c" * 2000 + content[5000:])
    assert answer(tenant, "f") == right
    assert path.read_bytes() == content


def test_a_hung_collector_does_not_keep_a_process_from_ending():
    script = (
        "from opentelemetry import trace; from sublet.worker import tracing; "
        "tracing.FLUSH_S = 5; tracing.start('worker'); trace.get_tracer('').start_span('').end()"
    )
    with socket.create_server(("127.0.0.1", 0)) as collector:
        environment = os.environ | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
        }
        subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=25)
        collector.settimeout(0)
        collector.accept()[0].close()  # it was tried


def test_a_reply_that_dies_with_its_gateway_is_refunded(own):
    delivered, unlucky = own.tenant(), own.tenant()
    answer(delivered, "tiny")
    # Far more than the sockets hold, so it stays in the gateway while nobody reads.
    body = {"model": "tiny", "prompt": [5] * 1000, "echo": True, "logprobs": 1, "n": 128}
    with Endpoint(own.url, unlucky.key).post(body | {"max_tokens": 1}) as connection:
        assert connection.getresponse().status == 200
        assert Decimal(unlucky.usage()["balance"]) < 10
        (gateway := own.child("gateway")).kill()
        # Its sockets outlive its main thread by a moment, so wait until it has been reaped.
        wait_until(lambda: not gateway.is_running())
    assert unlucky.usage()["balance"] == "10.00"
    assert Decimal(delivered.usage()["balance"]) < 10
    assert own.admin.get("/admin/ledger")["ok"]
