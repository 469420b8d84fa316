"""A compression's share of memory, and what a build asks of the worker."""

import contextlib
import errno

import msgspec
import pytest

from sublet import limits
from sublet.deltas import finetune
from sublet.functions import compression
from sublet.worker.rpc import build_client
from testbed import models


def test_a_job_that_could_never_fit_is_refused_with_the_figure(plane, acme, tiny_llama):
    plane.settings = msgspec.structs.replace(plane.settings, memory="10MB")
    error = acme.deploy(tiny_llama, "f", backbone="base")["error"]
    assert error["code"] == "not_enough_memory"
    assert f"{finetune.needed_memory_bytes(tiny_llama):,} bytes" in error["message"]
    assert acme.deploy(tiny_llama, "f", backbone="base", compression="none")["kind"] == "model"


def test_memory_is_reserved_while_the_process_runs_and_given_back_if_it_fails(
    acme, tiny_llama, monkeypatch
):
    events = []

    @contextlib.asynccontextmanager
    async def reserve(_, size_bytes):
        events.append(size_bytes)
        try:
            yield
        finally:
            events.append("freed")

    def run_process(*_):
        events.append("ran")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(build_client, "reserve", reserve)
    monkeypatch.setattr(compression, "_run_process", run_process)
    assert "disk is full" in acme.deploy(tiny_llama, "f", backbone="base")["error"]["message"]
    assert events == [finetune.needed_memory_bytes(tiny_llama), "ran", "freed"]


def test_with_no_worker_a_compression_goes_ahead(plane, acme, tiny_llama):
    built = acme.deploy(tiny_llama, "f", backbone="base", force=True)
    assert built["report"]["kl"] == pytest.approx(0, abs=1e-6)
    target = plane.resolve("f").target
    assert plane.collect() == {target.model, target.variant, target.tokenizer}


def test_backbones_and_whole_models_are_profiled(plane, acme, two_adapters, tmp_path, monkeypatch):
    profiled, model = [], models.tiny_model(tmp_path, seed=1)

    async def profile(_, digest):
        profiled.append(digest)

    monkeypatch.setattr(build_client, "profile", profile)
    acme.deploy(two_adapters[0], "lora")
    acme.deploy(model, "whole")
    plane.admin.deploy(model, "small", precision="int8")
    assert profiled == [plane.resolve(name).target.model for name in ("whole", "small")]


def test_a_calibration_file_is_bounded_and_only_for_functions(plane, acme, tiny_llama, monkeypatch):
    def send(account, collection):
        files = [("file", (path.name, path.read_bytes())) for path in tiny_llama.iterdir()]
        files.append(("calibration", ("chats.jsonl", b"x" * 101)))
        return account.send("POST", collection, data={"name": "f"}, files=files)

    assert send(plane.admin, "backbones").json()["error"]["param"] == "calibration"
    monkeypatch.setattr(limits, "MAX_CALIBRATION_BYTES", 100)
    assert send(acme, "functions").status_code == 413
    assert plane.staged_files() == []


def test_a_mixture_of_experts_is_served_whole_on_its_backbones_prices(plane, acme, tmp_path):
    model = models.tiny_model(tmp_path, "mixtral")
    plane.admin.deploy(model, "experts", price_output="7")
    assert acme.deploy(model, "f", backbone="experts", compression="none")["kind"] == "model"
    assert plane.resolve("f").prices == plane.resolve("experts").prices
