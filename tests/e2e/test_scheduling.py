"""Parking, preemption, swapping and profiles, through `sublet serve`. None may change an answer."""

import contextlib
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from testbed import models
from testbed.server import Server, wait_until

KV_BYTES_PER_TOKEN = 8 * 2 * 2 * 32 * 2
KV_TOKENS = 4000


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """Large enough that a pass can be caught in the middle, and that swapping beats recomputing."""
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8, "head_dim": 32}
    return models.tiny_model(tmp_path_factory.mktemp("small"), **sizes)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, backbone):
    return models.tiny_adapter(tmp_path_factory.mktemp("adapter"), backbone, r=1)


@contextlib.contextmanager
def serving(folder, backbone, kv_tokens=None, **environment):
    weight_bytes = (backbone / "model.safetensors").stat().st_size + 500_000
    flags = ["--memory", str(weight_bytes + kv_tokens * KV_BYTES_PER_TOKEN)] if kv_tokens else []
    with Server(folder, *flags, **environment) as server:
        server.add_backbone("small", backbone)
        yield server


@pytest.fixture(scope="module")
def roomy(tmp_path_factory, backbone):
    with serving(tmp_path_factory.mktemp("roomy"), backbone) as server:
        yield server


def prompt(seed, tokens):
    return random.Random(seed).choices(range(3, models.VOCAB_SIZE), k=tokens)


def call(tenant, tokens, max_tokens, tier="default", model="small", **fields):
    answer = tenant.openai.completions.create(
        model=model,
        prompt=tokens,
        max_tokens=max_tokens,
        seed=3,
        logprobs=0,
        extra_body={"ignore_eos": True, "service_tier": tier},
        **fields,
    )
    return answer.choices[0].logprobs.token_logprobs, answer.usage.to_dict()


def counter(server, name):
    return server.worker_status()["counters"].get(name, 0)


def timeline(server, **query):
    [worker] = server.admin.get("/admin/workers")["data"]
    return server.admin.call("GET", f"/admin/workers/{worker['name']}/timeline", params=query)


def work_since(server, cursor, kind):
    """The rows of every event of this kind."""
    rows, page = [], {"has_more": True, "cursor": cursor}
    while page["has_more"]:
        page = timeline(server, after=page["cursor"], limit=50)
        assert not page["missed"]
        rows += [row for event in page["data"] if event["kind"] == kind for row in event["work"]]
    return rows


def test_the_timeline_names_whose_tokens_ran_and_marks_cold_starts(roomy, adapter):
    tenant, cursor = roomy.tenant(), timeline(roomy)["cursor"]
    tenant.deploy(adapter, "f")
    for seed, model, tier in ((1, "f", "flex"), (2, "f", "flex"), (3, "small", "priority")):
        call(tenant, prompt(seed, 600), 30, tier, model)

    def totals(kind, field):
        sums = Counter()
        for row in work_since(roomy, cursor, kind):
            sums[row["tenant"], row["model"], row["version"], row["tier"]] += row[field]
        return sums

    own, bare = (tenant.name, "f", 1, "flex"), (tenant.name, "small", None, "priority")
    assert totals("pass", "input_tokens") == {own: 1200, bare: 600}
    assert totals("pass", "output_tokens") == {own: 60, bare: 30}
    assert totals("cold_start", "requests") == {own: 1, bare: 1}

    newest = timeline(roomy, after="from-before-a-restart", limit=2)
    first, second = newest["data"]
    assert newest["missed"] and not newest["has_more"]
    assert first["start"] < second["start"] < newest["now"] == pytest.approx(time.time(), abs=600)
    assert timeline(roomy, after=newest["cursor"])["data"] == []
    roomy.admin.call("DELETE", f"/admin/tenants/{tenant.name}")
    assert set(totals("pass", "requests")) == {(None, None, None, "flex"), (None, *bare[1:])}


def test_adding_a_backbone_profiles_it(roomy):
    [path] = (roomy.data / "profiles").glob("*.json")
    assert json.loads(path.read_text())["costs"]["rows"] > 0
    call(roomy.tenant(), prompt(0, 10), 5)
    assert roomy.worker_status()["latency_error"] > 0


