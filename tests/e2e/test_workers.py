"""Two workers behind one gateway: where calls go, and what a lost worker costs them."""

import os
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from decimal import Decimal

import openai
import psutil
import pytest

from testbed import models
from testbed.server import Server, is_gone, wait_until
from tests.support.streams import LONG_TOKENS, Stream, answer, braked, with_brake

POISON = [7, 7, 7, 7, 7]
# Stands in for a fault in a kernel: the worker dies whenever a pass holds that prompt.
FAULT = f"""
import os, sys
if sys.orig_argv[-2:-1] == ["worker"]:
    from sublet.engine.runner import ModelRunner
    run = ModelRunner.run
    def crashing(self, slices):
        if any(one.tokens == {POISON} for one in slices):
            os._exit(139)
        return run(self, slices)
    ModelRunner.run = crashing
"""
# A worker that stops is held up for long enough that its gateway connects again.
SLOW_STOP = """
if sys.orig_argv[-2:-1] == ["worker"]:
    from sublet.worker.rpc.servicer import WorkerServicer
    close = WorkerServicer.close_sessions
    WorkerServicer.close_sessions = lambda self: close(self) or time.sleep(0.5)
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("workers")
    environment = with_brake(folder, FAULT + SLOW_STOP)
    flags = ["--worker", f"cpu:{min(os.sched_getaffinity(0))}", "--worker", "cpu"]
    with Server(folder, *flags, **environment, SUBLET_STALL_SECONDS="4") as running:
        running.add_backbone("tiny", tiny_llama)
        yield running
    assert "Traceback" not in running.log, running.log


@pytest.fixture
def pair(shared):
    wait_until(lambda: all(statuses(shared).values()))
    return shared


def statuses(server):
    return {one["name"]: one["status"] for one in server.admin.get("/admin/workers")["data"]}


def process_of(server, name):
    children = psutil.Process(server.pid).children()
    return next(child for child in children if child.environ().get("SUBLET_WORKER_NAME") == name)


def busy_worker(server):
    [name] = [name for name, status in statuses(server).items() if status and status["running"]]
    return name


def served_by(tenant):
    reply = tenant.openai.completions.with_raw_response.create(model="tiny", prompt="Hi")
    return tenant.get(f"/v1/usage/{reply.headers['x-request-id']}")["worker"]


def test_each_worker_has_its_cores_and_its_share_of_the_memory(pair):
    first, second = statuses(pair).values()
    assert (first["threads"], len(process_of(pair, "cpu-0").cpu_affinity())) == (1, 1)
    assert first["memory_bytes"] == second["memory_bytes"] < psutil.virtual_memory().total / 2


def test_light_traffic_keeps_to_one_worker_and_a_flood_uses_both(pair):
    tenant = pair.tenant()
    [first] = {served_by(tenant) for _ in range(4)}
    worker = process_of(pair, first)
    with ThreadPoolExecutor(24) as clients:
        worker.suspend()  # or it could answer these tiny calls as fast as they come
        try:
            calls = [clients.submit(Stream, tenant, "tiny", 200) for _ in range(24)]
            wait(calls, return_when=FIRST_COMPLETED)
        finally:
            worker.resume()
    assert len({call.result().finish() for call in calls}) == 1
    flood = tenant.get("/v1/usage/records")["data"][4:]
    assert {record["worker"] for record in flood} == set(statuses(pair))


@pytest.mark.parametrize("fault", ["one killed", "both killed", "stalled"])
def test_a_stream_outlives_its_worker_with_no_token_lost_repeated_or_billed_twice(pair, fault):
    tenant, witness = pair.tenant(), pair.tenant()
    whole = answer(witness, "tiny", LONG_TOKENS)
    processes = {name: process_of(pair, name) for name in statuses(pair)}
    stalls = pair.log.count("made no progress")
    with braked(pair):
        stream = Stream(tenant, "tiny", LONG_TOKENS)
        busy = processes[busy_worker(pair)]
        busy.suspend()
    assert Decimal(tenant.usage()["held"]) > 0, "The stream ended too soon."
    for victim in {"one killed": [busy], "both killed": processes.values(), "stalled": []}[fault]:
        victim.kill()
    assert stream.finish() == whole
    assert tenant.usage() == witness.usage()
    [call] = tenant.get("/v1/calls", failed_over=True)["data"]
    assert call["outcome"] == "completed" and call["failovers"] >= 1
    wait_until(lambda: is_gone(busy))
    assert (pair.log.count("made no progress") > stalls) == (fault == "stalled")


def test_a_worker_stops_though_its_gateway_has_connected_again(pair):
    worker, exits = process_of(pair, "cpu-0"), pair.log.count("status 0")
    worker.terminate()
    wait_until(lambda: is_gone(worker))
    wait_until(lambda: pair.log.count("status 0") == exits + 1, timeout_s=20)


def test_a_request_that_crashes_workers_is_found_out_and_the_others_go_on(
    pair, tiny_llama, tmp_path
):
    guilty, innocent = pair.tenant(), pair.tenant()
    guilty.deploy(models.tiny_adapter(tmp_path, tiny_llama), "f")
    whole = answer(innocent, "tiny", LONG_TOKENS)
    crashes = pair.log.count("status 139")
    stream = Stream(innocent, "tiny", LONG_TOKENS)
    for prompt in (POISON, "Hi"):
        with pytest.raises(openai.InternalServerError, match="crashed a worker") as refusal:
            guilty.openai.completions.create(model="f", prompt=prompt)
        assert refusal.value.code == "quarantined"
    assert stream.finish() == whole
    wait_until(lambda: pair.log.count("status 139") == crashes + 3)
    assert (guilty.usage()["requests"], guilty.usage()["held"]) == (0, "0.00")
    assert answer(guilty, "tiny", LONG_TOKENS) == whole


def test_a_drained_worker_finishes_its_calls_and_gets_no_new_one(pair):
    tenant = pair.tenant()
    with braked(pair):
        stream = Stream(tenant, "tiny", LONG_TOKENS)
        name = busy_worker(pair)
        pair.admin.call("POST", f"/admin/workers/{name}/drain")
    assert pair.cli_json("drain", name)["status"]["is_draining"]
    assert stream.finish().output_tokens == LONG_TOKENS
    assert name not in {served_by(tenant) for _ in range(3)}
    assert not pair.cli_json("drain", name, "--undo")["status"]["is_draining"]
    assert "no worker 'nobody'" in pair.cli("drain", "nobody").stderr


def test_queued_calls_move_to_a_worker_that_has_room_and_are_billed_once(tmp_path, tiny_llama):
    flags = ["--worker", "cpu", "--worker", "cpu", "--memory", "3MB"]  # each holds one answer
    with Server(tmp_path, *flags) as server, ThreadPoolExecutor(10) as clients:
        server.add_backbone("tiny", tiny_llama)
        wait_until(lambda: all(statuses(server).values()))
        tenant, (crowded, idle) = server.tenant(), statuses(server)
        server.admin.call("POST", f"/admin/workers/{idle}/drain")
        answers = [clients.submit(answer, tenant, "tiny", LONG_TOKENS) for _ in range(10)]
        wait_until(lambda: statuses(server)[crowded]["waiting"] >= 5)
        server.admin.call("DELETE", f"/admin/workers/{idle}/drain")
        assert {one.result() for one in answers} == {answer(server.tenant(), "tiny", LONG_TOKENS)}
        assert statuses(server)[crowded]["counters"]["recalled"]
        assert idle in {record["worker"] for record in tenant.get("/v1/usage/records")["data"]}
        usage = tenant.usage()
        assert (usage["requests"], usage["output_tokens"]) == (10, 10 * LONG_TOKENS)
        assert usage["held"] == "0.00"
