"""A packed model's config.json again, with room for what a variant changes."""

from typing import Any

import msgspec

from sublet.errors import InvalidInput
from sublet.loader.weights import Model
from sublet.models.families import FAMILIES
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
        config = {
            "architectures": [family.model_class],
            "model_type": family.model_type,
            "dtype": dtype,
            # Each request names its own end tokens.
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        }
        return msgspec.json.encode(config | self._settings | family.keys_for_vllm())

    def _unbiased(self, params: set[str], *switched_on: str) -> set[str]:
        modules = self._read(self._settings | dict.fromkeys(switched_on, True)).modules()
        return {name for name, one in modules.items() if one.param in params and not one.has_bias}

    def _read(self, settings: dict[str, Any]) -> Architecture:
        return msgspec.convert(settings, self._family).architecture()


def _ties(key: str) -> bool:
    return key.startswith("tie_")
