"""MXFP4: floats of 4 bits, two to a byte, with a power of two for each 32. bfloat16 holds them."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

GROUP_BYTES = 16
CODES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
PAIRS = np.stack([CODES[np.arange(256) & 15], CODES[np.arange(256) >> 4]], axis=1)


def widened(blocks: NDArray[np.uint8], scales: NDArray[np.uint8]) -> NDArray[Any]:
    """`blocks` is [row, group, byte], and `scales` is [row, group]."""
    powers = scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    with np.errstate(over="ignore"):  # the caller refuses what is not finite
        values: NDArray[Any] = PAIRS[blocks] * powers[..., None, None]
    return values.reshape(len(blocks), -1).astype(ml_dtypes.bfloat16)
