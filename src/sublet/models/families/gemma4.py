"""Gemma 4: wider heads where there is no window, shared KV, and an embedding for each layer.

Its mixture keeps the plain MLP, as a shared expert.
"""

import math
import re
from collections import defaultdict
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from sublet import limits
from sublet.models.families.gemma3 import Gemma3
from sublet.models.family import Family, Tensors, TwoRopes, refusal
from sublet.models.rope import Factor
from sublet.models.spec import (
    Architecture,
    Attention,
    Experts,
    Layer,
    Mlp,
    Multipliers,
    Positions,
    VocabSize,
    Width,
)
from sublet.models.tensor_names import bare

FULL_EVERY = 6
EXPERT = re.compile(r"(.+)\.mlp\.experts\.(\d+)\.(\w+)\.weight")


class Heads(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    head_dim: Width | None = None
    num_key_value_heads: Width | None = None


class Gemma4(TwoRopes, kw_only=True):
    model_type = "gemma4_text"
    model_class = "Gemma4ForCausalLM"
    wrappers: ClassVar[dict[str, str]] = {"gemma4": "Gemma4ForConditionalGeneration"}
    names = Gemma3.names
    neutral_values = Gemma3.neutral_values | {"use_bidirectional_attention": ("vision",)}
    default_rope: ClassVar[dict[str, Any]] = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
    }

    num_key_value_heads: Width | None = 4
    head_dim: Width | None = 256
    max_position_embeddings: Positions = 131_072
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    sliding_window: Positions | None = 512
    rope_theta: Factor | None = None
    final_logit_softcapping: Factor | None = None
    vocab_size_per_layer_input: VocabSize = 262_144
    hidden_size_per_layer_input: Annotated[int, Meta(ge=0)] | None = 256
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Annotated[int, Meta(ge=0)] = 0
    use_double_wide_mlp: bool = False
    per_layer_config: dict[str, Heads] | None = (
        None  # newer transformers save this for the next two
    )
    global_head_dim: Width = 512
    num_global_key_value_heads: Width | None = None
    enable_moe_block: bool = False
    num_experts: Annotated[int, Meta(ge=0, le=limits.MAX_LAYER_WIDTH)] | None = None
    top_k_experts: Annotated[int, Meta(ge=0)] | None = None
    moe_intermediate_size: Annotated[int, Meta(ge=0, le=limits.MAX_LAYER_WIDTH)] | None = None

    def architecture(self) -> Architecture:
        if self.rope_scaling:
            raise refusal(f"it sets rope_scaling, which {self.model_class} does not have")
        if size := self.hidden_size_per_layer_input:
            if self.vocab_size_per_layer_input != self.vocab_size:
                raise refusal("vocab_size_per_layer_input must equal vocab_size")
            if size * self.num_hidden_layers > limits.MAX_LAYER_WIDTH:
                raise refusal(f"hidden_size_per_layer_input is {size:,}, which is too wide")
        plain = super().architecture()
        last: dict[bool, object] = {}
        for index, layer in enumerate(plain.layers):
            if not self._shares_kv(index):
                last[self.slides(index)] = replace(layer.mixer, shares_kv=True)
            elif layer.mixer != last.get(self.slides(index)):
                raise refusal(f"by num_kv_shared_layers, layer {index} has no layer's KV to read")
        return replace(plain, logit_cap=self.final_logit_softcapping)

    def multipliers(self) -> Multipliers:
        return Multipliers(embedding=math.sqrt(self.hidden_size))

    def layer(self, index: int) -> Layer:
        return Layer(
            self.attention(index),
            self.mlp(index),
            output_norms=True,
            input_size=self.hidden_size_per_layer_input or None,
            has_factor=True,
        )

    def mlp(self, index: int) -> Mlp | Experts:
        size = self.intermediate_size * (1 + (self.use_double_wide_mlp and self._shares_kv(index)))
        if size > limits.MAX_LAYER_WIDTH:
            raise refusal(f"use_double_wide_mlp gives an MLP of width {size:,}")
        if not self.enable_moe_block:
            return Mlp(size=size, activation="gelu_tanh")
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise refusal(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
            )
        if self.top_k_experts > self.num_experts:
            raise refusal(f"top_k_experts is more than the {self.num_experts} experts")
        return Experts(
            count=self.num_experts,
            per_token=self.top_k_experts,
            size=self.moe_intermediate_size,
            normalised=True,
            shared_size=size,
            activation="gelu_tanh",
            own_norms=True,
        )

    def attention(self, index: int) -> Attention:
        own, bias = self._heads(index), self.attention_bias
        sized = replace(
            self,
            head_dim=own.head_dim or self.head_dim,
            num_key_value_heads=own.num_key_value_heads or self.num_key_value_heads,
        )
        plain = Family.attention(sized, index)
        return replace(
            plain,
            query_factor=math.sqrt(plain.head_size),  # its scores are not scaled
            qkv_bias=bias,
            out_bias=bias,
            qk_norm=True,
            v_norm=True,
            keys_are_values=self.attention_k_eq_v and not self.slides(index),
            shares_kv=self._shares_kv(index),
        )

    def slides(self, index: int) -> bool:
        if index == self.num_hidden_layers - 1:  # whatever layer_types says, as in transformers
            return False
        return (index + 1) % FULL_EVERY != 0 if self.layer_types is None else super().slides(index)

    def sliding_theta(self) -> None:
        return None

    def _heads(self, index: int) -> Heads:
        if self.per_layer_config is not None:
            digits = len(str(self.num_hidden_layers))
            keys = (str(index).zfill(width) for width in range(1, digits + 1))
            return next(filter(None, map(self.per_layer_config.get, keys)), Heads())
        if self.slides(index):
            return Heads()
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return Heads(self.global_head_dim, kv_heads)

    def _shares_kv(self, index: int) -> bool:
        return index >= self.num_hidden_layers - self.num_kv_shared_layers

    @staticmethod
    def as_published(tensors: Tensors) -> Tensors:
        """A layer's experts are stacked, as tensor_names.py describes."""
        published: Tensors = {}
        stacks: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for name, values in tensors.items():
            if match := EXPERT.fullmatch(name):
                stack = "down_proj" if match[3] == "down_proj" else "gate_up_proj"
                stacks[f"{match[1]}.experts.{stack}"][match[2]].append(values)
            else:
                published[bare(name)] = values
        for name, experts in stacks.items():
            published[name] = np.stack([np.concatenate(parts) for parts in experts.values()])
        return published


FAMILY = Gemma4
