"""The model types that Sublet serves, and what sets their config.json apart."""

from typing import Any, NamedTuple


class Family(NamedTuple):
    model_class: str
    defaults: dict[str, Any]  # transformers' own, for keys that config.json leaves out
    features: tuple[str, ...]  # keys that only some families implement


MULTIPLIER_KEYS = (
    "attention_multiplier",
    "embedding_multiplier",
    "logits_scaling",
    "residual_multiplier",
)
EXPERT_KEYS = ("num_experts", "num_local_experts")
BIAS_KEYS = ("attention_bias", "mlp_bias")
QWEN_DEFAULTS = {"max_position_embeddings": 32_768, "sliding_window": 4096}
LLAMA_DEFAULTS = {"max_position_embeddings": 2048}
MISTRAL_DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8}
QWEN_MOE_DEFAULTS = QWEN_DEFAULTS | {
    "num_key_value_heads": 4,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
}
FAMILIES = {
    "granite": Family("GraniteForCausalLM", LLAMA_DEFAULTS, MULTIPLIER_KEYS + BIAS_KEYS),
    "granitemoe": Family(
        "GraniteMoeForCausalLM", LLAMA_DEFAULTS, (*MULTIPLIER_KEYS, *EXPERT_KEYS, "attention_bias")
    ),
    "llama": Family("LlamaForCausalLM", LLAMA_DEFAULTS, BIAS_KEYS),
    "mistral": Family(
        "MistralForCausalLM", MISTRAL_DEFAULTS | {"sliding_window": 4096}, ("sliding_window",)
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        MISTRAL_DEFAULTS | {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
        (*EXPERT_KEYS, "sliding_window"),
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM", QWEN_DEFAULTS | {"num_key_value_heads": 32}, ("sliding_window",)
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        QWEN_DEFAULTS | {"num_key_value_heads": 32, "head_dim": 128},
        ("sliding_window", "attention_bias"),
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM", QWEN_MOE_DEFAULTS, (*EXPERT_KEYS, "sliding_window", "attention_bias")
    ),
}
