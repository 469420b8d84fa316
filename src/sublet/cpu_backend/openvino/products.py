"""Matrices of one shape as one compiled graph, in which each product has its own input.

A product runs alone by giving the others no rows. A graph for each matrix would cost two threads,
a compilation, and generated code for every number of rows, all thousands of times with experts.
"""

import contextlib
import ctypes
import itertools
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
from sublet.loader.matrix import (
    GROUPS,
    INT8_GROUP,
    UNORDERED,
    Floats,
    Matrix,
    unpack,
    unpack_bf16,
    unpack_groups,
)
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
    weight_bytes: float = 2 if rounds else 4
    if group := GROUPS.get(UNORDERED.get(matrix.format, matrix.format)):
        weight_bytes = group[1] / 8 + 8 / group[0]
    # A float32 output and an input, and a byte more of each for scratch and the staging area.
    row_bytes = 5 * rows + (3 if rounds else 5) * columns
    return int(rows * columns * weight_bytes) + MOST_ROWS * row_bytes + PRODUCT_BYTES


class Group:
    def __init__(
        self, matrices: list[Matrix], rounds: bool, quantises: bool, threads: int, folder: Path
    ) -> None:
        ov, first = runtime.library(), matrices[0]
        self.kernels: frozenset[str] = frozenset()
        self._type = ov.Type.bf16 if rounds else ov.Type.f32
        group_columns, _ = GROUPS.get(first.format, (1, 0))
        self._columns = first.columns + -first.columns % group_columns
        self.staging = np.zeros((MOST_ROWS, self._columns * self._type.size), np.uint8)
        self._inputs: dict[int, Any] = {}
        self._empty = ov.Tensor(self._type, (0, self._columns))

        self._sources = [_on_disk(plain_weights(matrix, rounds), folder) for matrix in matrices]
        inputs = [ov.opset13.parameter([-1, self._columns], self._type) for _ in matrices]
        outputs = [product(x, arrays) for x, (_, arrays) in zip(inputs, self._sources, strict=True)]
        quantised_columns = group_columns if quantises and first.format in GROUPS else 0
        self._request = runtime.compile_graph(inputs, outputs, rounds, quantised_columns, threads)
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
            # The wrapper's own `infer` would look through every input and name every output.
            unwrapped: Any = type(request).__base__
            unwrapped.infer(request, {}, share_outputs=True, decode_strings=False)
            outputs: Floats = request.get_output_tensor(index).data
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
    """Row by row: codes, scales and any zero points; or the bits of bfloat16; or float32."""
    if matrix.format in GROUPS:
        codes, scales, zeros = unpack_groups(matrix)
        return (codes, scales) if zeros is None else (_paired(codes), scales, _paired(zeros))
    return (unpack_bf16(matrix) if rounds else unpack(matrix),)


def product(x: Any, arrays: tuple[NDArray[Any], ...]) -> Any:
    """A node for `x` times these plain weights, which must outlive it. It gives float32."""
    ov = runtime.library()
    op, f32, (values, *grid) = ov.opset13, ov.Type.f32, arrays

    def floats(array: NDArray[Any], shape: tuple[int, ...], type: Any) -> Any:
        node = op.constant(ov.Tensor(array, ov.Shape(shape), type), shared_memory=True)
        return node if type == f32 else op.convert(node, f32)

    if grid:  # this is the pattern by which OpenVINO knows compressed weights
        scales, *zeros = grid
        if zeros:
            shape = (*scales.shape[:2], 2 * values.size // scales.size)
            codes, zero = (
                floats(values, shape, ov.Type.u4),
                floats(zeros[0], scales.shape, ov.Type.u4),
            )
        else:
            shape = values.shape
            codes = floats(values, shape, ov.Type.u8)
            zero = op.convert(op.constant(np.full((1, 1, 1), 128, np.uint8)), f32)
        weights = op.multiply(op.subtract(codes, zero), floats(scales, scales.shape, f32))
        weights = op.reshape(weights, [shape[0], shape[1] * shape[2]], False)
    elif values.dtype == np.uint16:
        weights = floats(values, values.shape, ov.Type.bf16)
        weights.get_rt_info()["decompression_0"] = ""  # or it is folded into a float32 copy
    else:
        weights = floats(values, values.shape, f32)
    return op.matmul(op.convert(x, f32), weights, False, True)


def _paired(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Flat, and two to a byte."""
    pairs = np.pad(codes.reshape(-1), (0, codes.size % 2)).reshape(-1, 2)
    return pairs[:, 0] | pairs[:, 1] * np.uint8(16)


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
    offsets = itertools.accumulate((array.nbytes for array in arrays), initial=0)
    return source, tuple(
        np.ndarray(array.shape, array.dtype, source, offset)
        for array, offset in zip(arrays, offsets, strict=False)
    )
