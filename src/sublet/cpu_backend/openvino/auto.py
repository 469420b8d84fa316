"""On a CPU with AMX: each model goes to OpenVINO only if that pays."""

import statistics
from pathlib import Path

import numpy as np

from sublet.cpu_backend import _native
from sublet.cpu_backend.machine import best_s
from sublet.cpu_backend.openvino.device import OpenVinoDevice, multiplied
from sublet.cpu_backend.openvino.ops import OpenVinoOps
from sublet.cpu_backend.ops import NativeOps
from sublet.loader.matrix import Matrix, pack_bf16, pack_int8
from sublet.loader.weights import Model

PACKERS = {"bf16": pack_bf16, "int8": pack_int8}
PROFILED_SHAPES = ((512, 512), (2048, 1024), (4096, 4096))
# Rows, and how many such steps: a prompt of 128 tokens, and its answer of as many in a batch of 8.
PROFILED_STEPS = {128: 1, 8: 16}
TRIES = 5
LEAST_SPEEDUP = 1.1  # it doubles a model's memory and slows its load, so a tie is a loss
MOST_MEMORY_SHARE = 0.75  # the rest is for KV and variants


class AutoDevice(OpenVinoDevice):
    """It profiles once, before any request could disturb it, so a model's path never changes."""

    name = "auto"

    def __init__(self, threads: int | None, folder: Path, budget_bytes: int) -> None:
        super().__init__(None, threads, folder)
        self._budget_bytes = budget_bytes
        tile = np.random.default_rng(0).standard_normal(PROFILED_SHAPES[0], np.float32)
        weights = [np.resize(tile, shape) for shape in PROFILED_SHAPES]
        self.speedups = {
            format: [self._speedup(pack(one)) for one in weights]
            for format, pack in PACKERS.items()
        }

    def takes(self, model: Model) -> bool:
        formats = {ref.format for ref in model.matrices.values()}
        if model.precision == "exact" or not formats <= {"f32", "f16", *PACKERS}:  # not profiled
            return False
        typical = statistics.mean(ref.rows * ref.columns for ref in multiplied(model).values())
        sizes = np.log([rows * columns for rows, columns in PROFILED_SHAPES])
        speedups = self.speedups["int8" if "int8" in formats else "bf16"]
        size_bytes = sum(ref.data.length for ref in set(model.matrices.values()))
        return bool(
            np.interp(np.log(typical), sizes, speedups) >= LEAST_SPEEDUP
            and size_bytes + self.extra_bytes(model) <= MOST_MEMORY_SHARE * self._budget_bytes
        )

    def explanation(self) -> str:
        measured = "; ".join(
            f"{format} {', '.join(f'{speedup:.2f}' for speedup in speedups)}"
            for format, speedups in self.speedups.items()
        )
        shapes = ", ".join(f"{rows}x{columns}" for rows, columns in PROFILED_SHAPES)
        return (
            f"this CPU has AMX, so OpenVINO takes the models that it runs at least {LEAST_SPEEDUP} "
            f"times as fast as the native kernels. On matrices of {shapes} it measured: {measured}"
        )

    def _speedup(self, matrix: Matrix) -> float:
        theirs = OpenVinoOps(self.isa, self.threads, {"layer": matrix}, True, True, self._folder)
        return _request_s(
            self._rounding_ops if matrix.format == "int8" else self.ops, matrix
        ) / _request_s(theirs, matrix)


def _request_s(ops: NativeOps, matrix: Matrix) -> float:
    layer = ops.load_linear("layer", matrix, None)

    def step_s(rows: int) -> float:
        x = _native.Rows(np.ones((rows, matrix.columns), np.float32))
        segments = ops.segments([(rows, None)])
        return best_s(lambda: ops.linear(x, layer, segments), TRIES)

    return sum(count * step_s(rows) for rows, count in PROFILED_STEPS.items())
