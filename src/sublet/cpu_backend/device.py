"""A set of CPU cores, as a `Device`."""

from functools import cached_property

from sublet.cpu_backend import machine
from sublet.cpu_backend.kv import block_bytes
from sublet.cpu_backend.ops import NativeOps, rounds_activations
from sublet.loader.packed import PackedFile
from sublet.models.spec import Architecture


class CpuDevice:
    name = "cpu"
    memory_bytes: int | None = None

    def __init__(self, isa: str | None = None, threads: int | None = None) -> None:
        self.ops = NativeOps(isa, threads)
        self.isa, self.threads = self.ops.isa, self.ops.threads

    def ops_for(self, model: PackedFile) -> NativeOps:
        return self._rounding_ops if rounds_activations(model) else self.ops

    def size_bytes(self, file: PackedFile) -> int:
        return file.size_bytes

    def block_bytes(self, architecture: Architecture) -> int:
        return block_bytes(architecture)

    def measure(self) -> tuple[float, float]:
        return machine.measure()

    def kernels(self) -> list[str]:
        return [f"native {self.isa}"]

    @cached_property
    def _rounding_ops(self) -> NativeOps:
        return NativeOps(self.isa, self.threads, rounds=True)
