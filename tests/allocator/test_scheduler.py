"""What the scheduler promises, on simulated time."""

from functools import partial
from itertools import pairwise
from statistics import fmean

import pytest
from msgspec.structs import replace

from sublet.allocator.admission import AdmissionController
from sublet.allocator.prediction.latency import Costs
from sublet.allocator.request import Prompt
from sublet.allocator.residency.memory import Caps
from sublet.protocol.slo import TIERS, Slo
from sublet.simulation import workload
from sublet.simulation.simulator import Device, Simulation, simulate
from sublet.simulation.workload import WorkloadCall
from testbed.simulations import KnownLengths

DEVICE = Device(yields=30)


def call(at_s=0.0, prompt=32, output=16, tenant="a", function="f", **fields):
    sizes = {"prompt_tokens": prompt, "output_tokens": output, "max_tokens": output}
    return WorkloadCall(arrival_s=at_s, tenant=tenant, function=function, **sizes, **fields)


def outcome_of(wanted, others, device=DEVICE):
    return next(o for o in simulate([*others, wanted], device) if o.call is wanted)


def with_room_for(kv_blocks, variants=2):
    room_bytes = variants * DEVICE.variant_bytes + kv_blocks * DEVICE.block_bytes
    return DEVICE._replace(memory_bytes=DEVICE.model_bytes + room_bytes)


def ttft_s(outcome):
    return outcome.token_times_s[0] - outcome.sent_s


def longest_gap_s(outcome):
    return max(b - a for a, b in pairwise(outcome.token_times_s))


def run_closed_loops(clients, seconds, weights=None, device=DEVICE, extra=()):
    """Each client sends its call again as soon as it has ended."""
    simulation = Simulation(device)
    add = simulation.scheduler.add

    def add_with_weight(request, weight, *rest):
        add(request, (weights or {}).get(request.instance.tenant, weight), *rest)

    simulation.scheduler.add = add_with_weight
    for client in clients:
        simulation.send(client, (replace(client, arrival_s=0.0),) * 1000)
    for one in extra:
        simulation.at(one.arrival_s, partial(simulation.send, one))
    while simulation.now_s < seconds:
        simulation.step()
    return simulation


@pytest.mark.parametrize("kv_blocks", [10_000, 130])
def test_a_priority_call_starts_at_once_in_a_flood_that_fills_the_memory(kv_blocks):
    flood = [call(prompt=1000, tier="flex", tenant="bulk") for _ in range(16)]
    probes = [call(0.5 + 0.77 * index, tier="priority") for index in range(10)]
    idle_s = ttft_s(outcome_of(probes[0], []))
    outcomes = simulate(flood + probes, with_room_for(kv_blocks))
    assert max(ttft_s(o) for o in outcomes if o.call.tier == "priority") < 1.5 * idle_s
    assert all(outcome.complete for outcome in outcomes)


def test_lower_tiers_keep_a_share_under_endless_priority_work():
    clients = [call(prompt=500, tier=tier, tenant=tier) for tier in ("priority", "default", "flex")]
    device_s = run_closed_loops(clients * 4, 30).scheduler.shares.device_s
    assert device_s["priority"] > 20 and device_s["default"] > 3 and device_s["flex"] > 0.8


def test_one_priority_stream_leaves_most_of_the_device_to_others():
    clients = [call(output=2000, tier="priority"), *[call(prompt=500, tenant="b")] * 4]
    assert run_closed_loops(clients, 10).scheduler.shares.device_s["b"] > 6


def test_a_slow_model_takes_long_steps_only_while_nobody_would_feel_them():
    slow = DEVICE._replace(costs=DEVICE.costs._replace(passes=0.07, rows=4e-3))
    prompt, stream = call(1, prompt=4000), call(output=300)
    alone_s = ttft_s(outcome_of(prompt, [], slow))
    assert alone_s < 0.8 * ttft_s(outcome_of(replace(prompt, tier="flex"), [], slow))
    assert longest_gap_s(outcome_of(stream, [prompt], slow)) < 0.3


