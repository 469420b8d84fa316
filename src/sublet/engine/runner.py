"""A runner turns a step's slices into results. It remembers nothing but what is in its blocks."""

import math
from collections.abc import Generator, Iterable, Mapping
from typing import NamedTuple, Protocol, Self, TypeVar

import msgspec

from sublet.engine.cache import Span
from sublet.engine.decoder import Decoder, ForwardBatch
from sublet.engine.ops import Ops, Patches
from sublet.engine.sampler import SamplingMetadata, adjusted
from sublet.loader.matrix import Floats
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Variant
from sublet.protocol.sampling import Logprobs

Value = TypeVar("Value")
Work = TypeVar("Work")
StepOutput = TypeVar("StepOutput")
Pass = Generator[None, None, Value]


class Slice(msgspec.Struct, array_like=True):
    """The tokens of one request that a step computes."""

    tokens: list[int]
    start: int
    blocks: list[int]
    variant: str | None = None
    draw: SamplingMetadata | None = (
        None  # for the token after the last, if the slice ends what is known
    )
    top_logprobs: int | None = None
    scored: list[int] = []  # known tokens to score: the first follows `tokens[0]`, and so on
    states: dict[int, list[int]] = {}  # as in `Span`


class Result(msgspec.Struct, array_like=True):
    """What a step gives for a slice."""

    tokens: list[int] = []
    logprobs: list[Logprobs] = []  # for each of those, if asked for
    prompt_logprobs: list[Logprobs] = []  # for the slice's `scored`
    finite: bool = True  # False if the weights overflowed for this request


Texts = list[list[int]]  # to embed, each as its tokens


class Pooled(msgspec.Struct, array_like=True):
    """What a step gives for some texts."""

    vectors: bytes  # float32, a row for each
    finite: bool = True


class Runner(Protocol[Work, StepOutput]):
    def run(self, work: list[Work], /) -> Pass[list[StepOutput]]:
        """One pass. Neighbouring slices of one variant share its products."""

    def release(self, blocks: list[int]) -> None:
        """Give the memory of these KV blocks back."""


class LoadedVariant(NamedTuple):
    patches: Patches
    vocab_size: int

    @classmethod
    def load(cls, ops: Ops, file: PackedFile) -> Self:
        variant = file.index(Variant)
        return cls(ops.load_patches(file, variant.patches), variant.vocab_size)


class Engine:
    """The runner for one model in this process. Its owner adds to and takes from `variants`."""

    def __init__(
        self, ops: Ops, file: PackedFile, blocks: int, variants: Mapping[str, LoadedVariant]
    ) -> None:
        self._ops = ops
        self._decoder = Decoder(ops, file)
        self.cache = ops.kv_cache(self._decoder.architecture, blocks)
        self._variants = variants
        self.vocab_size = self._decoder.architecture.vocab_size
        self._bare = LoadedVariant(None, self.vocab_size)

    def run(self, slices: list[Slice]) -> Pass[list[Result]]:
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

    def _result(self, one: Slice, logits: Floats, token: int | None) -> Result:
        top = one.top_logprobs
        scores = [
            self._ops.score(logits[at], known, top or 0) for at, known in enumerate(one.scored)
        ]
        if (one.draw and token is None) or any(math.isnan(score.logprob) for score in scores):
            return Result(finite=False)
        if token is None:
            return Result(prompt_logprobs=scores)
        logprobs = [] if top is None else [self._ops.score(logits[-1], token, top)]
        return Result([token], logprobs, scores)


def finish(running: Pass[Value]) -> Value:
    """Run a pass to its end."""
    try:
        while True:
            next(running)
    except StopIteration as end:
        value: Value = end.value
        return value
