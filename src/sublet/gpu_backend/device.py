"""An NVIDIA GPU, as a `Device`."""

import contextlib
import timeit
from collections.abc import Callable

import torch

from sublet.engine.ops import Ops
from sublet.errors import DamagedArtifact
from sublet.gpu_backend.blocks import block_bytes, slab_blocks
from sublet.gpu_backend.ops import TorchOps
from sublet.gpu_backend.passes import Passes
from sublet.gpu_backend.probe import Gpu
from sublet.gpu_backend.products import dot
from sublet.gpu_backend.runtime import Runtime
from sublet.gpu_backend.swap import PinnedSwap
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model
from sublet.models.spec import Architecture

MEASURED_SIZE, MEASURED_CALLS = 16384, 5


class CudaDevice:
    name = "cuda"

    def __init__(self, gpu: Gpu | None, threads: int) -> None:
        """Without a `gpu` it computes on CPU tensors, under TRITON_INTERPRET=1."""
        self.threads = threads
        self.isa = gpu.model if gpu else "interpreter"
        self.memory_bytes = gpu.memory_bytes if gpu else None
        self.runtime = Runtime(is_real=bool(gpu))
        self._shared = self.runtime, Passes(self.runtime), PinnedSwap(self.runtime)
        self._kernels: frozenset[str] = frozenset()
        self.ops: Ops = TorchOps(*self._shared, rounds=False, routes=False)

    def ops_for(self, model: PackedFile) -> Ops:
        index = model.index(Model)
        rounds = index.precision != "exact"
        formats = {matrix.format for matrix in index.matrices.values()}
        self._kernels |= {f"triton {one} in {dot(one, rounds)}" for one in formats}
        return TorchOps(*self._shared, rounds, routes=bool(index.architecture.experts))

    def size_bytes(self, file: PackedFile) -> int:
        """Nothing is repacked. A model also pays for the unused end of its last slab of KV."""
        with contextlib.suppress(DamagedArtifact):  # which is how a variant's index reads
            each_bytes = block_bytes(file.index(Model).architecture)
            return file.size_bytes + (slab_blocks(each_bytes) - 1) * each_bytes
        return file.size_bytes

    def block_bytes(self, architecture: Architecture) -> int:
        return block_bytes(architecture)

    def measure(self) -> tuple[float, float]:
        """A large product in bfloat16, and a large copy with its bytes read and written counted."""
        runtime, size = self.runtime, MEASURED_SIZE if self.runtime.is_real else 64
        x, y = (runtime.empty(size, size, dtype=torch.bfloat16).normal_() for _ in range(2))

        def seconds(work: Callable[[], object]) -> float:
            def timed() -> None:
                for _ in range(MEASURED_CALLS):
                    work()
                runtime.fetch(runtime.empty(0))

            return min(timeit.repeat(timed, number=1, repeat=3)) / MEASURED_CALLS

        return 2 * size**3 / seconds(lambda: x @ y), 2 * x.nbytes / seconds(lambda: y.copy_(x))

    def kernels(self) -> list[str]:
        return sorted(self._kernels)