def test_a_fast_device_reads_prompts_in_large_passes():
    costs = Costs(7e-3, 0.0, 5e-5, 2e-6, 1e-9, 4e-8, 0.0, 0.0)
    simulation = Simulation(DEVICE._replace(costs=costs))
    outcomes = simulation.replay([call(prompt=4000, output=1)] * 10)
    assert simulation.scheduler.counters["steps"] < 25
    assert [outcome.complete for outcome in outcomes] == [True] * 10


def test_a_long_prompt_does_not_stall_a_stream():
    stream = call(output=300, slo=Slo(tbt_ms=50))
    outcome = outcome_of(stream, [call(0.3, prompt=6000)])
    assert longest_gap_s(outcome) < 0.11
    assert workload.goodput([outcome]) == 300


def test_another_tenants_bulk_job_slows_a_chat_far_less_than_its_slo_allows():
    bulk = [call(prompt=1000, tenant="bulk") for _ in range(16)]
    assert longest_gap_s(outcome_of(call(2.0, output=100), bulk)) < 0.09


@pytest.mark.parametrize(
    ("light", "heavy", "weight"),
    [
        ([call(prompt=128, output=64)] * 16, [call(prompt=128, output=64, tenant="b")] * 16, 3),
        ([call(prompt=8, output=200)] * 16, [call(prompt=8, output=200, tenant="b")] * 16, 3),
        ([call()] * 8, [call(prompt=3000, tenant="b", function=f"f{n}") for n in range(10)], 1),
        ([call()] * 16, [call(tenant="b", slo=Slo(ttft_ms=1, tbt_ms=1))] * 60, 1),
    ],
    ids=["weights", "only-decoding", "huge-requests", "tight-slo"],
)
def test_backlogged_tenants_share_by_weight(light, heavy, weight):
    device_s = run_closed_loops(light + heavy, 30, {"b": weight}).scheduler.shares.device_s
    assert device_s["b"] / device_s["a"] == pytest.approx(weight, rel=0.1)


def test_a_tenant_that_is_never_on_time_lends_none_of_its_share():
    hopeless = [call(prompt=256, output=32, slo=Slo(ttft_ms=100, tbt_ms=10))] * 72
    timely = [call(prompt=64, output=16, tenant="b")] * 72
    slow = Device(Costs(0.01, 0, 1.4e-3, 0, 6e-7, 2e-7, 0, 0), yields=1)
    device_s = run_closed_loops(hopeless + timely, 40, {"b": 3}, slow).scheduler.shares.device_s
    assert device_s["b"] / device_s["a"] == pytest.approx(3, rel=0.1)


def test_a_late_request_ages_and_is_served_under_endless_better_work():
    late = call(1.0, prompt=1500, slo=Slo(deadline_ms=1))
    simulation = run_closed_loops([call(slo=Slo(deadline_ms=5000))] * 40, 20, extra=[late])
    assert any(outcome.call is late and outcome.complete for outcome in simulation.outcomes)


def test_a_waiting_variant_starts_despite_endless_calls_to_the_loaded_one():
    waiting = call(1.0, function="other")
    simulation = run_closed_loops([call()] * 3, 10, None, with_room_for(20, 1), [waiting])
    assert ttft_s(next(o for o in simulation.outcomes if o.call is waiting)) < 7


def test_a_late_calls_adapter_is_loaded_while_others_stream():
    late = call(1.0, function="other", slo=Slo(deadline_ms=1))
    assert ttft_s(outcome_of(late, [call(output=600)])) < 0.5


def test_overload_stays_useful_when_several_tenants_have_late_calls():
    calls = [call(index / 15, 200, 30, tenant=f"t{index % 4}") for index in range(150)]
    outcomes = simulate(calls, DEVICE._replace(yields=1))
    capacity = workload.calls_per_s(outcomes)
    assert sum(map(workload.is_inside_slo, outcomes)) > 0.7 * capacity * calls[-1].arrival_s


