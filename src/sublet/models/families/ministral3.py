"""Ministral 3: Mistral with YaRN, and queries that grow with their position."""

from sublet.models.families.mistral import Mistral
from sublet.models.family import Epsilon
from sublet.models.rope import ORIGINAL
from sublet.models.spec import Positions, Width

DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    ORIGINAL: 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Ministral3(Mistral, kw_only=True):
    model_type = "ministral3"
    model_class = "Ministral3ForCausalLM"
    default_rope = DEFAULT_ROPE
    rope_keys = ("llama_4_scaling_beta", ORIGINAL)
    harmless_rope_keys = ("max_position_embeddings",)

    head_dim: Width | None = 128
    max_position_embeddings: Positions = 262_144
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Positions | None = None

    def slides(self, index: int) -> bool:
        self.refuse_mixed_layers()
        return True


FAMILY = Ministral3
