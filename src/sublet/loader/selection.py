"""Which of a folder's files hold the weights that will be read. It opens none of those."""

import contextlib
from collections.abc import Callable, Collection
from pathlib import Path

from sublet.errors import InvalidInput
from sublet.loader import encoders
from sublet.loader.checkpoint import shard_names
from sublet_client.folders import (
    ADAPTER_CONFIG,
    GRAPH,
    MODEL_WEIGHTS,
    MODULE_FILE,
    WEIGHTS,
    adapter_weights,
    examples,
    is_graph_part,
    wanted_paths,
)


def is_export(folder: Path) -> bool:
    """Whether an ONNX graph is what this folder serves."""
    return _takes_export([path.name for path in folder.iterdir()], folder)


def weight_names(
    offered: Collection[str], folder: Path, source: str, check: Callable[[Path], object]
) -> list[str]:
    """Those to download, once the settings in `folder` show that they can be served."""
    of_modules = sorted(filter(MODULE_FILE.fullmatch, offered))
    return _own_weights(offered, folder, source, check) + of_modules


def _own_weights(
    offered: Collection[str], folder: Path, source: str, check: Callable[[Path], object]
) -> list[str]:
    if adapter := adapter_weights(offered):
        return [adapter]
    if _takes_export(offered, folder):
        return sorted(filter(is_graph_part, offered))
    if ADAPTER_CONFIG not in offered:  # or else the weights may yet be an adapter's
        check(folder)
    if MODEL_WEIGHTS in offered:
        return [MODEL_WEIGHTS]
    shards = shard_names(folder)
    if absent := [name for name in shards if name not in offered]:
        raise InvalidInput(f"{source} lacks the shards {examples(absent)}.")
    return shards


def _takes_export(names: Collection[str], folder: Path) -> bool:
    """Not beside safetensors that can be read: it may be of the model before a fine-tune."""
    if GRAPH not in wanted_paths(names):
        return False
    if any(map(WEIGHTS.fullmatch, names)) and encoders.is_encoder(folder):
        with contextlib.suppress(InvalidInput):
            encoders.read_encoder(folder)
            return False
    return True
