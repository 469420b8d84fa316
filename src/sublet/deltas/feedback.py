"""How the columns of a matrix can make up for each other's errors, given its typical inputs.

Columns are rounded one at a time, and each error is passed on to the columns that are left, as far
as their inputs can stand in for its own (GPTQ, in the form that needs no inverse). A wide matrix is
cut into bands of columns that pass nothing to each other: time and memory would grow as the cube
and the square of its width.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sublet.errors import InvalidInput
from sublet.loader.matrix import INT8_GROUP, Floats

QUAD = 4  # a sparse matrix keeps two of these
MAX_BAND_COLUMNS = 4096
BLOCK_COLUMNS = 128  # that get the errors of all earlier blocks in one product
DAMPING = 0.02  # of the inputs' typical strength
ROUNDING = 1e-4  # more than float32 sums are wrong by, so the moments stay positive definite
OVERFLOW = "The model's weights are so large that they overflow."


class Feedback(NamedTuple):
    """Of one band."""

    order: NDArray[np.intp]  # of its columns, padded to whole quads
    shares: Floats  # [j, k]: how much of the error of the kth column the jth makes up for
    costs: Floats  # of a squared error that is left at each column

    @classmethod
    def of(cls, moments: Floats, sparse: bool, first: int = 0) -> "Feedback":
        """`moments` is the inputs' damped X'X. The strongest go first, while most can help them."""
        columns = len(moments)
        padded = np.pad(moments, (0, -columns % QUAD))
        padded[columns:, columns:] = np.eye(-columns % QUAD) * moments.diagonal().min()
        group = QUAD if sparse else 1
        ranks = np.argsort(-padded.diagonal().reshape(-1, group).sum(axis=1), kind="stable")
        order = (ranks[:, None] * group + np.arange(group)).reshape(-1)
        backwards = order[::-1]
        upper = np.linalg.cholesky(padded[backwards].take(backwards, axis=1))[::-1, ::-1]
        pivots = upper.diagonal()
        return cls(first + order, np.ascontiguousarray((upper / pivots).T), pivots**2)


def feedback_for(x: Floats, sparse: bool = False, damping: float = DAMPING) -> list[Feedback]:
    """For each band of these inputs. With no rows of them, all directions count alike."""
    width = x.shape[1]
    groups, count = -(-width // INT8_GROUP), -(-width // MAX_BAND_COLUMNS)
    step = -(-groups // count) * INT8_GROUP
    return [
        Feedback.of(_moments(x[:, first : first + step], damping), sparse, first)
        for first in range(0, width, step)
    ]


def no_inputs(width: int) -> Floats:
    return np.zeros((0, width), np.float32)


def _moments(x: Floats, damping: float) -> Floats:
    tokens, width = x.shape
    with np.errstate(over="ignore", invalid="ignore"):
        moments = x.T @ x
    if not np.isfinite(moments).all():
        raise InvalidInput(OVERFLOW)
    strengths = moments.diagonal().copy()
    # The median, since a few inputs are often thousands of times as strong as the rest.
    typical = max(np.median(strengths), ROUNDING * strengths.mean()) or 1.0
    # Few tokens show only some of the directions that inputs take, so they are trusted less.
    damping += (width / max(tokens, 1)) ** 2
    np.fill_diagonal(moments, strengths * (1 + ROUNDING) + damping * typical)
    return moments
