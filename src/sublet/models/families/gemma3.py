"""Gemma 3: a window and a RoPE of their own in most layers, GELU, and four norms that add 1."""

import math
from typing import Annotated, ClassVar

from msgspec import Meta
from msgspec.structs import replace

from sublet import limits
from sublet.models.family import NEUTRAL_VALUES, TwoRopes
from sublet.models.rope import Factor
from sublet.models.spec import (
    Attention,
    Layer,
    Mlp,
    Multipliers,
    Names,
    Positions,
    VocabSize,
    Width,
)

TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")


class Gemma3(TwoRopes, kw_only=True):
    model_type = "gemma3_text"
    model_class = "Gemma3ForCausalLM"
    wrappers: ClassVar[dict[str, str]] = {"gemma3": "Gemma3ForConditionalGeneration"}
    names = Names(mlp_norm="pre_feedforward_layernorm")
    neutral_values = NEUTRAL_VALUES | {"hidden_activation": TANH_GELUS, "hidden_act": TANH_GELUS}
    norm_offset = 1.0

    # The configs of the larger models leave most of these out.
    vocab_size: VocabSize = 262_208
    hidden_size: Width = 2304
    intermediate_size: Width = 9216
    num_hidden_layers: Annotated[int, Meta(ge=1, le=limits.MAX_LAYERS)] = 26
    num_attention_heads: Width = 8
    num_key_value_heads: Width | None = 4
    head_dim: Width | None = 256
    max_position_embeddings: Positions = 131_072
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: Width = 256
    sliding_window: Positions | None = 4096
    sliding_window_pattern: Width = 6
    rope_theta: Factor | None = 1e6
    rope_local_base_freq: Factor | None = 10_000.0

    def multipliers(self) -> Multipliers:
        return Multipliers(embedding=math.sqrt(self.hidden_size))

    def layer(self, index: int) -> Layer:
        mlp = Mlp(size=self.intermediate_size, activation="gelu_tanh")
        return Layer(self.attention(index), mlp, output_norms=True)

    def attention(self, index: int) -> Attention:
        plain, bias = super().attention(index), self.attention_bias
        factor = math.sqrt(plain.head_size / self.query_pre_attn_scalar)
        return replace(plain, query_factor=factor, qkv_bias=bias, out_bias=bias, qk_norm=True)

    def slides(self, index: int) -> bool:
        if self.layer_types is None:
            return (index + 1) % self.sliding_window_pattern != 0
        return super().slides(index)

    def sliding_theta(self) -> float | None:
        return self.rope_local_base_freq


FAMILY = Gemma3
