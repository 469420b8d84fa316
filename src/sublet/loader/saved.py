"""The tensors of a safetensors file. Each is mapped only while it is used, to bound memory."""

from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from sublet import limits
from sublet.errors import InvalidInput
from sublet_client.folders import CONVERT_GGUF, CONVERT_PICKLE, examples, quoted

LENGTH_BYTES = 8  # a file opens with the length of its header
FLOATS = ("BF16", "F16", "F32")
DTYPES: dict[str, Any] = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "U8": np.uint8,
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
}


class HeaderEntry(msgspec.Struct):
    data_offsets: tuple[int, int] = (0, 0)


class Saved(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset_bytes: int

    def map(self, dtypes: tuple[str, ...] = FLOATS) -> NDArray[Any]:
        """Read-only, if it has one of these types."""
        if self.dtype not in dtypes:
            raise InvalidInput(
                f"The tensor {quoted([self.name])} has the type {self.dtype}. Save it as "
                f"{', '.join(dtypes)}."
            )
        if 0 in self.shape:
            raise InvalidInput(f"The tensor {quoted([self.name])} is empty.")
        # Given a `Path`, NumPy would resolve it, which takes longer than mapping a small tensor.
        mapped = np.memmap(str(self.path), DTYPES[self.dtype], "r", self.offset_bytes, self.shape)
        return np.asarray(mapped)


def saved_tensors(path: Path) -> list[Saved]:
    if not path.is_file():
        raise InvalidInput(f"The folder has no {quoted([path.name])}.")
    with path.open("rb") as file:
        start = file.read(LENGTH_BYTES + 1)
    header_bytes = int.from_bytes(start[:LENGTH_BYTES], "little")
    if not start.endswith(b"{") or header_bytes > limits.MAX_CONFIG_BYTES:
        raise InvalidInput(f"{quoted([path.name])} {_what_else(start)}")
    first = LENGTH_BYTES + header_bytes
    try:
        checked: Any = safe_open(path, "numpy")
    except SafetensorError as error:
        if lost := _lost_tensors(path, header_bytes):
            cause = f"is cut short, and lacks {examples(lost)}"
        else:
            cause = f"is damaged ({quoted([str(error)])})"
        raise InvalidInput(f"{quoted([path.name])} {cause}. Copy or save it again.") from None
    if (offsets := _offsets(path, header_bytes)) is None:
        raise InvalidInput(f"{quoted([path.name])} is damaged. Copy or save it again.")
    slices = ((name, checked.get_slice(name)) for name in checked.keys())  # noqa: SIM118
    return [
        Saved(name, one.get_dtype(), tuple(one.get_shape()), path, first + offsets[name][0])
        for name, one in slices
    ]


def _what_else(start: bytes) -> str:
    if start.startswith((b"PK\3\4", b"\x80")):  # torch.save, new and old
        return f"holds pickled weights, despite its name. {CONVERT_PICKLE}"
    if start.startswith(b"GGUF"):
        return f"is a GGUF file, which is not supported. {CONVERT_GGUF}"
    if start.startswith(b"version h"):
        return "is a Git LFS pointer. Run `git lfs pull` to fetch the weights."
    return "is not a safetensors file." if start else "is empty."


def _lost_tensors(path: Path, header_bytes: int) -> list[str]:
    """The tensors that reach past the end of the file, which the library does not name."""
    data_bytes = path.stat().st_size - LENGTH_BYTES - header_bytes
    offsets = _offsets(path, header_bytes) or {}
    return [name for name, (_, end) in offsets.items() if end > data_bytes]


def _offsets(path: Path, header_bytes: int) -> dict[str, tuple[int, int]] | None:
    with path.open("rb") as file:
        file.seek(LENGTH_BYTES)
        try:
            header = msgspec.json.decode(
                file.read(header_bytes), type=dict[str, HeaderEntry | None]
            )
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return None
    return {name: entry.data_offsets for name, entry in header.items() if entry}
