"""What vLLM is given, loaded by transformers and PEFT and compared with the originals."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sublet.deltas import foreign_lora
from sublet.deltas.lora import pack_adapter
from sublet.errors import DamagedArtifact, InvalidInput
from sublet.loader import passthrough
from sublet.loader.config import read_architecture
from sublet.loader.models import pack_model
from sublet.store.artifacts import FolderArtifacts
from sublet.text.config_build import pack_text
from sublet.vllm_backend.export import Exports
from testbed import models
from testbed.folders import edit_json
from tests.support.vllm import foreign_model

TOKENS = list(range(3, 300, 9))


@pytest.fixture(scope="module")
def artifacts(tmp_path_factory):
    return FolderArtifacts(tmp_path_factory.mktemp("artifacts"))


@pytest.fixture(scope="module")
def tokenizer(tiny_llama, artifacts):
    return pack_text(tiny_llama, artifacts, models.VOCAB_SIZE, None).tokenizer


def pack(folder, artifacts):
    return pack_model(folder, "exact", artifacts, lambda _: None)[0].digest


def keep(folder, artifacts):
    return passthrough.keep_checkpoint(
        folder, passthrough.read_foreign(folder), artifacts, lambda _: None
    ).digest


def tensors(folder):
    saved = (item for path in folder.glob("*.safetensors") for item in load_file(path).items())
    return {name.replace(".language_model.", "."): values for name, values in saved}


def assert_alike(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=2e-4)


@pytest.mark.parametrize("family", sorted(models.FAMILIES.keys() - {"ministral3"}))
def test_a_packed_model_becomes_its_checkpoint_again(tmp_path, artifacts, tokenizer, family):
    options = models.GEMMA4_MIXTURE if family == "gemma4_text" else {}
    original = models.tiny_model(tmp_path / "original", family, tied=family == "qwen3", **options)
    Exports(artifacts).write_model(pack(original, artifacts), None, tokenizer, tmp_path / "out")
    np.testing.assert_equal(tensors(tmp_path / "out"), tensors(original))
    assert read_architecture(tmp_path / "out") == read_architecture(original)
    assert_alike(*(models.reference_logprobs(f, TOKENS) for f in (tmp_path / "out", original)))


def test_a_vision_model_becomes_its_text_part(tmp_path, artifacts, tokenizer):
    original = models.tiny_vision_model(tmp_path / "original", "qwen3_vl")
    Exports(artifacts).write_model(pack(original, artifacts), None, tokenizer, tmp_path / "out")
    assert "mrope" not in (tmp_path / "out/config.json").read_text()
    assert_alike(*(models.reference_logprobs(f, TOKENS) for f in (tmp_path / "out", original)))


@pytest.mark.parametrize(
    ("family", "options", "key"),
    [
        ("gemma4_text", {}, "hidden_size_per_layer_input"),
        ("ministral3", {}, "llama_4_scaling_beta"),
        ("qwen3", {"rope_parameters": models.YARN | {"attention_factor": 1.0}}, "attention_factor"),
    ],
)
def test_what_vllm_may_ignore_is_refused(tmp_path, artifacts, tokenizer, family, options, key):
    model = pack(models.tiny_model(tmp_path / "original", family, **options), artifacts)
    with pytest.raises(InvalidInput, match=key):
        Exports(artifacts).write_model(model, None, tokenizer, tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "rank"),
    [
        ({"use_rslora": True, "rank_pattern": {"v_proj": 3}, "alpha_pattern": {"up_proj": 5}}, 8),
        ({"use_dora": True}, None),
        ({"lora_bias": True, "target_modules": ["q_proj", "down_proj"]}, None),
        ({"target_modules": ["embed_tokens", "k_proj"], "modules_to_save": ["norm"]}, None),
        ({"modules_to_save": ["embed_tokens", "lm_head"], "vocab_size": 340}, None),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_adapters_match_peft(tmp_path, artifacts, tokenizer, options, rank):
    base = models.tiny_model(tmp_path / "base", dtype="float32", tied=True)
    adapter = models.tiny_adapter(tmp_path / "adapter", base, **options)
    expected = models.reference_logprobs(
        base, TOKENS, adapter, vocab_size=options.get("vocab_size")
    )
    model, exports = pack(base, artifacts), Exports(artifacts)
    variant = pack_adapter(adapter, model, artifacts)[0].digest
    assert exports.rank(model, variant) == rank
    exports.write_model(model, variant, tokenizer, tmp_path / "merged")
    assert_alike(models.reference_logprobs(tmp_path / "merged", TOKENS), expected)
    if rank:
        exports.write_adapter(model, variant, tmp_path / "plain")
        assert_alike(models.reference_logprobs(base, TOKENS, tmp_path / "plain"), expected)


@pytest.mark.parametrize("family", ["gpt2", "glm"])
@pytest.mark.filterwarnings("ignore")
def test_a_kept_checkpoint_and_its_adapters_match_peft(tmp_path, artifacts, tokenizer, family):
    base = foreign_model(tmp_path / "base", family)
    adapter = models.tiny_adapter(tmp_path / "adapter", base, rank_pattern={"o_proj": 2})
    expected = models.reference_logprobs(base, TOKENS, adapter)
    edit_json(base / "config.json", auto_map={"AutoConfig": "mine.Config"})
    model, exports = keep(base, artifacts), Exports(artifacts)
    assert not foreign_lora.misfits(adapter, passthrough.read_passthrough(model, artifacts))
    variant = foreign_lora.pack_adapter(adapter, model, artifacts).digest
    exports.write_model(model, variant, tokenizer, tmp_path / "merged")
    exports.write_model(model, None, tokenizer, tmp_path / "bare")
    exports.write_adapter(model, variant, tmp_path / "plain")
    assert "auto_map" not in json.loads((tmp_path / "bare/config.json").read_text())
    assert_alike(models.reference_logprobs(tmp_path / "merged", TOKENS), expected)
    assert_alike(models.reference_logprobs(tmp_path / "bare", TOKENS, tmp_path / "plain"), expected)

    shard = artifacts.path(passthrough.read_passthrough(model, artifacts).shards[0].digest)
    shard.chmod(0o600)
    with shard.open("ab") as file:
        file.write(b"\0")
    with pytest.raises(DamagedArtifact):
        exports.write_model(model, None, tokenizer, tmp_path / "damaged")


@pytest.mark.parametrize(
    ("method", "saved"),
    [
        ("awq", {"qweight": np.zeros((72, 5), np.int32)}),
        ("gptq", {"qweight": np.zeros((9, 40), np.int32)}),
        ("compressed-tensors", {"weight_shape": np.array([40, 72])}),
    ],
)
def test_a_quantised_matrix_has_its_true_shape(tmp_path, tiny_llama, artifacts, method, saved):
    (tmp_path / "config.json").write_bytes((tiny_llama / "config.json").read_bytes())
    if method == "gptq":
        (tmp_path / "quantize_config.json").write_text('{"bits": 4}')
    else:
        edit_json(tmp_path / "config.json", quantization_config={"quant_method": method, "bits": 4})
    save_file({f"q_proj.{k}": v for k, v in saved.items()}, tmp_path / "model.safetensors")
    found = passthrough.read_passthrough(keep(tmp_path, artifacts), artifacts)
    assert found.linears == {"q_proj": (40, 72)}
    assert json.loads(found.config)["quantization_config"] == {"quant_method": method, "bits": 4}
