"""Users' safetensors files: shapes from the headers alone, and values one tensor at a time."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from sublet import limits
from sublet.errors import InvalidInput
from sublet.loader import files
from sublet.loader.codes import Codes
from sublet.loader.config import read_config
from sublet.loader.quantised import Quantised, gathered, mxfp4
from sublet.loader.saved import Saved, saved_tensors
from sublet.loader.schemes import PLAIN, Scheme
from sublet.models.tensor_names import (
    INTERLEAVED_SIGN,
    LAYER_TABLES_NORM,
    ExpertTensor,
    parts,
    text_prefix,
)
from sublet_client.folders import (
    CONVERT_QUANTISED,
    MODEL_INDEX,
    MODEL_WEIGHTS,
    adapter_weights,
    check_name,
    quoted,
)

MAX_TENSORS = 4 * limits.MAX_EXPERTS  # three for each expert, and room for all the others
MAPPED_VALUES = 1 << 23  # a larger tensor stays in its file; a mapping holds a descriptor
# What a wrapper calls the module inside it, and so adds to the names of that module's tensors.
WRAPPERS = {
    "_orig_mod",  # torch.compile
    "module",  # DataParallel, DDP and DeepSpeed
    "_fsdp_wrapped_module",
    "_fpw_module",  # FSDP, in FairScale, XLA and early PyTorch
    "_checkpoint_wrapped_module",  # activation checkpointing
    "_forward_module",  # Lightning
}
PEFT_PREFIX = re.compile(r"^(base_model\.model\.)+")  # once for each get_peft_model()
ROOTED = re.compile(r"(language_model\.)?(model|lm_head|score)\.")
SCORE_TENSOR = "score.weight"  # a classifier's head
FLAT = re.compile(r"flat_param(_\d+)?$")
GATHER = "Under DeepSpeed or FSDP, gather the weights before saving them."


def unwrapped(tensor: str) -> str:
    """A tensor's name as it would be had the model been trained bare."""
    return PEFT_PREFIX.sub("", ".".join(part for part in tensor.split(".") if part not in WRAPPERS))


def rooted(tensor: str) -> str:
    """The same, where a decoder was saved with no head, and so with no `model.` before its own."""
    return name if ROOTED.match(name := unwrapped(tensor)) else f"model.{name}"


class Checkpoint:
    """Tensors go by the names of tensor_names.py, however they were saved or quantised."""

    def __init__(
        self, paths: list[Path], rename: Callable[[str], str] = unwrapped, scheme: Scheme = PLAIN
    ) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.prefix = "model."  # what its decoder's modules began with
        self._sources: dict[str, tuple[Saved | Quantised, ExpertTensor]] = {}
        saved = [tensor for path in paths for tensor in saved_tensors(path)]
        self._saved = {tensor.name: tensor for tensor in saved}
        interleaves = any(name.endswith(INTERLEAVED_SIGN) for name in self._saved)
        norms = (tensor for tensor in saved if tensor.name.endswith(LAYER_TABLES_NORM))
        table_columns = next((math.prod(norm.shape) for norm in norms), 0)
        for tensor in gathered(saved, scheme):
            self.prefix = text_prefix(rename(tensor.name)) or self.prefix
            for part in parts(rename(tensor.name), tensor.shape, interleaves, table_columns):
                self._add(tensor, part)

    @classmethod
    def of_model(cls, folder: Path) -> Self:
        """A merge that does not unload PEFT's layers leaves each weight in its `base_layer`."""
        paths, scheme = weight_paths(folder), read_config(folder).scheme
        return cls(paths, lambda name: rooted(name).replace(".base_layer.", "."), scheme)

    def is_quantised(self, name: str) -> bool:
        tensor, part = self._sources.get(name, (None, None))
        return isinstance(tensor, Quantised) or (part is not None and part.form == "mxfp4")

    def read(self, name: str) -> NDArray[Any]:
        """The tensor in its own type, not to be changed. A quantised one's weights are float32."""
        tensor, part = self._sources[name]
        if isinstance(tensor, Quantised) or part.form == "mxfp4":
            return self.codes(name).weights()
        values = tensor.map()
        if part.place:
            values = (values.swapaxes(1, 2) if part.form == "transposed" else values)[part.place]
        values = np.array(values, order="C", copy=values.size < MAPPED_VALUES or None)
        flat = values.reshape(-1)
        if not all(
            np.isfinite(flat[at:][:MAPPED_VALUES]).all()
            for at in range(0, flat.size, MAPPED_VALUES)
        ):
            raise _diverged(tensor.name)
        return values

    def codes(self, name: str) -> Codes:
        """Of a tensor that is quantised."""
        tensor, part = self._sources[name]
        if isinstance(tensor, Saved):
            assert part.place
            scales = self._saved.get(tensor.name.removesuffix("blocks") + "scales")
            codes = mxfp4(tensor, scales, part.place)
        elif part.place:
            raise InvalidInput(
                f"The tensor {quoted([tensor.name])} holds several matrices, which are not read "
                f"once quantised. {CONVERT_QUANTISED}"
            )
        else:
            codes = tensor.codes()
        if not codes.is_finite():
            raise _diverged(tensor.name)
        return codes

    def _add(self, source: Saved | Quantised, part: ExpertTensor) -> None:
        tensor = source.name
        if 0 in part.shape or FLAT.search(tensor):
            raise InvalidInput(f"The tensor {quoted([tensor])} is empty or flattened. {GATHER}")
        if part.name in self.shapes:
            raise InvalidInput(
                f"The tensor {quoted([tensor])} is in more than one shard, or under two names."
            )
        if len(self.shapes) == MAX_TENSORS:
            raise InvalidInput(f"The weights hold more than {MAX_TENSORS:,} tensors.")
        self._sources[part.name] = (source, part)
        self.shapes[part.name] = part.shape


class ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


def shard_names(folder: Path) -> list[str]:
    index = files.parse(MODEL_INDEX, files.read_json(folder / MODEL_INDEX), ShardIndex)
    shards = sorted(set(index.weight_map.values()))
    for shard in shards:
        check_name(shard)
    return shards


def weight_paths(folder: Path) -> list[Path]:
    """One file or the shards of an index. `check_listing` refuses a folder that has both."""
    names = [path.name for path in folder.iterdir()]
    if adapter_weights(names):
        raise InvalidInput("This is an adapter, not a whole model. Deploy it on its backbone.")
    if MODEL_WEIGHTS in names:
        return [folder / MODEL_WEIGHTS]
    return [folder / shard for shard in shard_names(folder)]


def _diverged(tensor: str) -> InvalidInput:
    return InvalidInput(
        f"The tensor {quoted([tensor])} has NaN or infinite values. If the training diverged, "
        "use an earlier checkpoint."
    )
