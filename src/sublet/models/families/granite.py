"""Granite: Llama with four multipliers."""

import math
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from sublet.models.families.llama import Llama
from sublet.models.spec import Attention, Multipliers

Multiplier = Annotated[float, Meta(ge=1e-6, le=1e6)]


class Granite(Llama, kw_only=True):
    model_type = "granite"
    model_class = "GraniteForCausalLM"

    attention_multiplier: Multiplier = 1.0
    embedding_multiplier: Multiplier = 1.0
    logits_scaling: Multiplier = 1.0
    residual_multiplier: Multiplier = 1.0

    def multipliers(self) -> Multipliers:
        return Multipliers(
            embedding=self.embedding_multiplier,
            residual=self.residual_multiplier,
            logits=1 / self.logits_scaling,
        )

    def attention(self, index: int) -> Attention:
        plain = super().attention(index)
        return replace(plain, query_factor=self.attention_multiplier * math.sqrt(plain.head_size))


FAMILY = Granite
