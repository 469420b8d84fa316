"""An NVIDIA GPU, as a `Device`."""

import contextlib

from sublet.engine.ops import Ops
from sublet.errors import DamagedArtifact
from sublet.gpu_backend.blocks import block_bytes, slab_blocks
from sublet.gpu_backend.ops import TorchOps
from sublet.gpu_backend.probe import Gpu
from sublet.gpu_backend.products import dot
from sublet.gpu_backend.runtime import Runtime
from sublet.gpu_backend.swap import PinnedSwap
from sublet.gpu_backend.weights import LAYOUTS
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model
from sublet.models.spec import Architecture


class CudaDevice:
    name = "cuda"

    def __init__(self, gpu: Gpu | None, sampler: Ops, threads: int) -> None:
        """`sampler` draws from the logits on the host, with `threads`.

        Tests pass no `gpu`, and get CPU tensors under TRITON_INTERPRET=1.
        """
        self.threads = threads
        self.isa = gpu.model if gpu else "interpreter"
        self.memory_bytes = gpu.memory_bytes if gpu else None
        self._runtime, self._sampler = Runtime(is_real=bool(gpu)), sampler
        self._swap = PinnedSwap(self._runtime)
        self._kernels: frozenset[str] = frozenset()
        self.ops = self._ops(rounds=False)

    def ops_for(self, model: PackedFile) -> Ops:
        index = model.index(Model)
        rounds = index.precision != "exact"
        formats = {matrix.format for matrix in index.matrices.values()}
        self._kernels |= {f"triton {one} in {dot(LAYOUTS[one][0], rounds)}" for one in formats}
        return self._ops(rounds)

    def size_bytes(self, file: PackedFile) -> int:
        """Nothing is repacked. A model also pays for the unused end of its last slab of KV."""
        with contextlib.suppress(DamagedArtifact):  # which is how a variant's index reads
            each_bytes = block_bytes(file.index(Model).architecture)
            return file.size_bytes + (slab_blocks(each_bytes) - 1) * each_bytes
        return file.size_bytes

    def block_bytes(self, architecture: Architecture) -> int:
        return block_bytes(architecture)

    def kernels(self) -> list[str]:
        return sorted(self._kernels)

    def _ops(self, rounds: bool) -> Ops:
        return TorchOps(self._runtime, self._sampler, self._swap, rounds)
