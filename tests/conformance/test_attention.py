"""Paged attention against a plain NumPy version."""

import numpy as np
import pytest
from msgspec.structs import replace

from sublet.allocator.cache.layout import ABSENT, first_block
from sublet.engine.cache import Span
from testbed.backends import attention_shape, normal


def as_stored(x, kv_bits):
    if kv_bits == 16:
        return x
    scales = (abs(x).max(-1, keepdims=True) / 127).astype(np.float16)
    return np.round(x / scales) * scales


def reference(qkv, architecture):
    shape = architecture.layers[0].mixer
    count, group = len(qkv), shape.heads // shape.kv_heads
    heads = qkv.reshape(count, -1, shape.head_size).astype(np.float64)
    q, k, v = np.split(heads, [shape.heads, shape.heads + shape.kv_heads], axis=1)
    turn = np.exp(
        1j
        * np.arange(count)[:, None, None]
        * shape.rope.rope_theta ** -(np.arange(0, shape.head_size, 2) / shape.head_size)
    )

    def rotated(x):
        low, high = np.split(x, 2, axis=-1)
        pairs = (low + 1j * high) * turn
        return np.concatenate([pairs.real, pairs.imag], axis=-1)

    k, v = as_stored(rotated(k), architecture.kv_bits), as_stored(v, architecture.kv_bits)
    scores = np.einsum("qhd,khd->hqk", rotated(q), k.repeat(group, 1))
    distance = np.arange(count)[:, None] - np.arange(count)
    weights = (
        np.exp(scores / shape.head_size**0.5)
        * (distance >= 0)
        * (distance < (shape.window or count))
    )
    weights /= weights.sum(-1, keepdims=True)
    return np.einsum("hqk,khd->qhd", weights, v.repeat(group, 1)).reshape(count, -1)


@pytest.mark.parametrize(
    ("sizes", "window"),
    [((9, 3, 64), None), ((4, 4, 18), 21), ((7, 1, 80), 21), ((2, 1, 128), None), ((1, 1, 2), 5)],
)
@pytest.mark.parametrize("kv_bits", [16, 8])
def test_attention_matches_numpy_however_the_prompt_is_cut(backend, sizes, window, kv_bits):
    shape = replace(attention_shape(*sizes, window=window), kv_bits=kv_bits)
    ops, random = backend.ops, np.random.default_rng(1)
    count = 36 if backend.is_slow else 100
    qkv = normal(count, (sizes[0] + 2 * sizes[1]) * sizes[2])

    def attend(cuts):
        cache, blocks = ops.kv_cache(shape, 12), random.permutation(12)[:7].tolist()

        def piece(x, start):
            gone = first_block(window or 0, start)
            [metadata] = cache.metadata([Span(start, len(x), [ABSENT] * gone + blocks[gone:])])
            return ops.to_host(ops.attend(backend.rows(x), 1, metadata))

        if not backend.is_slow:
            piece(np.full((7 * 16, qkv.shape[1]), np.nan, np.float32), 0)  # an earlier request
        return np.concatenate(list(map(piece, np.split(qkv, cuts), [0, *cuts])))

    whole = attend([])
    np.testing.assert_allclose(whole, reference(qkv, shape), atol=4e-3)
    cuts = [17, 35] if backend.is_slow else [1, 2, 16, 33, 34, 70, 99]
    backend.assert_same(attend(cuts), whole)
