"""What a worker needs of the device that it owns."""

from typing import Protocol

from sublet.engine.ops import Ops
from sublet.loader.packed import PackedFile
from sublet.models.spec import Architecture


class Device(Protocol):
    name: str  # as in --device
    isa: str  # an instruction set, or a GPU's model
    threads: int
    memory_bytes: int | None  # what a GPU has free; None where the host's memory is used

    @property
    def ops(self) -> Ops:
        """These load the variants, which then work with every model's."""

    def ops_for(self, model: PackedFile) -> Ops:
        """A model keeps one numeric path on a worker. Called on a loader's thread."""

    def size_bytes(self, file: PackedFile) -> int:
        """What a model or a variant takes once loaded, with any repacked copy."""

    def block_bytes(self, architecture: Architecture) -> int: ...

    def measure(self) -> tuple[float, float]:
        """The most operations a second, and bytes read a second, that it can do."""

    def kernels(self) -> list[str]:
        """The names of the kernels that the loaded models' products really run on."""
