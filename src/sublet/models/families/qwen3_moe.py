"""Qwen3 with experts in some or all of its layers."""

from sublet.models.families.qwen3 import Qwen3
from sublet.models.family import Family
from sublet.models.spec import Experts, Mlp, Width


class Qwen3Moe(Qwen3, kw_only=True):
    model_type = "qwen3_moe"
    model_class = "Qwen3MoeForCausalLM"

    num_key_value_heads: Width | None = 4
    head_dim: Width | None = None
    num_local_experts: Width = 128
    num_experts: Width | None = None  # another spelling
    num_experts_per_tok: Width = 8
    moe_intermediate_size: Width = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Width = 1
    mlp_only_layers: set[int] | None = None

    def slides(self, index: int) -> bool:
        return Family.slides(self, index)  # it ignores max_window_layers

    def mlp(self, index: int) -> Mlp | Experts:
        count, size = self.num_experts or self.num_local_experts, self.moe_intermediate_size
        experts = self.experts(count, self.num_experts_per_tok, size, self.norm_topk_prob)
        is_dense = (index + 1) % self.decoder_sparse_step or index in (self.mlp_only_layers or ())
        return super().mlp(index) if is_dense else experts


FAMILY = Qwen3Moe
