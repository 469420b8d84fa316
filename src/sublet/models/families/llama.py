"""Llama, and the many models that are saved as one."""

from msgspec.structs import replace

from sublet.models.family import Family
from sublet.models.spec import Attention, Experts, Mlp


class Llama(Family, kw_only=True):
    model_type = "llama"
    model_class = "LlamaForCausalLM"

    attention_bias: bool = False
    mlp_bias: bool = False

    def attention(self, index: int) -> Attention:
        bias = self.attention_bias
        return replace(super().attention(index), qkv_bias=bias, out_bias=bias)

    def mlp(self, index: int) -> Mlp | Experts:
        return Mlp(size=self.intermediate_size, bias=self.mlp_bias)


FAMILY = Llama
