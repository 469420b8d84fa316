"""Rounds a model's matrix to groups of 4 bits, so that its products with typical inputs last."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sublet.deltas.feedback import BLOCK_COLUMNS, Feedback
from sublet.deltas.threads import side_by_side
from sublet.loader.matrix import GROUPS, Floats, Groups, Matrix, grouped, pack_groups

GROUP_COLUMNS, TOP_CODE = GROUPS["int4"][0], 15
# Of a group's range, the share that its codes span. A finer step is worth clipping a weight or two.
SPANS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.7)
ROUNDED_ROWS, SEARCHED_ROWS = 1280, 64  # at a time; the second few enough to stay in the cache


def round_int4(weights: NDArray[Any], bands: list[Feedback]) -> Matrix:
    rows, columns = weights.shape
    costs = np.zeros(columns + -columns % GROUP_COLUMNS, np.float32)
    for band in bands:
        costs[band.order] = band.costs

    def round_rows(start: int) -> NDArray[Any]:
        groups = grouped(weights[start : start + ROUNDED_ROWS].astype(np.float32), GROUP_COLUMNS)
        pieces = np.array_split(groups, -(-len(groups) // SEARCHED_ROWS))
        scales, zeros = np.concatenate([_grids(one, costs / costs.max()) for one in pieces], axis=1)
        codes = np.zeros((len(costs), len(groups)), np.uint8)
        for band in bands:
            errors = groups.reshape(len(groups), -1).T[band.order]
            codes[band.order] = _round(errors, scales.T.copy(), zeros.T.copy(), band)
        chosen = Groups(
            codes.T.reshape(groups.shape), scales[..., None], zeros[..., None].astype("u1")
        )
        return pack_groups("int4", chosen, columns).data

    parts = side_by_side(round_rows, range(0, rows, ROUNDED_ROWS))
    return Matrix("int4", rows, columns, np.concatenate(parts))


def _grids(groups: Floats, costs: Floats) -> Floats:
    """The scales and the zero points, each [row, group], at which plain rounding costs least."""
    low, high = np.minimum(groups.min(axis=-1), 0), np.maximum(groups.max(axis=-1), 0)
    steps = np.maximum(high / TOP_CODE - low / TOP_CODE, np.float32(1e-30))
    zeros, units = np.rint(-low / steps), groups / steps[..., None]
    losses = []
    for span in SPANS:
        levels = np.clip(np.rint(units / span), -zeros[..., None], TOP_CODE - zeros[..., None])
        errors = np.square(levels * span - units)
        losses.append(np.einsum("rgc,gc->rg", errors, costs.reshape(-1, GROUP_COLUMNS)))
    return np.stack([steps * np.array(SPANS, np.float32)[np.argmin(losses, axis=0)], zeros])


def _round(weights: Floats, scales: Floats, zeros: Floats, band: Feedback) -> NDArray[np.uint8]:
    """`weights` is [column in the band's order, row], and is turned into the errors."""
    codes = np.empty(weights.shape, np.uint8)
    for first in range(0, len(weights), BLOCK_COLUMNS):
        block = slice(first, first + BLOCK_COLUMNS)
        aims = weights[block] + band.shares[block, :first] @ weights[:first]
        for at, aim in enumerate(aims, first):
            group = band.order[at] // GROUP_COLUMNS
            aim += band.shares[at, first:at] @ weights[first:at]
            codes[at] = code = np.clip(np.rint(aim / scales[group]) + zeros[group], 0, TOP_CODE)
            weights[at] -= (code - zeros[group]) * scales[group]
    return codes
