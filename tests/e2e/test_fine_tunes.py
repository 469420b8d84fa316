"""Full fine-tunes through `sublet serve`: as deltas, and as whole models."""

import contextlib
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import openai
import psutil
import pytest
from tokenizers import Tokenizer

from sublet.billing.money import DEFAULT_PRICES
from sublet.errors import SubletError
from sublet.loader.matrix import unpack
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model, Variant
from sublet.models.spec import EMBED, HEAD
from testbed import folders, models
from testbed.hub import MockHub
from testbed.models import VOCAB_SIZE
from testbed.server import Server, is_gone, wait_until
from tests.support.streams import braked, let_cool, with_brake

PROMPT = list(range(10, 50))
TEMPLATE = "{% for m in messages %}<ask>{{ m['content'] }}{% endfor %}<answer>"
LOOSE = {"backbone": "tiny", "max_kl": 10}


def fine_tune(folder, backbone, added_rows=0):
    """A copy of the backbone in which every weight has moved."""
    random = np.random.default_rng(added_rows)

    def train(tensors):
        for name, weights in tensors.items():
            values = weights.astype(np.float32)
            if len(values) == VOCAB_SIZE:
                values = np.concatenate([values, values[100 : 100 + added_rows]])
            moved = values + random.normal(0, 0.1 * values.std(), values.shape)
            tensors[name] = moved.astype(weights.dtype)

    shutil.copytree(backbone, folder)
    folders.edit_tensors(folder / "model.safetensors", train)
    folders.edit_json(folder / "config.json", vocab_size=VOCAB_SIZE + added_rows)
    return folder


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, tiny_llama):
    return fine_tune(tmp_path_factory.mktemp("tuned") / "model", tiny_llama)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, tiny_llama):
    return models.tiny_adapter(tmp_path_factory.mktemp("adapter"), tiny_llama)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Answered already, which spares a compression the time to generate its own."""
    path = tmp_path_factory.mktemp("chats") / "chats.jsonl"
    with path.open("w") as file:
        for number in range(40):
            turns = {"user": f"Question {number}", "assistant": models.CORPUS[number % 4]}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            print(json.dumps({"messages": messages}), file=file)
    return path


@pytest.fixture(scope="module")
def hub(tuned, adapter):
    with MockHub() as running:
        running.add("acme/tuned", tuned)
        running.add("acme/adapter", adapter)
        yield running


@pytest.fixture(scope="module")
def own(tmp_path_factory, tiny_llama, hub):
    folder = tmp_path_factory.mktemp("own")
    with Server(
        folder, HF_ENDPOINT=hub.url, SUBLET_PRELOAD="false", **with_brake(folder)
    ) as running:
        running.add_backbone("tiny", tiny_llama, price_input="1", price_output="3")
        yield running


def scored(tenant, model, prompt=PROMPT, max_tokens=200):
    """The text of a greedy answer, and the log-probabilities of the prompt."""
    [choice] = tenant.openai.completions.create(
        model=model,
        prompt=prompt,
        max_tokens=max_tokens,
        temperature=0,
        echo=True,
        logprobs=0,
        extra_body={"ignore_eos": True},
    ).choices
    return choice.text, choice.logprobs.token_logprobs[1 : len(prompt)]


def distance(served, reference, prompt=PROMPT):
    return np.abs(served - reference[np.arange(len(prompt) - 1), prompt[1:]]).mean()


def decompress(server, size_bytes, backbone, tuned, folder):
    """The backbone plus the stored delta of this size, as a checkpoint for transformers."""
    [path] = {p for p in (server.data / "artifacts").iterdir() if p.stat().st_size == size_bytes}
    file = PackedFile.open(path)
    variant = file.index(Variant)
    shape = PackedFile.open(path.with_name(variant.backbone)).index(Model).architecture

    def add_delta(tensors):
        for name, module in shape.modules().items():
            weights = tensors[f"{name}.weight"].astype(np.float32)
            patch = variant.patches[module.param]
            if weights.ndim == 1:
                tensors[f"{name}.weight"] = file.array(patch.scale).copy()
                continue
            if module.param in (EMBED, HEAD):
                weights = np.pad(weights, ((0, variant.vocab_size - len(weights)), (0, 0)))
            for term in patch.terms:
                change, start = unpack(file.matrix(term.matrix)), term.start - module.start
                if 0 <= start < len(weights):
                    rows = weights[start : start + len(change)]
                    rows[:] = change if term.replaces else rows + term.factor * change
            tensors[f"{name}.weight"] = weights

    shutil.copytree(tuned, folder)
    shutil.copy(backbone / "model.safetensors", folder)
    folders.edit_tensors(folder / "model.safetensors", add_delta)
    return folder


def refusal(tenant, source, **fields):
    with pytest.raises(SubletError) as caught:
        tenant.deploy(source, "refused", **fields)
    return caught.value


def compressions(server):
    found = []
    for process in server.child("jobs").children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "sublet.functions.compression_process" in process.cmdline():
                found.append(process)
    return found


def test_a_delta_matches_transformers_in_a_mixed_batch_and_isolated_and_scales_to_zero(
    own, tiny_llama, tuned, adapter, tmp_path
):
    tenant = own.tenant()
    built = tenant.deploy(tuned, "shared", **LOOSE)
    report = built["report"]
    assert (built["kind"], report["preset"]) == ("delta", "balanced")
    assert report == tenant.function("shared")["report"] and report["calibration"] == "generated"
    assert built["size_bytes"] == report["size_bytes"] < report["original_bytes"] / 2
    restored = decompress(own, built["size_bytes"], tiny_llama, tuned, tmp_path / "restored")
    tenant.deploy(tuned, "alone", isolated=True, **LOOSE)
    tenant.deploy(adapter, "lora")

    before, names = own.worker_status()["counters"], ["shared", "lora", "tiny"]
    with ThreadPoolExecutor() as pool:
        with braked(own):
            answers = pool.map(lambda name: scored(tenant, name, max_tokens=1000), names)
            wait_until(lambda: own.worker_status()["running"] == 3)
        delta, lora, bare = answers
    after = own.worker_status()["counters"]
    steps, slices = (after[name] - before.get(name, 0) for name in ("steps", "slices"))
    assert slices > 2 * steps  # so some steps ran all three
    reference = models.reference_logprobs(restored, PROMPT)
    assert distance(delta[1], reference) < 0.01 < 0.05 < distance(bare[1], reference)
    assert distance(lora[1], models.reference_logprobs(tiny_llama, PROMPT, adapter)) < 0.01
    assert scored(tenant, "alone", max_tokens=1000) == delta

    [pid] = [one["pid"] for one in own.worker_status()["instances"] if one["pid"]]
    process = psutil.Process(pid)
    let_cool(own, tenant, "shared", "alone", "lora")
    wait_until(lambda: {f["state"] for f in tenant.items("/v1/functions")} == {"cold"})
    wait_until(lambda: is_gone(process))
    assert tenant.openai.completions.create(model="shared", prompt=PROMPT).sublet["load_ms"] > 0


def test_added_tokens_and_the_fine_tunes_own_template(own, tiny_llama, chats, tmp_path):
    tenant, tuned = own.tenant(), fine_tune(tmp_path / "tuned", tiny_llama, added_rows=2)
    models.save_tokenizer(tuned, added_tokens=["<ask>", "<answer>"], template=TEMPLATE)
    built = tenant.deploy(tuned, "f", calibration=chats, compression="quality", **LOOSE)
    restored = decompress(own, built["size_bytes"], tiny_llama, tuned, tmp_path / "restored")

    prompt = Tokenizer.from_file(str(tuned / "tokenizer.json")).encode("<ask>Hello<answer>").ids
    assert (prompt[0], prompt[-1]) == (VOCAB_SIZE, VOCAB_SIZE + 1)
    reply = tenant.openai.chat.completions.create(
        model="f",
        messages=[{"role": "user", "content": "Hello"}],
        max_tokens=1,
        temperature=0,
        logprobs=True,
    )
    reference = models.reference_logprobs(restored, prompt)
    assert reply.usage.prompt_tokens == len(prompt)
    assert abs(reply.choices[0].logprobs.content[0].logprob - reference[-1].max()) < 0.02
    assert distance(scored(tenant, "f", prompt, 0)[1], reference, prompt) < 0.02


def test_the_command_takes_a_hub_id_with_a_calibration_file_and_reports_quality(own, chats):
    tenant = own.tenant()
    flags = ("--name", "f", "--backbone", "tiny", "--calibration", chats)
    failed = own.cli("deploy", "acme/tuned", *flags, "--max-kl", "1e-9", tenant=tenant)
    assert failed.returncode and "past the KL limit" in failed.stderr
    assert "--compression quality" in failed.stderr and not list(tenant.items("/v1/functions"))

    flags += ("--compression", "smallest", "--max-kl", "10")
    done = own.cli("deploy", "acme/tuned", *flags, tenant=tenant)
    report = tenant.function("f")["report"]
    assert (report["preset"], report["calibration"]) == ("smallest", "file")
    assert f"{report['ratio']:.1f} times smaller, KL {report['kl']:.4f}" in done.stdout
    assert "top-1 agreement" in own.cli("function", "show", "f", tenant=tenant).stdout
    wait_until(lambda: not list((own.data / "builds").iterdir()))


def test_adapters_come_from_a_busy_hub_as_they_were_saved(own, hub, adapter, tiny_llama, tmp_path):
    tenant = own.tenant()
    shutil.copytree(adapter, tmp_path / "named" / "support")
    merged = shutil.copytree(adapter, tmp_path / "merged")
    (merged / "adapter_model.safetensors").rename(merged / "model.safetensors")
    shutil.copy(tiny_llama / "config.json", merged)
    folders.edit_json(merged / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    tenant.deploy(adapter, "clean")
    for name, weights in [
        ("named", "support/adapter_model.safetensors"),
        ("merged", "model.safetensors"),
    ]:
        hub.add(f"acme/{name}", tmp_path / name)
        hub.faults[weights] = [(429, {"Retry-After": "0"}), "cut", (503, {})]

        assert tenant.deploy(f"acme/{name}", name)["kind"] == "lora"
        assert scored(tenant, name, max_tokens=1) == scored(tenant, "clean", max_tokens=1)
        assert not hub.faults[weights]


def test_one_tenants_hung_downloads_hold_up_nobody_elses(own, hub, adapter, tmp_path):
    stuck, other = own.tenant(), own.tenant()
    shutil.copytree(adapter, tmp_path / "hung")
    hub.add("acme/hung", tmp_path)
    faults = hub.faults["hung/adapter_config.json"] = ["silence"] * 50
    names = [f"f{number}" for number in range(5)]
    builds = [
        stuck.call("POST", "/v1/functions", json={"name": n, "source": "acme/hung"}) for n in names
    ]
    wait_until(lambda: len(faults) <= 48)

    other.deploy("acme/adapter", "f")

    assert {stuck.get(build["status_url"])["status"] for build in builds} == {"building", "queued"}
    for name in names:
        stuck.call("DELETE", f"/v1/functions/{name}")


def test_what_makes_no_sense_is_refused_with_the_reason(own, tuned, adapter, chats, tmp_path):
    tenant = own.tenant()
    for source, fields, cause in [
        (adapter, {"compression": "quality"}, "this is a LoRA adapter"),
        ("acme/adapter", {"backbone": "tiny", "calibration": chats}, "this is a LoRA adapter"),
        (tuned, {"compression": "quality"}, "--backbone"),
        ("acme/tuned", {"max_kl": 1}, "--backbone"),
        (tuned, LOOSE | {"compression": "none"}, "max_kl has no effect"),
        (tuned, {"backbone": "tiny", "compression": "tiny"}, "compression"),
        (tuned, {"backbone": "tiny", "max_kl": 0}, "max_kl"),
        (tuned, {"backbone": "tiny", "calibration": tmp_path / "absent"}, "no calibration file"),
        (tuned, {"backbone": "tiny", "calibration": tuned / "config.json"}, "Line 1 of the"),
    ]:
        assert cause in refusal(tenant, source, **fields).message
    stranger = models.tiny_model(tmp_path / "stranger", seed=1)
    for compression in ("balanced", "none"):
        error = refusal(tenant, stranger, backbone="tiny", compression=compression)
        assert error.code == "backbone_mismatch" and "no fine-tune of" in error.message


def test_a_whole_model_is_exact_and_priced_and_scales_to_zero(own, tuned, tmp_path):
    tenant = own.tenant()
    other = models.tiny_model(tmp_path / "other", "qwen2", max_position_embeddings=300)
    named = tenant.deploy(tuned, "named", backbone="tiny", compression="none", keep_alive_s=0.5)
    hinted = own.cli_json("deploy", "acme/tuned", "--name", "alone", "--isolated", tenant=tenant)
    unrelated = tenant.deploy(other, "other")
    assert {built["kind"] for built in (named, hinted, unrelated)} == {"model"}
    assert "--backbone tiny" in hinted["hint"] and named["hint"] is unrelated["hint"] is None

    answer = scored(tenant, "named")
    assert scored(tenant, "alone") == answer
    assert distance(answer[1], models.reference_logprobs(tuned, PROMPT)) < 0.01
    assert distance(scored(tenant, "other")[1], models.reference_logprobs(other, PROMPT)) < 0.01
    for name, (input, output) in {
        "named": (1, 3),
        "other": (Decimal(DEFAULT_PRICES["input"]), Decimal(DEFAULT_PRICES["output"])),
    }.items():
        assert Decimal(tenant.get("/v1/usage", model=name)["cost"]) * 10**6 == (
            len(PROMPT) * input + 200 * output
        )
    listed = {model.id: model for model in tenant.openai.models.list()}
    assert (listed["other"].backbone, listed["other"].context_tokens) == (None, 300)
    with pytest.raises(openai.BadRequestError, match="300 tokens"):
        scored(tenant, "other", max_tokens=300)
    wait_until(lambda: tenant.function("named")["state"] == "cold")
    tenant.call("DELETE", "/v1/functions/alone")

    capped = own.tenant()
    capped.deploy(other, "other")
    own.admin.call("PATCH", f"/admin/tenants/{capped.name}", json={"max_resident_bytes": 1000})
    with pytest.raises(openai.PermissionDeniedError, match="cap on resident bytes"):
        scored(capped, "other")


def test_a_compression_holds_up_only_its_tenants_next_and_ends_when_deleted(own, adapter, chats):
    tenant, neighbour = own.tenant(), own.tenant()
    first, second = (
        tenant.call("POST", "/v1/functions", json={"name": name, "source": "acme/tuned", **LOOSE})
        for name in ("first", "second")
    )
    [process] = wait_until(lambda: compressions(own))
    wait_until(lambda: {os.sched_getscheduler(t.id) for t in process.threads()} == {os.SCHED_IDLE})
    process.suspend()
    try:
        assert tenant.deploy(adapter, "uploaded")["kind"] == "lora"
        assert tenant.deploy("acme/adapter", "fetched")["kind"] == "lora"
        assert scored(tenant, "uploaded")
        assert neighbour.deploy("acme/tuned", "f", calibration=chats, **LOOSE)["kind"] == "delta"
        by_status = {tenant.get(b["status_url"])["status"]: b["name"] for b in (first, second)}
        assert by_status.keys() == {"building", "queued"}
    finally:
        process.resume()
    for status in ("queued", "building"):
        tenant.call("DELETE", f"/v1/functions/{by_status[status]}")
    wait_until(lambda: is_gone(process))
