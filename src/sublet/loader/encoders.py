"""An encoder's checkpoint: its config, its tensors, and its classifier's head."""

import re
from pathlib import Path

import numpy as np

from sublet.errors import InvalidInput
from sublet.loader import files
from sublet.loader.checkpoint import Checkpoint, unwrapped, weight_paths
from sublet.loader.config import refuse_own_code
from sublet.loader.heads import Activation, Layer
from sublet.loader.matrix import Floats
from sublet.models.encoders import ENCODERS, Bert, ModernBert
from sublet.models.family import refusal
from sublet_client.folders import MODEL_CONFIG, examples, quoted

SERVED_CLASSES = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")
BASE_PREFIX = re.compile(r"^(bert|roberta|distilbert|model)\.")
# Buffers, and the heads of pre-training or of another task.
UNREAD = re.compile(
    r"embeddings\.(position|token_type)_ids$"
    r"|(pooler|cls|lm_head|vocab_\w+|head|decoder|classifier|pre_classifier)\."
)


def is_encoder(folder: Path) -> bool:
    path = folder / MODEL_CONFIG
    return path.exists() and str(files.read_json(path).get("model_type")) in ENCODERS


def read_encoder(folder: Path) -> Bert | ModernBert:
    raw = files.read_json(folder / MODEL_CONFIG)
    refuse_own_code(raw, "AutoModel", "model of transformers")
    classes = files.parse(MODEL_CONFIG, raw.get("architectures") or [], list[str])
    if others := [name for name in classes if not name.endswith(SERVED_CLASSES)]:
        raise refusal(
            f"it has the architectures {quoted(others)}. Sublet serves an encoder as an embedding "
            "model, or as a classifier of whole texts (...ForSequenceClassification)"
        )
    for key in ("is_decoder", "add_cross_attention", "pruned_heads", "quantization_config"):
        if raw.get(key):
            raise refusal(f"it sets {key}, which is not implemented for encoders")
    return files.parse(MODEL_CONFIG, raw, ENCODERS[raw["model_type"]])


class Tensors:
    """By their names in the bare encoder. Each is checked against the shape that is asked for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._unread = checkpoint, set(checkpoint.shapes)

    @classmethod
    def of_encoder(cls, folder: Path) -> "Tensors":
        def rename(tensor: str) -> str:
            name = BASE_PREFIX.sub("", unwrapped(tensor).replace(".base_layer.", "."))
            return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

        return cls(Checkpoint(weight_paths(folder), rename))

    def read(self, name: str, *shape: int | None) -> Floats:
        """None stands for any size."""
        if (found := self._checkpoint.shapes.get(name)) is None:
            raise _mismatch(f"Missing: {quoted([name])}")
        if len(found) != len(shape) or any(
            size not in (None, own) for size, own in zip(shape, found, strict=True)
        ):
            wanted = ", ".join(str(size or "any") for size in shape)
            raise _mismatch(f"{quoted([name])} is {list(found[:8])}, not [{wanted}]")
        self._unread.discard(name)
        return self._checkpoint.read(name).astype(np.float32)

    def linear(
        self,
        name: str,
        outputs: int | None,
        inputs: int | None,
        has_bias: bool = True,
        activation: Activation = "identity",
    ) -> Layer:
        weight = self.read(f"{name}.weight", outputs, inputs)
        return Layer(
            weight, self.read(f"{name}.bias", len(weight)) if has_bias else None, activation
        )

    def norm(self, name: str, size: int | None, epsilon: float, has_bias: bool = True) -> Layer:
        weight = self.read(f"{name}.weight", size)
        bias = self.read(f"{name}.bias", len(weight)) if has_bias else None
        return Layer(weight, bias, epsilon=epsilon)

    def check_rest(self) -> None:
        if others := sorted(name for name in self._unread if not UNREAD.match(name)):
            raise _mismatch(f"Not part of the model: {examples(others)}")


def classifier_layers(config: Bert | ModernBert, tensors: Tensors) -> tuple[Layer, ...]:
    size = config.hidden_size
    if isinstance(config, Bert):
        first, activation, last = config.head
        return tensors.linear(first, size, size, True, activation), tensors.linear(last, None, size)
    return (
        tensors.linear(
            "head.dense", size, size, config.classifier_bias, config.classifier_activation
        ),
        tensors.norm("head.norm", size, config.norm_eps, config.norm_bias),
        tensors.linear("classifier", None, size),
    )


def _mismatch(cause: str) -> InvalidInput:
    return InvalidInput(f"The tensors do not match their config. {cause}.")
