"""How the next token is chosen. A draw depends on nothing but its own request."""

import struct
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from sublet.loader.matrix import Floats
from sublet.protocol.sampling import Sampling

# Samplers take an infinite logit for an overflow. This stays finite at the least temperature.
MASKED = -1e30
# For each byte of a mask, the most that its eight logits may be.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
CEILINGS = np.where(_BITS, np.inf, MASKED).astype(np.float32)


class SamplingMetadata(msgspec.Struct, frozen=True, array_like=True):
    sampling: Sampling
    uniform: float
    prompt: list[int]  # these two are empty unless a penalty needs them
    answer: list[int]
    mask: bytes | None = None  # a bit for each token that may be drawn, the lowest first
    shunned: list[int] = []  # to be taken from the mask, unless it has no others


class Draw(NamedTuple):
    """A token to draw from a row of a pass's logits."""

    row: int
    vocab_size: int  # of its variant: the row may be wider
    metadata: SamplingMetadata
    is_scored: bool  # if not, drawing may change the row


class Scoring(NamedTuple):
    """A token whose log-probability a row gives, with those of the `top` likeliest."""

    row: int
    vocab_size: int
    token: int
    top: int


def sampling_metadata(
    sampling: Sampling,
    choice: int,
    prompt: Sequence[int],
    answer: list[int],
    drafted: Sequence[int] = (),
) -> SamplingMetadata:
    # Noise comes from a hash, not a generator, so that a resumed request has no state to restore.
    position = len(prompt) + len(answer) + len(drafted)
    bits = xxhash.xxh3_64_intdigest(struct.pack("<qqq", sampling.seed, choice, position))
    history = (list(prompt), [*answer, *drafted]) if sampling.penalises else ([], [])
    return SamplingMetadata(sampling, (bits >> 11) / 2**53, *history)


def adjusted(logits: Floats, draw: SamplingMetadata) -> Floats:
    """Apply the penalties, the biases and the mask in place: fresh rows cost page faults."""
    sampling = draw.sampling
    if sampling.repetition_penalty != 1:
        seen, penalty = np.array(draw.prompt + draw.answer), sampling.repetition_penalty
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if counts := Counter(draw.answer):
        repeats = np.array(list(counts.values()), np.float32)
        logits[list(counts)] -= sampling.frequency_penalty * repeats + sampling.presence_penalty
    if biases := sampling.logit_bias:
        logits[list(biases)] += np.array(list(biases.values()), np.float32)
    if draw.mask is not None:
        mask = np.frombuffer(draw.mask.ljust(len(logits) // 8 + 1, b"\0"), np.uint8)
        np.minimum(logits, CEILINGS.take(mask, axis=0).ravel()[: len(logits)], out=logits)
    return logits
