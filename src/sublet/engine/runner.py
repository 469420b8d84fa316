"""A model in this process, as a runner. It remembers nothing but what is in its cache's blocks."""

import math
from collections.abc import Iterator, Mapping
from itertools import repeat, zip_longest
from typing import NamedTuple, Self

from sublet.engine.cache import Span
from sublet.engine.decoder import Decoder
from sublet.engine.ops import ForwardInputs, Ops, Patches, Rows
from sublet.engine.restrictions import narrowed
from sublet.engine.sampler import Draw, Scoring
from sublet.engine.step import Pass, RunnerPass, Sampled, Slice
from sublet.loader.matrix import Floats
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Variant
from sublet.protocol.sampling import Logprobs


class LoadedVariant(NamedTuple):
    patches: Patches
    vocab_size: int

    @classmethod
    def load(cls, ops: Ops, file: PackedFile) -> Self:
        variant = file.index(Variant)
        return cls(ops.load_patches(file, variant.patches), variant.vocab_size)


class Place(NamedTuple):
    """A slice's logits: a row for each token that it scores, then one for each draw."""

    rows: range
    vocab_size: int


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

    def run(self, slices: list[Slice]) -> RunnerPass[list[Sampled]]:
        logits, places = yield from self._forward(slices)
        if any(one.masks is not None for one in slices):
            yield "masks"
        draws = list(map(_draws, slices, places))
        drawn = iter(self._ops.sample(logits, [draw for own in draws for draw in own]))
        tokens = [
            _verified(one, [next(drawn) for _ in own])
            for one, own in zip(slices, draws, strict=True)
        ]
        scorings = [
            Scoring(row, size, known, one.top_logprobs or 0)
            for one, (rows, size), own in zip(slices, places, tokens, strict=True)
            for row, known in zip(rows, one.scored + _scored(one, own), strict=False)
        ]
        scores = iter(self._ops.score(logits, scorings))
        return [_result(one, own, scores) for one, own in zip(slices, tokens, strict=True)]

    def logits(self, slices: list[Slice]) -> Pass[list[Floats]]:
        """Those of each slice, on the host."""
        logits, places = yield from self._forward(slices)
        host = self._ops.to_host(logits)
        return [host[rows.start : rows.stop, :size] for rows, size in places]

    def release(self, blocks: list[int]) -> None:
        self.cache.release(blocks)

    def _forward(self, slices: list[Slice]) -> Pass[tuple[Rows, list[Place]]]:
        inputs, places, row = ForwardInputs([], [], [], []), [], 0
        for one in slices:
            variant = self._variants[one.variant] if one.variant else self._bare
            first = len(inputs.tokens)
            inputs.tokens.extend(one.tokens)
            last = range(len(inputs.tokens) - len(one.draws), len(inputs.tokens))
            wanted = [*range(first, first + len(one.scored)), *last]
            inputs.spans.append(
                Span(one.start, len(one.tokens), one.blocks, one.states, one.is_long)
            )
            inputs.variants.append(variant.patches)
            inputs.wanted.append(wanted)
            places.append(Place(range(row, row := row + len(wanted)), variant.vocab_size))
        return (yield from self._ops.forward(self._decoder.forward, self.cache, inputs)), places


def _draws(one: Slice, place: Place) -> list[Draw]:
    """As far as each has its grammar's mask, and some token to draw."""
    draws = []
    masks = repeat(None) if one.masks is None else one.masks
    for row, draw, mask in zip(place.rows[len(one.scored) :], one.draws, masks, strict=False):
        if not (metadata := narrowed(draw, mask)):
            break
        draws.append(Draw(row, place.vocab_size, metadata, one.top_logprobs is not None))
    return draws


def _verified(one: Slice, drawn: list[int | None]) -> list[int] | None:
    """The drawn tokens, up to the first that was not drafted. None if one has overflowed."""
    draft, tokens = one.tokens[len(one.tokens) - len(one.draft_draws) :], []
    for token, drafted in zip_longest(drawn, draft[: len(drawn)]):
        if token is None:
            return None
        tokens.append(token)
        if token != drafted:
            break
    return tokens


def _scored(one: Slice, tokens: list[int] | None) -> list[int]:
    return [] if tokens is None or one.top_logprobs is None else tokens


def _result(one: Slice, tokens: list[int] | None, scores: Iterator[Logprobs]) -> Sampled:
    of_prompt = [next(scores) for _ in one.scored]
    logprobs = [next(scores) for _ in _scored(one, tokens)]
    # A drafted row that overflows can spoil the rows before it.
    if not tokens and (one.draft_draws or (one.draw and one.masks == [])):
        return Sampled(is_void=True)
    if tokens is None or any(math.isnan(score.logprob) for score in of_prompt):
        return Sampled(finite=False)
    return Sampled(tokens, logprobs, of_prompt)
