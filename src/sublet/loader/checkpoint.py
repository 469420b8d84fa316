"""Users' safetensors files: shapes from the headers alone, and values one tensor at a time."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import ml_dtypes  # noqa: F401  (gives numpy the bfloat16 that safetensors asks it for)
import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from sublet import limits
from sublet.errors import InvalidInput
from sublet.loader import files, mxfp4
from sublet.loader.files import examples, quoted
from sublet.loader.selection import shard_names
from sublet.models.tensor_names import (
    INTERLEAVED_SIGN,
    LAYER_TABLES_NORM,
    ExpertTensor,
    parts,
    text_prefix,
)

DTYPES = ("BF16", "F16", "F32")
MAX_TENSORS = 4 * limits.MAX_EXPERTS  # three for each expert, and room for all the others
LENGTH_BYTES = 8  # a file opens with the length of its header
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
FLAT = re.compile(r"flat_param(_\d+)?$")
GATHER = "Under DeepSpeed or FSDP, gather the weights before saving them."


class HeaderEntry(msgspec.Struct):
    data_offsets: tuple[int, int] = (0, 0)


def unwrapped(tensor: str) -> str:
    """A tensor's name as it would be had the model been trained bare."""
    return PEFT_PREFIX.sub("", ".".join(part for part in tensor.split(".") if part not in WRAPPERS))


class Checkpoint:
    """Tensors go by the names of tensor_names.py, however they were saved."""

    def __init__(self, paths: list[Path], rename: Callable[[str], str] = unwrapped) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.prefix = "model."  # what its decoder's modules began with
        self._sources: dict[str, tuple[Any, str, ExpertTensor]] = {}
        saved = [(file, name) for file in map(open_weights, paths) for name in file.keys()]  # noqa: SIM118
        self._files = {name: file for file, name in saved}
        interleaves = any(name.endswith(INTERLEAVED_SIGN) for name in self._files)
        norms = (file.get_slice(name) for file, name in saved if name.endswith(LAYER_TABLES_NORM))
        table_columns = next((math.prod(norm.get_shape()) for norm in norms), 0)
        for file, tensor in saved:
            self.prefix = text_prefix(rename(tensor)) or self.prefix
            shape = tuple(file.get_slice(tensor).get_shape())
            for part in parts(rename(tensor), shape, interleaves, table_columns):
                self._add(file, tensor, part)

    @classmethod
    def of_model(cls, folder: Path) -> Self:
        """A merge that does not unload PEFT's layers leaves each weight in its `base_layer`."""
        return cls(weight_paths(folder), lambda name: unwrapped(name).replace(".base_layer.", "."))

    def read(self, name: str) -> NDArray[Any]:
        """A copy of the tensor, in its own type."""
        file, name, part = self._sources[name]
        saved = file.get_slice(name)
        if part.form != "mxfp4" and (dtype := saved.get_dtype()) not in DTYPES:
            raise InvalidInput(
                f"The tensor {quoted([name])} has the type {dtype}. Save it as {', '.join(DTYPES)}."
            )
        values: NDArray[Any]
        if not part.place:
            values = file.get_tensor(name)
        elif part.form == "mxfp4":
            values = self._widened(name, *part.place)
        elif part.place[1].step:  # which safetensors cannot take
            whole = saved[part.place[0]]
            values = (whole.T if part.form == "transposed" else whole)[part.place[1]].copy()
        else:
            values = saved[part.place]
        if not np.isfinite(values).all():
            raise InvalidInput(
                f"The tensor {quoted([name])} has NaN or infinite values. If the training "
                "diverged, use an earlier checkpoint."
            )
        return values

    def _widened(self, name: str, expert: int | slice, rows: slice) -> NDArray[Any]:
        blocks, other = self._files[name].get_slice(name), name.removesuffix("blocks") + "scales"
        scales = self._files[other].get_slice(other) if other in self._files else None
        if (
            scales is None
            or {blocks.get_dtype(), scales.get_dtype()} != {"U8"}
            or blocks.get_shape() != [*scales.get_shape(), mxfp4.GROUP_BYTES]
        ):
            raise InvalidInput(
                f"The tensor {quoted([name])} is not MXFP4: that has {mxfp4.GROUP_BYTES} bytes for "
                f"each byte of {quoted([other])}."
            )
        return mxfp4.widened(blocks[expert][rows], scales[expert][rows])

    def _add(self, file: Any, tensor: str, part: ExpertTensor) -> None:
        if 0 in part.shape or FLAT.search(tensor):
            raise InvalidInput(f"The tensor {quoted([tensor])} is empty or flattened. {GATHER}")
        if part.name in self.shapes:
            raise InvalidInput(
                f"The tensor {quoted([tensor])} is in more than one shard, or under two names."
            )
        if len(self.shapes) == MAX_TENSORS:
            raise InvalidInput(f"The weights hold more than {MAX_TENSORS:,} tensors.")
        self._sources[part.name] = (file, tensor, part)
        self.shapes[part.name] = part.shape


def weight_paths(folder: Path) -> list[Path]:
    """One file or the shards of an index. `check_listing` refuses a folder that has both."""
    names = [path.name for path in folder.iterdir()]
    if files.adapter_weights(names):
        raise InvalidInput("This is an adapter, not a whole model. Deploy it on its backbone.")
    if files.MODEL_WEIGHTS in names:
        return [folder / files.MODEL_WEIGHTS]
    return [folder / shard for shard in shard_names(folder)]


def open_weights(path: Path) -> Any:
    if not path.is_file():
        raise InvalidInput(f"The folder has no {quoted([path.name])}.")
    with path.open("rb") as file:
        start = file.read(LENGTH_BYTES + 1)
    header_bytes = int.from_bytes(start[:LENGTH_BYTES], "little")
    if not start.endswith(b"{") or header_bytes > limits.MAX_CONFIG_BYTES:
        raise InvalidInput(f"{quoted([path.name])} {_what_else(start)}")
    try:
        return safe_open(path, "numpy")
    except SafetensorError as error:
        if lost := _lost_tensors(path, header_bytes):
            cause = f"is cut short, and lacks {examples(lost)}"
        else:
            cause = f"is damaged ({quoted([str(error)])})"
        raise InvalidInput(f"{quoted([path.name])} {cause}. Copy or save it again.") from None


def _what_else(start: bytes) -> str:
    if start.startswith((b"PK\3\4", b"\x80")):  # torch.save, new and old
        return f"holds pickled weights, despite its name. {files.CONVERT_PICKLE}"
    if start.startswith(b"GGUF"):
        return f"is a GGUF file, which is not supported. {files.CONVERT_QUANTISED}"
    if start.startswith(b"version h"):
        return "is a Git LFS pointer. Run `git lfs pull` to fetch the weights."
    return "is not a safetensors file." if start else "is empty."


def _lost_tensors(path: Path, header_bytes: int) -> list[str]:
    """The tensors that reach past the end of the file, which the library does not name."""
    with path.open("rb") as file:
        file.seek(LENGTH_BYTES)
        try:
            header = msgspec.json.decode(file.read(header_bytes), type=dict[str, HeaderEntry])
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return []
    data_bytes = path.stat().st_size - LENGTH_BYTES - header_bytes
    return [name for name, entry in header.items() if entry.data_offsets[1] > data_bytes]
