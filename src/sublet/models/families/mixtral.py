"""Mixtral: Mistral with experts in every layer."""

from typing import ClassVar

from sublet.models.families.mistral import Mistral
from sublet.models.family import Epsilon, Tensors
from sublet.models.rope import Factor
from sublet.models.spec import Experts, Positions, Width
from sublet.models.tensor_names import MIXTRAL_PROJECTIONS


class Mixtral(Mistral, kw_only=True):
    model_type = "mixtral"
    model_class = "MixtralForCausalLM"
    wrappers: ClassVar[dict[str, str]] = {}

    rms_norm_eps: Epsilon = 1e-5
    rope_theta: Factor | None = 1e6
    sliding_window: Positions | None = None
    num_local_experts: Width = 8
    num_experts: Width | None = None  # another spelling
    num_experts_per_tok: Width = 2

    def mlp(self, index: int) -> Experts:
        count = self.num_experts or self.num_local_experts
        return self.experts(count, self.num_experts_per_tok, self.intermediate_size)

    @staticmethod
    def as_published(tensors: Tensors) -> Tensors:
        def published(name: str) -> str:
            for theirs, ours in MIXTRAL_PROJECTIONS.items():
                name = name.replace(ours, theirs)
            return name.replace(".mlp.", ".block_sparse_moe.")

        return {published(name): values for name, values in tensors.items()}


FAMILY = Mixtral
