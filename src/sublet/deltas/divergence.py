"""How far a variant's predictions are from the fine-tune's, over the answers of some samples."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from sublet.deltas.large import streamed
from sublet.deltas.samples import SAMPLE_TOKENS, Sample, slices
from sublet.engine.cache import cache_layout
from sublet.engine.ops import Ops
from sublet.engine.runner import LoadedVariant, ModelRunner
from sublet.engine.step import finish
from sublet.loader.matrix import Floats
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model


class Divergence(NamedTuple):
    kl: float  # in nats a token
    top1_agreement: float
    tokens: int


def answer_logprobs(
    ops: Ops, model: PackedFile, variant: LoadedVariant | None, samples: Iterable[Sample]
) -> Iterator[Floats]:
    """For each sample, [position, token] wherever a token of its answer is predicted."""
    name = "variant" if variant else None
    layout = cache_layout(model.index(Model).architecture)
    variants = {"variant": variant} if variant else {}
    engine = ModelRunner(ops, model, layout.blocks_for(SAMPLE_TOKENS), variants)
    for sample in samples:
        [logits] = finish(streamed(engine.logits(slices([sample], layout, name)), model))
        logits = logits[sample.prompt_tokens - 1 : -1]
        logits -= logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        yield logits


def divergence(reference: Iterable[Floats], other: Iterable[Floats]) -> Divergence:
    total, agreed, tokens = 0.0, 0, 0
    for wanted, found in zip(reference, other, strict=True):
        total += float(np.einsum("ij,ij->i", np.exp(wanted), wanted - found).sum())
        agreed += int((wanted.argmax(axis=1) == found.argmax(axis=1)).sum())
        tokens += len(wanted)
    return Divergence(max(total / tokens, 0.0), agreed / tokens, tokens)
