"""An adapter's tensors under PEFT's usual names, wherever and however its trainer saved them."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from sublet.errors import InvalidInput
from sublet.loader.checkpoint import GATHER, Checkpoint, rooted, unwrapped, weight_paths
from sublet_client.folders import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MLX_WEIGHTS,
    adapter_weights,
    check_listing,
    examples,
    names_an_adapter,
    quoted,
)

LOW_RANK = re.compile(r"\.lora_(embedding_)?[AB]\b")
# save_pretrained() takes the adapter's name out of its tensors' names, and state_dict() does not.
ADAPTER_NAME = re.compile(
    r"(\.(?:lora_(?:embedding_)?[AB]|lora_magnitude_vector|modules_to_save|trainable_tokens_delta))"
    r"\.(?!(?:weight|bias)$)([^.]+)"
)
SCORE_WEIGHT = re.compile(r"score(\.modules_to_save(\.[^.]+)?)?\.weight")
MLX_ROLES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}


class MlxCheckpoint(Checkpoint):
    """mlx-lm multiplies from the other side, so each of its matrices is PEFT's transposed."""

    def __init__(self, path: Path) -> None:
        super().__init__([path], _from_mlx)
        self.shapes = {name: shape[::-1] for name, shape in self.shapes.items()}

    def read(self, name: str) -> NDArray[Any]:
        return super().read(name).T.copy()


def is_adapter(folder: Path) -> bool:
    """A whole model with a stray adapter_config.json, as merging leaves, is no adapter."""
    names = [path.name for path in folder.iterdir()]
    if names_an_adapter(names):
        return True
    try:
        return ADAPTER_CONFIG in names and any(map(LOW_RANK.search, _open(folder).shapes))
    except InvalidInput:  # it is still arriving, or is damaged and will be refused as a model
        return False


def is_mlx(folder: Path) -> bool:
    return adapter_weights([path.name for path in folder.iterdir()]) == MLX_WEIGHTS


def open_adapter(folder: Path, is_bare: bool = False) -> Checkpoint:
    """One that `is_bare` was trained on a decoder with no head."""
    check_listing(path.name for path in folder.iterdir())
    adapter = _open(folder, rooted if is_bare else unwrapped)
    if is_bare:
        adapter.prefix = adapter.prefix.removeprefix("model.")
    if not adapter.shapes:
        raise InvalidInput(f"The adapter holds no tensors. {GATHER}")
    names = {match[2] for tensor in adapter.shapes if (match := ADAPTER_NAME.search(tensor))}
    if len(names) > 1:
        raise InvalidInput(
            f"The weights hold several adapters: {quoted(sorted(names))}. Save one alone, "
            "with save_pretrained(folder, selected_adapters=[name])."
        )
    return adapter


def score_tensor(adapter: Checkpoint) -> str:
    """A classifier's head, as it was trained."""
    own = [name for name in adapter.shapes if is_score(name) and ".original_module." not in name]
    weights = [name for name in own if SCORE_WEIGHT.fullmatch(name)]
    if others := sorted({*own} - {*weights}):
        raise InvalidInput(
            f"The classifier's head has {examples(others)}, and Sublet takes only its "
            "weight. Merge the adapter with merge_and_unload(), and deploy the whole model."
        )
    if not weights:
        raise InvalidInput(
            "The adapter has no score.weight, the head of a decoder's classifier. If it is for an "
            "encoder, such as BERT, merge it with merge_and_unload() and deploy the whole model. "
            "Otherwise train it with the task_type SEQ_CLS, which saves the head."
        )
    return max(weights, key=len)  # the trained copy, if the frozen one is there too


def is_score(tensor: str) -> bool:
    return tensor.startswith("score.")


def _open(folder: Path, rename: Callable[[str], str] = unwrapped) -> Checkpoint:
    if is_mlx(folder):
        return MlxCheckpoint(folder / MLX_WEIGHTS)
    own = folder / ADAPTER_WEIGHTS
    # Merging FSDP's shards gives an adapter the file names of a whole model.
    return Checkpoint([own] if own.exists() else weight_paths(folder), rename)


def _from_mlx(tensor: str) -> str:
    module, _, role = unwrapped(tensor).rpartition(".")
    return f"{module}.{MLX_ROLES.get(role, role)}"
