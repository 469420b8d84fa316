"""On a CPU with AMX: OpenVINO gets only the matrices, and the sizes of step, for which it pays."""

import itertools
from pathlib import Path

import numpy as np

from sublet.cpu_backend import _native
from sublet.cpu_backend.machine import best_s
from sublet.cpu_backend.openvino.device import OpenVinoDevice, multiplied
from sublet.cpu_backend.openvino.ops import OpenVinoOps
from sublet.cpu_backend.ops import NativeOps
from sublet.loader.matrix import Format, Matrix, pack_bf16, pack_int8
from sublet.loader.weights import Model

PACKERS = {"bf16": pack_bf16, "int8": pack_int8}
PROFILED_AS: dict[Format, str] = {"f32": "bf16", "f16": "bf16", "bf16": "bf16", "int8": "int8"}
PROFILED_SHAPES = ((512, 512), (2048, 1024), (4096, 4096))
PROFILED_ROWS = (1, 4, 16, 48, 128)
TRIES = 5
LEAST_SPEEDUP = 1.1  # a matrix's copy doubles its memory and slows its load, so a tie is a loss
MOST_MEMORY_SHARE = 0.75  # the rest is for KV and variants


class AutoDevice(OpenVinoDevice):
    """It profiles once, before any request could disturb it, so a model's paths never change."""

    name = "auto"

    def __init__(self, threads: int | None, folder: Path, budget_bytes: int) -> None:
        super().__init__(None, threads, folder)
        self._budget_bytes = budget_bytes
        tile = np.random.default_rng(0).standard_normal(PROFILED_SHAPES[0], np.float32)
        weights = [np.resize(tile, shape) for shape in PROFILED_SHAPES]
        self.speedups = {  # by format, then by number of rows, then by shape
            format: np.transpose([self._speedups(pack(one)) for one in weights])
            for format, pack in PACKERS.items()
        }

    def takes(self, model: Model) -> dict[str, int]:
        taken = {
            param: rows
            for param, ref in multiplied(model).items()
            if model.precision != "exact" and ref.format in PROFILED_AS
            if (rows := self._least_rows(PROFILED_AS[ref.format], ref.rows * ref.columns))
        }
        size_bytes = sum(ref.data.length for ref in set(model.matrices.values()))
        fits = size_bytes + self.extra_bytes(model, taken) <= MOST_MEMORY_SHARE * self._budget_bytes
        return taken if fits else {}

    def explanation(self) -> str:
        measured = "; ".join(
            f"{format} {rows}x{columns} {self._least_rows(format, rows * columns) or 'never'}"
            for format in PACKERS
            for rows, columns in PROFILED_SHAPES
        )
        return (
            f"this CPU has AMX, so OpenVINO takes the products that it runs {LEAST_SPEEDUP} "
            f"times as fast as the native kernels or more. That is from these rows on: {measured}"
        )

    def _least_rows(self, format: str, weights: int) -> int | None:
        """From which on OpenVINO is the faster at every profiled size."""
        sizes = np.log([rows * columns for rows, columns in PROFILED_SHAPES])
        speedups = [np.interp(np.log(weights), sizes, one) for one in self.speedups[format]]
        wins = [*itertools.takewhile(lambda speedup: speedup >= LEAST_SPEEDUP, speedups[::-1])]
        return PROFILED_ROWS[-len(wins)] if wins else None

    def _speedups(self, matrix: Matrix) -> list[float]:
        ours = self._rounding_ops if matrix.format == "int8" else self.ops
        theirs = OpenVinoOps(self.isa, self.threads, {"layer": matrix}, True, True, self._folder)
        return [
            _step_s(ours, matrix, rows) / _step_s(theirs, matrix, rows) for rows in PROFILED_ROWS
        ]


def _step_s(ops: NativeOps, matrix: Matrix, rows: int) -> float:
    layer, segments = ops.load_linear("layer", matrix, None), ops.segments([(rows, None)])
    x = _native.Rows(np.ones((rows, matrix.columns), np.float32))
    return best_s(lambda: ops.linear(x, layer, segments), TRIES)
