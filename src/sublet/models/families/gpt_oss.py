"""gpt-oss: attention sinks, a window in every other layer, and biased, clamped experts."""

import re
from collections import defaultdict
from typing import Any, ClassVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from sublet.models.family import NEUTRAL_VALUES, Epsilon, Family, Tensors
from sublet.models.rope import ORIGINAL, Factor
from sublet.models.spec import Attention, Experts, Positions, Width
from sublet.models.tensor_names import bare

EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)\.(weight|bias)")


class GptOss(Family, kw_only=True):
    model_type = "gpt_oss"
    model_class = "GptOssForCausalLM"
    quantisations = ("mxfp4",)
    neutral_values = NEUTRAL_VALUES | {"swiglu_alpha": (1.702,), "swiglu_limit": (7,)}
    default_rope: ClassVar[dict[str, Any]] = {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        ORIGINAL: 4096,
    }
    has_windows = True

    num_key_value_heads: Width | None = 8
    head_dim: Width | None = 64
    max_position_embeddings: Positions = 131_072
    rms_norm_eps: Epsilon = 1e-5
    rope_theta: Factor | None = 150_000.0
    sliding_window: Positions | None = 128
    attention_bias: bool = True
    num_local_experts: Width = 128
    num_experts: Width | None = None  # another spelling
    num_experts_per_tok: Width = 4

    def attention(self, index: int) -> Attention:
        bias = self.attention_bias
        return replace(super().attention(index), qkv_bias=bias, out_bias=bias, sinks=True)

    def slides(self, index: int) -> bool:
        return index % 2 == 0 if self.layer_types is None else super().slides(index)

    def refuse_mixed_layers(self) -> None:
        """Unlike the other mixtures, it has them."""

    def mlp(self, index: int) -> Experts:
        count = self.num_experts or self.num_local_experts
        plain = self.experts(count, self.num_experts_per_tok, self.intermediate_size)
        return replace(plain, activation="clamped", bias=True)

    @staticmethod
    def as_published(tensors: Tensors) -> Tensors:
        """A layer's experts are stacked, as tensor_names.py describes."""
        published: Tensors = {}
        stacks: dict[str, dict[str, list[NDArray[Any]]]] = defaultdict(lambda: defaultdict(list))
        for name, values in tensors.items():
            if match := EXPERT.fullmatch(name):
                stack = "down_proj" if match[3] == "down_proj" else "gate_up_proj"
                suffix = "_bias" if match[4] == "bias" else ""
                stacks[f"{match[1]}.{stack}{suffix}"][match[2]].append(values.T)
            else:
                published[bare(name).replace(".mlp.gate.", ".mlp.router.")] = values
        for name, experts in stacks.items():
            stacked = np.stack([np.stack(parts, axis=-1) for parts in experts.values()])
            published[name] = stacked.reshape(*stacked.shape[:-2], -1)
        return published


FAMILY = GptOss
