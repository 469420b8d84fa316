"""Each part down, and back again with no other restarted."""

import contextlib
import http.client
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from select import select

import openai
import pytest

from load import receipts
from load.rig.client import Endpoint
from load.services import HOST, Nginx
from sublet.errors import SubletError
from sublet_client import builds
from testbed import models
from testbed.server import wait_until
from tests.support.cluster import PUBLIC_URL, drained, frozen_workers, held, through, total
from tests.support.services import required
from tests.support.streams import LONG_TOKENS, Stream, answer

CHOICES = 128  # of LONG_TOKENS each, in a stream that must outlast what a test does meanwhile


@pytest.fixture(scope="module")
def proxy(shared_cluster):
    """nginx, as the manual sets it up."""
    manual = (Path(__file__).parents[2] / "docs" / "cluster.md").read_text()
    [text] = re.findall(r"```nginx\n(.*?)```", manual, re.DOTALL)
    first, second = (f"{HOST}:{gateway.port} " for gateway in shared_cluster.gateways)
    for old, new in (("127.0.0.1:8000 ", first), ("127.0.0.1:8001 ", second), (" 80;", " LISTEN;")):
        assert text.count(old) == 1
        text = text.replace(old, new)
    with required(), Nginx(text) as running:
        yield running


@pytest.fixture(scope="module")
def bereaved(shared_cluster):
    """A tenant whose gateway was killed in mid-stream, and the rows that were computed for it.

    The first test and the last share it, so that the others run while its lease lapses.
    """
    cluster, tenant = shared_cluster, shared_cluster.tenant()

    def rows():
        return total(cluster, lambda status: status["counters"].get("rows", 0))

    before = rows()
    with through(cluster.gateways[1], tenant).openai.completions.create(
        model="tiny",
        prompt="Hi",
        max_tokens=LONG_TOKENS,
        n=CHOICES,
        stream=True,
        extra_body={"ignore_eos": True},
    ) as chunks:
        next(chunks)
        with frozen_workers(cluster):
            cluster.gateways[1].kill()
    assert held(tenant) > 0
    wait_until(lambda: not total(cluster, lambda status: status["running"] + status["waiting"]))
    return tenant, rows() - before


def test_generation_stops_when_its_gateway_is_killed(cluster, bereaved):
    assert 0 < bereaved[1] < CHOICES * LONG_TOKENS / 2


def test_without_redis_calls_go_on_and_a_deploy_waits(cluster, adapter):
    tenant = cluster.tenant()
    expected, stages = answer(tenant, "tiny"), []
    cluster.redis.kill()
    with ThreadPoolExecutor(1) as background:
        arguments = (tenant, "/v1/functions", str(adapter), {"name": "f"})
        deploy = background.submit(builds.build, *arguments, lambda stage, _: stages.append(stage))
        wait_until(lambda: "queued" in stages)
        wait_until(lambda: all("until Redis is back" in each.log for each in cluster.gateways))
        for gateway in cluster.gateways:
            assert answer(through(gateway, tenant), "tiny") == expected
        cluster.workers[0].kill()
        cluster.workers[0].start()
        cluster.start()
        assert deploy.result()["status"] == "ready"
    with drained(cluster, cluster.workers[1]):
        assert answer(tenant, "f") != expected


def test_without_s3_what_is_cached_goes_on(cluster, tiny_llama, adapter, tmp_path):
    tenant = cluster.tenant()
    tenant.deploy(adapter, "cached")
    for idle in cluster.workers:  # so that each has it
        with drained(cluster, idle):
            expected = answer(tenant, "cached")
    with drained(cluster, cluster.workers[0]), drained(cluster, cluster.workers[1]):
        tenant.deploy(models.tiny_adapter(tmp_path, tiny_llama, seed=41), "uncached")
    cluster.minio.kill()
    assert answer(tenant, "cached") == expected
    with pytest.raises(openai.InternalServerError) as refusal:
        answer(tenant, "uncached")
    assert (refusal.value.status_code, refusal.value.code) == (503, "storage_unavailable")
    with pytest.raises(SubletError, match="cannot reach S3"):
        tenant.deploy(adapter, "new")
    cluster.minio.start()
    assert answer(tenant, "uncached") != expected
    tenant.deploy(adapter, "new")
    assert (tenant.usage()["requests"], held(tenant)) == (4, 0)


