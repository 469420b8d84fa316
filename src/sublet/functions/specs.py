"""What a build is asked to make. A spec is stored with its job, so it holds no secret."""

from typing import Literal

import msgspec

from sublet.billing.money import Prices
from sublet.deltas.presets import Preset
from sublet.errors import InvalidInput
from sublet.loader.files import Pooling
from sublet.loader.weights import Precision
from sublet.protocol.slo import Slo

LanguageKind = Literal["lora", "delta", "model"]
Kind = Literal[LanguageKind, "embedding"]
Compression = Literal[Preset, "none"]


class BackboneSpec(msgspec.Struct, frozen=True, kw_only=True, tag="backbone/1"):
    name: str
    source: str | None  # a hub id; None for uploaded files
    precision: Precision
    context_tokens: int | None
    prices: Prices


class FunctionSpec(msgspec.Struct, frozen=True, kw_only=True, tag="function/1"):
    tenant_id: str
    name: str
    source: str | None
    backbone: str | None  # None for whichever fits an adapter, or for a model of its own
    isolated: bool
    keep_alive_s: float
    slo: Slo
    compression: Compression | None
    max_kl: float | None
    calibration: bool  # whether a file came with it
    pooling: Pooling | None = None  # these two overrule an embedding model's own files
    normalize: bool | None = None

    def check_options(self, is_graph: bool) -> None:
        """Embedding models and language models each have options of their own."""
        if is_graph:
            options = ("backbone", "compression", "max_kl")
            given = {option: getattr(self, option) is not None for option in options}
            given["calibration"] = self.calibration
            _refuse(given, "means nothing for an embedding model. Leave it out")
        else:
            given = {"pooling": self.pooling is not None, "normalize": self.normalize is not None}
            _refuse(given, "is for embedding models in ONNX. Leave it out")

    def kind(self, is_adapter: bool) -> LanguageKind:
        """What safetensors become. Options that would mean nothing for it are refused."""
        tuning = {"max_kl": self.max_kl is not None, "calibration": self.calibration}
        if is_adapter:
            given = {"compression": self.compression is not None} | tuning
            _refuse(given, "is for full fine-tunes, and this is a LoRA adapter. Leave it out")
            return "lora"
        if self.compression == "none":
            _refuse(tuning, "has no effect when compression is 'none'. Leave it out")
            return "model"
        if self.backbone is None:
            given = {"compression": self.compression is not None} | tuning
            _refuse(given, "needs the backbone that was fine-tuned. Name it with --backbone")
            return "model"
        return "delta"


Spec = BackboneSpec | FunctionSpec


def _refuse(given: dict[str, bool], cause: str) -> None:
    for option, is_given in given.items():
        if is_given:
            raise InvalidInput(f"The option {option} {cause}.", param=option)
