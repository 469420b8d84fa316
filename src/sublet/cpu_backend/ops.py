"""`Ops` on the native kernels, which compute straight from the read-only mapped files."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from sublet import system
from sublet.cpu_backend import _native
from sublet.cpu_backend.kv import MappedKvCache
from sublet.engine.ops import Forward, ForwardBatch, ForwardInputs, Rows
from sublet.engine.sampler import Draw, Scoring, adjusted
from sublet.engine.step import Pass
from sublet.errors import InvalidInput
from sublet.loader.matrix import Floats, Matrix
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model, Patch
from sublet.models.spec import ROUTER, Architecture, Experts
from sublet.protocol.sampling import Logprobs


def rounds_activations(model: PackedFile) -> bool:
    return model.index(Model).precision not in ("auto", "exact")


class Mixture(NamedTuple):
    spec: Experts
    mlps: list[tuple[_native.Linear, _native.Linear]]
    factors: _native.Norm | None


class NativeOps(_native.Device):
    """The operations on rows are inherited, so that a call costs no Python frame."""

    def __init__(
        self, isa: str | None = None, threads: int | None = None, rounds: bool = False
    ) -> None:
        """With `rounds`, activations are narrowed to what the CPU multiplies with each format."""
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

    def load_experts(
        self,
        spec: Experts,
        mlps: list[tuple[_native.Linear, _native.Linear]],
        factors: _native.Norm | None = None,
    ) -> Mixture:
        return Mixture(spec, mlps, factors)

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

    def forward(self, model: Forward, cache: MappedKvCache, inputs: ForwardInputs) -> Pass[Rows]:
        def segments(counts: Iterable[int]) -> _native.Segments:
            return self.segments(run for run in zip(counts, inputs.variants, strict=True) if run[0])

        batch = ForwardBatch(
            tokens=inputs.tokens,
            segments=segments(span.rows for span in inputs.spans),
            metadata=cache.metadata(inputs.spans),
            wanted_rows=[row for rows in inputs.wanted for row in rows],
            wanted_segments=segments(map(len, inputs.wanted)),
        )
        return model(batch)

    def segments(self, runs: Iterable[tuple[int, _native.Variant | None]]) -> _native.Segments:
        segments = _native.Segments()
        for rows, variant in runs:
            segments.append(rows, variant)
        return segments

    def add_experts(
        self,
        hidden: _native.Rows,
        x: _native.Rows,
        scores: _native.Rows,
        mixture: Mixture,
        factor: float,
        segments: _native.Segments,
        /,
    ) -> Pass[None]:
        """Each row gets its experts' outputs in the order of their numbers, whatever its batch."""
        spec = mixture.spec
        for expert, queue in self.route(scores, spec.per_token, spec.normalised, factor):
            if mixture.factors:
                queue.scale(mixture.factors, expert, segments)
            self.add_expert(hidden, x, queue, *mixture.mlps[expert], segments, spec.activation)
            yield

    def to_host(self, x: _native.Rows) -> Floats:
        return x.numpy()

    def sample(self, logits: _native.Rows, draws: Sequence[Draw]) -> list[int | None]:
        host, arguments = logits.numpy(), []
        for row, size, draw, is_scored in draws:
            own, how = host[row, :size], draw.sampling
            own = adjusted(own.copy() if is_scored else own, draw)
            arguments.append((own, how.temperature, how.top_k, how.top_p, how.min_p, draw.uniform))
        return [None if token < 0 else token for token in self.sample_rows(arguments)]

    def score(self, logits: _native.Rows, scorings: Sequence[Scoring]) -> list[Logprobs]:
        host, scores = logits.numpy(), []
        for row, size, token, top in scorings:
            own = host[row, :size]
            logprob, best = self.rank(own, token, top)
            scores.append(Logprobs(logprob, best, 1 + int(np.count_nonzero(own > own[token]))))
        return scores
