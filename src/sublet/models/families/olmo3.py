"""OLMo 3: norms after each block and none before, and norms across all queries and all keys."""

from msgspec.structs import replace

from sublet.models.family import Epsilon, TwoRopes, refusal
from sublet.models.rope import Factor
from sublet.models.spec import Attention, Layer, Positions

THETA = 500_000.0
FULL_EVERY = 4


class Olmo3(TwoRopes, kw_only=True):
    model_type = "olmo3"
    model_class = "Olmo3ForCausalLM"

    rms_norm_eps: Epsilon = 1e-5
    attention_bias: bool = False
    sliding_window: Positions | None = 4096
    rope_theta: Factor | None = THETA

    def layer(self, index: int) -> Layer:
        return replace(super().layer(index), input_norms=False, output_norms=True)

    def attention(self, index: int) -> Attention:
        plain, bias = super().attention(index), self.attention_bias
        return replace(plain, qkv_bias=bias, out_bias=bias, qk_norm=True, norms_span_heads=True)

    def slides(self, index: int) -> bool:
        if self.layer_types is None:
            return (index + 1) % FULL_EVERY != 0
        return super().slides(index)

    def sliding_theta(self) -> float:
        if self.rope_theta != THETA and "rope_theta" not in self.rope_of("sliding_attention"):
            raise refusal(
                "transformers 4 gives rope_theta to every layer, and 5 only to those without a "
                "window. Put it in rope_parameters, under full_attention and sliding_attention"
            )
        return THETA


FAMILY = Olmo3
