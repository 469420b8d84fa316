import json
import subprocess

import pytest

from sublet.allocator.prediction.latency import Costs
from sublet.simulation.planner import Planner, WorkerType
from sublet.simulation.simulator import Device
from sublet.simulation.workload import WorkloadCall
from testbed.server import SUBLET

SLOW = Costs(0.05, 0, 4e-3, 0, 0, 0, 0, 0)  # too slow for a long prompt's first token
FAST = Costs(0.05, 0, 1e-3, 0, 0, 0, 0, 0)


@pytest.fixture
def plan(tmp_path):
    rows = "".join(f"{n / 8},250,3\n" for n in range(40))
    (tmp_path / "trace.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + rows)
    for name, costs in (("slow", SLOW), ("fast", FAST)):
        (tmp_path / name).write_text(json.dumps({"format": 1, "costs": costs._asdict()}))

    def run(*flags):
        command = [SUBLET, "plan", "--trace", "trace.csv", *flags]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    return run


def test_it_buys_the_fewest_workers_that_are_fast_enough(plan):
    found = json.loads(plan("--profile", "slow=0.1", "--profile", "fast=1", "--json").stdout)
    [(name, count)] = found["mix"].items()
    assert name == "fast" and 3 <= count <= 4  # the prompts alone take two whole workers
    assert found["attainment"] >= 0.9 and 1 <= found["headroom"] < 2
    assert found["usd_per_million_tokens"] == pytest.approx(count / 3600 / 8 / 253e-6, rel=0.05)
    assert all(one["attainment"] < 0.9 for one in found["tried"] if one["usd_per_hour"] < count)


def test_it_draws_what_it_tried_and_fails_if_nothing_will_do(plan):
    done = plan("--profile", "slow=0.1")
    assert done.returncode and "No mix" in done.stderr and "....   0.0%" in done.stdout


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--profile", "fast"], "its price"), (["--attainment", "95"], "0.95")]
)
def test_a_refusal_names_its_cause(plan, flags, cause):
    done = plan(*flags)
    assert done.returncode and cause in done.stderr and "Traceback" not in done.stderr


def test_cheap_workers_take_the_short_prompts_where_that_saves_a_dear_one():
    def call(at_s, prompt):
        sizes = {"prompt_tokens": prompt, "output_tokens": 2, "max_tokens": 2}
        return WorkloadCall(arrival_s=at_s, tenant="", function="", **sizes)

    calls = [call(n / 12, 400 if n % 8 == 0 else 60) for n in range(120)]
    types = [
        WorkerType("cpu", Device(costs=SLOW), 0.05),
        WorkerType("gpu", Device(costs=FAST, name="cuda"), 1),
    ]
    planner = Planner(calls, types, 0.9)
    cpus, gpus = planner.cheapest()
    assert cpus and gpus == 1 and planner.tried[0, 2] >= 0.9 > planner.attainment((0, 1))
