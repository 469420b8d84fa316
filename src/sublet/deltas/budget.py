"""Spends a preset's bits where the fine-tune's answers are most sensitive to error."""

import heapq
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from sublet.deltas.changes import Pair, Piece
from sublet.deltas.divergence import answer_logprobs, divergence
from sublet.deltas.presets import Preset
from sublet.deltas.samples import Sample
from sublet.engine.ops import Ops
from sublet.engine.runner import LoadedVariant
from sublet.loader.matrix import CodedFormat, pack_codes
from sublet.loader.packed import PackedFile, PackedWriter
from sublet.loader.weights import Patch, Term, Variant
from sublet.models.spec import EMBED, HEAD
from sublet.store.artifacts import Artifacts, Progress

# The squared error that is left of a normal variable, by the bits that it is rounded to.
ERRORS = {1: 0.363, 2: 0.1175, 3: 0.0345, 4: 0.0095}
DEPTHS = 4  # a matrix shares its probe with its like in the same quarter of the layers
PROBE_SAMPLES, PROBE_ANSWER_TOKENS = 4, 64


class Recipe(NamedTuple):
    formats: tuple[CodedFormat, ...]  # from the smallest; only dense ones can be mixed
    mean_bits: float = 0  # of a changed weight's code, if there is a choice


DENSE: tuple[CodedFormat, ...] = ("dense1", "dense2", "dense3", "dense4")
RECIPES: dict[Preset, Recipe] = {
    "quality": Recipe(("dense4",)),
    "balanced": Recipe(DENSE, 2.6),
    "smallest": Recipe(DENSE, 1.93),
}


def choose_formats(recipe: Recipe, harms: dict[Piece, float]) -> dict[Piece, CodedFormat]:
    """One more bit at a time goes to the piece where it takes away the most harm a weight."""
    bits = [int(format[-1]) for format in recipe.formats]
    steps = dict.fromkeys(harms, 0)
    spare = (recipe.mean_bits - bits[0]) * sum(piece.weights for piece in harms)

    def offer(piece: Piece) -> tuple[float, Piece]:
        now, then = bits[steps[piece]], bits[steps[piece] + 1]
        return harms[piece] * (ERRORS[then] - ERRORS[now]) / (then - now), piece

    offers = sorted(map(offer, harms))
    while offers:
        _, piece = heapq.heappop(offers)
        cost = piece.weights * (bits[steps[piece] + 1] - bits[steps[piece]])
        if cost <= spare:
            spare -= cost
            steps[piece] += 1
            if steps[piece] + 1 < len(bits):
                heapq.heappush(offers, offer(piece))
    return {piece: recipe.formats[step] for piece, step in steps.items()}


def measure_harms(
    ops: Ops,
    pair: Pair,
    pieces: list[Piece],
    samples: list[Sample],
    scratch: Artifacts,
    progress: Progress,
) -> dict[Piece, float]:
    """The KL divergence, for each weight, that noise in proportion to the delta causes."""
    groups = defaultdict(list)
    for piece in pieces:
        *place, kind = piece.param.split(".")  # a layer, and perhaps an expert
        depth = int(place[0]) * DEPTHS // len(pair.shape.layers) if place else 0
        groups[kind, piece.start, depth].append(piece)
    probes = [
        Sample(tokens[: prompt + PROBE_ANSWER_TOKENS], prompt)
        for tokens, prompt in samples[:PROBE_SAMPLES]
    ]
    reference = list(answer_logprobs(ops, pair.tuned, None, probes))
    harms: dict[Piece, float] = {}
    for done, group in enumerate(groups.values()):
        progress(done / len(groups))
        noisy = LoadedVariant.load(ops, _noise(pair, group, scratch))
        kl = divergence(reference, answer_logprobs(ops, pair.tuned, noisy, probes)).kl
        harms |= dict.fromkeys(group, kl / sum(piece.weights for piece in group))
    return harms


def _noise(pair: Pair, pieces: list[Piece], scratch: Artifacts) -> PackedFile:
    """A variant of the fine-tune, with random errors as large as those of rounding to two bits."""
    generator = np.random.default_rng(0)
    levels = np.array([-1, 1], np.float32) * np.float32(ERRORS[2] ** 0.5)
    patches = {}
    with PackedWriter(scratch) as writer:
        for piece in pieces:
            delta = np.subtract(*pair.read(piece))
            signs = generator.integers(0, 2, delta.shape, np.uint8)
            matrix = pack_codes("dense1", signs, levels, np.sqrt(np.square(delta).mean(axis=1)))
            patches[piece.param] = Patch((Term(piece.start, writer.matrix(matrix)),))
        if pair.tied and EMBED in patches:
            patches[HEAD] = patches[EMBED]
        stored = writer.finish(Variant("", pair.shape.vocab_size, patches))
    return PackedFile.open(scratch.path(stored.digest))
