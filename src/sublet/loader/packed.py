"""The packed file: tensors written one at a time, then mapped read-only by every process.

    header    "SUBLET", two zero bytes, the format version (u32)
    tensors   each on a 64-byte boundary
    index     MessagePack: a struct of the writer's choosing, which refers to the tensors
    trailer   the index's offset (u64), and the XXH3 of everything before the trailer (u64)

Integers are little-endian. Readers pass over fields of an index that they do not know, so a new one
that changes what the file computes needs a new version. tests/loader/frozen.py guards the old ones.
"""

import fcntl
import hashlib
import mmap
import os
import struct
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from sublet.errors import DamagedArtifact
from sublet.loader.matrix import Format, Matrix, size_bytes
from sublet.store.artifacts import Artifacts, Stored, damaged, stamp_of, unseal

FORMAT_VERSION = 2  # a model's architecture became a list of layers
MAGIC = b"SUBLET\0\0"
HEADER = struct.Struct("<8sI")
TRAILER = struct.Struct("<QQ")
ALIGNMENT_BYTES = 64

MOST_DIMENSION = 1 << 24  # as in the kernels

Index = TypeVar("Index")
Count = Annotated[int, msgspec.Meta(ge=0)]
Dimension = Annotated[int, msgspec.Meta(ge=1, le=MOST_DIMENSION)]


class ArrayRef(msgspec.Struct, frozen=True, array_like=True):
    dtype: Literal["uint8", "uint32", "float32"]
    offset_bytes: Annotated[int, msgspec.Meta(ge=0, multiple_of=ALIGNMENT_BYTES)]
    length: Count


class MatrixRef(msgspec.Struct, frozen=True, array_like=True):
    format: Format
    rows: Dimension
    columns: Dimension
    data: ArrayRef


class PackedWriter:
    """Streams tensors to a scratch file, which is removed unless `finish` stores it."""

    def __init__(self, artifacts: Artifacts, version: int = 1) -> None:
        """`version` is that in which this kind of file last changed, so its digests last."""
        self._artifacts = artifacts
        descriptor, name = tempfile.mkstemp(dir=artifacts.scratch)
        self._path = Path(name)
        self._file = os.fdopen(descriptor, "wb")
        self._digest = hashlib.sha256()
        self._checksum = xxhash.xxh3_64()
        self._write(HEADER.pack(MAGIC, version))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()

    def array(self, values: NDArray[Any]) -> ArrayRef:
        self._write(bytes(-self._file.tell() % ALIGNMENT_BYTES))
        ref = msgspec.convert([values.dtype.name, self._file.tell(), values.size], ArrayRef)
        self._write(np.ascontiguousarray(values).data)
        return ref

    def matrix(self, matrix: Matrix) -> MatrixRef:
        return MatrixRef(matrix.format, matrix.rows, matrix.columns, self.array(matrix.data))

    def finish(self, index: msgspec.Struct) -> Stored:
        index_offset = self._file.tell()
        self._write(msgspec.msgpack.encode(index))
        self._write(TRAILER.pack(index_offset, self._checksum.intdigest()))
        stored = Stored(self._digest.hexdigest(), self._file.tell())
        self._file.close()
        self._artifacts.put(self._path, stored.digest)
        return stored

    def _write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._digest.update(data)
        self._checksum.update(data)


class PackedFile:
    """A read-only mapping, which lasts as long as this object or any tensor taken from it."""

    def __init__(self, descriptor: int, path: Path | None = None) -> None:
        self._path, self._stamp = path, stamp_of(os.fstat(descriptor))
        try:
            self._map = _map(descriptor)
            magic, version = HEADER.unpack_from(self._map)
            self._end = len(self._map) - TRAILER.size
            self._index_offset, self._checksum = TRAILER.unpack_from(self._map, self._end)
        except (ValueError, struct.error):
            raise self._damaged("is cut short") from None
        if magic != MAGIC:
            raise self._damaged("is not a packed file")
        if not 1 <= version <= FORMAT_VERSION:
            raise DamagedArtifact(f"A stored file has format {version}: it needs a newer Sublet.")

    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                # It lasts as long as the mapping, and keeps the file in a node's cache.
                fcntl.flock(file, fcntl.LOCK_SH)
                return cls(file.fileno(), path)
        except OSError as error:
            raise damaged(f"cannot be read ({error.strerror})") from None

    @property
    def size_bytes(self) -> int:
        return len(self._map)

    @property
    def has_changed(self) -> bool:
        """Since it was opened by its path. If so, reading it may give anything, or SIGBUS."""
        try:
            return self._path is not None and stamp_of(self._path.stat()) != self._stamp
        except OSError:
            return True

    def verify(self) -> Self:
        """Check every byte, which also brings the whole file into memory."""
        if xxhash.xxh3_64_intdigest(memoryview(self._map)[: self._end]) != self._checksum:
            raise self._damaged("does not match its checksum")
        return self

    def release(self) -> None:
        """Let go of the pages that have been read. A tensor that is used again gets them back."""
        self._map.madvise(mmap.MADV_DONTNEED)

    def index(self, type: type[Index]) -> Index:
        try:
            return msgspec.msgpack.decode(self._map[self._index_offset : self._end], type=type)
        except msgspec.ValidationError:  # it may be a sound file of another kind
            raise damaged("has a broken index") from None
        except (ValueError, RecursionError, msgspec.DecodeError):
            raise self._damaged("has a broken index") from None

    def array(self, ref: ArrayRef) -> NDArray[Any]:
        try:
            return np.frombuffer(self._map, ref.dtype, ref.length, ref.offset_bytes)
        except (ValueError, OverflowError):
            raise damaged("has a tensor out of bounds") from None

    def matrix(self, ref: MatrixRef) -> Matrix:
        if (ref.data.dtype, ref.data.length) != (
            "uint8",
            size_bytes(ref.format, ref.rows, ref.columns),
        ):
            raise damaged("has a matrix whose bytes do not match its shape")
        return Matrix(ref.format, ref.rows, ref.columns, self.array(ref.data))

    def _damaged(self, cause: str) -> DamagedArtifact:
        if self._path:
            unseal(self._path)
        return damaged(cause)


def _map(descriptor: int) -> mmap.mmap:
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
