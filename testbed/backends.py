"""A back end as tests drive it: through `Device` and `Ops` alone, with NumPy arrays in and out."""

from typing import get_args

import numpy as np

from sublet.engine.runner import LoadedVariant, ModelRunner
from sublet.loader import seeded
from sublet.loader.matrix import CodedFormat, pack_codes, pack_exact, unpack
from sublet.loader.packed import PackedFile, PackedWriter
from sublet.loader.weights import Model, Patch, Term, Variant
from sublet.models.spec import EMBED

DELTA_FORMATS = get_args(CodedFormat)
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def attention_shape(heads, kv_heads, head_size, layers=2, window=None):
    return seeded.llama(128, 128, 128, layers, heads, kv_heads, head_size, window)


def random_delta(format, rows, columns):
    """Packed codes of about this shape. Unpacking must give what went in."""
    levels, scales, kept = normal(1 << int(format[-1])), normal(rows) / 2, None
    if format.startswith("sparse"):
        columns += -columns % 4
        kept = (RANDOM.random((rows, columns // 4, 4)).argsort(-1) < 2).reshape(rows, columns)
    codes = RANDOM.integers(0, len(levels), (rows, columns), np.uint8)
    matrix = pack_codes(format, codes, levels, scales, kept)
    expected = levels[codes] * scales[:, None] * (1 if kept is None else kept)
    np.testing.assert_array_equal(unpack(matrix), expected)
    return matrix


class Backend:
    """`is_bitwise`: a row's bits never depend on its batch. `is_slow`: it is interpreted."""

    def __init__(self, device, artifacts, *, is_bitwise=False, is_slow=False):
        self.device, self.artifacts = device, artifacts
        self.is_bitwise, self.is_slow = is_bitwise, is_slow
        self.ops = self.ops_for({})

    def ops_for(self, matrices, precision="exact"):
        """The ops of a model that has only these layers."""
        with PackedWriter(self.artifacts) as writer:
            refs = {name: writer.matrix(matrix) for name, matrix in matrices.items()}
            stored = writer.finish(Model(attention_shape(1, 1, 2), precision, refs, {}, {}))
        return self.device.ops_for(self.open(stored.digest))

    def open(self, digest):
        return PackedFile.open(self.artifacts.path(digest)).verify()

    def engine(self, model, variants=(), blocks=16):
        loaded = {name: LoadedVariant.load(self.device.ops, self.open(name)) for name in variants}
        file = self.open(model)
        return ModelRunner(self.device.ops_for(file), file, blocks, loaded)

    def rows(self, x):
        """The back end's own rows, made as a model makes them: by looking them up."""
        return self.embed(list(range(len(x))), pack_exact(x))

    def embed(self, tokens, matrix, runs=None):
        segments = self.ops.segments(runs or [(len(tokens), None)])
        return self.ops.embed(tokens, self.ops.load_linear(EMBED, matrix, None), segments)

    def product(self, matrix, bias=None, precision="exact"):
        """A function of rows and their runs, for a layer named "layer"."""
        ops = self.ops_for({"layer": matrix}, precision)
        layer = ops.load_linear("layer", matrix, bias)

        def linear(x, runs=None):
            return ops.to_host(
                ops.linear(self.rows(x), layer, ops.segments(runs or [(len(x), None)]))
            )

        return linear

    def patch(self, layer, *terms, scale=None, bias=None):
        """A variant of one layer. A term is (start, matrix, down, factor, replaces)."""
        with PackedWriter(self.artifacts) as writer:
            written = tuple(
                Term(start, writer.matrix(matrix), down and writer.matrix(down), *rest)
                for start, matrix, down, *rest in terms
            )
            vectors = (None if one is None else writer.array(one) for one in (scale, bias))
            stored = writer.finish(Variant("", 1, {layer: Patch(written, *vectors)}))
        return LoadedVariant.load(self.device.ops, self.open(stored.digest)).patches

    def assert_same(self, ours, expected, tolerance=0.01):
        if self.is_bitwise:
            np.testing.assert_array_equal(ours, expected)
        else:
            np.testing.assert_allclose(ours, expected, atol=tolerance)
