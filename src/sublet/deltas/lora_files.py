"""An adapter's tensors under PEFT's usual names, wherever and however its trainer saved them."""

import re
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from sublet.errors import InvalidInput
from sublet.loader import files
from sublet.loader.checkpoint import GATHER, Checkpoint, unwrapped, weight_paths

LOW_RANK = re.compile(r"\.lora_(embedding_)?[AB]\b")
# save_pretrained() takes the adapter's name out of its tensors' names, and state_dict() does not.
ADAPTER_NAME = re.compile(
    r"(\.(?:lora_(?:embedding_)?[AB]|lora_magnitude_vector|modules_to_save|trainable_tokens_delta))"
    r"\.(?!(?:weight|bias)$)([^.]+)"
)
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
    if files.names_an_adapter(names):
        return True
    try:
        return files.ADAPTER_CONFIG in names and any(map(LOW_RANK.search, _open(folder).shapes))
    except InvalidInput:  # it is still arriving, or is damaged and will be refused as a model
        return False


def is_mlx(folder: Path) -> bool:
    return files.adapter_weights([path.name for path in folder.iterdir()]) == files.MLX_WEIGHTS


def open_adapter(folder: Path) -> Checkpoint:
    files.check_listing(path.name for path in folder.iterdir())
    adapter = _open(folder)
    if not adapter.shapes:
        raise InvalidInput(f"The adapter holds no tensors. {GATHER}")
    names = {match[2] for tensor in adapter.shapes if (match := ADAPTER_NAME.search(tensor))}
    if len(names) > 1:
        raise InvalidInput(
            f"The weights hold several adapters: {files.quoted(sorted(names))}. Save one alone, "
            "with save_pretrained(folder, selected_adapters=[name])."
        )
    return adapter


def _open(folder: Path) -> Checkpoint:
    if is_mlx(folder):
        return MlxCheckpoint(folder / files.MLX_WEIGHTS)
    own = folder / files.ADAPTER_WEIGHTS
    # Merging FSDP's shards gives an adapter the file names of a whole model.
    return Checkpoint([own] if own.exists() else weight_paths(folder))


def _from_mlx(tensor: str) -> str:
    module, _, role = unwrapped(tensor).rpartition(".")
    return f"{module}.{MLX_ROLES.get(role, role)}"
