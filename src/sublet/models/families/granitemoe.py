"""Granite with experts in every layer."""

import re
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sublet.models.families.granite import Granite
from sublet.models.family import Tensors
from sublet.models.spec import Experts, Width

EXPERT = re.compile(r"(.+)\.mlp\.experts\.(\d+)\.(\w+)\.weight")


class GraniteMoe(Granite, kw_only=True):
    model_type = "granitemoe"
    model_class = "GraniteMoeForCausalLM"

    num_local_experts: Width = 8
    num_experts: Width | None = None  # another spelling
    num_experts_per_tok: Width = 2

    def mlp(self, index: int) -> Experts:
        count = self.num_experts or self.num_local_experts
        return self.experts(count, self.num_experts_per_tok, self.intermediate_size)

    @staticmethod
    def as_published(tensors: Tensors) -> Tensors:
        """A layer's experts are stacked in two tensors."""
        published: Tensors = {}
        stacks: dict[str, dict[str, list[NDArray[Any]]]] = defaultdict(lambda: defaultdict(list))
        for name, values in tensors.items():
            if match := EXPERT.fullmatch(name):
                side = "output" if match[3] == "down_proj" else "input"
                stacks[f"{match[1]}.block_sparse_moe.{side}_linear.weight"][match[2]].append(values)
            else:
                published[name.replace(".mlp.gate.", ".block_sparse_moe.router.layer.")] = values
        for name, experts in stacks.items():
            published[name] = np.stack([np.concatenate(parts) for parts in experts.values()])
        return published


FAMILY = GraniteMoe
