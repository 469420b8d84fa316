"""Qwen3.5 with experts in every layer, and one more that all tokens share."""

from typing import ClassVar

from msgspec.structs import replace

from sublet.models.families.qwen3_5 import Qwen35
from sublet.models.spec import Experts, Width


class Qwen35Moe(Qwen35, kw_only=True):
    model_type = "qwen3_5_moe_text"
    model_class = "Qwen3_5MoeForCausalLM"
    wrappers: ClassVar[dict[str, str]] = {"qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"}
    neutral_values = Qwen35.neutral_values | {
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([],),
        "norm_topk_prob": (True,),
    }

    intermediate_size: Width = 1  # no layer has a plain MLP
    num_key_value_heads: Width | None = 2
    num_experts: Width = 256
    num_experts_per_tok: Width = 8
    moe_intermediate_size: Width = 512
    shared_expert_intermediate_size: Width = 512

    def mlp(self, index: int) -> Experts:
        routed = self.experts(
            self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        )
        return replace(routed, shared_size=self.shared_expert_intermediate_size)


FAMILY = Qwen35Moe
