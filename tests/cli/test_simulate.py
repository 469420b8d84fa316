import json
import subprocess

import pytest

from sublet.simulation.simulator import Device
from testbed.server import SUBLET


def simulate(*arguments):
    return subprocess.run(
        [SUBLET, "simulate", *map(str, arguments)], capture_output=True, text=True
    )


def report(*arguments):
    done = simulate("--json", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_light_load_meets_every_slo_and_a_heavy_one_does_not():
    light = report("--calls", 40, "--load", 0.05)
    assert light["simulated"] and light["calls"] == 40
    assert light["goodput_tokens"] == light["possible_tokens"]
    heavy = report("--calls", 40, "--load", 10, "--policy", "fcfs")
    assert heavy["goodput_tokens"] < heavy["possible_tokens"] == light["possible_tokens"]


def test_a_trace_on_a_profile(tmp_path):
    trace, profile = tmp_path / "trace.csv", tmp_path / "profile.json"
    trace.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n0,400,40\n1,800,80\n2,40,8\n")
    profile.write_text(json.dumps({"format": 1, "costs": Device().costs._asdict()}))
    done = simulate("--trace", trace, "--profile", profile)
    assert done.stdout.startswith("Simulated"), done.stderr
    assert done.stdout.splitlines()[-1].split()[:3] == ["all", "3", "0"]


def test_a_trace_keeps_its_rate_and_lengths_unless_a_load_is_given(tmp_path):
    def replayed(gap_s, *flags):
        rows = "".join(f"{n * gap_s},m{n % 3},200,20\n" for n in range(30))
        header = "Timestamp,Model,Request tokens,Response tokens\n"
        (tmp_path / "trace.csv").write_text(f"{header}{rows}{30 * gap_s},m,999999999,1\n")
        return report("--trace", tmp_path / "trace.csv", *flags)

    slow, fast, scaled = replayed(10), replayed(0.01), replayed(10, "--load", 2, "--calls", 30)
    assert (slow["goodput_tokens"], slow["refused"], slow["scaled"]) == (600, 1, False)
    assert fast["goodput_tokens"] < 600 and fast["load"] > 1 > slow["load"]
    assert (scaled["load"], scaled["scaled"]) == (2, True) and scaled.keys() == slow.keys()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--load", "nan"], "--load must be"),
        (["--policy", "lottery"], "fcfs"),
        (["--trace", "absent.csv"], "absent.csv"),
        (["--profile", __file__], "DATA/profiles"),
    ],
)
def test_a_refusal_names_its_cause(arguments, cause):
    done = simulate(*arguments)
    assert done.returncode and cause in done.stderr and "Traceback" not in done.stderr
