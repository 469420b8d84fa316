"""CPU cores as a `Device` that gives every model to OpenVINO."""

import threading
from collections.abc import Iterable
from pathlib import Path
from weakref import WeakSet

from sublet.cpu_backend.device import CpuDevice
from sublet.cpu_backend.machine import has_amx
from sublet.cpu_backend.openvino import products, runtime
from sublet.cpu_backend.openvino.ops import OpenVinoOps
from sublet.cpu_backend.ops import NativeOps, rounds_activations
from sublet.loader.packed import MatrixRef, PackedFile
from sublet.loader.weights import Model, Variant
from sublet.models.spec import ROUTER, TABLES


class OpenVinoDevice(CpuDevice):
    name = "openvino"

    def __init__(self, isa: str | None, threads: int | None, folder: Path) -> None:
        """`folder` takes files with no names, about as large as the loaded models."""
        super().__init__(isa, threads)
        self._folder = folder
        self._has_bf16, self._has_amx = runtime.has_bf16(), has_amx()
        self._loaded: WeakSet[OpenVinoOps] = WeakSet()
        self._lock = threading.Lock()

    def takes(self, model: Model) -> dict[str, int]:
        """The params that OpenVINO multiplies, each with the fewest rows for which it does."""
        return dict.fromkeys(multiplied(model), 0)

    def rounds(self, model: Model) -> bool:
        """Without AMX, integer weights are quicker with 8-bit activations."""
        if model.precision in ("int8", "int4"):
            return self._has_amx
        return self._has_bf16 and model.precision != "exact"

    def ops_for(self, model: PackedFile) -> NativeOps:
        index = model.index(Model)
        if not (taken := self.takes(index)):
            return super().ops_for(model)
        matrices = {name: model.matrix(index.matrices[name]) for name in taken}
        narrowing = self.rounds(index), rounds_activations(model)
        ops = OpenVinoOps(self.isa, self.threads, matrices, *narrowing, self._folder, taken)
        with self._lock:
            self._loaded.add(ops)
        return ops

    def size_bytes(self, file: PackedFile) -> int:
        index: Model | Variant = file.index(Model | Variant)  # type: ignore[arg-type]
        if isinstance(index, Model):
            return file.size_bytes + self.extra_bytes(index, self.takes(index))
        return file.size_bytes

    def extra_bytes(self, model: Model, params: Iterable[str]) -> int:
        rounds = self.rounds(model)
        return sum(products.size_bytes(model.matrices[param], rounds) for param in params)

    def kernels(self) -> list[str]:
        with self._lock:
            loaded = list(self._loaded)
        return sorted(set(super().kernels()).union(*(ops.kernels() for ops in loaded)))


def multiplied(model: Model) -> dict[str, MatrixRef]:
    """The embedding is only looked up, and a router's rounding would choose other experts.
    Floats of 8 and 4 bits stay with the native kernels, which need no wider copy of them."""
    return {
        name: ref
        for name, ref in model.matrices.items()
        if not name.endswith((*TABLES, ROUTER)) and ref.format not in ("fp8", "fp4")
    }
