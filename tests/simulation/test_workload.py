import statistics
from collections import Counter

import pytest
from msgspec.structs import replace

from sublet.protocol.slo import Slo, Workflow
from sublet.simulation import workload
from sublet.simulation.workload import Outcome, WorkloadCall, conversations, goodput, mix

CALL = WorkloadCall(
    arrival_s=0, tenant="t", function="f", prompt_tokens=100, output_tokens=3, max_tokens=9
)


def test_a_seed_decides_everything():
    assert mix(conversations(50, 1), 5, seed=1) == mix(conversations(50, 1), 5, seed=1)
    assert conversations(50, 1) != conversations(50, 2)
    assert mix(conversations(50), 5, seed=1) != mix(conversations(50), 5, seed=2)


def test_generated_rows_have_the_means_of_the_azure_trace():
    times_s, prompts, outputs = zip(*conversations(10_000), strict=True)
    assert times_s[-1] / len(times_s) == pytest.approx(0.181, rel=0.05)
    assert statistics.mean(prompts) == pytest.approx(1155, rel=0.05)
    assert statistics.mean(outputs) == pytest.approx(211, rel=0.05)


def test_the_mix_is_even_in_kinds_and_skewed_in_functions():
    calls = mix(conversations(5000), calls_per_s=10)
    kinds = Counter(map(workload.kind, calls))
    assert len(kinds) == 3 and max(kinds.values()) - min(kinds.values()) <= 1
    busiest = Counter(call.function for call in calls).most_common(len(workload.FUNCTIONS) // 10)
    assert sum(count for _, count in busiest) / len(calls) == pytest.approx(0.75, abs=0.03)
    assert calls[-1].arrival_s == pytest.approx(500, rel=0.01)
    workflows = [call for call in calls if call.workflow]
    assert len({call.workflow.id for call in workflows}) == len(workflows)
    for call in workflows:
        assert call.workflow.deadline_ms == 5000 * (1 + len(call.then))
        assert all(stage.workflow == call.workflow and not stage.then for stage in call.then)


def test_each_row_is_one_call_with_scaled_and_bounded_lengths():
    rows = [(7.0, 400, 40), (7.0, 0, 0), (7.0, 10**6, 10**6)] * 5
    lengths = [(c.prompt_tokens, c.output_tokens) for c in workload.backlog(mix(rows, 1))]
    assert lengths == [(100, 10), (1, 1), (1536, 256)] * 5


@pytest.mark.parametrize(
    ("slo", "times_s", "expected"),
    [
        (Slo(ttft_ms=1000, tbt_ms=500), [11, 11.5, 12], 3),
        (Slo(ttft_ms=1000, tbt_ms=500), [11.1, 11.2, 12.1], 1),
        (Slo(ttft_ms=1000, tbt_ms=500), [], 0),
        (Slo(), [10.5, 10.8, 11], 2),
        (Slo(deadline_ms=2000), [11.9, 11.95, 12], 103),
        (Slo(deadline_ms=2000), [10.1, 10.2, 12.1], 0),
        (Slo(deadline_ms=2000), [10.1, 10.2], 0),
    ],
)
def test_goodput_of_one_call(slo, times_s, expected):
    assert goodput([Outcome(replace(CALL, slo=slo), 10, times_s)]) == expected


def test_a_workflow_earns_all_or_nothing():
    last = replace(CALL, workflow=Workflow("w", 5000))
    first = Outcome(replace(last, then=(last,)), 10, [11, 12, 13])
    assert goodput([Outcome(last, 13, [14, 14, 15]), first]) == 206
    assert workload.possible_goodput([first.call]) == 206
    assert goodput([first, Outcome(last, 13, [14, 14, 15.1])]) == 0
    assert goodput([first, Outcome(last, 13, [])]) == 0
    assert goodput([first]) == 0
