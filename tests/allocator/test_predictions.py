import random

import pytest

from sublet.allocator.prediction.latency import Latency, RequestWork, Shape
from sublet.allocator.prediction.lengths import Lengths
from sublet.allocator.prediction.workflows import Stage, Workflows
from sublet.protocol.slo import Workflow
from sublet.simulation.simulator import Device

SHAPE = Shape(269_000_000, 106_000_000, 28_000_000, 34_560, 23_040)


def random_parts(draw):
    streams = [RequestWork(draw.randrange(1000), 1) for _ in range(draw.choice([1, 4, 30]))]
    return streams + [RequestWork(draw.randrange(1000), draw.randrange(300))] * draw.randrange(2)


def mean_error(latency, truth, draw):
    steps = [truth.counts(random_parts(draw)) for _ in range(100)]
    return sum(abs(latency.predict_s(step) / truth.predict_s(step) - 1) for step in steps) / 100


def test_a_profile_fits_and_steps_then_follow_a_machine_that_slows():
    draw, truth, latency = random.Random(0), Latency(Device().costs), Latency.guess(SHAPE)
    assert mean_error(latency, truth, draw) > 0.3
    steps = [truth.counts(random_parts(draw)) for _ in range(12)]
    latency.fit([(step, truth.predict_s(step)) for step in steps])
    assert mean_error(latency, truth, draw) < 0.03

    truth.adopt(truth.costs._make(1.5 * cost for cost in truth.costs))
    for _ in range(200):
        step = truth.counts(random_parts(draw))
        latency.learn(step, truth.predict_s(step) * draw.lognormvariate(0, 0.05))
    assert mean_error(latency, truth, draw) < 0.05


@pytest.mark.parametrize("start", [0, 3000])
def test_rows_within_is_the_inverse_of_a_parts_time(start):
    latency = Latency(Device().costs)
    rows = latency.rows_within(0.1, start, 3e-5)
    assert latency.part_s(start, rows, 3e-5) <= 0.1 < latency.part_s(start, rows + 1, 3e-5)


def test_the_bound_covers_most_answers_by_prompt_size_and_rises_as_tokens_appear():
    draw, lengths, covered = random.Random(0), Lengths(), []
    for _ in range(3000):
        prompt, median = draw.choice([(20, 30), (900, 300)])
        length = round(median * draw.lognormvariate(0, 0.6))
        covered.append(length <= lengths.estimate(prompt, 0, 10_000).bound)
        lengths.learn(prompt, length)
    assert 0.93 < sum(covered) / len(covered) < 0.97
    assert lengths.estimate(20, 0, 10_000).bound < 200 < lengths.estimate(900, 0, 10_000).median
    assert lengths.estimate(20, 60, 10_000).median > 60
    assert lengths.estimate(900, 0, 50) == (50, 50, 50)


def test_a_new_function_goes_by_its_tenants_answers_until_it_has_its_own():
    old, new = Lengths(), Lengths()
    old.wider = new.wider = Lengths()
    for _ in range(200):
        old.learn(100, 300)
    assert new.estimate(100, 0, 1000).median == 300
    for _ in range(20):
        new.learn(100, 2)
    assert new.estimate(100, 0, 1000).median == 2


def test_a_workflow_expects_the_stages_of_its_tenants_similar_ones():
    workflows = Workflows()
    for name, first_prompt, later in [("short", 10, [1.0]), ("long", 1000, [4.0, 5.0])]:
        for alone_s in [1.0, *later]:
            progress = workflows.enter("a", Workflow(name, 1000), Stage("f", first_prompt), 0)
            workflows.leave(progress, alone_s, 0)

    def later_s(tenant, target, prompt):
        progress = workflows.enter(
            tenant, Workflow(f"{target}{prompt}", 1000), Stage(target, prompt), 60
        )
        return progress.later_s

    assert later_s("a", "f", 12) == pytest.approx(1, abs=0.01)
    assert later_s("a", "f", 900) == pytest.approx(9, abs=0.01)
    assert later_s("a", "other", 900) == pytest.approx(5)
    assert later_s("b", "f", 900) is None
