"""Routing and experts' products against NumPy's in float64."""

import numpy as np
import pytest

from sublet.engine.step import finish
from sublet.loader.matrix import pack_bf16, pack_exact, pack_int8
from sublet.models.spec import Experts
from testbed.backends import normal

EXPERTS, HIDDEN, MLP = 5, 50, 19
GATE_UPS, DOWNS = normal(EXPERTS, 2 * MLP, HIDDEN) / 7, normal(EXPERTS, HIDDEN, MLP) / 4
MATRICES = {
    f"0.{expert}.{name}": pack_exact(weights[expert])
    for name, weights in (("gate_up", GATE_UPS), ("down", DOWNS))
    for expert in range(EXPERTS)
}


def mixture(backend, x, scores, per_row, normalises, runs=None):
    ops, rows = backend.ops_for(MATRICES), backend.rows
    hidden, segments = rows(x), ops.segments(runs or [(len(x), None)])
    layers = [ops.load_linear(name, MATRICES[name], None) for name in MATRICES]
    spec = Experts(count=EXPERTS, per_token=per_row, size=MLP, normalised=normalises)
    experts = ops.load_experts(spec, list(zip(layers[:EXPERTS], layers[EXPERTS:], strict=True)))
    finish(ops.add_experts(hidden, rows(x), rows(scores), experts, 0.5, segments))
    return ops.to_host(hidden)


def expected_mixture(x, scores, per_row, normalises, downs=DOWNS):
    weights = np.exp(scores.astype(np.float64))
    chosen = weights * (weights >= np.sort(weights)[:, [-per_row]])
    chosen /= (chosen if normalises else weights).sum(-1, keepdims=True)
    gate, up = np.split(np.einsum("eoi,ri->reo", GATE_UPS, x.astype(np.float64)), 2, -1)
    return x + 0.5 * np.einsum("re,eoi,rei->ro", chosen, downs, gate / (1 + np.exp(-gate)) * up)


@pytest.mark.parametrize("normalises", [False, True])
@pytest.mark.parametrize(("rows", "per_row"), [(1, 1), (3, 2), (70, 3), (9, EXPERTS)])
def test_rows_get_their_best_experts(backend, rows, per_row, normalises):
    case = (normal(rows, HIDDEN), normal(rows, EXPERTS), per_row, normalises)
    np.testing.assert_allclose(mixture(backend, *case), expected_mixture(*case), atol=1e-5)


def test_a_patch_of_an_expert_reaches_only_its_own_rows(backend):
    x, scores, downs = normal(20, HIDDEN), normal(20, EXPERTS), DOWNS.copy()
    downs[2] = normal(HIDDEN, MLP) / 4
    variant = backend.patch("0.2.down", (0, pack_exact(downs[2]), None, 1.0, True))
    expected = expected_mixture(x, scores, 3, True)
    expected[4:13] = expected_mixture(x, scores, 3, True, downs)[4:13]
    ours = mixture(backend, x, scores, 3, True, [(4, None), (9, variant), (7, None)])
    np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_scores_that_are_not_finite_spoil_only_their_own_row(backend):
    x, scores = normal(4, HIDDEN), normal(4, EXPERTS)
    sound = mixture(backend, x, scores, 2, True)
    scores[1], scores[2, 3] = np.nan, np.inf
    spoilt = mixture(backend, x, scores, 2, True)
    assert np.isnan(spoilt[1:3]).all()
    backend.assert_same(spoilt[::3], sound[::3])


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("precision", "pack"), [("int8", pack_int8), ("bf16", pack_bf16)])
def test_rounding_does_not_hide_an_overflow(backend, precision, pack, value):
    x = normal(2, HIDDEN)
    x[0, 3] = value
    out = backend.product(pack(GATE_UPS[0]), precision=precision)(x)
    assert not np.isfinite(out[0]).any()
    assert np.isfinite(out[1]).all()
