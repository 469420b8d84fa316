"""Cold starts, scale to zero, isolation and the memory budget, through `sublet serve`."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from testbed import models
from testbed.server import Server, is_gone, wait_until
from tests.support.streams import let_cool

PROMPT = list(range(10, 50))


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("adapters")
    return [
        models.tiny_adapter(folder / str(seed), tiny_llama, seed=seed, r=64) for seed in range(4)
    ]


@pytest.fixture(scope="module")
def own(tmp_path_factory, tiny_llama):
    """A server whose counters no other test moves."""
    with Server(tmp_path_factory.mktemp("own"), HF_TOKEN="operator-secret") as running:
        running.add_backbone("tiny", tiny_llama)
        yield running


def call(tenant, model, max_tokens=12, **options):
    return tenant.openai.completions.create(
        model=model,
        prompt=PROMPT,
        max_tokens=max_tokens,
        seed=1,
        extra_body={"ignore_eos": True},
        **options,
    )


def text(tenant, model, max_tokens=12):
    return call(tenant, model, max_tokens).choices[0].text


def mapped_artifacts(server):
    maps = server.child("worker").memory_maps()
    return [one.path for one in maps if "/artifacts/" in one.path]


def instance_process(server):
    [pid] = [one["pid"] for one in server.worker_status()["instances"] if one["pid"]]
    return psutil.Process(pid)


def test_fifty_calls_load_once_and_idleness_releases_everything(own, adapters):
    tenant = own.tenant()
    tenant.deploy(adapters[0], "f")
    tenant.openai.models.list()
    assert tenant.function("f")["state"] == "cold"
    wait_until(lambda: not mapped_artifacts(own))
    model_loads = own.worker_status()["counters"].get("model_loads", 0)  # for its profile
    with ThreadPoolExecutor(50) as pool:
        answers = list(pool.map(lambda _: call(tenant, "f"), range(50)))
    assert len({answer.choices[0].text for answer in answers}) == 1
    assert any(answer.sublet["cold"] and answer.sublet["load_ms"] > 0 for answer in answers)
    assert not call(tenant, "f").sublet["cold"]
    assert (tenant.function("f")["state"], len(mapped_artifacts(own))) == ("warm", 3)
    counters = own.worker_status()["counters"]
    assert (counters["model_loads"], counters["variant_loads"]) == (model_loads + 1, 1)

    let_cool(own, tenant, "f")
    wait_until(lambda: tenant.function("f")["state"] == "cold")
    wait_until(lambda: not mapped_artifacts(own))
    assert own.worker_status()["kv_bytes"] == 0

    # Now it has come back once, so spare memory keeps it ready.
    assert call(tenant, "f").sublet["load_ms"] > 0
    wait_until(lambda: tenant.function("f")["state"] == "cold")
    assert call(tenant, "f").sublet["load_ms"] == 0
    tenant.call("DELETE", "/v1/functions/f")
    wait_until(lambda: not mapped_artifacts(own))


def test_an_isolated_function_is_confined_and_gives_the_same_tokens(own, adapters):
    tenant = own.tenant()
    tenant.deploy(adapters[1], "shared")
    tenant.deploy(adapters[1], "alone", isolated=True)
    assert text(tenant, "alone") == text(tenant, "shared") != text(tenant, "tiny")
    process = instance_process(own)
    assert process.pid != own.child("worker").pid
    assert not [name for name in process.environ() if name.startswith(("SUBLET", "HF_"))]
    limits = Path(f"/proc/{process.pid}/limits").read_text()
    assert re.search(r"open files +0 +0", limits) and re.search(r"data size +\d+ +\d+", limits)
    assert process.uids().real != 0
    maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    assert [line.split()[1] for line in maps if "/artifacts/" in line] == ["r--s"] * 2
    let_cool(own, tenant, "alone")
    wait_until(lambda: is_gone(process))


def test_an_isolated_crash_touches_nobody_else_and_its_stream_goes_on(own, adapters):
    tenant, neighbour = own.tenant(), own.tenant()
    tenant.deploy(adapters[2], "alone", isolated=True)
    bystander, expected = text(neighbour, "tiny", 2000), text(tenant, "alone", 2000)
    process, worker = instance_process(own), own.child("worker")
    streams = call(tenant, "alone", 2000, stream=True), call(neighbour, "tiny", 2000, stream=True)
    process.parent().kill()  # the template
    process.kill()
    texts = ["".join(chunk.choices[0].text for chunk in stream) for stream in streams]
    assert texts == [expected, bystander]
    assert text(tenant, "alone", 2000) == expected
    assert own.worker_status()["counters"]["instance_crashes"] == 1
    assert own.child("worker") == worker
    assert tenant.usage()["output_tokens"] == 6000
    tenant.call("DELETE", "/v1/functions/alone")


def test_a_tenant_takes_turns_within_its_caps(own, adapters):
    tenant = own.tenant(max_isolated=1)
    for name in "ab":
        tenant.deploy(adapters[3], name, isolated=True)
    with ThreadPoolExecutor() as pool:
        assert len(set(pool.map(lambda name: text(tenant, name, 200), "abab"))) == 1
    assert sorted(tenant.function(name)["state"] for name in "ab") == ["cold", "warm"]

    small = own.tenant()
    small.deploy(adapters[3], "f")
    own.admin.call("PATCH", f"/admin/tenants/{small.name}", json={"max_resident_bytes": 1000})
    with pytest.raises(openai.PermissionDeniedError, match="cap on resident bytes"):
        call(small, "f")
    assert text(small, "tiny")


def test_room_for_one_adapter_serves_four_with_the_same_tokens(own, adapters, tmp_path, tiny_llama):
    roomy, names = own.tenant(), ["f0", "f1", "f2", "f3"]
    sizes = [
        roomy.deploy(adapter, name)["size_bytes"]
        for adapter, name in zip(adapters, names, strict=True)
    ]
    expected = [text(roomy, name, 300) for name in names]
    budget = (tiny_llama / "model.safetensors").stat().st_size + sizes[0] + 400_000
    assert sizes[0] > 400_000

    with Server(tmp_path, "--memory", str(budget)) as tight:
        tight.add_backbone("tiny", tiny_llama)
        tenant = tight.tenant()
        for adapter, name in zip(adapters, names, strict=True):
            tenant.deploy(adapter, name)
        with ThreadPoolExecutor(12) as pool:
            answers = [pool.submit(text, tenant, name, 300) for name in names * 3]
            while not all(answer.done() for answer in answers):
                status = tight.worker_status()
                assert status["resident_bytes"] + status["kv_bytes"] <= budget
        assert [answer.result() for answer in answers] == expected * 3
        assert tight.worker_status()["counters"]["variant_unloads"] >= 3
        assert tenant.usage()["output_tokens"] == 12 * 300

        with pytest.raises(openai.BadRequestError, match="raise --memory"):
            call(tenant, "f0", 2000)
