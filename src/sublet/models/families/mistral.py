"""Mistral: a window, and no biases."""

from typing import ClassVar

from sublet.models.family import Family
from sublet.models.spec import Positions, Width


class Mistral(Family, kw_only=True):
    model_type = "mistral"
    model_class = "MistralForCausalLM"
    wrappers: ClassVar[dict[str, str]] = {"mistral3": "Mistral3ForConditionalGeneration"}
    has_windows = True

    num_key_value_heads: Width | None = 8
    max_position_embeddings: Positions = 131_072
    sliding_window: Positions | None = 4096


FAMILY = Mistral
