"""Rounds a delta to a few bits, so that its products with typical inputs change little."""

import numpy as np
from numpy.typing import NDArray

from sublet.deltas.feedback import BLOCK_COLUMNS, QUAD, Feedback
from sublet.deltas.threads import side_by_side
from sublet.loader.matrix import CodedFormat, Floats, Matrix, pack_codes

CHUNK_WEIGHTS = 1 << 22  # of a band, which bounds the temporaries
LEVEL_SAMPLES, LEVEL_ROUNDS = 1 << 14, 20
# Errors that are passed on widen what must be rounded. Each row keeps the best of these scales.
SPREADS = (0.95, 1.1, 1.3)


def quantize(delta: Floats, format: CodedFormat, bands: list[Feedback]) -> Matrix:
    rows, columns = delta.shape
    sparse = format.startswith("sparse")
    sizes = np.sqrt(np.einsum("ij,ij->i", delta, delta) / np.float32(columns))
    units = np.pad(delta, ((0, 0), (0, -columns % QUAD)))
    units /= np.where(sizes > 0, sizes, 1)[:, None]
    levels = _levels(units[np.flatnonzero(sizes)[:: 1 + rows // 256]], int(format[-1]), sparse)
    step = max(CHUNK_WEIGHTS // len(bands[0].order), 1)
    parts = side_by_side(
        lambda start: _best_of_spreads(units[start : start + step], levels, bands, sparse),
        range(0, rows, step),
    )
    codes, spreads = (np.concatenate(part) for part in zip(*parts, strict=True))
    kept = codes < len(levels)
    matrix = pack_codes(format, codes * kept, levels, sizes * spreads, kept if sparse else None)
    return matrix._replace(columns=columns)


def _levels(units: Floats, bits: int, sparse: bool) -> Floats:
    """The levels with the least squared error on a sample of the weights, by Lloyd's method."""
    quads = units.reshape(-1, QUAD)
    sizes = np.abs(quads[:: 1 + len(quads) // LEVEL_SAMPLES])
    if sparse:
        sizes = np.sort(sizes, axis=1)[:, QUAD // 2 :]
    sizes, count = np.sort(np.append(sizes, 1)), 1 << bits - 1
    sums = np.concatenate([[0], np.cumsum(sizes)])
    levels = (np.arange(count) + 0.5) * 2.5 / count
    for _ in range(LEVEL_ROUNDS):
        edges = np.array([0, *np.searchsorted(sizes, (levels[1:] + levels[:-1]) / 2), len(sizes)])
        members = np.diff(edges)
        levels = np.where(members > 0, np.diff(sums[edges]) / np.maximum(members, 1), levels)
    return np.concatenate([-levels[::-1], levels]).astype(np.float32)


def _best_of_spreads(
    units: Floats, levels: Floats, bands: list[Feedback], sparse: bool
) -> tuple[NDArray[np.uint8], Floats]:
    """Each row's codes and spread. The code after the last level marks a pruned weight."""
    spreads = np.array(SPREADS, np.float32)
    codes, losses = (
        np.empty((units.shape[1], len(spreads) * len(units)), np.uint8),
        np.zeros(len(spreads) * len(units)),
    )
    for band in bands:
        trials = units.T[band.order][:, None] / spreads[:, None]  # [column, spread, row]
        codes[band.order], loss = _round(trials.reshape(len(trials), -1), levels, band, sparse)
        losses += loss
    best = (losses.reshape(len(spreads), -1) * spreads[:, None] ** 2).argmin(axis=0)
    chosen = codes.take(best * len(units) + np.arange(len(units)), axis=1)
    return chosen.T, spreads[best]


def _round(
    weights: Floats, levels: Floats, feedback: Feedback, sparse: bool
) -> tuple[NDArray[np.uint8], Floats]:
    """`weights` is [column, row], and is turned into the errors. Gives codes and rows' losses."""
    _, shares, costs = feedback
    edges = ((levels[1:] + levels[:-1]) / 2)[:, None]
    values = np.append(levels, np.float32(0))
    codes, losses = np.empty(weights.shape, np.uint8), np.zeros(weights.shape[1], np.float32)
    for first in range(0, len(weights), BLOCK_COLUMNS):
        block = slice(first, first + BLOCK_COLUMNS)
        aims = weights[block] + shares[block, :first] @ weights[:first]
        for at, aim in enumerate(aims, first):
            if sparse and at % QUAD == 0:
                quad = slice(at, at + QUAD)
                ahead = aims[at - first :][:QUAD] + shares[quad, first:at] @ weights[first:at]
                pruned = _weakest(ahead, weights[quad], shares[quad, quad], costs[quad])
            aim += shares[at, first:at] @ weights[first:at]
            code = (aim > edges).view(np.uint8).sum(axis=0, dtype=np.uint8, out=codes[at])
            if sparse:
                code[pruned[at % QUAD]] = len(levels)
            rounded = values.take(code)
            weights[at] -= rounded
            aim -= rounded
        losses += costs[block] @ np.square(aims)
    return codes, losses


def _weakest(aims: Floats, weights: Floats, shares: Floats, costs: Floats) -> NDArray[np.bool_]:
    """The two weights of each row's quad whose loss costs least (SparseGPT)."""
    for at in range(1, QUAD):
        aims[at] += shares[at, :at] @ (weights[:at] - aims[:at])
    scores = np.square(aims) * costs[:, None]
    ties = np.tri(QUAD, k=-1, dtype=bool)[:, :, None] & (scores[:, None] == scores)
    weakest: NDArray[np.bool_] = ((scores[:, None] > scores) | ties).sum(axis=1) < QUAD // 2
    return weakest
