"""The native code refuses arguments that do not fit. Its results are in tests/conformance."""

import pytest

from sublet.cpu_backend import _native
from sublet.cpu_backend.ops import NativeOps
from sublet.errors import InvalidInput
from sublet.loader.matrix import pack_exact
from testbed.backends import normal


def linear(ops, x, matrix, runs=None, bias=None):
    segments = ops.segments(runs or [(len(x), None)])
    return ops.linear(_native.Rows(x), _native.Linear("layer", matrix, bias), segments).numpy()


def variant(*terms):
    made = _native.Variant()
    made.add("layer", terms, None, None)
    return made


def test_wrong_shapes_and_indices_are_refused(ops):
    matrix, x = pack_exact(normal(20, 8)), normal(2, 8)
    layer, term = _native.Linear("layer", matrix, None), (0, matrix, None, 1.0, False)
    other = (0, pack_exact(normal(20, 9)), None, 1.0, False)
    mistakes = {
        "bytes do not match": lambda: _native.Linear("layer", matrix._replace(rows=40), None),
        "no such matrix format": lambda: _native.Linear("layer", matrix._replace(format="x"), None),
        "do not fit the layer": lambda: linear(ops, normal(2, 9), matrix),
        "and the segments": lambda: linear(ops, x, matrix, [(3, None)]),
        "patch does not fit": lambda: linear(ops, x, matrix, [(2, variant(other))]),
        "wider than its layer": lambda: linear(ops, x, matrix, bias=normal(21)),
        "terms overlap": lambda: variant(term, term),
        "starts outside": lambda: variant((-1, *term[1:])),
        "halves do not match": lambda: variant((0, matrix, matrix, 1.0, False)),
        "outside the vocabulary": lambda: ops.embed([20], layer, ops.segments([(1, None)])),
        "no such row": lambda: ops.select(_native.Rows(x), [2]),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()


def test_an_instruction_set_that_the_cpu_lacks_is_refused_by_name():
    with pytest.raises(InvalidInput, match=r"cannot run 'sve9'.*portable"):
        NativeOps("sve9")


def test_routing_arguments_that_do_not_fit_are_refused(ops):
    scores, x = _native.Rows(normal(3, 5)), _native.Rows(normal(2, 8))
    layers = [_native.Linear("", pack_exact(normal(*shape)), None) for shape in ((6, 8), (8, 3))]
    (_, queue), *_ = ops.route(scores, 5, True, 1.0)
    with pytest.raises(ValueError, match="number of experts"):
        ops.route(scores, 6, True, 1.0)
    with pytest.raises(ValueError, match="no such row"):
        ops.add_expert(x, x, queue, *layers, ops.segments([(2, None)]))
    with pytest.raises(ValueError, match="do not fit"):
        ops.add_expert(x, x, queue, *layers, ops.segments([(1, None)]))
    with pytest.raises(ValueError, match="columns"):
        ops.scale(x, 2.0, 9)
