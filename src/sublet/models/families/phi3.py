"""Phi-3, Phi-3.5 and Phi-4: fused projections, and a RoPE that may turn only a part of a head."""

from typing import Any

from sublet.models.family import Epsilon, PartialRope
from sublet.models.rope import Rope
from sublet.models.spec import Names, Positions

OLD_NAMES = ("su", "yarn")  # of LongRoPE


class Phi3(PartialRope, kw_only=True):
    model_type = "phi3"
    model_class = "Phi3ForCausalLM"
    adopted_code = "modeling_phi3.Phi3ForCausalLM"
    names = Names(qkv="self_attn.qkv_proj", gate_up="mlp.gate_up_proj")
    has_windows = True

    max_position_embeddings: Positions = 4096
    original_max_position_embeddings: Positions | None = 4096
    rms_norm_eps: Epsilon = 1e-5

    def slides(self, index: int) -> bool:
        self.refuse_mixed_layers()
        return True

    def read_rope(self, key: str, given: dict[str, Any] | None, theta: float | None) -> Rope:
        if given and given.get("rope_type", given.get("type")) in OLD_NAMES:
            given = given | {"rope_type": "longrope"}
        return super().read_rope(key, given, theta)


FAMILY = Phi3
