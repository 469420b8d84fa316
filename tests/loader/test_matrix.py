import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sublet.loader.matrix import (
    GROUPS,
    INT8_CHUNK_ROWS,
    INT8_GROUP,
    UNORDERED,
    pack_exact,
    pack_int8,
    size_bytes,
    unpack,
)
from tests.support.grouped import random_matrix

SEEDED = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@st.composite
def matrices(draw):
    rows = draw(st.integers(1, 50) | st.just(INT8_CHUNK_ROWS + 3))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    values = rng.normal(size=(rows, draw(st.integers(1, 150)))) * 10.0 ** draw(st.integers(-6, 3))
    values[rng.random(rows) < 0.1] = 0
    values = values.astype(draw(st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16])))
    return np.asfortranarray(values) if draw(st.booleans()) else values


@SEEDED
@given(matrices())
def test_exact_packing_changes_no_bit(weights):
    assert unpack(pack_exact(weights)).tobytes() == weights.astype(np.float32).tobytes()


@SEEDED
@given(matrices())
def test_int8_is_within_half_a_step_of_its_group(weights):
    values = weights.astype(np.float32)

    errors = np.abs(unpack(pack_int8(weights)) - values)

    for start in range(0, values.shape[1], INT8_GROUP):
        group = np.s_[:, start : start + INT8_GROUP]
        steps = np.abs(values[group]).max(axis=1, keepdims=True) / 127
        assert (errors[group] <= 0.501 * steps).all()


@pytest.mark.parametrize("format", [*GROUPS, *UNORDERED])
@pytest.mark.parametrize("shape", [(1, 1), (16, 64), (37, 150)])
def test_groups_keep_their_codes_scales_zeros_and_order(format, shape):
    matrix, weights = random_matrix(format, *shape)

    assert len(matrix.data) == size_bytes(format, *shape)
    np.testing.assert_array_equal(unpack(matrix), weights)
