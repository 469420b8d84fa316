"""Which of a folder's files hold the weights that will be read. It opens none of those."""

from collections.abc import Callable, Collection
from pathlib import Path

import msgspec

from sublet.errors import InvalidInput
from sublet.loader import files
from sublet_client.folders import (
    ADAPTER_CONFIG,
    GRAPH,
    MODEL_INDEX,
    MODEL_WEIGHTS,
    MODULE_FILE,
    adapter_weights,
    check_name,
    examples,
    is_graph_part,
)


class ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


def shard_names(folder: Path) -> list[str]:
    index = files.parse(MODEL_INDEX, files.read_json(folder / MODEL_INDEX), ShardIndex)
    shards = sorted(set(index.weight_map.values()))
    for shard in shards:
        check_name(shard)
    return shards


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
    if GRAPH in offered:
        return sorted(filter(is_graph_part, offered))
    if ADAPTER_CONFIG not in offered:  # or else the weights may yet be an adapter's
        check(folder)
    if MODEL_WEIGHTS in offered:
        return [MODEL_WEIGHTS]
    shards = shard_names(folder)
    if absent := [name for name in shards if name not in offered]:
        raise InvalidInput(f"{source} lacks the shards {examples(absent)}.")
    return shards