def test_a_batch_takes_few_large_deltas_groups_their_requests_and_starves_none():
    device = DEVICE._replace(
        variant_bytes=300_000_000, costs=DEVICE.costs._replace(variant_multiplies=0)
    )
    simulation = KnownLengths(device)
    for index in range(24):
        simulation.send(call(prompt=1, output=40, function=f"f{index % 8}"))
    sizes, finished = [], simulation.scheduler.finished

    def note(batch, seconds):
        sizes.append((len({request.instance for request in batch.work}), len(batch.work)))
        finished(batch, seconds)

    simulation.scheduler.finished = note
    while simulation.step():
        pass
    assert max(sizes) == (4, 12)
    assert max(map(longest_gap_s, simulation.outcomes)) < 0.6


def test_a_strict_request_is_refused_only_when_it_cannot_be_on_time():
    possible, impossible = (call(prompt=500, slo=Slo(ttft_ms=ms, strict=True)) for ms in (900, 90))
    assert outcome_of(possible, []).complete
    assert not outcome_of(impossible, []).token_times_s


@pytest.mark.parametrize(("calls_per_s", "most_between"), [(3, 0.05), (15, 0.6)])
def test_a_gpu_chooses_who_is_admitted_during_its_passes(calls_per_s, most_between):
    calls = [call(index / calls_per_s, 200, 30) for index in range(90)]
    simulation = Simulation(DEVICE._replace(yields=1, name="cuda"))
    admission, review, between = simulation.scheduler.admission, AdmissionController.review, []

    def note(now_s):
        if any(request.computed for request in simulation.live):
            between.append(not any(request.is_in_pass for request in simulation.live))
        review(admission, now_s)

    admission.review = note
    on_gpu, on_cpu = simulation.replay(calls), simulate(calls, DEVICE._replace(yields=1))
    assert sum(between) < most_between * len(between)
    assert all(outcome.complete for outcome in on_gpu)
    inside = [sum(map(workload.is_inside_slo, outcomes)) for outcomes in (on_gpu, on_cpu)]
    assert inside[0] > 0.9 * inside[1] > 20


