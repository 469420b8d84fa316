from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sublet.deltas.budget import DENSE, Recipe, choose_formats
from sublet.deltas.changes import Piece
from sublet.deltas.feedback import Feedback
from sublet.deltas.quantize import quantize
from sublet.loader.matrix import CodedFormat, pack_codes, unpack

FORMATS = get_args(CodedFormat)
SHAPES = st.tuples(st.integers(1, 40), st.integers(1, 70))


def rounded(delta, format, moments):
    return unpack(quantize(delta, format, [Feedback.of(moments, format.startswith("sparse"))]))


@settings(deadline=None)
@given(st.sampled_from(FORMATS), SHAPES, st.integers(0, 1 << 32))
def test_codes_round_trip(format, shape, seed):
    random, (rows, quads) = np.random.default_rng(seed), shape
    sparse = format.startswith("sparse")
    columns = 4 * quads if sparse else quads
    levels = random.standard_normal(1 << int(format[-1]), np.float32)
    scales = random.standard_normal(rows, np.float32)
    codes = random.integers(0, len(levels), (rows, columns), np.uint8)
    kept = (random.random((rows, quads, 4)).argsort() < 2).reshape(rows, -1) if sparse else None

    unpacked = unpack(pack_codes(format, codes, levels, scales, kept))

    np.testing.assert_array_equal(
        unpacked, levels[codes] * scales[:, None] * (kept if sparse else 1)
    )


@settings(deadline=None)
@given(st.sampled_from(FORMATS), SHAPES, st.integers(0, 1 << 32), st.sampled_from([0, 1e-12, 1e6]))
def test_any_delta_comes_back_in_its_shape_with_its_zero_rows(format, shape, seed, size):
    delta = np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(size)
    delta[::3] = 0

    result = rounded(delta, format, np.eye(shape[1], dtype=np.float32))

    assert result.shape == shape
    assert np.isfinite(result).all()
    assert not result[::3].any()
    if format.startswith("sparse"):
        quads = np.pad(result, ((0, 0), (0, -shape[1] % 4))).reshape(-1, 4)
        assert np.count_nonzero(quads, axis=1).max() <= 2


@pytest.mark.parametrize(
    ("format", "optimum"), [("dense1", 0.3634), ("dense2", 0.1175), ("dense3", 0.0345)]
)
def test_normal_weights_lose_what_the_best_scalar_quantiser_does(format, optimum):
    delta = np.random.default_rng(0).standard_normal((200, 256), np.float32)

    error = rounded(delta, format, np.eye(256, dtype=np.float32)) - delta

    assert np.square(error).mean() == pytest.approx(optimum, rel=0.06)


@pytest.mark.parametrize("format", FORMATS)
def test_knowing_the_inputs_brings_the_products_closer(format):
    random = np.random.default_rng(0)
    delta = random.standard_normal((50, 90), np.float32)
    mixing = random.standard_normal((90, 90)) / np.arange(1, 91)[:, None] ** 0.7
    seen, unseen = (random.standard_normal((2, 1000, 90)) @ mixing).astype(np.float32)

    blind, calibrated = (
        np.square((rounded(delta, format, moments) - delta) @ unseen.T).mean()
        for moments in (np.eye(90, dtype=np.float32), seen.T @ seen)
    )

    assert calibrated < 0.5 * blind


@given(st.lists(st.tuples(st.integers(1, 99), st.floats(0, 1)), max_size=30), st.floats(1, 4))
def test_the_budget_is_kept_and_spent(pieces, mean_bits):
    harms = {Piece(str(at), 0, rows, 8): harm for at, (rows, harm) in enumerate(pieces)}

    bits = {p: int(f[-1]) for p, f in choose_formats(Recipe(DENSE, mean_bits), harms).items()}

    spare = sum(piece.weights * (mean_bits - bits[piece]) for piece in harms)
    assert spare > -1e-6
    assert all(piece.weights > spare - 1e-6 for piece in harms if bits[piece] < 4)


def test_bits_go_where_errors_do_most_harm():
    harms = {Piece(str(harm), 0, 8, 8): harm for harm in (1, 10, 1000)}

    formats = choose_formats(Recipe(DENSE, 2.4), harms)

    assert list(formats.values()) == ["dense1", "dense2", "dense4"]
