"""A deploy puts live what its tenant meant, or is refused with the way out."""

import json
import shutil

import numpy as np
import pytest

from sublet.errors import SubletError
from sublet_client import builds
from testbed import finetunes, graphs, models
from testbed.folders import edit_json, edit_tensors

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PROMPT = list(range(10, 40))
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}


@pytest.fixture(scope="module")
def saved(tmp_path_factory, tiny_llama):
    return models.tiny_adapter(tmp_path_factory.mktemp("going-live"), tiny_llama)


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


@pytest.fixture
def tenant(server):
    """Its functions go, so that a backbone that the test added can."""
    tenant = server.tenant()
    yield tenant
    for function in tenant.get("/v1/functions")["data"]:
        tenant.call("DELETE", f"/v1/functions/{function['name']}")
    server.admin.http.delete("/admin/backbones/added")


def refusal(tenant, source, name="f", **fields):
    with pytest.raises(SubletError) as raised:
        tenant.deploy(source, name, **fields)
    return raised.value


def test_the_command_keeps_the_options_that_it_does_not_name(server, tenant, adapter):
    def deploy(*flags):
        server.cli_json("deploy", adapter, "--name", "pii", *flags, tenant=tenant)
        shown = tenant.function("pii")
        return shown["isolated"], shown["keep_alive_s"], shown["slo"], shown["options"]["backbone"]

    slo = {"ttft_ms": 300, "strict": True}
    flags = ["--isolated", "--keep-alive", 600, "--slo-ttft-ms", 300, "--slo-strict"]
    assert deploy(*flags, "--backbone", "tiny") == deploy() == (True, 600, slo, "tiny")
    flags = ["--no-isolated", "--no-slo-strict", "--reset", "backbone", "--slo-tbt-ms", 50]
    assert deploy(*flags) == (False, 600, {"ttft_ms": 300, "tbt_ms": 50}, None)
    assert deploy("--reset", "all", "--slo-ttft-ms", 900) == (False, 60, {"ttft_ms": 900}, None)
    misspelt = server.cli("deploy", adapter, "--name", "pii", "--reset", "keepalive", tenant=tenant)
    assert misspelt.returncode and "keep-alive" in misspelt.stderr


def test_compression_settings_carry_over_and_a_calibration_file_is_asked_for(
    tenant, tiny_llama, tmp_path
):
    tuned = finetunes.perturbed(tmp_path / "tuned", tiny_llama, only="layers.1.mlp.down")
    chats = tmp_path / "chats.jsonl"
    chats.write_text(json.dumps({"messages": [{"role": "user", "content": "Hello"}]}))
    tenant.deploy(tuned, "f", calibration=chats, backbone="tiny", compression="quality", max_kl=10)
    assert "--reset calibration" in refusal(tenant, tuned).message
    files = [("file", (path.name, path.read_bytes())) for path in tuned.iterdir()]
    build = tenant.call("POST", "/v1/functions", data={"name": "f", "calibration": ""}, files=files)
    build = builds.wait(tenant, build, lambda *_: None)
    assert build["carried_over"] == ["backbone", "compression", "max_kl"]
    assert (build["report"]["preset"], build["report"]["calibration"]) == ("quality", "generated")


def test_an_adapter_runs_only_on_the_model_that_it_was_trained_on(server, tenant, tmp_path):
    cached = tmp_path / "models--HuggingFaceTB--SmolLM2-135M-Instruct" / "snapshots" / "12fd25f7"
    models.tiny_model(cached, hidden_size=40)
    assert server.cli_json("backbone", "add", "added", cached)["origin"] == models.SMOL_INSTRUCT
    adapter = models.tiny_adapter(tmp_path / "adapter", cached)
    for same in ("unsloth/smollm2-135m-instruct-unsloth-bnb-4bit", "/m/SmolLM2-135M-Instruct"):
        edit_json(adapter / CONFIG, base_model_name_or_path=same)
        assert tenant.deploy(adapter, "f")["hint"] is None

    edit_json(adapter / CONFIG, base_model_name_or_path="HuggingFaceTB/SmolLM2-135M")
    error = refusal(tenant, adapter)
    assert error.code == "backbone_mismatch" and "--backbone added" in error.message
    assert tenant.function("f")["version"] == 1
    assert tenant.get("/v1/audit")["data"][0]["outcome"] == "backbone_mismatch"
    hint = tenant.deploy(adapter, "f", backbone="added")["hint"]
    assert "trained on 'HuggingFaceTB/SmolLM2-135M'" in hint
    assert hint in server.cli("function", "show", "f", tenant=tenant).stdout


