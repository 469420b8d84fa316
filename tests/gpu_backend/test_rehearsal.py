"""The benchmarks of `make gpu-check` on CPU tensors, without the packages that its folder lacks."""

import json
import os
import subprocess
import sys

import pytest

from load.gpu.bundle import LEFT_OUT
from load.page.results import ROOT


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("part", "measure"), [("engine", "2-bit deltas"), ("serving", "LoRAs")])
def test_a_part_runs_to_its_end(part, measure, tmp_path):
    pytest.importorskip("triton")
    for name in LEFT_OUT - {"numpy"} | {"transformers", "peft"}:
        (tmp_path / f"{name.replace('-', '_')}.py").write_text(f"raise ImportError('{name}')")
    flags = ["--interpreter", "--repeats", "1", "--work", tmp_path, "--json", tmp_path / "rows"]
    command = [sys.executable, "-m", f"load.gpu.{part}", *flags]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    outcome = json.loads((tmp_path / "rows").read_text())
    assert not outcome.get("failure")
    assert any(measure in row["measure"] and row["ours"] > 0 for row in outcome["rows"])
