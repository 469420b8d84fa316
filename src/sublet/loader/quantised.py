"""How each quantising library saves a matrix: its tensors, and how their bits are packed."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sublet.errors import InvalidInput
from sublet.loader.codes import Codes
from sublet.loader.matrix import Floats
from sublet.loader.saved import FLOATS, Saved
from sublet.loader.schemes import Scheme
from sublet_client.folders import quoted

ROLES = (
    *("qweight", "qzeros", "scales", "g_idx"),  # GPTQ and AWQ
    *("weight", "weight_scale", "weight_scale_inv"),  # whatever its name, a scale multiplies
    *("weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),
)
# For rounding activations or KV as the library does. The kernels find their own scales.
INERT = (
    *("input_scale", "input_zero_point", "input_scale_ub", "activation_scale"),
    *("output_scale", "output_zero_point", "kv_scale", "prob_scale"),
    *(f"{vector}_{role}" for vector in "qkv" for role in ("scale", "zero_point")),
)
BYTES, WORDS, INDICES = ("I8", "F8_E4M3"), ("I32",), ("I32", "I64")
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in its word, of each of eight outputs
MXFP4_GROUP_BYTES = 16


class Quantised(NamedTuple):
    """A module's tensors, which stand for its `weight`."""

    module: str
    tensors: dict[str, Saved]  # by role
    scheme: Scheme

    @property
    def name(self) -> str:
        return f"{self.module}.weight"

    @property
    def shape(self) -> tuple[int, ...]:
        if "weight_packed" in self.tensors:
            return tuple(self._read("weight_shape", INDICES, (2,)).tolist())
        if "qweight" not in self.tensors:
            return self._tensor("weight").shape
        lines, width = self._matrix("qweight").shape
        if self.scheme.method == "awq":
            return 8 * width, lines
        has_index = "g_idx" in self.tensors and len(self.tensors["g_idx"].shape) == 1
        return width, self.tensors["g_idx"].shape[0] if has_index else lines * 32 // self._bits()

    def codes(self) -> Codes:
        if "qweight" in self.tensors:
            return self._awq() if self.scheme.method == "awq" else self._gptq()
        return self._packed() if "weight_packed" in self.tensors else self._bytes()

    def _gptq(self) -> Codes:
        (rows, columns), bits, count = self.shape, self._bits(), self._matrix("scales").shape[0]
        words = self._read("qweight", WORDS, (_words(columns, bits), rows)).T
        zeros = self._read("qzeros", WORDS, (count, _words(rows, bits))).view(np.uint32)
        # The first format saves each zero point less 1. A 0 borrows from the next in its word.
        is_less = self.scheme.layout == "gptq"
        if is_less and bits != 3:
            zeros = zeros + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
        points = _split(zeros, bits, rows).T
        if is_less and bits == 3:
            points = (points + np.uint8(1)) % np.uint8(8)
        scales = self._read("scales", FLOATS, (count, rows)).T.astype(np.float32)
        groups = self._groups("g_idx", columns, count)
        return Codes("int", bits, _split(words, bits, columns), scales, points, groups)

    def _awq(self) -> Codes:
        (rows, columns), count = self.shape, self._matrix("scales").shape[0]

        def outputs(role: str, lines: int) -> NDArray[np.uint8]:
            codes = _split(self._read(role, WORDS, (lines, rows // 8)), 4, rows)
            return codes.reshape(-1, 8).take(AWQ_PLACES, 1).reshape(lines, rows).T

        scales = self._read("scales", FLOATS, (count, rows)).T.astype(np.float32)
        groups = self._spread(columns, count)
        return Codes(
            "int", 4, outputs("qweight", columns), scales, outputs("qzeros", count), groups
        )

    def _packed(self) -> Codes:
        (rows, columns), width = self.shape, self._matrix("weight_packed").shape[1]
        bits = next((n for n in self.scheme.bits if n <= 8 and _words(columns, n) == width), 4)
        words = self._read("weight_packed", WORDS, (rows, _words(columns, bits)))
        return self._integers(_split(words, bits, columns), bits)

    def _bytes(self) -> Codes:
        saved = self._matrix("weight")
        codes = np.array(saved.map(BYTES)).view(np.uint8)
        if saved.dtype == "I8":
            return self._integers(codes ^ np.uint8(128), 8)
        scales, groups = self._scales()
        return Codes("fp8", 8, codes, scales, None, groups)

    def _integers(self, codes: NDArray[np.uint8], bits: int) -> Codes:
        """compressed-tensors' are signed, and when packed they count from the lowest."""
        scales, groups = self._scales()
        zeros = np.full(scales.shape, 1 << bits - 1, np.uint8)
        if (saved := self.tensors.get("weight_zero_point")) and saved.dtype == "I32":
            words = self._read("weight_zero_point", WORDS, (_words(len(codes), bits), len(zeros.T)))
            zeros = _split(words.T, bits, len(codes)).T
        elif saved:
            signed = self._read("weight_zero_point", ("I8",), self._scale_tensor().shape)
            zeros += self._by_row(signed).view(np.uint8)
        return Codes("int", bits, codes, scales, zeros, groups)

    def _scales(self) -> tuple[Floats, NDArray[Any]]:
        """Those of a tensor, rows, groups or blocks, as [row, group]; and each column's group."""
        scales = self._by_row(self._scale_tensor().map((*FLOATS, "F8_E8M0")).astype(np.float32))
        return scales, self._groups("weight_g_idx", self.shape[1], scales.shape[1])

    def _scale_tensor(self) -> Saved:
        return self.tensors.get("weight_scale_inv") or self._tensor("weight_scale")

    def _by_row(self, values: NDArray[Any]) -> NDArray[Any]:
        table = values.reshape(len(values) if values.ndim else 1, -1)
        return table.take(self._spread(self.shape[0], len(table)), 0)

    def _groups(self, role: str, columns: int, count: int) -> NDArray[Any]:
        if role not in self.tensors:
            return self._spread(columns, count)
        groups = np.array(self._read(role, INDICES, (columns,)))
        if (groups == -1).all():  # as compressed-tensors leaves an index that it never filled
            return self._spread(columns, count)
        if groups.min() < 0 or groups.max() >= count:
            raise self._refusal(f"its {role} names groups that have no scale")
        return groups

    def _spread(self, length: int, count: int) -> NDArray[Any]:
        """Which of `count` scales each of a matrix's rows or columns has."""
        for span in (length, 1, *sorted(self.scheme.spans), length // count * (not length % count)):
            if span and -(-length // span) == count:
                return np.arange(length) // span
        raise self._refusal(f"{count} scales do not divide {length} weights as the settings say")

    def _bits(self) -> int:
        """GPTQ's, from its shapes, as its settings can give each module its own."""
        rows, width = self._matrix("qweight").shape[1], self._matrix("qzeros").shape[1]
        choices = (*self.scheme.bits, 4, 8, 2, 3)
        return next((bits for bits in choices if _words(rows, bits) == width), choices[0])

    def _read(self, role: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> NDArray[Any]:
        if (saved := self._tensor(role)).shape != shape:
            raise self._refusal(f"its {role} is {list(saved.shape)}, not {list(shape)}")
        return saved.map(dtypes)

    def _matrix(self, role: str) -> Saved:
        if len((saved := self._tensor(role)).shape) != 2 or 0 in saved.shape:
            raise self._refusal(f"its {role} is {list(saved.shape)}, which is no matrix")
        return saved

    def _tensor(self, role: str) -> Saved:
        if role not in self.tensors:
            raise self._refusal(f"it has no {role}")
        return self.tensors[role]

    def _refusal(self, cause: str) -> InvalidInput:
        return InvalidInput(
            f"The matrix {quoted([self.module])} is not as {self.scheme.method} saves one: {cause}."
        )


def gathered(tensors: list[Saved], scheme: Scheme) -> Iterator[Saved | Quantised]:
    """With the tensors of each quantised module as one."""
    modules: dict[str, dict[str, Saved]] = defaultdict(dict)
    for saved in tensors:
        module, _, role = saved.name.rpartition(".")
        if not scheme.method or role not in (*ROLES, *INERT) or role in modules[module]:
            yield saved
        elif role in ROLES:
            modules[module][role] = saved
    for module, roles in modules.items():
        weight = roles.get("weight")
        if weight.dtype in BYTES if weight else "qweight" in roles or "weight_packed" in roles:
            yield Quantised(module, roles, scheme)
        else:
            yield from roles.values()


def mxfp4(blocks: Saved, scales: Saved | None, place: tuple[Any, slice]) -> Codes:
    """gpt-oss's experts: `blocks` is [expert, row, group, byte], with a power of two for each."""
    if (
        scales is None
        or {blocks.dtype, scales.dtype} != {"U8"}
        or blocks.shape != (*scales.shape, MXFP4_GROUP_BYTES)
    ):
        raise InvalidInput(
            f"The tensor {quoted([blocks.name])} is not MXFP4: that has {MXFP4_GROUP_BYTES} bytes "
            f"for each byte of {quoted([blocks.name.removesuffix('blocks') + 'scales'])}."
        )
    powers = scales._replace(dtype="F8_E8M0").map(("F8_E8M0",))[place].astype(np.float32)
    groups = np.arange(2 * MXFP4_GROUP_BYTES * powers.shape[1]) // (2 * MXFP4_GROUP_BYTES)
    codes = _split(blocks.map(("U8",))[place].reshape(len(powers), -1), 4, len(groups))
    return Codes("fp4", 4, codes, powers, None, groups)


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _split(words: NDArray[Any], bits: int, count: int) -> NDArray[np.uint8]:
    """The first `count` codes of each row's stream of bits, which starts at the low end."""
    stream = np.array(words, order="C").view(np.uint8)
    if bits == 4:
        stream = np.stack([stream & 15, stream >> 4], axis=-1).reshape(len(stream), -1)
    elif bits != 8:
        digits = np.unpackbits(stream, 1, count * bits, "little").reshape(-1, count, bits)
        stream = np.packbits(digits, 2, "little")[..., 0]
    return stream[:, :count]
