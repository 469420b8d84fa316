"""A packed model's config.json again, with room for what a variant changes."""

import math
from typing import Any

import msgspec

from sublet.errors import InvalidInput
from sublet.loader.weights import Model
from sublet.models.families import FAMILIES
from sublet.models.rope import IMAGE_AXES
from sublet.models.spec import Architecture


class MergedConfig:
    def __init__(self, model: Model, vocab_size: int, is_tied: bool, biased: set[str]) -> None:
        """`biased` are the params that must have a bias."""
        self._family = FAMILIES[model.architecture.family]
        self._settings = model.settings() | {"vocab_size": vocab_size}
        # Some families have more than one key for it.
        for key in ("tie_word_embeddings", *filter(_ties, self._settings)):
            self._settings[key] = is_tied
        for key in self._family.__struct_fields__:
            if key.endswith("_bias") and self._unbiased(biased, key) < self._unbiased(biased):
                self._settings[key] = True
        if lacking := self._unbiased(biased):
            raise InvalidInput(
                f"This adapter adds biases (lora_bias), and vLLM's {self._family.model_type} has "
                f"none in {min(lacking)}. Only Sublet's own engine can run it."
            )
        self.architecture = self._read(self._settings)

    def json(self, dtype: str) -> bytes:
        family = msgspec.convert(self._settings, self._family)
        config: dict[str, Any] = {
            "architectures": [family.model_class],
            "model_type": family.model_type,
            "dtype": dtype,
            # Each request names its own end tokens.
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        }
        if obstacle := export_obstacle(self.architecture, self._settings):
            raise InvalidInput(f"{obstacle} Only Sublet's own engine can run it.")
        config |= self._settings | family.keys_for_vllm()
        for key in ("rope_scaling", "rope_parameters"):
            if config.get(key):
                config[key] = _rope_for_vllm(config[key])
        return msgspec.json.encode(config)

    def _unbiased(self, params: set[str], *switched_on: str) -> set[str]:
        modules = self._read(self._settings | dict.fromkeys(switched_on, True)).modules()
        return {name for name, one in modules.items() if one.param in params and not one.has_bias}

    def _read(self, settings: dict[str, Any]) -> Architecture:
        return msgspec.convert(settings, self._family).architecture()


def export_obstacle(architecture: Architecture, settings: dict[str, Any]) -> str | None:
    """Why a packed model cannot be written out for vLLM, if it cannot."""
    if architecture.layer_input_size:
        return (
            "This model has an embedding for each layer (hidden_size_per_layer_input), which is "
            "not exported to vLLM."
        )
    # Releases of vLLM differ in whether they read these, and pass over them in silence.
    family = msgspec.convert(settings, FAMILIES[architecture.family])
    rope = family.full_rope()
    implied = family.max_position_embeddings / rope.original_max_position_embeddings
    usual_gain = rope.usual_gain(implied if rope.rope_type == "longrope" else rope.factor)
    if rope.llama_4_scaling_beta or not math.isclose(rope.gain, usual_gain, rel_tol=1e-4):
        keys = "llama_4_scaling_beta" if rope.llama_4_scaling_beta else "attention_factor or mscale"
        return f"This model's RoPE sets {keys}, which vLLM may ignore."
    return None


def _rope_for_vllm(rope: dict[str, Any]) -> dict[str, Any]:
    """vLLM would ask for an image's positions."""
    return {key: value for key, value in rope.items() if key not in IMAGE_AXES}


def _ties(key: str) -> bool:
    return key.startswith("tie_")
