"""A batch outlives `kill -9` of every process that has a part in it."""

import pytest

from testbed.batches import check_accounted, jsonl, strict_client, submit, wait_for
from testbed.server import Server

LINES = 640
BODY = {"model": "tiny", "prompt": "Hello", "max_tokens": 80, "ignore_eos": True}


@pytest.fixture(params=["one machine", "celery"])
def own(request, tmp_path, tiny_llama):
    environment = {}
    if request.param == "celery":
        environment["SUBLET_DATABASE_URL"] = request.getfixturevalue("postgres_url")
        environment["SUBLET_REDIS_URL"] = request.getfixturevalue("redis").url
    with Server(tmp_path, **environment) as server:
        server.add_backbone("tiny", tiny_llama)
        yield server


def test_each_line_is_answered_and_billed_once(own):
    def kill_the_batchs_process():
        forks = [p for p in own.child("jobs").children(recursive=True) if "jobs" in p.cmdline()]
        max(forks, key=lambda process: process.num_threads()).kill()

    def restart_all():
        own.kill()
        own.start()

    tenant = own.tenant()
    client = strict_client(tenant)
    batch = submit(client, jsonl(BODY | {"seed": seed} for seed in range(LINES)))
    for kill in (kill_the_batchs_process, lambda: own.child("worker").kill(), restart_all):
        before = client.batches.retrieve(batch.id).request_counts.completed
        batch = wait_for(
            client, batch, lambda b, before=before: b.request_counts.completed > before
        )
        assert batch.status == "in_progress"
        kill()
    answers, errors = check_accounted(tenant, client, wait_for(client, batch))
    assert (len(answers), errors) == (LINES, [])
    assert own.cli("ledger", "verify").returncode == 0
    for seed in (0, LINES // 2, LINES - 1):
        called = tenant.call("POST", "/v1/completions", json=BODY | {"seed": seed})
        assert answers[seed]["response"]["body"]["choices"] == called["choices"]
