"""`sublet serve --device openvino`, and `sublet doctor`."""

from importlib.util import find_spec

import numpy as np
import pytest

from sublet.cpu_backend import _native
from sublet.cpu_backend.device import CpuDevice
from sublet.worker import check
from testbed import models
from testbed.server import Server

PROMPT = list(range(10, 50))


@pytest.mark.skipif(not find_spec("openvino"), reason="it is for Linux on x86-64")
def test_an_adapter_is_served_on_openvinos_kernels(tmp_path, tiny_llama):
    adapter = models.tiny_adapter(tmp_path / "adapter", tiny_llama)
    expected = models.reference_logprobs(tiny_llama, PROMPT, adapter)[range(39), PROMPT[1:]]
    with Server(tmp_path, "--device", "openvino") as server:
        assert server.add_backbone("tiny", tiny_llama)["precision"] == "auto"
        tenant = server.tenant()
        tenant.deploy(adapter, "shared")
        tenant.deploy(adapter, "apart", isolated=True)

        for name, tolerance in (("shared", 0.05), ("apart", 0.005)):
            reply = tenant.openai.completions.create(
                model=name, prompt=PROMPT, max_tokens=2, echo=True, logprobs=0
            )
            served = reply.choices[0].logprobs.token_logprobs[1:40]
            assert np.abs(served - expected).mean() < tolerance

        status = server.worker_status()
    assert status["device"] == "openvino"
    assert any(name.startswith("openvino ") for name in status["kernels"])
    assert "Traceback" not in server.log


def test_doctor_says_what_would_run_and_why(tmp_path):
    found = Server(tmp_path).cli_json("doctor", SUBLET_ISA="portable", SUBLET_WORKERS="auto")

    assert found["instruction_sets"] == _native.instruction_sets()
    assert found["read_bytes_per_s"] > 0
    (worker,) = found["workers"]
    assert (worker["backend"], worker["isa"], worker["problem"]) == ("cpu", "portable", None)
    assert "SUBLET_ISA" in worker["why"]


def test_doctor_proves_a_back_end_and_names_what_a_faulty_one_gets_wrong(tmp_path, monkeypatch):
    done = Server(tmp_path).cli("doctor", "--device", "cpu", "--check")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("nats from the portable path") == len(check.CASES)
    assert done.stdout.count("% of the limit") == 2

    faulty = CpuDevice(None, 1)
    monkeypatch.setattr(faulty.ops, "load_patches", lambda *_: None, raising=False)
    monkeypatch.setattr(check, "_speed", lambda *_: [])
    assert [one.passed for one in check.check(faulty, tmp_path)] == [False] * len(check.CASES)


def test_doctor_fails_on_a_worker_that_could_not_start(tmp_path):
    done = Server(tmp_path).cli("doctor", "--device", "cpu", SUBLET_ISA="sve9")

    assert done.returncode == 1
    assert "bandwidth" in done.stdout
    assert "cpu-0: This CPU cannot run 'sve9'" in done.stderr
