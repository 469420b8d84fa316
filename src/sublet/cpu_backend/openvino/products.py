"""Matrices of one shape as one compiled graph, in which each product has its own input.

A product runs alone by giving the others no rows. A graph for each matrix would cost two threads,
a compilation, and generated code for every number of rows, all thousands of times with experts.
"""

import contextlib
import ctypes
import mmap
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sublet.cpu_backend.openvino import runtime
from sublet.errors import Unavailable
from sublet.limits import DISK_RESERVE_BYTES
from sublet.loader.matrix import INT8_GROUP, Floats, Matrix, unpack, unpack_bf16, unpack_groups
from sublet.loader.packed import MatrixRef

GROUP_MATRICES = 8  # every idle product adds a few microseconds to a call
MOST_ROWS = 256  # in one call, as each product keeps a buffer for its largest output
ROW_STEP = 16  # an AMX tile's height
PRODUCT_BYTES = 384 << 10  # a graph's nodes, its share of the generated code, and scratch


def padded_rows(rows: int) -> int:
    """OpenVINO generates code for each number of rows that it sees, so it is shown only a few."""
    return rows + -rows % ROW_STEP if rows > ROW_STEP else 1 << (rows - 1).bit_length()


def size_bytes(matrix: MatrixRef, rounds: bool) -> int:
    """The most that OpenVINO keeps for a matrix: its repacked copy, and buffers."""
    rows, columns = (size + -size % INT8_GROUP for size in (matrix.rows, matrix.columns))
    weight_bytes = 1 + 8 / INT8_GROUP if matrix.format == "int8" else 2 if rounds else 4
    # A float32 output and an input, and a byte more of each for scratch and the staging area.
    row_bytes = 5 * rows + (3 if rounds else 5) * columns
    return int(rows * columns * weight_bytes) + MOST_ROWS * row_bytes + PRODUCT_BYTES


class Group:
    def __init__(self, matrices: list[Matrix], rounds: bool, threads: int, folder: Path) -> None:
        ov, first = runtime.library(), matrices[0]
        self.kernels: frozenset[str] = frozenset()
        self._type = ov.Type.bf16 if rounds else ov.Type.f32
        padding = -first.columns % INT8_GROUP if first.format == "int8" else 0
        self._columns = first.columns + padding
        self.staging = np.zeros((MOST_ROWS, self._columns * self._type.size), np.uint8)
        self._inputs: dict[int, Any] = {}
        self._empty = ov.Tensor(self._type, (0, self._columns))

        self._sources = [_on_disk(plain_weights(matrix, rounds), folder) for matrix in matrices]
        inputs = [ov.opset13.parameter([-1, self._columns], self._type) for _ in matrices]
        outputs = [product(x, arrays) for x, (_, arrays) in zip(inputs, self._sources, strict=True)]
        self._request = runtime.compile_graph(inputs, outputs, rounds, threads)
        for index in range(len(matrices)):
            self._request.set_input_tensor(index, self._empty)
        for index, (source, _) in enumerate(self._sources):
            self.run(index, 1)  # it repacks at its first call, and then leaves the source alone
            source.madvise(mmap.MADV_DONTNEED)

    def run(self, index: int, rows: int) -> Floats:
        """One matrix's product with the staged rows. It lasts until that product's next call."""
        request, rows = self._request, padded_rows(rows)
        if is_new := rows not in self._inputs:
            shape = (rows, self._columns)
            self._inputs[rows] = runtime.library().Tensor(self.staging[:rows], shape, self._type)
        request.set_input_tensor(index, self._inputs[rows])
        try:
            outputs: Floats = request.infer(share_outputs=True)[index]
        finally:
            request.set_input_tensor(index, self._empty)
        if is_new:
            self.kernels |= runtime.kernels(request)
        return outputs

    def __del__(self) -> None:
        self.__dict__.clear()
        with contextlib.suppress(AttributeError):  # only glibc keeps what is freed, and has this
            ctypes.CDLL(None).malloc_trim(0)


def plain_weights(matrix: Matrix, rounds: bool) -> tuple[NDArray[Any], ...]:
    """Row by row: bytes and their scales, or the bits of bfloat16, or float32."""
    if matrix.format == "int8":
        return unpack_groups(matrix)[:2]
    return (unpack_bf16(matrix) if rounds else unpack(matrix),)


def product(x: Any, arrays: tuple[NDArray[Any], ...]) -> Any:
    """A node for `x` times these plain weights, which must outlive it. It gives float32."""
    ov = runtime.library()
    op, f32, values = ov.opset13, ov.Type.f32, arrays[0]
    type = ov.Type.bf16 if values.dtype == np.uint16 else ov.Type(values.dtype)
    weights = op.constant(ov.Tensor(values, values.shape, type), shared_memory=True)
    if type != f32:
        weights = op.convert(weights, f32)
    if type == ov.Type.bf16:
        weights.get_rt_info()["decompression_0"] = ""  # or it is folded into a float32 copy
    elif type == ov.Type.u8:  # this is the pattern by which OpenVINO knows compressed weights
        zero = op.convert(op.constant(np.full((1, 1, 1), 128, np.uint8)), f32)
        scales = op.constant(arrays[1], shared_memory=True)
        weights = op.multiply(op.subtract(weights, zero), scales)
        weights = op.reshape(weights, [len(values), values[0].size], False)
    return op.matmul(op.convert(x, f32), weights, False, True)


def _on_disk(
    arrays: tuple[NDArray[Any], ...], folder: Path
) -> tuple[mmap.mmap, tuple[NDArray[Any], ...]]:
    """OpenVINO never lets go of what it repacked from, so that waits in a file with no name."""
    if shutil.disk_usage(folder).free < DISK_RESERVE_BYTES + arrays[0].nbytes:
        raise Unavailable(
            "OpenVINO needs disk space to load this model, and the server's disk is nearly full."
        )
    with tempfile.TemporaryFile(dir=folder) as file:
        for array in arrays:
            file.write(np.ascontiguousarray(array).data)
        file.flush()
        source = mmap.mmap(file.fileno(), 0)
    offsets = (0, arrays[0].nbytes)
    return source, tuple(
        np.ndarray(array.shape, array.dtype, source, offset)
        for array, offset in zip(arrays, offsets, strict=False)
    )
