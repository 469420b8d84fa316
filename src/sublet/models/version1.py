"""The architectures that packed files of version 1 and their rows hold: one block, repeated.

Each becomes the config.json that it was read from, for its family to read again.
"""

import math
from typing import Any

import msgspec

from sublet.models.families import FAMILIES
from sublet.models.spec import Architecture, Foreign


class Experts(msgspec.Struct, frozen=True):
    layers: tuple[int, ...]
    count: int
    per_token: int
    mlp_size: int
    normalised: bool


class Uniform(msgspec.Struct, frozen=True, tag="decoder"):
    family: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    max_positions: int
    rope_settings: tuple[tuple[str, str | float], ...]
    windows: tuple[int, ...]  # for each layer; 0 for none
    tied_head: bool
    out_bias: bool
    mlp_bias: bool
    experts: Experts | None
    multipliers: dict[str, float]

    def architecture(self) -> Architecture:
        return msgspec.convert(self.config(), FAMILIES[self.family]).architecture()

    def config(self) -> dict[str, Any]:
        window = max(self.windows)
        config: dict[str, Any] = {
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.mlp_size,
            "num_hidden_layers": len(self.windows),
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "rms_norm_eps": self.norm_epsilon,
            "max_position_embeddings": self.max_positions,
            "rope_parameters": {
                key: int(value) if key.endswith("embeddings") else value
                for key, value in self.rope_settings
            },
            "tie_word_embeddings": self.tied_head,
            "attention_bias": self.out_bias,
            "mlp_bias": self.mlp_bias,
            "attention_multiplier": self.multipliers["query"] / math.sqrt(self.head_size),
            "embedding_multiplier": self.multipliers["embedding"],
            "logits_scaling": 1 / self.multipliers["logits"],
            "residual_multiplier": self.multipliers["residual"],
            "sliding_window": window or None,
            "use_sliding_window": bool(window),
            "max_window_layers": self.windows.index(window) if window else len(self.windows),
        }
        if min(self.windows) < window:
            kinds = ("sliding_attention" if size else "full_attention" for size in self.windows)
            config["layer_types"] = list(kinds)
        if experts := self.experts:
            config |= {
                "num_experts" if self.family == "qwen3_moe" else "num_local_experts": experts.count,
                "num_experts_per_tok": experts.per_token,
                "moe_intermediate_size": experts.mlp_size,
                "norm_topk_prob": experts.normalised,
                "mlp_only_layers": sorted(set(range(len(self.windows))) - set(experts.layers)),
            }
        read = FAMILIES[self.family].__struct_fields__
        return {key: value for key, value in config.items() if key in read}


_ROWS = msgspec.json.Decoder(Architecture | Foreign | Uniform)


def decode_architecture(row: str) -> Architecture | Foreign:
    """From the JSON that any release wrote."""
    stored: Architecture | Foreign | Uniform = _ROWS.decode(row)
    return stored.architecture() if isinstance(stored, Uniform) else stored
