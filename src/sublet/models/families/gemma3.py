"""Gemma 3: a window and a RoPE of their own in most layers, GELU, and four norms that add 1."""

import math
from typing import Annotated, Any, ClassVar

from msgspec import Meta
from msgspec.structs import replace

from sublet import limits
from sublet.models.family import NEUTRAL_VALUES, Family, refusal
from sublet.models.rope import Factor, Rope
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


class Gemma3(Family, kw_only=True):
    model_type = "gemma3_text"
    model_class = "Gemma3ForCausalLM"
    wrappers: ClassVar[dict[str, str]] = {"gemma3": "Gemma3ForConditionalGeneration"}
    names = Names(mlp_norm="pre_feedforward_layernorm")
    neutral_values = NEUTRAL_VALUES | {"hidden_activation": TANH_GELUS, "hidden_act": TANH_GELUS}
    has_windows = True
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

    def rope(self, index: int) -> Rope:
        if self.slides(index):
            given = self._rope_parameters("sliding_attention")
            return self.read_rope("rope_parameters", given, self.rope_local_base_freq)
        given = self._rope_parameters("full_attention") | (self.rope_scaling or {})
        if given.get("type", given.get("rope_type")) != given.get("rope_type"):
            raise refusal("rope_scaling has a type, which Gemma 3 reads only as rope_type")
        key = "rope_scaling" if self.rope_scaling else "rope_parameters"
        return self.read_rope(key, given, self.rope_theta)

    def _rope_parameters(self, kind: str) -> dict[str, Any]:
        parameters = self.rope_parameters or {}
        if not all(
            key in ("full_attention", "sliding_attention") and isinstance(value, dict | None)
            for key, value in parameters.items()
        ):
            raise refusal("rope_parameters must hold full_attention's and sliding_attention's")
        return parameters.get(kind) or {"rope_type": "default"}


FAMILY = Gemma3
