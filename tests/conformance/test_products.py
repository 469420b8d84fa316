"""Products, patches and lookups against NumPy's in float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from sublet.loader.matrix import (
    GROUPS,
    UNORDERED,
    Groups,
    grouped,
    pack_bf16,
    pack_exact,
    pack_groups,
    pack_int8,
    unpack,
)
from sublet.models.spec import EMBED
from testbed.backends import DELTA_FORMATS, normal, random_delta
from tests.support.grouped import random_matrix

PACKERS = {
    "f32": pack_exact,
    "f16": lambda weights: pack_exact(weights.astype(np.float16)),
    "bf16": pack_bf16,
    "int8": pack_int8,
}
INT8_ERRORS = {"avx512_vnni": 0.04, "avx512_bf16": 0.04, "avx2": 2e-4}  # from rounding activations
SHAPES = [(47, 65), (1, 1), (16, 64), (17, 3), (48, 130), (49, 577), (200, 1100)]


def shapes(backend):
    return SHAPES[:1] if backend.is_slow else SHAPES


def check(backend, product, weights, tolerance):
    x = normal(37, weights.shape[1])
    whole = product(x)
    tolerance *= x.shape[1] ** 0.5
    np.testing.assert_allclose(whole, x.astype(np.float64) @ weights.T, atol=tolerance)
    for count in range(1, 18) if backend.is_bitwise else [1]:
        backend.assert_same(product(x[-count:]), whole[-count:], tolerance)


@pytest.mark.parametrize("format", PACKERS)
def test_a_models_product_of_any_shape_matches_numpy_whatever_the_batch(backend, format):
    device = backend.device
    int8_error = INT8_ERRORS.get(device.isa, 1e-5) if device.name == "cpu" else 0.04
    for shape in shapes(backend):
        matrix = PACKERS[format](normal(*shape))
        precision, tolerance = ("int8", int8_error) if format == "int8" else ("exact", 1e-5)
        check(
            backend,
            backend.product(matrix, precision=precision),
            weights := unpack(matrix),
            tolerance,
        )
        looked_up = backend.ops.to_host(backend.embed([0, matrix.rows - 1], matrix))
        np.testing.assert_array_equal(looked_up, weights[[0, -1]])


def test_the_largest_int8_codes_do_not_overflow_their_sums(backend):
    signs = np.array([[1], [-1]], np.float32) * np.ones(128, np.float32)
    product = backend.product(pack_int8(signs), precision="int8")
    np.testing.assert_allclose(product(signs), signs @ signs.T, rtol=0.01)


@pytest.mark.parametrize("format", [*GROUPS, *UNORDERED])
@pytest.mark.parametrize(("precision", "tolerance"), [("exact", 1e-5), ("int4", 0.04)])
def test_a_product_of_codes_matches_numpy_whatever_the_batch(backend, format, precision, tolerance):
    for shape in SHAPES[:1] if backend.is_slow else [(47, 65), (1, 1), (100, 577)]:
        matrix, weights = random_matrix(format, *shape)
        check(backend, backend.product(matrix, precision=precision), weights, tolerance)
        if format in GROUPS:
            looked_up = backend.ops.to_host(backend.embed([0, matrix.rows - 1], matrix))
            np.testing.assert_array_equal(looked_up, weights[[0, -1]])


@pytest.mark.parametrize("format", ["int4", "int4g32", "fp4"])
def test_the_largest_4_bit_codes_do_not_overflow_their_sums(backend, format):
    codes = grouped(np.array([[0], [15], [7]], np.uint8).repeat(128, 1), GROUPS[format][0])
    zeros = None if format == "fp4" else 15 - codes[..., :1]
    matrix = pack_groups(format, Groups(codes, np.ones((*codes.shape[:2], 1)), zeros), 128)
    signs = np.array([[1], [-1]], np.float32) * np.ones(128, np.float32)
    product = backend.product(matrix, precision="int4")
    np.testing.assert_allclose(product(signs), signs @ unpack(matrix).T, rtol=0.01, atol=0.01)


def test_a_patch_of_an_ordered_matrix_reads_its_inputs_unshuffled(backend):
    (matrix, weights), up, down, x = (
        random_matrix("ordered4", 20, 70),
        normal(20, 3),
        normal(3, 70),
        normal(5, 70),
    )
    patch = backend.patch("layer", (0, pack_exact(up), pack_exact(down), 1.0, False))
    ours = backend.product(matrix)(x, [(5, patch)])
    np.testing.assert_allclose(ours, x @ (weights + up @ down).T, atol=1e-3)


@pytest.mark.parametrize("format", DELTA_FORMATS)
def test_a_delta_of_any_shape_matches_numpy_whatever_the_batch(backend, format):
    for shape in shapes(backend):
        delta = random_delta(format, *shape)
        base = pack_exact(normal(delta.rows, delta.columns))
        weights, term = unpack(base) + unpack(delta), (0, delta, None, 1.0, False)
        linear, patch = backend.product(base), backend.patch("layer", term)

        def product(x, linear=linear, patch=patch):
            return linear(x, [(len(x), patch)])

        check(backend, product, weights, 1e-5)
        rows = backend.embed([0, delta.rows - 1], base, [(2, backend.patch(EMBED, term))])
        np.testing.assert_allclose(backend.ops.to_host(rows), weights[[0, -1]], atol=1e-6)


@pytest.mark.parametrize("format", ["dense1", "dense2", "dense3", "dense4"])
def test_deltas_of_every_row_give_each_what_it_would_get_alone_among_other_rows(backend, format):
    base = pack_bf16(normal(75 if backend.is_slow else 171, 96))
    linear, runs, patched = backend.product(base), [], []
    # Where its terms start: the last one leaves rows out, and the one before cuts a panel.
    for count, starts in [(1, [0]), (2, []), (9, [0, 64]), (2, [0, 16]), (1, [0, 7]), (3, [16])]:
        ends, weights = [*starts[1:], base.rows], unpack(base).astype(np.float64)
        deltas = {
            at: random_delta(format, end - at, 96) for at, end in zip(starts, ends, strict=False)
        }
        for start, delta in deltas.items():
            weights[start : start + delta.rows] += 0.5 * unpack(delta)
        terms = [(start, delta, None, 0.5, False) for start, delta in deltas.items()]
        runs.append((count, backend.patch("layer", *terms) if terms else None))
        patched += [weights] * count
    x = normal(len(patched), 96)

    together = linear(x, runs)

    np.testing.assert_allclose(together, np.einsum("rk,rnk->rn", x, patched), atol=1e-3)
    patches = [patch for count, patch in runs for _ in range(count)]
    for row, patch in enumerate(patches[: 1 if backend.is_slow else None]):
        backend.assert_same(linear(x[row : row + 1], [(1, patch)]), together[row : row + 1])


def test_bf16_rounds_activations_only_where_the_cpu_multiplies_them(backend):
    if backend.device.name != "cpu":
        pytest.skip("the other back ends choose for themselves")
    for shape in SHAPES:
        matrix = pack_bf16(normal(*shape))
        product, x = backend.product(matrix, precision="bf16"), normal(37, shape[1])
        seen = x.astype(bfloat16) if backend.device.isa == "avx512_bf16" else x
        whole = product(x)
        np.testing.assert_allclose(whole, seen.astype(np.float64) @ unpack(matrix).T, atol=1e-3)
        for count in range(1, 18):
            backend.assert_same(product(x[-count:]), whole[-count:])


@pytest.mark.parametrize("format", ["f32", "f16", "bf16"])
def test_a_crowd_of_loras_gives_each_what_it_would_get_alone(backend, format):
    weights, counts = normal(100, 70), [1, 1, 8, 2, 1, 9, 41, 3]
    linear, runs, patched = backend.product(pack_exact(weights)), [], []
    for count, rank in zip(counts, [16, 1, 7, 16, 80, 16, 17, 64], strict=True):
        shapes = {0: (40, rank), 48: (52, rank)}
        halves = {
            start: (PACKERS[format](normal(*shape) / rank), PACKERS[format](normal(rank, 70)))
            for start, shape in shapes.items()
        }
        terms = [(start, up, down, 0.5, False) for start, (up, down) in halves.items()]
        runs.append((count, backend.patch("layer", *terms)))
        patched.append(weights.astype(np.float64))
        for start, (up, down) in halves.items():
            patched[-1][start : start + up.rows] += 0.5 * unpack(up) @ unpack(down)
    x = normal(sum(counts), 70)
    together = linear(x, runs)
    expected = np.einsum("rk,rnk->rn", x, np.repeat(patched, counts, axis=0))
    np.testing.assert_allclose(together, expected, atol=1e-3)
    for end, run in zip(np.cumsum(counts), runs, strict=True):
        rows = slice(end - run[0], end)
        backend.assert_same(linear(x[rows], [run]), together[rows])


def test_each_segment_gets_its_own_patch(backend):
    weights, bias, x = normal(50, 33), normal(50), normal(9, 33)
    up, down, dense, rows = normal(21, 5), normal(5, 33), normal(50, 33), normal(7, 33)
    scale, extra = normal(50), normal(50)
    low_rank = (3, pack_exact(up), pack_exact(down), 0.5, False)

    def runs(layer, bias):
        return [
            (2, backend.patch(layer, low_rank, scale=scale, bias=bias)),
            (1, None),
            (4, backend.patch(layer, (0, pack_exact(dense), None, 2.0, False), low_rank)),
            (2, backend.patch(layer, (46, pack_exact(rows), None, 1.0, True))),
        ]

    patched = np.zeros((4, 53, 33))
    patched[:, :50] = weights
    patched[[0, 2], 3:24] += 0.5 * up @ down
    patched[0, :50] *= scale[:, None]
    patched[2, :50] += 2 * dense
    patched[3, 46:] = rows
    by_row = np.repeat(patched, [2, 1, 4, 2], axis=0)
    expected = np.einsum("rk,rnk->rn", x, by_row)
    expected[:, :50] += bias
    expected[:2, :50] += extra
    ours = backend.product(pack_exact(weights), bias)(x, runs("layer", extra))
    np.testing.assert_allclose(ours, expected, atol=1e-4)

    tokens = [3, 49, 3, 0, 23, 24, 49, 45, 52]
    embedded = backend.ops.to_host(backend.embed(tokens, pack_exact(weights), runs(EMBED, None)))
    np.testing.assert_allclose(embedded, by_row[range(9), tokens], atol=1e-4)
