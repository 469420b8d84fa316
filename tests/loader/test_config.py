import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sublet.errors import InvalidInput
from sublet.loader.config import NEUTRAL_VALUES, Config, read_architecture
from testbed.folders import JSON_VALUES

BASE = {
    "model_type": "llama",
    "vocab_size": 1000,
    "hidden_size": 2048,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LONG = {"max_position_embeddings": 131_072}
QWEN_WINDOW = {"model_type": "qwen2", "sliding_window": 100, "max_window_layers": 3}


def read(folder, **edit):
    (folder / "config.json").write_text(json.dumps(BASE | edit))
    return read_architecture(folder)


@pytest.mark.parametrize(
    "edit",
    [
        {},
        {"model_type": "mistral"},
        {"model_type": "qwen2"},
        {"model_type": "qwen3"},
        {"model_type": "qwen3_moe"},
        {"model_type": "mixtral"},
        {"model_type": "granite"},
        {"model_type": "granitemoe"},
        {"rope_theta": 100_000, "rope_scaling": None, "num_key_value_heads": None},
        {"rope_theta": 500_000.0, "rope_scaling": LLAMA3, "head_dim": 128} | LONG,
        {"rope_parameters": LLAMA3 | {"rope_theta": 500_000.0}} | LONG,
        {"rope_scaling": LLAMA3, "original_max_position_embeddings": 2048} | LONG,
        {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_theta": 5.0, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    ],
)
def test_a_config_reads_as_in_transformers(tmp_path, edit):
    from transformers import AutoConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    ours, theirs = read(tmp_path, **edit), AutoConfig.from_pretrained(tmp_path)

    frequencies = LlamaRotaryEmbedding(theirs).inv_freq.numpy()
    np.testing.assert_allclose(ours.rope_frequencies, frequencies, rtol=2e-6)
    assert ours.head_size == 2 * len(frequencies)
    assert ours.kv_heads == theirs.num_key_value_heads
    assert ours.max_positions == theirs.max_position_embeddings
    assert ours.norm_epsilon == theirs.rms_norm_eps
    assert ours.tied_head == theirs.tie_word_embeddings


@pytest.mark.parametrize(
    ("edit", "windows"),
    [
        ({"model_type": "mistral"}, (4096,) * 4),
        ({"model_type": "mistral", "sliding_window": None}, (0,) * 4),
        (QWEN_WINDOW, (0,) * 4),
        (QWEN_WINDOW | {"use_sliding_window": True}, (0, 0, 0, 100)),
        (
            {"model_type": "mistral", "layer_types": ["sliding_attention", "full_attention"] * 2},
            (4096, 0, 4096, 0),
        ),
    ],
)
def test_each_layer_has_its_window(tmp_path, edit, windows):
    assert read(tmp_path, **edit).windows == windows


def test_harmless_keys_pass(tmp_path):
    extras = {
        "_name_or_path": "acme/model",
        "hidden_size": 2048.0,
        "pretraining_tp": 2,
        "rope_interleaved": False,
        "transformers.js_config": {"kv_cache_dtype": {"fp16": "float16"}},
        "unsloth_fixed": True,
        "use_mrope": False,
        "quantization_config": None,
    }
    assert read(tmp_path, **extras) == read(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling.Mine"}}, "auto_map"),
        ({"quantization_config": {"quant_method": "awq"}}, "AWQ"),
        ({"quantization_config": {"quant_method": "gptq"}}, "GPTQ"),
        ({"quantization_config": {"load_in_8bit": True}}, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "fp8"}}, "fp8"),
        ({"hidden_act": "gelu"}, "hidden_act: gelu"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"mrope_section": [8, 8]}}, "mrope_section"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "rope_scaling.*yarn"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1.0}}, "high_freq_factor"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"model_type": "mixtral", "residual_multiplier": 0.2}, "residual_multiplier"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"model_type": "qwen3_moe", "num_experts": 100_000}, "limit is 65,536"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 0}, "decoder_sparse_step"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling"),
        ({"layer_types": ["linear_attention"] * 4}, "linear_attention"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        (
            {"model_type": "mixtral", "sliding_window": 9, "layer_types": ["full_attention"] * 4},
            "layer_types",
        ),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
        ({"head_dim": 63}, "head_dim"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"rope_theta": 1e300}, "rope_theta"),
        ({"vocab_size": -1}, "vocab_size"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
    ],
)
def test_what_the_engine_lacks_is_refused_by_name(tmp_path, edit, message):
    with pytest.raises(InvalidInput, match=message):
        read(tmp_path, **edit)


KEYS = [*Config.__struct_fields__, *NEUTRAL_VALUES, "architectures", "auto_map"]
ROPES = st.dictionaries(st.sampled_from([*LLAMA3, "type", "rope_theta"]), JSON_VALUES, max_size=2)


def test_any_config_is_sound_or_refused(tmp_path):
    outcomes = Counter()

    @settings(max_examples=200, deadline=None, derandomize=True, database=None)
    @given(
        st.dictionaries(st.sampled_from(KEYS), JSON_VALUES, min_size=1, max_size=2)
        | ROPES.map(lambda rope: {"rope_scaling": LLAMA3 | rope})
    )
    def check(edit):
        try:
            architecture = read(tmp_path, **edit)
        except InvalidInput as error:
            assert error.message.isprintable()
            outcomes["refused"] += 1
        else:
            assert np.isfinite(architecture.rope_frequencies).all()
            assert len(architecture.rope_frequencies) * 2 == architecture.head_size
            assert len(architecture.windows) == architecture.layers
            outcomes["read"] += 1

    check()
    assert min(outcomes["refused"], outcomes["read"]) >= 10, outcomes