@pytest.mark.parametrize("kv_blocks", [10_000, 60])
def test_a_gpu_fills_its_next_batch_during_a_pass_and_serves_as_well(kv_blocks):
    calls = [
        call(index / 3, 40, 50 + 7 * (index % 9), f"t{index % 3}", tier=TIERS[index % 5 // 2])
        for index in range(60)
    ]
    device = with_room_for(kv_blocks, 3)._replace(yields=2)
    simulation = Simulation(device._replace(name="cuda"))
    on_gpu, on_cpu = simulation.replay(calls), simulate(calls, device)
    counters = simulation.scheduler.counters
    assert counters["steps_planned_ahead"] > 0.7 * counters["steps"]
    assert all(outcome.complete for outcome in on_gpu)
    for measure in (ttft_s, longest_gap_s):
        assert fmean(map(measure, on_gpu)) < 1.1 * fmean(map(measure, on_cpu))


def test_late_work_leaves_the_next_call_time_for_its_first_token():
    slow = DEVICE._replace(yields=1, costs=Costs._make(2 * cost for cost in DEVICE.costs))
    late = [call(prompt=1000, slo=Slo(deadline_ms=1)) for _ in range(12)]
    timely = [call(0.77 * index, prompt=290) for index in range(12)]
    assert sum(map(workload.is_inside_slo, simulate(late + timely, slow))) >= 11  # a late one ages


@pytest.mark.parametrize(("slowdown", "seed"), [(1, 1), (3.4, 2)])
def test_overload_earns_more_than_every_baseline(slowdown, seed):
    device = Device(yields=1, costs=Costs._make(slowdown * cost for cost in DEVICE.costs))
    calls = workload.mix(workload.conversations(120, seed), 6.5 / slowdown, seed)
    ours, *theirs = (
        simulate(calls, device, policy) for policy in ("goodput", "fcfs", "edf", "shortest")
    )
    assert workload.goodput(ours) > 1.1 * max(map(workload.goodput, theirs))
    assert all(outcome.complete for outcome in ours)
    streams = [outcome for outcome in ours if workload.kind(outcome.call) == "streaming"]
    assert workload.goodput(streams) > 0.3 * workload.possible_goodput(o.call for o in streams)


@pytest.mark.parametrize("kv_blocks", [10_000, 200])
def test_streams_at_three_times_capacity_fill_it_on_time_and_none_stands_still(kv_blocks):
    device = with_room_for(kv_blocks)._replace(yields=1)
    capacity = workload.calls_per_s(simulate([call(prompt=200, output=50)] * 60, device, "fcfs"))
    calls = [call(index / capacity / 3, 200, 50) for index in range(180)]
    outcomes = simulate(calls, device)
    assert sum(map(workload.is_inside_slo, outcomes)) > 0.8 * 60
    assert all(outcome.complete for outcome in outcomes)
    assert max(map(longest_gap_s, outcomes)) < 1.5
    assert workload.calls_per_s(outcomes) > 0.85 * capacity


@pytest.mark.parametrize("tier", ["priority", "default"])
def test_flex_work_that_waits_for_memory_holds_up_no_higher_tier(tier):
    others = [call(prompt=1500, output=1500), call(1.5, prompt=2500, tier="flex")]
    assert ttft_s(outcome_of(call(5.0, tier=tier), others, with_room_for(200, 1))) < 0.1


def test_a_prompt_that_has_begun_is_not_lost_behind_a_long_queue():
    queue = [call(prompt=1500, tier="flex") for _ in range(80)]
    late = call(3.0, prompt=1500, tier="flex", tenant="b")
    assert all(outcome.complete for outcome in simulate([*queue, late], with_room_for(150)))


def test_a_tenants_cap_does_not_starve_its_other_function():
    simulation = run_closed_loops([call()] * 3, 1)
    waiting = call(function="other")
    simulation.send(waiting)
    for instance in simulation.instances.known.values():
        instance.caps = Caps(resident_bytes=DEVICE.variant_bytes)
    while simulation.now_s < 9:
        simulation.step()
    assert any(outcome.call is waiting and outcome.complete for outcome in simulation.outcomes)


class OneChat(Simulation):
    def request_for(self, call):
        request = super().request_for(call)
        request.prompt = Prompt(list(range(call.prompt_tokens)))
        return request


def test_a_strict_request_counts_what_is_cached():
    simulation = OneChat(DEVICE)
    turn = replace(call(prompt=2010, slo=Slo(ttft_ms=500, strict=True)), arrival_s=5.0)
    simulation.replay([call(prompt=2000), turn])
    assert simulation.outcomes[-1].complete


def test_a_chats_next_turn_is_admitted_for_what_is_not_cached():
    simulation = OneChat(DEVICE)
    simulation.replay([call(prompt=4000)])
    turn = simulation.request_for(call(prompt=4010, slo=Slo(deadline_ms=1000)))
    assert simulation.scheduler.admission.decide(turn, simulation.now_s).verdict == "accept"


def test_a_job_gets_no_memory_that_a_running_stream_will_need():
    simulation = run_closed_loops([call(output=2000)], 1, device=with_room_for(200, 1))
    reserve = simulation.scheduler.kv.reserve
    assert not reserve(100 * DEVICE.block_bytes, simulation.now_s)
    assert reserve(50 * DEVICE.block_bytes, simulation.now_s)


def test_late_answers_on_a_slow_model_are_batched_and_keep_moving():
    slow = DEVICE._replace(yields=1, costs=DEVICE.costs._replace(passes=0.085, rows=0.03))
    outcomes = simulate([call(prompt=128, output=64)] * 16, slow)
    rows_s = 16 * (128 + 64) * slow.costs.rows
    assert max(outcome.token_times_s[-1] for outcome in outcomes) < 1.25 * rows_s
    assert max(map(longest_gap_s, outcomes)) < 1
