"""A model in this process, as a runner. It remembers nothing but what is in its cache's blocks."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from sublet.engine.cache import Span
from sublet.engine.decoder import Decoder, ForwardBatch
from sublet.engine.ops import Ops, Patches
from sublet.engine.sampler import adjusted
from sublet.engine.step import Pass, Sampled, Slice
from sublet.loader.matrix import Floats
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Variant


class LoadedVariant(NamedTuple):
    patches: Patches
    vocab_size: int

    @classmethod
    def load(cls, ops: Ops, file: PackedFile) -> Self:
        variant = file.index(Variant)
        return cls(ops.load_patches(file, variant.patches), variant.vocab_size)


class ModelRunner:
    """Its owner adds to and takes from `variants`."""

    def __init__(
        self, ops: Ops, file: PackedFile, blocks: int, variants: Mapping[str, LoadedVariant]
    ) -> None:
        self._ops = ops
        self._decoder = Decoder(ops, file)
        self.cache = ops.kv_cache(self._decoder.architecture, blocks)
        self._variants = variants
        self.vocab_size = self._decoder.architecture.vocab_size
        self._bare = LoadedVariant(None, self.vocab_size)

    def run(self, slices: list[Slice]) -> Pass[list[Sampled]]:
        logits = yield from self.logits(slices)
        draws = [
            # Adjusting is in place, and scores are of the model's own logits.
            (adjusted(rows[-1] if s.top_logprobs is None else rows[-1].copy(), s.draw), s.draw)
            for s, rows in zip(slices, logits, strict=True)
            if s.draw
        ]
        tokens = iter(self._ops.sample(draws))
        return [
            self._result(one, rows, next(tokens) if one.draw else None)
            for one, rows in zip(slices, logits, strict=True)
        ]

    def logits(self, slices: list[Slice]) -> Pass[list[Floats]]:
        """For each slice, a row for each token that it scores, then one for its draw."""
        ops = self._ops
        variants = [self._variants[s.variant] if s.variant else self._bare for s in slices]
        tokens: list[int] = []
        wanted = []
        for one in slices:
            first = len(tokens)
            tokens += one.tokens
            last = [len(tokens) - 1] if one.draw else []
            wanted.append([*range(first, first + len(one.scored)), *last])

        def segments(counts: Iterable[int]) -> object:
            return ops.segments((n, v.patches) for n, v in zip(counts, variants, strict=True) if n)

        spans = [Span(one.start, len(one.tokens), one.blocks, one.states) for one in slices]
        batch = ForwardBatch(
            tokens=tokens,
            segments=segments(len(one.tokens) for one in slices),
            metadata=self.cache.metadata(spans),
            wanted_rows=[row for rows in wanted for row in rows],
            wanted_segments=segments(map(len, wanted)),
        )
        rest = ops.to_host((yield from self._decoder.forward(batch)))
        parts = []
        for rows, variant in zip(wanted, variants, strict=True):
            parts.append(rest[: len(rows), : variant.vocab_size])
            rest = rest[len(rows) :]
        return parts

    def release(self, blocks: list[int]) -> None:
        self.cache.release(blocks)

    def _result(self, one: Slice, logits: Floats, token: int | None) -> Sampled:
        top = one.top_logprobs
        scores = [
            self._ops.score(logits[at], known, top or 0) for at, known in enumerate(one.scored)
        ]
        if (one.draw and token is None) or any(math.isnan(score.logprob) for score in scores):
            return Sampled(finite=False)
        if token is None:
            return Sampled(prompt_logprobs=scores)
        logprobs = [] if top is None else [self._ops.score(logits[-1], token, top)]
        return Sampled([token], logprobs, scores)
