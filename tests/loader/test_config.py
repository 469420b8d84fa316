import dataclasses
import json
import re
from collections import Counter

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sublet.errors import InvalidInput
from sublet.loader.config import WRAPPED, read_architecture
from sublet.models.families import FAMILIES
from sublet.models.rope import KNOWN_KEYS, rotation
from sublet.models.spec import Attention
from sublet.models.tensor_names import bare
from sublet.models.version1 import decode_architecture
from testbed import models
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
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
LONGROPE = {"short_factor": [1 + at / 9 for at in range(24)], "long_factor": [30.0] * 24}
ONE_LONG_FACTOR = {"type": "longrope", "long_factor": [30.0]}
PHI4_MINI = LONG | {
    "model_type": "phi3",
    "auto_map": {
        "AutoModelForCausalLM": "microsoft/Phi-4-mini-instruct--modeling_phi3.Phi3ForCausalLM"
    },
    "partial_rotary_factor": 0.75,
    "rope_scaling": LONGROPE | {"type": "longrope"},
    "sliding_window": 262_144,
}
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
        *(
            {"model_type": family}
            for family in ("gpt_oss", "ministral", "ministral3", "phi3", "smollm3")
        ),
        {"model_type": "qwen3", "rope_scaling": YARN, "rope_theta": 1e6} | LONG,
        {"rope_scaling": YARN | {"truncate": False, "beta_fast": 20, "beta_slow": 2}} | LONG,
        {"rope_scaling": YARN | {"factor": None, "attention_factor": 1.5}} | LONG,
        {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}} | LONG,
        {"rope_scaling": YARN | {"mscale": 0.7, "beta_fast": 1e5, "beta_slow": 1e5}} | LONG,
        PHI4_MINI,
        PHI4_MINI | {"rope_scaling": LONGROPE | {"type": "yarn", "factor": 3.0}},
        {"rope_theta": 5.0, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    ],
)
def test_a_config_reads_as_in_transformers(tmp_path, edit):
    from transformers import AutoConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    ours, theirs = read(tmp_path, **edit), AutoConfig.from_pretrained(tmp_path)

    attention, expected = ours.layers[0].mixer, LlamaRotaryEmbedding(theirs)
    turns = rotation(attention.rope, attention.head_size)
    np.testing.assert_allclose(turns.frequencies, expected.inv_freq, rtol=2e-6)
    assert turns.gain == pytest.approx(expected.attention_scaling)
    assert turns.growth == theirs.rope_parameters.get("llama_4_scaling_beta", 0)
    assert attention.kv_heads == theirs.num_key_value_heads
    assert ours.max_positions == theirs.max_position_embeddings
    assert ours.norm_epsilon == theirs.rms_norm_eps
    assert ours.tied_head == theirs.tie_word_embeddings


def test_yarn_lengthens_the_context(tmp_path):
    qwen = read(tmp_path, model_type="qwen2", rope_scaling=YARN, max_position_embeddings=32_768)
    assert qwen.max_positions == 131_072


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
    assert tuple(layer.mixer.window or 0 for layer in read(tmp_path, **edit).layers) == windows


# As the published checkpoints have them, from before transformers 5.
GEMMA_4B = {
    "model_type": "gemma3",
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    },
}
GEMMA_1B = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "rope_local_base_freq": 20_000,
    "rope_theta": 2_000_000,
    "sliding_window": 512,
    "sliding_window_pattern": 6,
}
GEMMA4 = {"model_type": "gemma4_text", "vocab_size_per_layer_input": 1000}
LFM2 = {"model_type": "lfm2", "block_ff_dim": 6656, "full_attn_idxs": [1, 3], "rope_theta": 5e5}


