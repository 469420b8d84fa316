"""Weight matrices in the layout that the kernels read straight from a mapped file.

A matrix has a row for each output and a column for each input, as checkpoints do. Rows are
grouped in panels of 16. A panel is a run of 64-byte lines, and a line holds the same few columns
of all 16 rows, so one vector load feeds 16 outputs. Both dimensions are padded with zeros.

| format | a panel's lines |
|---|---|
| f32 | one for each column |
| bf16 | one for two columns; each row's pair shares a 32-bit word |
| f16 | one for two columns, one after the other |
| int8, fp8 | for each group of 64 columns: the rows' scales, then 16 lines of four bytes a row |
| int4 | for each group of 64 columns: the rows' scales, then 8 lines of eight codes a row |
| int4g32, fp4 | the same for each group of 32 columns, with 4 lines of codes |
| ordered4, ordered4g32 | those of int4 and int4g32 |
| denseB | for each 32 columns: B lines, in which a row's words hold 32 codes of B bits, low first |
| sparseB | for each 32 columns: a line of places, then B / 2 lines of 16 codes a row |

In a group, a weight is the float32 scale times its code's level, and a word's low code comes first.
The level is the code less 128 in int8, and the code read as E4M3 in fp8 and as E2M1 in fp4. In the
others it is the code less a zero point, which takes the place of the scale's lowest byte. Ordered
matrices have shuffled columns: after the panels, a u32 for each says which input it multiplies.

The last two hold deltas. A weight is its row's scale times the level that its code chooses. Before
the panels come a line of levels, repeated up to 16, and the scales. A sparse matrix keeps two of
every four columns, and a place is two bits that say which.
"""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

CodedFormat = Literal["dense1", "dense2", "dense3", "dense4", "sparse2", "sparse4"]
GroupedFormat = Literal["int8", "fp8", "int4", "int4g32", "fp4"]
Format = Literal["f32", "bf16", "f16", GroupedFormat, "ordered4", "ordered4g32", CodedFormat]
Floats = NDArray[np.float32]