def test_the_planner_takes_exported_profiles_and_usage_records(roomy, tmp_path):
    for seed in range(3):
        call(roomy.tenant(), prompt(seed, 10), 5)
    roomy.cli("workers", "--export", tmp_path / "profiles")
    [profile] = (tmp_path / "profiles").iterdir()
    (records := tmp_path / "records.jsonl").write_text(
        roomy.cli("billing", "records", "--all").stdout
    )
    flags = ["--trace", records, "--profile", f"{profile}=2", "--ttft-ms", 60_000, "--calls", 4]
    plan = json.loads(roomy.cli("plan", "--json", *flags).stdout)
    assert plan["mix"] == {profile.stem: 1} and plan["usd_per_hour"] == 2


@pytest.mark.parametrize("isolated", [False, True])
def test_priority_parks_a_pass_and_nothing_is_computed_twice(roomy, adapter, isolated):
    calm, bulk, urgent = (roomy.tenant() for _ in range(3))
    for tenant in (calm, bulk):
        tenant.deploy(adapter, "f", isolated=isolated)
    prompts = [prompt(seed, 1900) for seed in range(6)]
    expected = [call(calm, tokens, 3, "flex", "f") for tokens in prompts]
    expected_probe, _ = call(calm, prompt(9, 8), 1)
    parked, rows, probes = counter(roomy, "parked_passes"), counter(roomy, "rows"), 0
    cursor = timeline(roomy)["cursor"]
    with ThreadPoolExecutor(len(prompts)) as pool:
        flood = [pool.submit(call, bulk, tokens, 3, "flex", "f") for tokens in prompts]
        while not all(one.done() for one in flood):
            assert call(urgent, prompt(9, 8), 1, "priority")[0] == expected_probe
            probes += 1
    assert [one.result() for one in flood] == expected
    assert counter(roomy, "parked_passes") > parked
    assert {row["tenant"] for row in work_since(roomy, cursor, "parked")} == {bulk.name}
    assert counter(roomy, "rows") - rows == 6 * 1902 + probes * 8


@pytest.mark.parametrize("swap", ["1GiB", "1MB", "0"])
def test_preempted_requests_give_the_same_tokens_and_the_same_bill(roomy, backbone, tmp_path, swap):
    prompts = [prompt(seed, 300) for seed in range(8)]

    def answers(server):
        tenant = server.tenant()
        # With a stop string their lengths are unknown, so more are admitted than will fit.
        ask = partial(call, tenant, max_tokens=600, stop="never written")
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(ask, prompts)), tenant.usage()["cost"]

    with serving(tmp_path, backbone, KV_TOKENS, SUBLET_SWAP=swap) as tight:
        cursor = timeline(tight)["cursor"]
        assert answers(tight) == answers(roomy)
        preempted = sum(row["requests"] for row in work_since(tight, cursor, "preemption"))
        assert counter(tight, "preemptions") == preempted > 0
        if swap != "1MB":  # that one overwrites most of what it saves
            assert (counter(tight, "swapped_in_bytes") > 0) == (swap != "0")


def test_a_next_turn_restores_its_kv_and_saves_only_what_is_new(roomy, backbone, tmp_path):
    chats = [prompt(seed, 1700) for seed in range(6)]
    reference = roomy.tenant()
    with serving(tmp_path, backbone, KV_TOKENS) as tight:
        tenant, stranger = tight.tenant(), tight.tenant()
        for length in (1600, 1700):
            for chat in chats:
                assert call(tenant, chat[:length], 4) == call(reference, chat[:length], 4)
        assert tenant.usage()["cached_tokens"] == 6 * 1600
        assert counter(tight, "swapped_out_bytes") <= 6 * 1700 * KV_BYTES_PER_TOKEN
        blocks = counter(tight, "swapped_in_bytes") / KV_BYTES_PER_TOKEN / 16
        assert blocks > 3 * counter(tight, "swap_copies")
        assert call(stranger, chats[0], 1)[1]["prompt_tokens_details"]["cached_tokens"] == 0

        # A failing tier: the file loses what it held, once the last save is in it.
        wait_until(lambda: tight.worker_status()["swap_bytes"] == 7 * 1696 * KV_BYTES_PER_TOKEN)
        for path in Path(f"/proc/{tight.child('worker').pid}/fd").iterdir():
            if path.readlink().parent == tight.data:
                path.write_bytes(b"")
        assert call(tenant, chats[1], 4)[0] == call(reference, chats[1], 4)[0]
        assert counter(tight, "swap_failures") == 1
