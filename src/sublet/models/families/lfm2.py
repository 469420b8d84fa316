"""LFM2 and LFM2.5: gated short convolutions, with attention in a few layers."""

from typing import Any, Literal

from msgspec.structs import replace

from sublet import limits
from sublet.models.family import NEUTRAL_VALUES, Epsilon, Family, refusal
from sublet.models.rope import Factor
from sublet.models.spec import (
    Architecture,
    Mixer,
    Mlp,
    Names,
    Positions,
    ShortConv,
    Taps,
    Width,
)


class Lfm2(Family, kw_only=True):
    model_type = "lfm2"
    model_class = "Lfm2ForCausalLM"
    names = Names(
        final_norm="model.embedding_norm",
        mixer_norm="operator_norm",
        q_norm="self_attn.q_layernorm",
        k_norm="self_attn.k_layernorm",
        out="self_attn.out_proj",
        mlp_norm="ffn_norm",
        gate="feed_forward.w1",
        up="feed_forward.w3",
        down="feed_forward.w2",
    )
    neutral_values = NEUTRAL_VALUES | {"block_use_swiglu": (True,), "use_pos_enc": (True,)}

    intermediate_size: Width = 12_288
    block_ff_dim: Width | None = None  # an older spelling, which comes first
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Factor | None = 1.0
    block_multiple_of: Width = 256
    num_key_value_heads: Width | None = 8
    max_position_embeddings: Positions = 128_000
    norm_eps: Epsilon = 1e-5
    tie_word_embeddings: bool = True
    tie_embedding: bool | None = None  # likewise
    rope_theta: Factor | None = 1e6
    conv_L_cache: Taps = 3
    conv_bias: bool = False
    layer_types: list[Literal["full_attention", "conv"]] | None = None  # type: ignore[assignment]
    full_attn_idxs: set[int] | None = None

    def architecture(self) -> Architecture:
        plain = super().architecture()
        if all(isinstance(layer.mixer, ShortConv) for layer in plain.layers):
            raise refusal("layer_types or full_attn_idxs must give some layer attention")
        is_tied = self.tie_word_embeddings if self.tie_embedding is None else self.tie_embedding
        return replace(plain, tied_head=is_tied, norm_epsilon=self.norm_eps)

    def mixer(self, index: int) -> Mixer:
        if self.layer_types is None:
            attends = self.full_attn_idxs is None or index in self.full_attn_idxs
        else:
            attends = self.kind_of(index, self.layer_types) == "full_attention"
        if attends:
            return replace(self.attention(index), qk_norm=True)
        return ShortConv(width=self.hidden_size, taps=self.conv_L_cache, bias=self.conv_bias)

    def mlp(self, index: int) -> Mlp:
        size = self.block_ff_dim or self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            size = int(2 * size / 3)
            if self.block_ffn_dim_multiplier is not None:
                size = int(self.block_ffn_dim_multiplier * size)
                size += -size % self.block_multiple_of
        if not 0 < size <= limits.MAX_LAYER_WIDTH:
            raise refusal(f"block_ff_dim and block_ffn_dim_multiplier give an MLP of width {size}")
        return Mlp(size=size)

    def keys_for_vllm(self) -> dict[str, Any]:
        widths = dict.fromkeys(("block_dim", "conv_dim"), self.hidden_size)
        return widths | {"block_ff_dim": self.block_ff_dim or self.intermediate_size}


FAMILY = Lfm2
