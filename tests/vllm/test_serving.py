"""Backbones that only vLLM runs, from `backbone add` to the bill. The vLLM is standin.py."""

from decimal import Decimal

import msgspec
import psutil
import pytest

from sublet.errors import SubletError
from sublet.worker.rpc import build_client
from testbed import models
from testbed.folders import edit_json
from testbed.server import Server, is_gone, wait_until
from tests.support.vllm import StandIn, foreign_model

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return foreign_model(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, gpt2):
    return models.tiny_adapter(tmp_path_factory.mktemp("adapter"), gpt2)


def have_workers(monkeypatch, **sizes_bytes):
    async def capacities(_):
        return list(sizes_bytes.items())

    monkeypatch.setattr(build_client, "capacities", capacities)


def test_through_sublet_serve(tmp_path, gpt2, adapter):
    vllm = StandIn(tmp_path)
    variables = {"SUBLET_VLLM_COMMAND": vllm.command, "SUBLET_VLLM_FLAGS": vllm.flags}
    with Server(tmp_path, "--device", "vllm", CUDA_VISIBLE_DEVICES="", **variables) as server:
        added = server.add_backbone("gpt2", gpt2, price_input="2", price_output="3")
        tenant = server.tenant()
        assert added["architecture"] == tenant.deploy(adapter, "f")["backbone"] == "gpt2"
        with pytest.raises(SubletError, match="--no-isolated"):
            tenant.deploy(adapter, "f", isolated=True)
        for model in ("f", "gpt2"):
            tenant.openai.completions.create(model=model, prompt=[5, 6, 7], max_tokens=4)
        assert Decimal(tenant.usage()["cost"]) * 10**6 == 2 * (3 * 2 + 4 * 3)
        assert tenant.function("f")["state"] == "warm"
        # The adapter is merged, once a start has shown that vLLM has no LoRA for GPT-2.
        assert len({note["pid"] for note in vllm.notes("completions")}) == 2
        running = [psutil.Process(one["pid"]) for one in server.worker_status()["instances"]]
        server.child("worker").kill()
        wait_until(lambda: all(map(is_gone, running)))


def test_it_takes_a_vllm_worker(plane, gpt2, monkeypatch):
    assert "--device vllm" in plane.admin.deploy(gpt2, "b")["error"]["message"]
    have_workers(monkeypatch, cpu=10**9, vllm=1000)
    assert plane.admin.deploy(gpt2, "b")["error"]["code"] == "not_enough_memory"
    have_workers(monkeypatch, vllm=10**9)
    assert plane.admin.deploy(gpt2, "b", precision="int8")["error"]["param"] == "precision"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"architectures": ["GPT2ForTokenClassification"]}, "causal"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"n_positions": -1}, "position"),
    ],
)
def test_what_vllm_would_not_serve_is_refused(plane, tmp_path, monkeypatch, edit, message):
    have_workers(monkeypatch, vllm=10**9)
    edit_json(foreign_model(tmp_path, "gpt2") / "config.json", **edit)
    assert message in plane.admin.deploy(tmp_path, "b")["error"]["message"]


def test_only_what_is_too_large_for_the_engine_needs_vllm(plane, acme, tiny_llama, monkeypatch):
    plane.settings = msgspec.structs.replace(plane.settings, memory="1GB")
    for name, cuda_bytes in (("small", 10**6), ("large", 1000)):
        have_workers(monkeypatch, cpu=1000, cuda=cuda_bytes, vllm=10**9)
        assert plane.admin.deploy(tiny_llama, name)["error"] is None
        assert plane.resolve(name).target.needs_vllm == (name == "large")


@pytest.mark.parametrize("family", ["ministral3", "gemma4_text", "llama"])
def test_with_vllm_alone_what_cannot_be_exported_is_kept(
    plane, acme, tmp_path, monkeypatch, family
):
    folder = models.tiny_model(tmp_path / "saved", family)
    for name, others in (("alone", {}), ("beside", {"cpu": 10**9})):
        have_workers(monkeypatch, vllm=10**9, **others)
        assert plane.admin.deploy(folder, name)["error"] is None
        assert plane.resolve(name).target.needs_vllm == (not others and family != "llama")


def test_its_functions_and_its_files(plane, acme, gpt2, adapter, tiny_llama, tmp_path, monkeypatch):
    have_workers(monkeypatch, cpu=10**9, vllm=10**9)
    before = plane.collect()
    plane.admin.deploy(gpt2, "gpt2")
    assert acme.deploy(adapter, "f")["backbone"] == "gpt2"
    assert plane.resolve("f").target.needs_vllm
    for name, base, options, cause in (
        ("dora", gpt2, {"use_dora": True}, "plain LoRA"),
        ("narrow", foreign_model(tmp_path / "base", "gpt2", hidden_size=64), {}, "needs a lora_A"),
    ):
        misfit = models.tiny_adapter(tmp_path / name, base, **options)
        assert cause in acme.deploy(misfit, "g", backbone="gpt2")["error"]["message"]
    assert (
        "LoRA adapters alone" in acme.deploy(tiny_llama, "g", backbone="gpt2")["error"]["message"]
    )
    assert len(plane.collect() - before) == 3  # the index, the weights and the adapter
    acme.ok("DELETE", "functions/f")
    plane.admin.ok("DELETE", "backbones/gpt2")
    assert plane.collect() == before
