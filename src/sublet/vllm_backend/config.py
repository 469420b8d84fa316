"""An Architecture as a config.json again: the inverse of `loader.config`."""

import math
from typing import Any

from sublet.errors import InvalidInput
from sublet.models.families import FAMILIES
from sublet.models.spec import Architecture


def config_of(shape: Architecture, dtype: str) -> dict[str, Any]:
    family = FAMILIES[shape.family]
    config: dict[str, Any] = {
        "architectures": [family.model_class],
        "model_type": shape.family,
        "dtype": dtype,
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.mlp_size,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "hidden_act": "silu",
        "rms_norm_eps": shape.norm_epsilon,
        "max_position_embeddings": shape.max_positions,
        "rope_parameters": {
            key: int(value) if key.endswith("embeddings") else value
            for key, value in shape.rope_settings
        },
        "tie_word_embeddings": shape.tied_head,
        # Each request names its own end tokens.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    for key, has_bias in (("attention_bias", shape.out_bias), ("mlp_bias", shape.mlp_bias)):
        if key in family.features:
            config[key] = has_bias
    if "attention_multiplier" in family.features:
        multipliers = shape.multipliers
        config |= {
            "attention_multiplier": multipliers.query / math.sqrt(shape.head_size),
            "embedding_multiplier": multipliers.embedding,
            "logits_scaling": 1 / multipliers.logits,
            "residual_multiplier": multipliers.residual,
        }
    if "sliding_window" in family.features:
        config |= _windows(shape)
    return config | _experts(shape)


def _windows(shape: Architecture) -> dict[str, Any]:
    window = max(shape.windows)
    config: dict[str, Any] = {"sliding_window": window or None}
    if shape.family.startswith("qwen"):
        first = shape.windows.index(window) if window else shape.layers
        config |= {"use_sliding_window": bool(window), "max_window_layers": first}
    if min(shape.windows) < window:
        kinds = ("sliding_attention" if size else "full_attention" for size in shape.windows)
        config["layer_types"] = list(kinds)
    return config


def _experts(shape: Architecture) -> dict[str, Any]:
    if not (experts := shape.experts):
        return {}
    if shape.family != "qwen3_moe":
        return {"num_local_experts": experts.count, "num_experts_per_tok": experts.per_token}
    return {
        "num_experts": experts.count,
        "num_experts_per_tok": experts.per_token,
        "moe_intermediate_size": experts.mlp_size,
        "norm_topk_prob": experts.normalised,
        "mlp_only_layers": sorted(set(range(shape.layers)) - set(experts.layers)),
    }


def check_bias(shape: Architecture, key: str) -> None:
    if key not in FAMILIES[shape.family].features:
        raise InvalidInput(
            f"This adapter adds biases (lora_bias), and vLLM's {shape.family} has no {key}. "
            "Only Sublet's own engine can run it."
        )
