"""Qwen3: Qwen2 with normalised queries and keys in place of its biases."""

from msgspec.structs import replace

from sublet.models.families.qwen2 import Qwen2
from sublet.models.spec import Attention, Width


class Qwen3(Qwen2, kw_only=True):
    model_type = "qwen3"
    model_class = "Qwen3ForCausalLM"

    head_dim: Width | None = 128
    attention_bias: bool = False

    def attention(self, index: int) -> Attention:
        bias = self.attention_bias
        return replace(super().attention(index), qkv_bias=bias, out_bias=bias, qk_norm=True)


FAMILY = Qwen3
