"""How much a step drafts, and what the histories may hold."""

import pytest

from sublet import limits
from sublet.allocator.cache.history import END
from sublet.allocator.cache.layout import CacheLayout
from sublet.allocator.residency.memory import CACHE_SHARE, Memory
from sublet.allocator.speculation import Proposal, add_drafts
from sublet.simulation.simulator import Device, Simulation
from sublet.simulation.workload import WorkloadCall


def drafted(chance, *calls, layout=None, lend_all=False, budget_s=1):
    """The drafts' lengths in a step of these calls, once they all decode."""
    simulation = Simulation(Device())
    simulation._model.kv.layout = layout or CacheLayout()
    for fields in calls:
        usual = {"prompt_tokens": 24, "output_tokens": 200, "max_tokens": 200}
        simulation.send(WorkloadCall(arrival_s=0, tenant="a", function="f", **usual | fields))
    while not all(request.is_decoding for request in simulation.live):
        simulation.step()
    if lend_all:
        simulation.memory.reserved_bytes += simulation.memory.free_bytes
    plan = simulation.scheduler.plan(simulation.now_s)
    plan.budget_s = min(plan.budget_s, budget_s)
    proposal = Proposal([7] * 12, [chance**count for count in range(1, 13)])
    add_drafts(plan, lambda _: proposal, simulation.scheduler.kv, simulation.now_s)
    assert len(plan.work) == len(calls) and plan.counts().rows == plan.rows
    return [len(plan.drafts.get(request, ())) for request in simulation.live]


def test_a_draft_is_as_long_as_pays():
    [never], [rarely], [often], [always] = (
        drafted(chance, {}) for chance in (0.05, 0.3, 0.7, 0.99)
    )
    assert 0 == never < rarely < often < always == 12
    assert 0 < max(drafted(0.7, *[{}] * 6)) < often
    assert drafted(0.7, {}, layout=CacheLayout(state_blocks=50)) < [often]


def test_a_full_batch_drafts_nothing():
    assert drafted(0.99, *[{}] * 16) == [0] * 16


def test_a_draft_stays_within_the_answer_the_slo_and_the_free_memory():
    assert drafted(0.99, {"max_tokens": 4, "output_tokens": 4}) == [2]
    assert [0] < drafted(0.99, {}, budget_s=0.012) < [12]
    assert drafted(0.99, {}, lend_all=True) == [0]
    assert drafted(0.99, {}, layout=CacheLayout(short_tokens=30)) == [5]


def test_a_lower_tier_that_joins_a_step_drafts_nothing():
    assert drafted(0.99, {"tier": "priority"}, {"tier": "flex"}) == [12, 0]


def test_a_history_keeps_its_latest_tokens():
    memory = Memory(1 << 30)
    for token in range(40):
        memory.remember(b"a", [token] * 1000)
    text = memory.histories.of(b"a")
    assert len(text) == limits.MAX_HISTORY_TOKENS and list(text[-2:]) == [39, END]
    assert memory.free_bytes == (1 << 30) - 4 * len(text) and not memory.histories.of(b"b")


@pytest.mark.parametrize("lent_bytes", [0, 9000])
def test_histories_stay_within_the_budget_and_give_way(lent_bytes):
    memory = Memory(10_000)
    assert memory.reserve(lent_bytes, 0)
    for scope in range(50):
        memory.remember(bytes([scope]), [5] * 99)
        assert memory.free_bytes >= 0 and 0 < memory.histories.size_bytes <= CACHE_SHARE * 10_000
    assert memory.reserve(10_000 - lent_bytes, 0) and not memory.histories.size_bytes
