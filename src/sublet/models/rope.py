"""Rotary position settings, under the keys of config.json, and the frequencies that they give."""

import functools
import math
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

Factor = Annotated[float, Meta(ge=1e-3, le=1e15)]

# The types that the engine implements, and what each reads besides rope_theta.
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


class Rope(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    rope_theta: Annotated[float, Meta(ge=1, le=1e15)]
    rope_type: Literal["default", "linear", "llama3"] = "default"
    factor: Factor = 1.0
    low_freq_factor: Factor = 1.0
    high_freq_factor: Factor = 4.0
    original_max_position_embeddings: Factor = 8192.0

    def __post_init__(self) -> None:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")


@functools.lru_cache
def frequencies(rope: Rope, head_size: int) -> tuple[float, ...]:
    """Radians a position for each pair of a head's columns, in float32."""
    plain = rope.rope_theta ** -(np.arange(0, head_size, 2) / head_size)
    kept = _llama3_kept(rope, plain) if rope.rope_type == "llama3" else 0.0
    return tuple((plain * (kept + (1 - kept) / rope.factor)).astype(np.float32).tolist())


def _llama3_kept(rope: Rope, plain: NDArray[np.float64]) -> NDArray[np.float64]:
    """How much of each frequency escapes scaling: all of the fast ones, none of the slow."""
    low, high = rope.low_freq_factor, rope.high_freq_factor
    turns = rope.original_max_position_embeddings * plain / (2 * math.pi)
    return np.clip((turns - low) / (high - low), 0, 1)
