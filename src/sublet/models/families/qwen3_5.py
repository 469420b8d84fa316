"""Qwen3.5: the gated delta rule in most layers, gated attention in the others, norms that add 1."""

from typing import ClassVar, Literal

from msgspec.structs import replace

from sublet import limits
from sublet.models.family import NEUTRAL_VALUES, PartialRope, Tensors, refusal
from sublet.models.rope import IMAGE_AXES, Share
from sublet.models.spec import (
    Architecture,
    Attention,
    DeltaRule,
    HeadSize,
    Mixer,
    Positions,
    Taps,
    Width,
)
from sublet.models.tensor_names import bare


class Qwen35(PartialRope, kw_only=True):
    model_type = "qwen3_5_text"
    model_class = "Qwen3_5ForCausalLM"
    wrappers: ClassVar[dict[str, str]] = {"qwen3_5": "Qwen3_5ForConditionalGeneration"}
    neutral_values = NEUTRAL_VALUES | {
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
    }
    harmless_rope_keys = IMAGE_AXES
    norm_offset = 1.0

    num_key_value_heads: Width | None = 4
    head_dim: Width | None = 256
    max_position_embeddings: Positions = 32_768
    partial_rotary_factor: Share = 0.25
    attention_bias: bool = False
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None  # type: ignore[assignment]
    full_attention_interval: Width = 4
    linear_conv_kernel_dim: Taps = 4
    linear_key_head_dim: HeadSize = 128
    linear_value_head_dim: HeadSize = 128
    linear_num_key_heads: Width = 16
    linear_num_value_heads: Width = 32

    def architecture(self) -> Architecture:
        plain = super().architecture()
        if all(isinstance(layer.mixer, DeltaRule) for layer in plain.layers):
            raise refusal("layer_types or full_attention_interval must give some layer attention")
        return plain

    def mixer(self, index: int) -> Mixer:
        if self.layer_types is None:
            attends = (index + 1) % self.full_attention_interval == 0
        else:
            attends = self.kind_of(index, self.layer_types) == "full_attention"
        return self.attention(index) if attends else self._delta_rule()

    def attention(self, index: int) -> Attention:
        plain, bias = super().attention(index), self.attention_bias
        return replace(plain, qkv_bias=bias, out_bias=bias, qk_norm=True, gated=True)

    def _delta_rule(self) -> DeltaRule:
        rule = DeltaRule(
            key_heads=self.linear_num_key_heads,
            heads=self.linear_num_value_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
        )
        if rule.heads % rule.key_heads:
            raise refusal("linear_num_value_heads must be a multiple of linear_num_key_heads")
        if max(rule.channels, rule.cache.rows) > limits.MAX_LAYER_WIDTH:
            raise refusal(
                "linear_num_value_heads and the heads' sizes give a layer wider than "
                f"{limits.MAX_LAYER_WIDTH:,}"
            )
        return rule

    @staticmethod
    def as_published(tensors: Tensors) -> Tensors:
        return {bare(name): values for name, values in tensors.items()}


FAMILY = Qwen35
