import json
import subprocess

import pytest
from msgspec.structs import replace

from sublet.allocator.prediction.latency import Costs
from sublet.cli.simulate import read_device
from sublet.simulation.planner import Planner, WorkerType
from sublet.simulation.simulator import Device, simulate
from sublet.simulation.workload import WorkloadCall
from testbed.server import SUBLET

SLOW = Costs(0.05, 0, 4e-3, 0, 0, 0, 0, 0)  # too slow for a long prompt's first token
FAST = Costs(0.05, 0, 1e-3, 0, 0, 0, 0, 0)
SIZES = {"memory_bytes": 1 << 34, "model_bytes": 1 << 28, "block_bytes": 1 << 18}


def call(at_s, prompt):
    sizes = {"prompt_tokens": prompt, "output_tokens": 2, "max_tokens": 2}
    return WorkloadCall(arrival_s=at_s, tenant="", function="", **sizes)


@pytest.fixture
def plan(tmp_path):
    rows = "".join(f"{n / 8},250,3\n" for n in range(40))
    (tmp_path / "trace.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + rows)
    for name, costs in (("slow", SLOW), ("fast", FAST)):
        profile = {"format": 1, "costs": costs._asdict()}
        (tmp_path / name).write_text(json.dumps(profile | SIZES))
    (tmp_path / "costs").write_text(json.dumps(profile))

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
    ("flags", "cause"),
    [
        (["--profile", "fast"], "its price"),
        (["--profile", "costs=1"], "sizes"),
        (["--attainment", "95"], "0.95"),
    ],
)
def test_a_refusal_names_its_cause(plan, flags, cause):
    done = plan(*flags)
    assert done.returncode and cause in done.stderr and "Traceback" not in done.stderr


def test_cheap_workers_take_the_short_prompts_where_that_saves_a_dear_one():
    calls = [call(n / 12, 400 if n % 8 == 0 else 60) for n in range(120)]
    types = [
        WorkerType("cpu", Device(costs=SLOW), 0.05),
        WorkerType("gpu", Device(costs=FAST, name="cuda"), 1),
    ]
    planner = Planner(calls, types, 0.9)
    cpus, gpus = planner.cheapest()
    assert cpus and gpus == 1 and planner.tried[0, 2] >= 0.9 > planner.attainment((0, 1))


def test_a_burst_gets_the_workers_that_it_needs_however_low_the_mean_load():
    calls = [call(10.0 * n, 300) for n in range(5)] + [call(50.0, 300)] * 20
    planner = Planner(calls, [WorkerType("one", Device(costs=FAST), 1)], 0.95)
    assert planner.cheapest() in [(19,), (20,)]  # each has time for one prompt


def test_a_batch_among_the_records_needs_no_worker(plan, tmp_path):
    light = [{"created_at": 5 * n, "input_tokens": 100, "output_tokens": 3} for n in range(10)]
    batch = [{"created_at": 20, "input_tokens": 400, "output_tokens": 3, "tier": "flex"}] * 30
    (tmp_path / "trace.csv").write_text("\n".join(map(json.dumps, light + batch)))
    found = json.loads(plan("--profile", "fast=1", "--json").stdout)
    assert (found["mix"], found["attainment"], found["calls"]) == ({"fast": 1}, 1, 10)


@pytest.mark.parametrize(("share", "step_s"), [({"expert_share": 0.25}, 0.151), ({}, 0.451)])
def test_a_mixtures_experts_take_their_time(tmp_path, share, step_s):
    profile = {"format": 1, "costs": FAST._replace(experts=0.4)._asdict()} | share
    (tmp_path / "mixture").write_text(json.dumps(profile))
    answer = replace(call(0, 1), output_tokens=51, max_tokens=51)
    [outcome] = simulate([answer], read_device(tmp_path / "mixture")._replace(yields=1))
    first_s, *_, last_s = outcome.token_times_s
    assert (last_s - first_s) / 50 == pytest.approx(step_s, rel=0.05)
