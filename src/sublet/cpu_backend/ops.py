"""`Ops` on the native kernels, which compute straight from the read-only mapped files."""

from collections.abc import Iterable, Sequence

from sublet import system
from sublet.cpu_backend import _native
from sublet.cpu_backend.kv import MappedKvCache
from sublet.engine.sampler import SamplingMetadata
from sublet.errors import InvalidInput
from sublet.loader.matrix import Floats, Matrix
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model, Patch
from sublet.models.spec import ROUTER, Architecture
from sublet.protocol.sampling import Logprobs


def rounds_activations(model: PackedFile) -> bool:
    return model.index(Model).precision == "bf16"


class NativeOps(_native.Device):
    """The operations on rows are inherited, so that a call costs no Python frame."""

    def __init__(
        self, isa: str | None = None, threads: int | None = None, rounds: bool = False
    ) -> None:
        """With `rounds`, activations are rounded to bfloat16 where the CPU multiplies those."""
        self._rounds = rounds
        supported = _native.instruction_sets()
        self.isa = isa or supported[0]
        self.threads = threads or system.usable_cores()
        if self.isa not in supported:
            raise InvalidInput(f"This CPU cannot run {isa!r}. It can run {', '.join(supported)}.")
        super().__init__(self.isa, self.threads)

    def load_linear(self, name: str, matrix: Matrix, bias: Floats | None) -> _native.Linear:
        return _native.Linear(name, matrix, bias, self._rounds and not name.endswith(ROUTER))

    def load_norm(self, name: str, weight: Floats, epsilon: float, offset: float) -> _native.Norm:
        return _native.Norm(name, weight, epsilon, offset)

    def load_filter(self, name: str, weight: Floats, bias: Floats | None) -> _native.Filter:
        return _native.Filter(name, weight, bias)

    def load_patches(self, file: PackedFile, patches: dict[str, Patch]) -> _native.Variant:
        variant = _native.Variant()
        for param, patch in patches.items():
            terms = [
                (
                    t.start,
                    file.matrix(t.matrix),
                    file.matrix(t.down) if t.down else None,
                    t.factor,
                    t.replaces,
                )
                for t in patch.terms
            ]
            scale, bias = (file.array(ref) if ref else None for ref in (patch.scale, patch.bias))
            variant.add(param, terms, scale, bias)
        return variant

    def kv_cache(self, architecture: Architecture, blocks: int) -> MappedKvCache:
        return MappedKvCache(architecture, blocks)

    def segments(self, runs: Iterable[tuple[int, _native.Variant | None]]) -> _native.Segments:
        segments = _native.Segments()
        for rows, variant in runs:
            segments.append(rows, variant)
        return segments

    def to_host(self, x: _native.Rows) -> Floats:
        return x.numpy()

    def sample(self, draws: Sequence[tuple[Floats, SamplingMetadata]]) -> list[int | None]:
        arguments = []
        for logits, draw in draws:
            how = draw.sampling
            arguments.append(
                (logits, how.temperature, how.top_k, how.top_p, how.min_p, draw.uniform)
            )
        return [None if token < 0 else token for token in self.sample_rows(arguments)]

    def score(self, logits: Floats, token: int, top: int) -> Logprobs:
        return Logprobs(*self.rank(logits, token, top))
