"""SmolLM3: Llama with no RoPE in every fourth layer."""

from sublet.models.families.llama import Llama
from sublet.models.family import refusal
from sublet.models.rope import Factor, Rope
from sublet.models.spec import Positions, Width


class SmolLm3(Llama, kw_only=True):
    model_type = "smollm3"
    model_class = "SmolLM3ForCausalLM"
    has_windows = True

    num_key_value_heads: Width | None = 4
    max_position_embeddings: Positions = 32_768
    tie_word_embeddings: bool = True
    rope_theta: Factor | None = 2e6
    no_rope_layers: list[int] | None = None  # despite its name, 1 where a layer has RoPE
    no_rope_layer_interval: Width = 4
    use_sliding_window: bool = False

    def rope(self, index: int) -> Rope | None:
        return self.full_rope() if self._turns(index) else None

    def slides(self, index: int) -> bool:
        if self.layer_types is None:
            return self.use_sliding_window and not self._turns(index)
        slides = super().slides(index)
        if slides and self.window() and not self.use_sliding_window:
            # In transformers it then depends on the attention kernel.
            raise refusal("layer_types has sliding_attention, but use_sliding_window is off")
        return slides

    def _turns(self, index: int) -> bool:
        if self.no_rope_layers is None:
            return (index + 1) % self.no_rope_layer_interval != 0
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise refusal(f"no_rope_layers must list all {self.num_hidden_layers} layers")
        return bool(self.no_rope_layers[index])


FAMILY = SmolLm3
