"""The text part of Qwen3-VL: Qwen3, since text has the same position on all of its RoPE's axes."""

from typing import Any, ClassVar

from sublet.models.families.qwen3 import Qwen3
from sublet.models.rope import IMAGE_AXES, Factor
from sublet.models.spec import Positions


class Qwen3Vl(Qwen3, kw_only=True):
    model_type = "qwen3_vl_text"
    wrappers: ClassVar[dict[str, str]] = {"qwen3_vl": "Qwen3VLForConditionalGeneration"}
    has_windows = False
    harmless_rope_keys = IMAGE_AXES

    max_position_embeddings: Positions = 128_000
    rope_theta: Factor | None = 500_000.0

    def keys_for_vllm(self) -> dict[str, Any]:
        """It becomes a Qwen3, which has other defaults."""
        return {
            "model_type": Qwen3.model_type,
            "max_position_embeddings": self.max_position_embeddings,
            "rope_theta": self.full_rope().rope_theta,
        }


FAMILY = Qwen3Vl