PANEL_ROWS = 16
INT8_GROUP = 64
CODED_COLUMNS = 32
LINE_BYTES = 64
# The columns of a group, and the bits of a code.
GROUPS: dict[Format, tuple[int, int]] = {
    "int8": (INT8_GROUP, 8),
    "fp8": (64, 8),
    "int4": (64, 4),
    "int4g32": (32, 4),
    "fp4": (32, 4),
}
UNORDERED: dict[Format, GroupedFormat] = {"ordered4": "int4", "ordered4g32": "int4g32"}
# The columns and the lines of each format's shortest run of lines that holds whole columns.
STEPS: dict[str, tuple[int, int]] = {
    "f32": (1, 1),
    "bf16": (2, 1),
    "f16": (2, 1),
    **{format: (columns, 1 + columns * bits // 32) for format, (columns, bits) in GROUPS.items()},
    **{f"dense{bits}": (CODED_COLUMNS, bits) for bits in (1, 2, 3, 4)},
    **{f"sparse{bits}": (CODED_COLUMNS, 1 + bits // 2) for bits in (2, 4)},
}
# Quantising works through this many rows at a time, to bound its float32 temporaries.
INT8_CHUNK_ROWS = 1024


class Matrix(NamedTuple):
    format: Format
    rows: int
    columns: int
    data: NDArray[np.uint8]


class Groups(NamedTuple):
    codes: NDArray[np.uint8]  # [row, group, column in group]
    scales: Floats  # [row, group, 1]
    zeros: NDArray[np.uint8] | None = None  # likewise, in the formats that have them


def pack_exact(weights: NDArray[Any]) -> Matrix:
    """Lay out float32, float16 or bfloat16 weights without changing any."""
    formats: dict[str, Format] = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
    format = formats[weights.dtype.name]
    if format == "f32":
        lines = panels(weights, 1).transpose(0, 2, 1, 3)
    elif format == "bf16":
        lines = panels(weights.view(np.uint16), 2).view(np.uint32).transpose(0, 2, 1, 3)
    else:
        lines = panels(weights, 2).transpose(0, 2, 3, 1)
    return Matrix(format, weights.shape[0], weights.shape[1], _bytes(lines))


def pack_bf16(weights: NDArray[Any]) -> Matrix:
    from ml_dtypes import bfloat16  # here, so that most workers do without it

    return pack_exact(weights.astype(bfloat16, copy=False))


def pack_int8(weights: NDArray[Any]) -> Matrix:
    """Round to 8 bits, with a scale for each row and group."""
    chunks = []
    for start in range(0, len(weights), INT8_CHUNK_ROWS):
        chunk = weights[start : start + INT8_CHUNK_ROWS].astype(np.float32)
        groups = grouped(chunk, INT8_GROUP)
        scales = np.abs(groups).max(axis=-1, keepdims=True) / np.float32(127)
        codes = np.rint(groups / np.maximum(scales, np.finfo(np.float32).tiny)) + 128
        # The rows that fill the last panel are zeros too.
        padded = np.pad(codes, ((0, -len(chunk) % PANEL_ROWS), (0, 0), (0, 0)), constant_values=128)
        chunks.append(pack_groups("int8", Groups(padded.astype(np.uint8), scales), 0).data)
    return Matrix("int8", weights.shape[0], weights.shape[1], np.concatenate(chunks))


def pack_int4(weights: Floats) -> Matrix:
    """Round to the nearest of 16 levels that span each group. deltas/int4.py loses far less."""
    groups = grouped(weights, GROUPS["int4"][0])
    low = groups.min(axis=-1, keepdims=True, initial=0)
    scales = groups.max(axis=-1, keepdims=True, initial=1e-30) / 15 - low / 15
    zeros = np.rint(-low / scales)
    codes = np.clip(np.rint(groups / scales) + zeros, 0, 15).astype(np.uint8)
    return pack_groups("int4", Groups(codes, scales, zeros.astype(np.uint8)), weights.shape[1])


def pack_groups(format: GroupedFormat, groups: Groups, columns: int) -> Matrix:
    """Lay out codes as they are. Beside a zero point, a scale keeps 16 significant bits."""
    codes, scales, zeros = groups
    heads = np.ascontiguousarray(scales, np.float32).view(np.uint32)
    if zeros is not None:
        heads = heads + np.uint32(128) & np.uint32(0xFFFFFF00) | zeros
    if GROUPS[format][1] == 4:
        codes = codes[..., ::2] | codes[..., 1::2] * np.uint8(16)
    body = np.ascontiguousarray(codes).view(np.uint32)
    words = np.zeros((len(body) + -len(body) % PANEL_ROWS, body.shape[1], STEPS[format][1]), "u4")
    words[: len(heads), :, :1], words[: len(body), :, 1:] = heads, body
    lines = words.reshape(-1, PANEL_ROWS, words[0].size).transpose(0, 2, 1)
    return Matrix(format, len(codes), columns, _bytes(lines))


def with_order(matrix: Matrix, order: NDArray[np.integer[Any]]) -> Matrix:
    """The matrix whose column `order[k]` is this one's column `k`."""
    (format,) = (ordered for ordered, plain in UNORDERED.items() if plain == matrix.format)
    trailer = _bytes(order.astype(np.uint32))
    return matrix._replace(format=format, data=np.concatenate([matrix.data, trailer]))


def split_order(matrix: Matrix) -> tuple[Matrix, NDArray[np.uint32] | None]:
    """Undoes `with_order`: the product with `x` is the first's product with `x[:, order]`."""
    if matrix.format not in UNORDERED:
        return matrix, None
    data, order = np.split(matrix.data, [-4 * matrix.columns])
    return matrix._replace(format=UNORDERED[matrix.format], data=data), order.view(np.uint32)


def pack_codes(
    format: CodedFormat,
    codes: NDArray[np.uint8],
    levels: Floats,
    scales: Floats,
    kept: NDArray[np.bool_] | None = None,
) -> Matrix:
    """Lay out a delta. A sparse one has a multiple of 4 columns, and `kept` marks 2 of each 4."""
    rows, columns = codes.shape
    steps = panels(codes, CODED_COLUMNS)
    words = []
    if kept is not None:
        quads = panels(kept, CODED_COLUMNS).reshape(-1, 4)
        places = np.argsort(~quads, axis=1, kind="stable")[:, :2].astype(np.uint8)
        halved = (*steps.shape[:-1], CODED_COLUMNS // 2)
        steps = np.take_along_axis(steps.reshape(-1, 4), places, axis=1).reshape(halved)
        words.append(_to_words(places.reshape(halved), 2))
    words.append(_to_words(steps, int(format[-1])))
    header = np.concatenate(
        [np.resize(levels, PANEL_ROWS), np.pad(scales, (0, -rows % PANEL_ROWS))]
    )
    lines = np.concatenate(words, axis=-1).transpose(0, 2, 3, 1)
    return Matrix(
        format, rows, columns, np.concatenate([_bytes(header.astype(np.float32)), _bytes(lines)])
    )


def unpack(matrix: Matrix) -> Floats:
    """The weights as the kernels see them."""
    count = -(-matrix.rows // PANEL_ROWS)
    if matrix.format in get_args(CodedFormat):
        return _unpack_codes(matrix, count)
    values: NDArray[Any]
    matrix, order = split_order(matrix)
    if order is not None:
        return unpack(matrix).take(np.argsort(order), axis=1)
    if matrix.format in GROUPS:
        codes, scales, zeros = unpack_groups(matrix)
        values = (
            code_levels(matrix.format)[codes] if zeros is None else codes - zeros.astype(np.float32)
        )
        values = (values * scales).reshape(matrix.rows, -1)
    elif matrix.format == "bf16":
        values = (unpack_bf16(matrix).astype(np.uint32) << 16).view(np.float32)
    else:
        lines = matrix.data.view("f4" if matrix.format == "f32" else "f2")
        values = lines.reshape(count, -1, PANEL_ROWS).swapaxes(1, 2).reshape(count * PANEL_ROWS, -1)
    return values[: matrix.rows, : matrix.columns].astype(np.float32)


def unpack_rows(matrix: Matrix, start: int, stop: int) -> Floats:
    """Some of a model's rows, from no more panels than hold them."""
    matrix, order = split_order(matrix)
    first, skipped = divmod(start, PANEL_ROWS)
    data = matrix.data.reshape(-(-matrix.rows // PANEL_ROWS), -1)[first : -(-stop // PANEL_ROWS)]
    part = matrix._replace(rows=skipped + stop - start, data=data.reshape(-1))
    return unpack(part if order is None else with_order(part, order))[skipped:]


def unpack_bf16(matrix: Matrix) -> NDArray[np.uint16]:
    """The bits of the nearest bfloat16 weights."""
    if matrix.format != "bf16":
        matrix = pack_bf16(unpack(matrix))
    words = matrix.data.view(np.uint32).reshape(-1, -(-matrix.columns // 2), PANEL_ROWS)
    rows = np.ascontiguousarray(words.transpose(0, 2, 1)).reshape(-1, words.shape[1])
    return rows.view(np.uint16)[: matrix.rows, : matrix.columns]


def unpack_groups(matrix: Matrix) -> Groups:
    columns, step_lines = STEPS[matrix.format]
    shape = (-(-matrix.columns // columns), step_lines)
    lines = matrix.data.view(np.uint32).reshape(-1, *shape, PANEL_ROWS)
    words = np.ascontiguousarray(lines.transpose(0, 3, 1, 2)).reshape(-1, *shape)[: matrix.rows]
    heads, codes = words[..., :1], words[..., 1:].view(np.uint8)
    if GROUPS[matrix.format][1] == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(matrix.rows, -1, columns)
    if matrix.format not in UNORDERED.values():
        return Groups(codes, heads.view(np.float32))
    return Groups(codes, (heads >> 8 << 8).view(np.float32), heads.astype(np.uint8))


def code_levels(format: Format) -> Floats:
    """What each code stands for, in a grouped format that has no zero points."""
    if format == "int8":
        return np.arange(-128, 128, dtype=np.float32)
    from ml_dtypes import float4_e2m1fn, float8_e4m3fn

    codes = np.arange(1 << GROUPS[format][1], dtype=np.uint8)
    return np.array(codes.view(float8_e4m3fn if format == "fp8" else float4_e2m1fn), np.float32)


def size_bytes(format: Format, rows: int, columns: int) -> int:
    if format in UNORDERED:
        return size_bytes(UNORDERED[format], rows, columns) + 4 * columns
    step_columns, step_lines = STEPS[format]
    count = -(-rows // PANEL_ROWS)
    header_lines = 1 + count if format in get_args(CodedFormat) else 0
    return (header_lines + count * -(-columns // step_columns) * step_lines) * LINE_BYTES


def grouped(values: NDArray[Any], columns: int) -> NDArray[Any]:
    """Pad with zeros and split into [row, group, column in group]."""
    if spare := -values.shape[1] % columns:
        values = np.pad(values, ((0, 0), (0, spare)))
    return values.reshape(len(values), -1, columns)


def panels(values: NDArray[Any], step: int) -> NDArray[Any]:
    """Pad with zeros and split into [panel, row in panel, step, column in step]."""
    rows, columns = values.shape
    if rows % PANEL_ROWS or columns % step:
        values = np.pad(values, ((0, -rows % PANEL_ROWS), (0, -columns % step)))
    return np.ascontiguousarray(values).reshape(len(values) // PANEL_ROWS, PANEL_ROWS, -1, step)


def _unpack_codes(matrix: Matrix, count: int) -> Floats:
    levels, scales, lines = np.split(
        matrix.data.view(np.float32), [PANEL_ROWS, (1 + count) * PANEL_ROWS]
    )
    steps = lines.view(np.uint32).reshape(
        count, -(-matrix.columns // CODED_COLUMNS), -1, PANEL_ROWS
    )
    words, bits = steps.transpose(0, 3, 1, 2), int(matrix.format[-1])
    if matrix.format.startswith("dense"):
        values = levels[_from_words(words, bits)]
    else:
        places = _from_words(words[..., :1], 2).reshape(-1, 2)
        values = np.zeros((len(places), 4), np.float32)
        np.put_along_axis(
            values, places, levels[_from_words(words[..., 1:], bits)].reshape(-1, 2), 1
        )
    return (values.reshape(len(scales), -1) * scales[:, None])[: matrix.rows, : matrix.columns]


def _to_words(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint32]:
    """Join the last axis's codes into little-endian words, eight codes to `bits` bytes."""
    eights = codes.reshape(-1, 8)
    joined = np.zeros(len(eights), np.uint32)
    for index in range(8):
        joined |= eights[:, index].astype(np.uint32) << index * bits
    return (
        _bytes(joined.view(np.uint8).reshape(-1, 4)[:, :bits])
        .view(np.uint32)
        .reshape(*codes.shape[:-1], -1)
    )


def _from_words(words: NDArray[np.uint32], bits: int) -> NDArray[np.uint8]:
    joined = np.pad(_bytes(words).reshape(-1, bits), ((0, 0), (0, 4 - bits))).view(np.uint32)
    codes = [(joined >> index * bits & (1 << bits) - 1).astype(np.uint8) for index in range(8)]
    return np.concatenate(codes, axis=1).reshape(*words.shape[:-1], -1)


def _bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)