def test_a_change_of_task_needs_force(server, tenant, adapter, tmp_path):
    graph = graphs.save_graph(tmp_path / "graph")
    tenant.deploy(adapter, "f", backbone="tiny", keep_alive_s=5)
    error = refusal(tenant, graph)
    assert error.code == "task_changed" and "--force" in error.message
    tenant.openai.completions.create(model="f", prompt="Hello", max_tokens=1)

    server.cli_json("deploy", graph, "--name", "f", "--force", tenant=tenant)
    vector = tenant.openai.embeddings.create(model="f", input="hello").data[0].embedding
    np.testing.assert_allclose(vector, graphs.expected("hello"), atol=1e-5)
    doubled = "last_hidden_state = Concat<axis=2>(states, states)"
    wider = graphs.save_graph(tmp_path / "w", doubled, outputs="float[b, n, d] last_hidden_state")
    assert "24 dimensions, and this has 48" in refusal(tenant, wider).message
    assert refusal(tenant, adapter).code == "task_changed"
    tenant.deploy(adapter, "f", force=True)
    assert [tenant.function("f")[field] for field in ("isolated", "keep_alive_s")] == [False, 5]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"init_lora_weights": "orthogonal"},
        {"use_dora": True, "modules_to_save": ["lm_head", "norm"], "trainable_token_indices": [5]},
    ],
    ids=["plain", "orthogonal", "with whole weights"],
)
def test_an_untrained_adapter_is_refused(tenant, tiny_llama, tmp_path, settings):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], **settings)
    get_peft_model(models.reference_model(tiny_llama), config).save_pretrained(tmp_path)
    error = refusal(tenant, tmp_path)
    assert error.code == "no_effect" and "before training" in error.message

    def train_one_tensor(tensors):
        tensors[max(name for name in tensors if "lora_A" not in name)] += 0.02

    edit_tensors(tmp_path / WEIGHTS, train_one_tensor)
    assert tenant.deploy(tmp_path, "f")["hint"] is None


def test_an_alpha_of_zero_or_an_unchanged_model_needs_force(tenant, adapter, tiny_llama):
    edit_json(adapter / CONFIG, lora_alpha=0)
    assert "lora_alpha is 0" in refusal(tenant, adapter).message
    tenant.deploy(adapter, "f", force=True)
    assert "no effect" in tenant.function("f")["hint"]
    assert refusal(tenant, adapter).code == "no_effect"  # force does not carry over
    edit_json(adapter / CONFIG, alpha_pattern={"q_proj": 16})
    assert tenant.deploy(adapter, "f")["hint"] is None
    assert refusal(tenant, tiny_llama, backbone="tiny", compression="quality").code == "no_effect"


def test_an_adapter_is_served_with_the_mathematics_that_it_was_trained_with(
    server, tenant, adapter, tiny_llama, tmp_path
):
    linear = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
    for changes in [
        {"rope_parameters": YARN},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rms_norm_eps": 0.1},
        {"model_type": "mistral", "sliding_window": 8},
        {"rope_parameters": linear},
    ]:
        shutil.copy(tiny_llama / "config.json", adapter)
        edit_json(adapter / "config.json", **changes)
        assert "config.json beside it" in refusal(tenant, adapter, backbone="tiny").message

    stretched = shutil.copytree(tiny_llama, tmp_path / "stretched")
    edit_json(stretched / "config.json", rope_parameters=linear)
    server.add_backbone("added", stretched, precision="exact", origin=tiny_llama.name)
    edit_json(adapter / "config.json", use_cache=False, quantization_config={"load_in_8bit": True})
    assert tenant.deploy(adapter, "f")["backbone"] == "added"
    reply = tenant.openai.completions.create(
        model="f", prompt=PROMPT, echo=True, logprobs=0, max_tokens=1
    )
    wanted = models.reference_logprobs(stretched, PROMPT, adapter)[range(29), PROMPT[1:]]
    np.testing.assert_allclose(reply.choices[0].logprobs.token_logprobs[1:30], wanted, atol=0.02)