@pytest.mark.parametrize(
    "edit",
    [
        GEMMA_4B,
        GEMMA_1B,
        GEMMA_1B | {"sliding_window_pattern": 2, "query_pre_attn_scalar": 168},
        {"model_type": "olmo3", "rope_theta": 500_000, "rope_scaling": YARN | {"rope_type": "yarn"}}
        | LONG,
        {"model_type": "ministral", "architectures": ["MistralForCausalLM"], "head_dim": 64},
        {
            "model_type": "mistral3",
            "text_config": BASE | {"model_type": "ministral", "head_dim": 64},
            "tie_word_embeddings": False,
        },
        GEMMA4
        | {"num_hidden_layers": 18, "num_kv_shared_layers": 7, "hidden_size_per_layer_input": 0},
        GEMMA4
        | {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 2,
            "hidden_size_per_layer_input": 0,
        },
        GEMMA4
        | {
            "num_hidden_layers": 12,
            "per_layer_config": {"05": {"head_dim": 64}, "11": {"head_dim": 64}},
            "hidden_size_per_layer_input": 0,
        },
        LFM2,
        LFM2 | {"block_ffn_dim_multiplier": 1.3, "tie_embedding": False, "norm_eps": 1e-4},
        LFM2 | {"conv_L_cache": 5, "conv_bias": True},
        LFM2 | {"block_auto_adjust_ff_dim": False},
    ],
)
def test_layers_are_those_that_transformers_builds(tmp_path, edit):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    ours, config = read(tmp_path, **edit), AutoConfig.from_pretrained(tmp_path).get_text_config()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    rotary = type(model.model.rotary_emb)(config)

    shapes = {name: tuple(weight.shape) for name, weight in model.state_dict().items()}
    assert shapes == {bare(f"{name}.weight"): one.shape for name, one in ours.modules().items()} | {
        f"{name}.bias": one.shape[:1] for name, one in ours.modules().items() if one.has_bias
    }
    assert ours.tied_head == config.tie_word_embeddings
    assert ours.norm_epsilon == (getattr(config, "norm_eps", None) or config.rms_norm_eps)
    for layer, theirs, kind in zip(
        ours.layers, model.model.layers, config.layer_types, strict=True
    ):
        if isinstance(mixer := layer.mixer, Attention):
            expected = getattr(rotary, f"{kind}_inv_freq", getattr(rotary, "inv_freq", None))
            np.testing.assert_allclose(
                rotation(mixer.rope, mixer.head_size).frequencies, expected, rtol=3e-6
            )
            assert mixer.window == getattr(theirs.self_attn, "sliding_window", None)
            scaling = mixer.query_factor / mixer.head_size**0.5
            assert scaling == pytest.approx(theirs.self_attn.scaling)


