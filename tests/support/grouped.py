"""Random matrices in the grouped formats, with the weights that their codes stand for."""

import ml_dtypes
import numpy as np

from sublet.loader.matrix import GROUPS, UNORDERED, Groups, grouped, pack_groups, with_order

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def random_matrix(format, rows, columns, seed=0):
    """Every code occurs, and the weights are of the order of 1."""
    rng, plain = np.random.default_rng(seed), UNORDERED.get(format, format)
    group, bits = GROUPS[plain]
    codes = grouped(rng.integers(0, 1 << bits, (rows, columns), np.uint8), group)
    shape, zeros = (*codes.shape[:2], 1), None
    if plain == "int8":
        levels = codes - np.float32(128)
    elif plain == "fp8":
        codes[codes & 127 == 127] = 0  # not a number
        levels = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    elif plain == "fp4":
        levels = np.concatenate([E2M1, -E2M1])[codes]
    else:
        zeros = rng.integers(0, 16, shape, np.uint8)
        levels = codes - zeros.astype(np.float32)
    scales = rng.uniform(1, 3, shape) * rng.choice([-1, 1], shape) / max(np.abs(levels).max(), 1)
    scales = scales.astype(np.float16).astype(np.float32)
    matrix = pack_groups(plain, Groups(codes, scales, zeros), columns)
    weights = (levels * scales).reshape(rows, -1)[:, :columns]
    if format in UNORDERED:
        order = rng.permutation(columns)
        matrix, weights[:, order] = with_order(matrix, order), weights.copy()
    return matrix, weights
