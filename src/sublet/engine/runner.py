"""A model in this process, as a runner. It remembers nothing but what is in its cache's blocks."""

import math
from collections.abc import Iterator, Mapping
from itertools import repeat, zip_longest
from typing import NamedTuple, Self

import numpy as np

from sublet.engine.cache import Span
from sublet.engine.decoder import Decoder
from sublet.engine.ops import ForwardInputs, Ops, Patches, Rows
from sublet.engine.restrictions import narrowed
from sublet.engine.sampler import Draw, Scoring
from sublet.engine.step import Averaging, Pass, RunnerPass, Sampled, Slice
from sublet.loader.heads import Head
from sublet.loader.matrix import Floats
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model, Variant
from sublet.protocol.sampling import Logprobs


class LoadedVariant(NamedTuple):
    patches: Patches
    vocab_size: int
    head: Head | None = None

    @classmethod
    def load(cls, ops: Ops, file: PackedFile) -> Self:
        variant = file.index(Variant)
        head = Head.load(file, variant.head) if variant.head else None
        return cls(ops.load_patches(file, variant.patches), variant.vocab_size, head)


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
        head = file.index(Model).head
        self._bare = LoadedVariant(None, self.vocab_size, Head.load(file, head) if head else None)

    def run(self, slices: list[Slice]) -> RunnerPass[list[Sampled]]:
        inputs, places = self._inputs(slices)
        pooled: dict[int, Sampled] = {}
        if any(one.averaging for one in slices):
            states = yield from self._ops.forward(self._decoder.states, self.cache, inputs)
            logits, pooled = self._apply_heads(slices, inputs, states)
        else:
            logits = yield from self._ops.forward(self._decoder.forward, self.cache, inputs)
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
        return [
            pooled.get(index) or _result(one, own, scores)
            for index, (one, own) in enumerate(zip(slices, tokens, strict=True))
        ]

    def logits(self, slices: list[Slice]) -> Pass[list[Floats]]:
        """Those of each slice, on the host."""
        inputs, places = self._inputs(slices)
        logits = yield from self._ops.forward(self._decoder.forward, self.cache, inputs)
        host = self._ops.to_host(logits)
        return [host[rows.start : rows.stop, :size] for rows, size in places]

    def release(self, blocks: list[int]) -> None:
        self.cache.release(blocks)

    def _variant(self, one: Slice) -> LoadedVariant:
        return self._variants[one.variant] if one.variant else self._bare

    def _inputs(self, slices: list[Slice]) -> tuple[ForwardInputs, list[Place]]:
        inputs, places, row = ForwardInputs([], [], [], []), [], 0
        for one in slices:
            variant, first = self._variant(one), len(inputs.tokens)
            inputs.tokens.extend(one.tokens)
            last_rows = one.averaging.rows if one.averaging else len(one.draws)
            last = range(len(inputs.tokens) - last_rows, len(inputs.tokens))
            wanted = [*range(first, first + len(one.scored)), *last]
            inputs.spans.append(
                Span(one.start, len(one.tokens), one.blocks, one.states, one.is_long)
            )
            inputs.variants.append(variant.patches)
            inputs.wanted.append(wanted)
            logit_rows = 0 if one.averaging else len(wanted)
            places.append(Place(range(row, row := row + logit_rows), variant.vocab_size))
        return inputs, places

    def _apply_heads(
        self, slices: list[Slice], inputs: ForwardInputs, states: Rows
    ) -> tuple[Rows, dict[int, Sampled]]:
        """The results of the slices that are pooled, by index, and the logits of the others."""
        ops, row, pooled = self._ops, 0, {}
        host, logit_rows, runs = ops.to_host(states), list[int](), []
        for index, (one, wanted) in enumerate(zip(slices, inputs.wanted, strict=True)):
            first, row = row, row + len(wanted)
            if one.averaging:
                pooled[index] = _pooled(one.averaging, host[first:row], self._variant(one).head)
            elif wanted:
                logit_rows += range(first, row)
                runs.append((len(wanted), inputs.variants[index]))
        if logit_rows:
            states = self._decoder.logits(ops.select(states, logit_rows), ops.segments(runs))
        return states, pooled


def _pooled(averaging: Averaging, states: Floats, head: Head | None) -> Sampled:
    assert head
    vector = states.sum(0, np.float64) + (np.frombuffer(averaging.total) if averaging.total else 0)
    if averaging.count:
        vector = head.apply((vector / averaging.count).astype(np.float32)[None])
    return Sampled(vector=vector.tobytes(), finite=bool(np.isfinite(vector).all()))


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
