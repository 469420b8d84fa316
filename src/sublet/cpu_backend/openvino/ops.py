"""`Ops` for one model, whose matrices OpenVINO multiplies."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from sublet.cpu_backend import _native
from sublet.cpu_backend.openvino.products import GROUP_MATRICES, Group
from sublet.cpu_backend.ops import NativeOps
from sublet.loader.matrix import Floats, Matrix, split_order

# A pass is never parked between these products and their use, so it needs no copy of them.
USED_AT_ONCE = (".qkv", ".conv_in", ".gate_up")


class OpenVinoOps(NativeOps):
    def __init__(
        self,
        isa: str,
        threads: int,
        matrices: dict[str, Matrix],
        rounds: bool,
        quantises: bool,
        folder: Path,
        least_rows: Mapping[str, int] = {},
    ) -> None:
        """`matrices` are by param. With `rounds`, their products are in bfloat16. Without, those
        of integer weights take 8-bit activations if it `quantises`. Steps of fewer than a param's
        `least_rows` stay with the native kernels."""
        super().__init__(isa, threads, quantises)
        self._in_bfloat16, self._least_rows = rounds, least_rows
        self._groups: list[Group] = []
        self._places: dict[str, tuple[Group, int]] = {}
        matrices = {name: split_order(matrix)[0] for name, matrix in matrices.items()}
        alike = defaultdict(list)
        # The largest first: compiling them borrows the memory that is counted for the rest.
        for name, matrix in sorted(matrices.items(), key=lambda pair: -pair[1].data.size):
            alike[matrix.format, matrix.rows, matrix.columns].append(name)
        for names in alike.values():
            for first in range(0, len(names), GROUP_MATRICES):
                some = names[first : first + GROUP_MATRICES]
                group = Group([matrices[name] for name in some], rounds, quantises, threads, folder)
                self._groups.append(group)
                self._places |= {name: (group, index) for index, name in enumerate(some)}

    def load_linear(self, name: str, matrix: Matrix, bias: Floats | None) -> _native.Linear:
        layer = super().load_linear(name, matrix, bias)
        if name in self._places:
            group, index = self._places[name]
            run = partial(group.run, index)
            lends, least_rows = name.endswith(USED_AT_ONCE), self._least_rows.get(name, 0)
            layer.delegate(group.staging, self._in_bfloat16, run, lends, least_rows)
        return layer

    def kernels(self) -> set[str]:
        return {name for group in self._groups for name in group.kernels}