# They bear only on training, on generation's defaults or on what a model returns.
HARMLESS = {
    *("attention_dropout", "initializer_range", "pretraining_tp", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    *("embd_pdrop", "resid_pdrop"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
}


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_every_key_of_a_family_is_read_or_refused_or_harmless(family):
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    theirs, common = (
        {field.name for field in dataclasses.fields(config)}
        for config in (CONFIG_MAPPING[family.model_type], PreTrainedConfig)
    )
    assert len(theirs - common) > 10
    assert theirs - common - {*family.__struct_fields__, *family.neutral_values} <= HARMLESS


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_every_other_key_of_a_vision_model_is_about_images(wrapper):
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    theirs, common = (
        {field.name for field in dataclasses.fields(config)}
        for config in (CONFIG_MAPPING[wrapper], PreTrainedConfig)
    )
    others = theirs - common - HARMLESS - {"text_config", "tie_word_embeddings"}
    about_images = re.compile(r"image|vision|video|projector|spatial|audio|^[be]o[ia]_token")
    assert others and all(map(about_images.search, others)), others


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
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling.Mine"}}, "auto_map"),
        ({"quantization_config": {"load_in_8bit": True}}, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "mxfp4"),
        ({"model_type": "gpt_oss", "swiglu_limit": 9.0}, "swiglu_limit"),
        (GEMMA4 | {"enable_moe_block": True}, "enable_moe_block needs num_experts"),
        (GEMMA4 | models.GEMMA4_MIXTURE | {"top_k_experts": 4}, "more than the 3 experts"),
        (GEMMA4 | {"use_bidirectional_attention": "all"}, "bidirectional"),
        (GEMMA4 | {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        (GEMMA4 | {"per_layer_config": {"1": {"sliding_window": 4}}}, "sliding_window"),
        ({"hidden_act": "gelu"}, "hidden_act: gelu"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"mrope_section": [8, 8]}}, "mrope_section"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, "rope_scaling.*dynamic"),
        ({"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_scaling": YARN, "rope_theta": 1}, "rope_theta"),
        (PHI4_MINI | {"partial_rotary_factor": 0.5}, "short_factor must have 16"),
        (PHI4_MINI | {"rope_scaling": LONGROPE | ONE_LONG_FACTOR}, "long_factor must have 24"),
        (PHI4_MINI | {"partial_rotary_factor": 0.001}, "partial_rotary_factor"),
        (PHI4_MINI | {"rope_scaling": LONGROPE | {"type": "su", "long_mscale": 2}}, "long_mscale"),
        (PHI4_MINI | {"auto_map": {"AutoModelForCausalLM": "mine.Phi3ForCausalLM"}}, "auto_map"),
        ({"model_type": "qwen3_5_text", "attn_output_gate": False}, "attn_output_gate"),
        ({"model_type": "qwen3_5_text", "full_attention_interval": 9}, "some layer attention"),
        ({"model_type": "qwen3_5_text", "linear_num_key_heads": 5}, "linear_num_key_heads"),
        ({"model_type": "qwen3_5_moe_text", "norm_topk_prob": False}, "norm_topk_prob"),
        ({"model_type": "olmo3", "rope_theta": 1e4}, "rope_theta"),
        ({"model_type": "olmo3", "rope_scaling": YARN}, "rope_type"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
        (
            {
                "model_type": "mistral3",
                "text_config": {"quantization_config": {"quant_method": "hqq"}},
            },
            "hqq",
        ),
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
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"model_type": "gemma3_text", "hidden_activation": "gelu"}, "hidden_activation"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 5}}, "rope_parameters"),
        ({"model_type": "gemma3", "text_config": {"model_type": "llama"}}, "text_config"),
        ({"model_type": "lfm2", "block_use_swiglu": False}, "block_use_swiglu"),
        ({"model_type": "lfm2", "layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        ({"model_type": "lfm2", "full_attn_idxs": []}, "some layer attention"),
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


KEYS = sorted(
    {key for one in FAMILIES.values() for key in (*one.__struct_fields__, *one.neutral_values)}
    | {"model_type", "architectures", "auto_map", "text_config"}
)
ROPES = st.dictionaries(
    st.sampled_from([*sorted(KNOWN_KEYS), "rope_type", "type", "rope_theta"]),
    JSON_VALUES,
    max_size=2,
)


def test_any_config_is_sound_or_refused(tmp_path):
    outcomes = Counter()

    @settings(max_examples=400, deadline=None, derandomize=True, database=None)
    @given(
        st.sampled_from([*FAMILIES, *WRAPPED]),
        st.dictionaries(st.sampled_from(KEYS), JSON_VALUES, min_size=1, max_size=2)
        | ROPES.map(lambda rope: {"rope_scaling": LLAMA3 | rope})
        | ROPES.map(lambda rope: {"rope_scaling": YARN | rope}),
    )
    def check(family, edit):
        try:
            architecture = read(tmp_path, **{"model_type": family} | edit)
        except InvalidInput as error:
            assert error.message.isprintable()
            outcomes["refused"] += 1
        else:
            assert decode_architecture(msgspec.json.encode(architecture)) == architecture
            for mixer in {layer.mixer for layer in architecture.layers}:
                if isinstance(mixer, Attention):
                    assert np.isfinite(rotation(mixer.rope, mixer.head_size).frequencies).all()
            outcomes["read"] += 1

    check()
    assert min(outcomes["refused"], outcomes["read"]) >= 10, outcomes
