"""Qwen2 and Qwen2.5: biased queries, keys and values, and a window in the last layers if asked."""

from msgspec.structs import replace

from sublet.models.family import Family
from sublet.models.spec import Attention, Positions, Width


class Qwen2(Family, kw_only=True):
    model_type = "qwen2"
    model_class = "Qwen2ForCausalLM"
    has_windows = True

    num_key_value_heads: Width | None = 32
    max_position_embeddings: Positions = 32_768
    sliding_window: Positions | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28  # despite its name, the first layer with a window

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qkv_bias=True)

    def window(self) -> int | None:
        return super().window() if self.use_sliding_window else None

    def slides(self, index: int) -> bool:
        return (
            index >= self.max_window_layers if self.layer_types is None else super().slides(index)
        )


FAMILY = Qwen2
