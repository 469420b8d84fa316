"""The order of offers, and what simulated devices make of them."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from sublet.allocator.admission import ACCEPT
from sublet.allocator.placement.router import Candidate, Need, Placement
from sublet.allocator.prediction.latency import Costs
from sublet.protocol.events import LoadReport
from sublet.protocol.slo import Slo
from sublet.simulation.mesh_simulator import (
    Mesh,
    ModelOnDevice,
    Node,
    OneModelEach,
    SimulatedRequest,
)
from sublet.simulation.workload import WorkloadCall

NEED = Need("m", version=1, prefix=2)
MB = 1_000_000
FAST = ModelOnDevice(Costs(0.01, 0, 1e-4, 2e-4, 0, 1e-8, 0, 0), 100 * MB, MB // 10, 0.05)
SLOW = FAST._replace(costs=FAST.costs._replace(passes=0.05, rows=1e-3))
TOO_SLOW = FAST._replace(costs=FAST.costs._replace(passes=0.3))


def placement_of(**reports):
    placement = Placement()
    for name, fields in reports.items():
        fields = {"device": "cpu", "spare": 3} | fields
        placement.update(
            name, LoadReport(requests=sum(fields.get("models", {}).values()), **fields)
        )
    return placement


def test_the_largest_batch_comes_first_then_cpus_then_gpus_and_empty_workers_last():
    placement = placement_of(
        empty={},
        gpu={"device": "cuda"},
        other={"models": {"n": 2}},
        small={"models": {"m": 1}},
        large={"models": {"m": 4}},
        crowded={"models": {"n": 9}, "spare": 0},
        draining={"models": {"m": 8}, "is_draining": True},
    )
    assert placement.candidates(NEED) == ["large", "small", "other", "empty", "crowded", "gpu"]


def test_a_model_in_use_is_loaded_again_on_an_idle_worker_but_last_on_a_busy_one():
    holder = {"device": "cuda", "models": {"m": 9}, "spare": 0}
    placement = placement_of(other={"models": {"n": 2}}, holder=holder, empty={})
    assert placement.candidates(NEED) == ["empty", "holder", "other"]


def test_between_like_batches_a_warm_version_and_then_a_cached_prefix_decide():
    placement = placement_of(**{name: {"models": {"m": 4}} for name in "vwxyz"})
    placement.placed("y", NEED)
    placement.placed("z", NEED._replace(prefix=3))
    assert placement.candidates(NEED)[:2] == ["y", "z"]
    assert placement.candidates(NEED._replace(prefix=4))[0] == "z"


def test_a_request_that_all_decline_goes_where_it_does_the_least_harm():
    search = placement_of(x={}, y={}, z={"device": "cuda"}).search(NEED)
    for name, harm_s in zip("xyz", (3, 1, 2), strict=True):
        assert search.next()[:2] == (name, False)
        search.declined(name, harm_s)
    assert search.next() == Candidate("y", is_final=True)
    assert placement_of(x={}).search(NEED).next() == Candidate("x", is_final=True)


def test_a_burst_that_all_decline_queues_nowhere_while_a_worker_has_a_place():
    loads = {str(number): 1.0 + 3 * number for number in range(10)}
    placement = placement_of(**{w: {"spare": 0, "places": 20, "load": loads[w]} for w in loads})
    offers = {search: search.next() for search in (placement.search(NEED) for _ in range(150))}
    while pending := [search for search, offer in offers.items() if not offer.is_final]:
        for search in pending:
            search.declined(offers[search].worker, harm_s=loads[offers[search].worker])
            offers[search] = search.next()
    assert max(Counter(offer.worker for offer in offers.values()).values()) == 20


def call(at_s, function, prompt=64, output=100):
    sizes = {"prompt_tokens": prompt, "output_tokens": output, "max_tokens": output}
    return WorkloadCall(arrival_s=at_s, tenant="t", function=function, **sizes)


def node(device="cpu", memory_mb=1000, **models):
    return Node(device, memory_mb * MB, dict.fromkeys("abcdef", FAST) | models)


def models_run(node):
    return sorted({answer.call.function for answer in node.answers.values()})


def inside(answers):
    return sum(answer.is_within_slo(forgives_cold=False) for answer in answers)


def test_models_take_turns_token_by_token_and_idle_workers_stay_empty():
    calls, nodes = [call(0.1 * at, name) for at, name in enumerate("abc")], [node(), node()]
    answers = Mesh(nodes).run(calls, 30)
    assert inside(answers) == 3 > inside(OneModelEach([node()]).run(calls, 30))
    assert max(a.token_times_s[0] for a in answers) < min(a.token_times_s[-1] for a in answers)
    assert sorted(map(models_run, nodes)) == [[], ["a", "b", "c"]]


def test_a_cpu_takes_what_it_can_serve_in_time_and_a_gpu_the_rest():
    cpu, gpu = node(b=TOO_SLOW, c=SLOW), node("cuda")
    calls = [call(0, "a"), call(1, "b"), call(2, "c", prompt=9000)]
    assert inside(Mesh([gpu, cpu]).run(calls, 30)) == 3
    assert (models_run(cpu), models_run(gpu)) == (["a"], ["b", "c"])


def test_a_model_that_would_make_others_late_waits_for_them_and_is_served():
    only = node(a=SLOW, b=SLOW, c=SLOW, d=SLOW, e=SLOW)
    answers = Mesh([only]).run([call(0.3 * at, n, output=30) for at, n in enumerate("abcde")], 60)
    assert inside(answers[:2]) == 2
    assert all(len(answer.token_times_s) == 30 for answer in answers)


def test_a_small_batch_is_sent_away_to_make_room_for_a_larger_one():
    tight, spare = node(memory_mb=208), node()
    mesh = Mesh([tight, spare])
    calls = [call(0, "a", output=900), call(0.1, "b", output=900), call(0.2, "a", output=900)]
    answers = mesh.run([*calls, call(5, "a", output=900)], 200)
    assert inside(answers) == 4
    assert (models_run(tight), models_run(spare)) == (["a"], ["b"])
    assert any(outcome.call.function == "b" for outcome in tight.outcomes)


def test_a_queued_call_moves_to_a_worker_that_has_found_room():
    nodes = [node(memory_mb=150), node(memory_mb=150)]
    calls = [call(0, "a", output=3000), call(0.5, "b", output=200)]
    answers = Mesh(nodes).run([*calls, *[call(1, "c", output=5)] * 4], 5.5)
    assert sorted(map(models_run, nodes)) == [["a"], ["b", "c"]]
    assert [len(answer.token_times_s) for answer in answers[2:]] == [5] * 4
    assert any(outcome.call.function == "c" for outcome in nodes[0].outcomes)


@pytest.mark.parametrize("seed", range(6))
def test_no_device_commits_more_than_its_memory_and_every_call_is_answered(seed):
    draw = random.Random(seed)

    class Checked(Node):
        def _run(self, batch):
            assert self.memory.uncommitted_bytes >= 0
            for pool in self.memory.pools.values():
                pool.check()
                assert pool.planned_blocks >= pool.expected_blocks
            super()._run(batch)

    models = {name: draw.choice([FAST, FAST, SLOW]) for name in "abcdef"}
    nodes = [Checked("cpu", draw.choice([120, 215, 330]) * MB, models) for _ in range(2)]
    times_s = sorted(draw.uniform(0, 20) for _ in range(50))
    calls = [call(at_s, draw.choice("aaabbcdef"), draw.choice([9, 900]), 40) for at_s in times_s]
    answers: list[SimulatedRequest] = Mesh(nodes).run(calls, 200)
    assert [len(answer.token_times_s) for answer in answers] == [40] * 50
    assert not any(
        pool.planned_blocks or pool.spare for n in nodes for pool in n.memory.pools.values()
    )


def request_on(node, function, prompt=64, output=100, generated=0, **fields):
    answer = SimulatedRequest(
        replace(call(node.now_s, function, prompt, output), **fields), [0] * generated
    )
    node.take(answer, request := node.request_of(answer), ACCEPT)
    return request


def verdict_of(node, function, prompt=64, output=100, may_decline=True, **fields):
    request = node.request_for(replace(call(node.now_s, function, prompt, output), **fields))
    return node.scheduler.admission.decide(request, node.now_s, may_decline, may_evict=True)


def test_a_suspect_that_lacks_memory_is_tried_before_others_go_on():
    only = node(memory_mb=104)
    others = [request_on(only, "a", output=output) for output in (50, 87)]
    only.run_until(0.3)
    suspect = request_on(only, "a", prompt=500, output=50, generated=5, tenant="other")
    only.scheduler.trials.suspects[suspect] = None
    before = [other.output_tokens for other in others]
    while suspect.output_tokens == 5:
        only.step()
    assert [other.output_tokens for other in others] == before


def test_one_tenants_tight_pace_does_not_keep_others_out():
    only = node()
    request_on(only, "a", output=4000, tenant="other", slo=Slo(ttft_ms=600_000, tbt_ms=1))
    only.run_until(1)
    assert verdict_of(only, "a").verdict == "accept"


@pytest.mark.parametrize(
    ("fields", "moves"),
    [({}, True), ({"tier": "priority"}, False), ({"slo": Slo(deadline_ms=10_100)}, False)],
)
def test_a_higher_tier_or_a_near_deadline_is_not_sent_away(fields, moves):
    tight = node(memory_mb=208)
    request_on(tight, "b", output=900, tenant="other", **fields)
    request_on(tight, "a", output=900)
    tight.run_until(10)
    assert bool(verdict_of(tight, "a", prompt=900, output=900).victims) == moves


def test_a_long_queue_gets_no_feasibility_check(monkeypatch):
    only = node()
    for _ in range(300):
        request_on(only, "a")
    monkeypatch.delattr("sublet.allocator.admission.FeasibilityCheck")
    assert verdict_of(only, "a").harm_s
    assert verdict_of(only, "b", may_decline=False).verdict == "defer"


@pytest.mark.parametrize(("memory_mb", "model", "wait_s"), [(1000, SLOW, 20), (150, FAST, 8)])
def test_endless_calls_to_one_model_do_not_starve_a_burst_to_another(memory_mb, model, wait_s):
    only = node(memory_mb=memory_mb, a=model, b=model)
    calls = [call(0.5 * at, "a") for at in range(80)] + [call(5.1, "b")] * 8
    answers = Mesh([only]).run(sorted(calls, key=lambda call: call.arrival_s), 40)
    for answer in (answer for answer in answers if answer.call.function == "b"):
        assert len(answer.token_times_s) == 100
        assert answer.token_times_s[0] < 5.1 + wait_s


def test_an_aged_call_for_another_model_drains_only_the_smallest_batch():
    only = node(memory_mb=230)
    busy, light = [call(at / 4, "a") for at in range(120)], [call(at, "b") for at in range(30)]
    late = replace(call(2, "c", output=20), slo=Slo(ttft_ms=1))
    answers = Mesh([only]).run(sorted([*busy, *light, late], key=lambda c: c.arrival_s), 90)
    assert inside(answer for answer in answers if answer.call.function == "a") == len(busy)
    assert next(answer for answer in answers if answer.call is late).token_times_s[0] < 15