def test_without_postgres_nothing_is_free_and_a_running_call_is_charged_later(cluster):
    tenant, witness = cluster.tenant(), cluster.tenant()
    journal = cluster.gateways[0].folder / "data" / "journal"
    whole = answer(witness, "tiny")
    with ThreadPoolExecutor(1) as background, frozen_workers(cluster):
        running = background.submit(answer, tenant, "tiny")
        wait_until(lambda: held(tenant) > 0)
        cluster.postgres.kill()
    assert running.result() == whole
    assert len(list(journal.glob("*.json"))) == 1
    for gateway in cluster.gateways:
        with pytest.raises(openai.InternalServerError) as refusal:
            answer(through(gateway, tenant), "tiny")
        assert (refusal.value.status_code, refusal.value.code) == (503, "database_unavailable")
    cluster.postgres.start()
    for gateway in cluster.gateways:
        assert answer(through(gateway, cluster.tenant()), "tiny").output_tokens
    wait_until(lambda: not list(journal.iterdir()))
    assert tenant.usage() == witness.usage()


def test_a_stream_outlives_its_workers_machine_and_a_call_waits_for_the_first_worker(cluster):
    witness, waiter = cluster.tenant(), cluster.tenant()
    whole, short = answer(witness, "tiny", LONG_TOKENS), answer(cluster.tenant(), "tiny")

    def kill_the_workers_in_mid_stream():
        """Unless the stream has ended first, as it may if this process is held up."""
        tenant = cluster.tenant()
        stream = Stream(tenant, "tiny", LONG_TOKENS)
        with frozen_workers(cluster):
            if held(tenant) > 0:
                for worker in cluster.workers:
                    worker.kill()
                return tenant, stream
        stream.finish()
        return None

    tenant, stream = wait_until(kill_the_workers_in_mid_stream)
    with ThreadPoolExecutor(1) as background:
        waiting = background.submit(answer, through(cluster.gateways[1], waiter), "tiny")
        wait_until(lambda: held(waiter) > 0)
        assert not cluster.statuses() and not waiting.done()
        cluster.workers[1].start()
        assert (stream.finish(), waiting.result()) == (whole, short)
    assert tenant.usage() == witness.usage()


def test_behind_nginx_urls_are_public_and_streams_are_not_buffered(cluster, proxy, adapter):
    tenant = through(proxy, cluster.tenant())
    assert tenant.get("/v1/account")["base_url"] == f"{PUBLIC_URL}/t/{tenant.name}/v1"
    tenant.deploy(adapter, "f")
    body = {"model": "f", "prompt": "Hi", "max_tokens": LONG_TOKENS, "n": CHOICES}
    body |= {"ignore_eos": True, "stream": True}
    received = bytearray()

    def read(quiet_s):
        while select([connection.sock], [], [], quiet_s)[0]:
            piece = connection.sock.recv(1 << 20)
            assert piece, "The stream has ended."
            received.extend(piece)
            if not quiet_s:
                break
        return received

    with Endpoint(proxy.url, tenant.key).post(body) as connection:
        wait_until(lambda: b"data: " in read(quiet_s=0))
        with frozen_workers(cluster):
            # A buffer would keep the last events, and let through only a part of one.
            wait_until(lambda: read(quiet_s=0.5).endswith(b"}\n\n\r\n"))


def test_a_stopping_gateway_answers_whoever_has_connected(cluster):
    gateway = cluster.gateways[1]

    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex((HOST, gateway.port)) != 0

    with contextlib.closing(http.client.HTTPConnection(HOST, gateway.port)) as early:
        early.connect()
        gateway.process.terminate()
        wait_until(refuses)
        early.request("GET", "/healthz")
        assert early.getresponse().status == 200
    gateway.stop()


def test_a_rolling_restart_drops_no_request(cluster, proxy):
    tenant, sent, is_over = cluster.tenant(), [], False

    def keep_calling(tokens):
        while not is_over:
            sent.append(receipts.call(proxy.url, tenant.key, "tiny", 0, tokens))

    with ThreadPoolExecutor(4) as clients:
        try:
            for tokens in (1, 1, 50, 1000):
                clients.submit(keep_calling, tokens)
            for node in (*cluster.workers, *cluster.gateways):
                wait_until(lambda: held(through(proxy, tenant)) > 0)
                node.stop()
                cluster.start()
        finally:
            is_over = True
    assert not receipts.errors(sent), proxy.log
    assert not receipts.mischarged(cluster.admin, sent)
    assert len({receipt.text for receipt in sent}) == 3
    assert (tenant.usage()["requests"], held(tenant)) == (len(sent), 0)


def test_a_killed_gateways_holds_are_released_free_of_charge(cluster, bereaved):
    tenant, _ = bereaved
    wait_until(lambda: held(tenant) == 0, timeout_s=receipts.SETTLE_S)
    assert (tenant.usage()["requests"], tenant.usage()["balance"]) == (0, "10.00")
