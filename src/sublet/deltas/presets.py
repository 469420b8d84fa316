"""How far a full fine-tune is compressed, and the report of what that cost.

The API imports this, so it stays free of tensor libraries.
"""

from typing import Literal

import msgspec

from sublet_client.builds import Preset as Preset

DEFAULT_PRESET: Preset = "balanced"
# In nats a token. Several times what a real instruction fine-tune loses, so ordinary ones pass.
KL_LIMITS: dict[Preset, float] = {"quality": 0.02, "balanced": 0.08, "smallest": 0.15}
# What to try when a preset loses too much.
GENTLER: dict[Preset, str] = {"quality": "none", "balanced": "quality", "smallest": "balanced"}


class CompressionReport(msgspec.Struct, frozen=True, kw_only=True):
    """A delta on its backbone, or an int4 backbone, against what it was, on held-out text."""

    preset: Preset | None  # of a delta
    size_bytes: int  # the whole stored delta, with its scales and index
    original_bytes: int  # the fine-tune's weights in bfloat16
    ratio: float
    kl: float  # mean KL divergence from the fine-tune, in nats a token
    top1_agreement: float  # the share of positions with the same likeliest token
    held_out_tokens: int
    calibration: Literal["generated", "file"]
    calibration_tokens: int
