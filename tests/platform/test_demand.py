import pytest

from sublet.platform.calls.demand import FULL_LOAD, Demand
from sublet.platform.calls.dispatch import Dispatcher
from sublet.protocol.events import Finish, Generated, LoadReport
from tests.support.workers import new_stream


def gateway(calls, report=None, **needs):
    dispatcher = Dispatcher(lambda *_: None, wait_s=60)
    reports = [LoadReport(**report)] if report else []
    dispatcher.receive("w", reports)
    dispatcher.start(new_stream(str(number), **needs) for number in range(calls))
    dispatcher.receive("w", reports)
    return dispatcher


def wanted(dispatcher):
    demand = Demand(dispatcher)
    demand.sample(seconds=1)
    return {pool: workers for pool, workers in demand.worker_s.items() if workers}


@pytest.mark.parametrize("split", [[12], [6, 6], [1, 4, 7, 0], [1] * 12])
def test_the_sum_is_the_same_however_calls_are_spread_over_gateways(split):
    report = {"device": "openvino", "requests": 12, "load": 3 * FULL_LOAD}
    assert sum(wanted(gateway(n, report)).get("cpu", 0) for n in split) == pytest.approx(3)


def test_one_slow_call_asks_for_one_worker():
    assert wanted(gateway(1, {"device": "cuda", "requests": 1, "load": 9})) == {"cuda": 1}


def test_held_calls_ask_for_the_pool_that_can_run_them():
    assert wanted(gateway(7)) == {"any": pytest.approx(1)}
    assert wanted(gateway(1, isolated=True)).keys() == {"cpu"}
    assert wanted(gateway(1, {"device": "cpu"}, needs_vllm=True)).keys() == {"vllm"}


def test_a_call_between_two_samples_counts_once():
    dispatcher = gateway(1, {"device": "cpu"})
    dispatcher.receive("w", [Generated("0.0", [], finish=Finish("length"))])
    assert 0 < wanted(dispatcher)["cpu"] < 0.1
    assert not wanted(dispatcher)
