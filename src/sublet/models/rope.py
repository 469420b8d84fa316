"""Rotary position settings, under the keys of config.json, and the frequencies that they give."""

import functools
import math
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

Factor = Annotated[float, Meta(ge=1e-3, le=1e15)]
Share = Annotated[float, Meta(gt=0, le=1)]
Slope = Annotated[float, Meta(ge=0, le=1e3)]

ORIGINAL = "original_max_position_embeddings"
# The types that the engine implements, and what each needs besides rope_theta.
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL),
    "proportional": (),
    "yarn": ("factor", ORIGINAL),
    "longrope": ("factor", "short_factor", "long_factor", ORIGINAL),
}
OPTIONAL_KEYS = {
    "yarn": ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "longrope": ("attention_factor",),
    "proportional": ("factor", "partial_rotary_factor"),
}
# One that belongs to another type is ignored, as in transformers.
KNOWN_KEYS = set[str]().union(*ROPE_KEYS.values(), OPTIONAL_KEYS["yarn"])
IMAGE_AXES = ("mrope_section", "mrope_interleaved")  # text has one position on all of them


class Rope(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    rope_theta: Annotated[float, Meta(ge=1, le=1e15)]
    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = (
        "default"
    )
    factor: Factor = 1.0
    low_freq_factor: Factor = 1.0
    high_freq_factor: Factor = 4.0
    original_max_position_embeddings: Factor = 8192.0
    attention_factor: Factor | None = None
    beta_fast: Factor = 32.0
    beta_slow: Factor = 1.0
    mscale: Slope = 0.0
    mscale_all_dim: Slope = 0.0
    truncate: bool = True
    short_factor: tuple[Factor, ...] = ()
    long_factor: tuple[Factor, ...] = ()
    partial_rotary_factor: Share = 1.0
    llama_4_scaling_beta: Slope = 0.0

    def __post_init__(self) -> None:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        if self.rope_type == "yarn" and self.rope_theta == 1:
            raise ValueError("rope_theta must be above 1")
        if self.rope_type == "longrope" and self.original_max_position_embeddings <= 1:
            raise ValueError(f"{ORIGINAL} must be above 1")

    def columns(self, head_size: int) -> int:
        """Those that turn, which are a head's first."""
        if self.rope_type == "proportional":  # its share is of the frequencies: the rest are 0
            return head_size
        return int(head_size * self.partial_rotary_factor)

    def positions(self, stated: int) -> int:
        """How many are served, where the config's max_position_embeddings is `stated`."""
        if self.rope_type == "yarn":  # Qwen's cards add it, and leave the stated number as it was
            return max(stated, int(self.factor * self.original_max_position_embeddings))
        return stated

    @property
    def short_tokens(self) -> int | None:
        """A longer sequence is long: all of it turns by long_factor, from its first token on."""
        return int(self.original_max_position_embeddings) if self.long_factor else None

    @property
    def gain(self) -> float:
        """Of the cosines and the sines."""
        return self.attention_factor or self._mscale_gain() or self.usual_gain(self.factor)

    def usual_gain(self, factor: float) -> float:
        stretch = math.log(max(factor, 1))
        if self.rope_type == "longrope":
            return math.sqrt(1 + stretch / math.log(self.original_max_position_embeddings))
        return 1 + 0.1 * stretch if self.rope_type == "yarn" else 1.0

    def _mscale_gain(self) -> float | None:
        if not (self.mscale and self.mscale_all_dim):
            return None
        step = self.usual_gain(self.factor) - 1
        return (1 + step * self.mscale) / (1 + step * self.mscale_all_dim)


class Rotation(NamedTuple):
    """All that a back end needs of a `Rope`. With n frequencies, column i turns with i + n.

    A query is also multiplied by 1 + growth * log(1 + position // period).
    """

    frequencies: tuple[float, ...] = ()  # radians a position, in float32
    gain: float = 1.0
    growth: float = 0.0
    period: int = 1
    long_frequencies: tuple[float, ...] = ()  # as many, for a long sequence


@functools.lru_cache
def rotation(rope: Rope | None, head_size: int) -> Rotation:
    if rope is None:
        return Rotation()
    columns = rope.columns(head_size)
    plain = rope.rope_theta ** -(np.arange(0, columns, 2) / columns)
    kept = _kept(rope, plain, columns)
    factors = np.array([one or (rope.factor,) for one in (rope.short_factor, rope.long_factor)])
    scaled = plain * (kept + (1 - kept) / factors)
    if rope.rope_type == "proportional":
        scaled[:, int(rope.partial_rotary_factor * columns // 2) :] = 0
    short, long = map(tuple, scaled.astype(np.float32).tolist())
    period = math.ceil(rope.original_max_position_embeddings)
    return Rotation(short, rope.gain, rope.llama_4_scaling_beta, period, long)


def _kept(rope: Rope, plain: NDArray[np.float64], columns: int) -> NDArray[np.float64]:
    """How much of each frequency escapes scaling: all of the fast ones, none of the slow."""
    turns = rope.original_max_position_embeddings * plain / (2 * math.pi)
    if rope.rope_type == "llama3":
        low, high = rope.low_freq_factor, rope.high_freq_factor
        return np.clip((turns - low) / (high - low), 0, 1)
    if rope.rope_type != "yarn":
        return np.zeros_like(plain)
    # The pairs that turn beta_fast and beta_slow times in the original context.
    low, high = (
        columns / 2 * math.log(turns[0] / beta, rope.rope_theta)
        for beta in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, columns - 1)
    ramp: NDArray[np.float64] = (np.arange(len(plain)) - low) / (high - low or 1e-3)
    return np.clip(1 - ramp, 0, 1)
