"""What the conformance suite does not reach: tensor cores' tiles, long contexts, and tables."""

import mmap

import numpy as np
import pytest

from sublet.allocator.cache.layout import ABSENT
from sublet.engine.cache import Span
from sublet.engine.step import Slice, finish
from sublet.loader import seeded
from sublet.loader.matrix import GROUPS, UNORDERED, Matrix, pack_bf16, pack_exact, pack_int8, unpack
from sublet.models.spec import Experts
from testbed.backends import DELTA_FORMATS, attention_shape, normal, random_delta
from tests.conformance.test_attention import reference
from tests.support import gpu
from tests.support.grouped import random_matrix


@pytest.mark.parametrize("last", [3, 230])  # for the short tiles, and the tall
def test_any_ranks_and_bits_share_launches(cuda, monkeypatch, last):
    from sublet.gpu_backend.products import Products

    launched, launch = [], Products._patch
    monkeypatch.setattr(Products, "_patch", lambda *a: (launched.append(a[3][:2]), launch(*a)))
    base, terms = pack_bf16(normal(30, 72)), []
    for rank in (1, 8, 70):
        halves = (pack_exact(normal(30, rank) / rank), pack_exact(normal(rank, 72) / 8))
        terms.append((0, *halves, 0.5, False))
    terms += [(0, random_delta(format, 30, 72), None, 1.0, False) for format in DELTA_FORMATS]
    counts = [1, 18, 2, 1, last, 2, 1, 35, 1]
    runs = [(count, cuda.patch("layer", term)) for count, term in zip(counts, terms, strict=True)]
    product, x = cuda.product(base, precision="auto"), normal(sum(counts), 72)
    launched.clear()

    ours = product(x, runs)

    kinds = [("dense", "dense"), ("dense", "sparse"), ("expand", "f32"), ("shrink", "f32")]
    assert sorted(launched) == kinds
    changes = [f * unpack(m) @ unpack(down) if down else unpack(m) for _, m, down, f, _ in terms]
    expected = np.einsum("rk,rnk->rn", x, unpack(base) + np.repeat(changes, counts, axis=0))
    np.testing.assert_allclose(ours, expected, atol=0.2)  # of about 10


@pytest.mark.parametrize("pack", [pack_int8, lambda w: pack_exact(w.astype(np.float16))])
def test_a_prompts_product_on_tensor_cores(cuda, pack):
    matrix, x = pack(normal(70, 67)), normal(70, 67)
    ours = cuda.product(matrix, precision="auto")(x)
    np.testing.assert_allclose(ours, x @ unpack(matrix).T, atol=0.1)  # of about 8


@pytest.mark.parametrize("format", [*GROUPS, *UNORDERED])
def test_grouped_codes_are_read_as_they_are_by_a_layer_and_by_experts(cuda, format):
    (gate_up, first), (down, second) = random_matrix(format, 140, 70), random_matrix(format, 70, 70)
    x, ops = normal(3, 70), cuda.ops
    np.testing.assert_allclose(cuda.product(gate_up)(x), x @ first.T, atol=1e-4)
    np.testing.assert_allclose(cuda.product(gate_up, precision="auto")(x), x @ first.T, atol=0.2)

    layers = ops.load_linear("0.0.gate_up", gate_up, None), ops.load_linear("0.0.down", down, None)
    experts = ops.load_experts(Experts(count=1, per_token=1, size=70, normalised=True), [layers])
    hidden, inputs, scores = map(cuda.rows, (0 * x, x / 8, x[:, :1]))
    finish(ops.add_experts(hidden, inputs, scores, experts, 1.0, ops.segments([(3, None)])))
    gate, up = np.split(x / 8 @ first.T, 2, axis=1)
    expected = (gate / (1 + np.exp(-gate)) * up) @ second.T
    np.testing.assert_allclose(ops.to_host(hidden), expected, atol=1e-3)


def test_kv_past_float16s_range_is_clamped(cuda):
    cache, qkv = cuda.ops.kv_cache(attention_shape(1, 1, 2), 1), [[1, 1, 1e6, 0, -1e6, 3]]
    rows = cuda.rows(np.array(qkv, np.float32))
    out = cuda.ops.attend(rows, 0, *cache.metadata([Span(0, 1, [0])]))
    assert cuda.ops.to_host(out).tolist() == [[-65504, 3]]


def test_a_variant_never_gets_the_tables_of_one_that_was_unloaded(cuda):
    product, x = cuda.product(pack_exact(normal(5, 9))), normal(2, 9)
    for rows in (5, 6, 7):
        weights = normal(rows, 9)
        runs = [(2, cuda.patch("layer", (0, pack_exact(weights), None, 1.0, True)))]
        for _ in range(2):
            np.testing.assert_allclose(product(x, runs), x @ weights.T, atol=1e-5)
        del runs


@pytest.mark.parametrize(("precision", "window"), [("auto", None), ("auto", 70), ("exact", 5)])
def test_a_prompt_and_a_stream_attend_together_past_a_round_of_keys(cuda, precision, window):
    ops, shape = cuda.ops_for({}, precision), attention_shape(2, 1, 18, window=window)
    cache, stream, prompt = ops.kv_cache(shape, 20), normal(141, 72), normal(40, 72)
    blocks = np.random.default_rng(0).permutation(20).tolist()
    for block in blocks:
        cache.blocks.memory(block).fill_(255)  # not a number, as an earlier request may leave

    def attend(rows, *spans):
        return ops.to_host(ops.attend(cuda.rows(rows), 1, *cache.metadata(spans)))

    first = attend(stream[:140], Span(0, 140, blocks))
    cuda.device.runtime.programs = 64  # so that the keys are split
    second = attend(
        np.vstack([stream[140:], prompt]), Span(140, 1, blocks), Span(0, 40, blocks[9:])
    )

    expected = np.vstack([reference(stream, shape), reference(prompt, shape)])
    np.testing.assert_allclose(np.vstack([first, second]), expected, atol=6e-3, rtol=2**-8)


@pytest.mark.parametrize("precision", ["auto", "exact"])
def test_a_narrow_products_inputs_are_split_over_the_gpu(cuda, precision):
    cuda.device.runtime.programs = 64
    matrix, up, down = pack_int8(normal(20, 800) / 28), normal(20, 5) / 3, normal(5, 800) / 28
    lora, x = cuda.patch("layer", (0, pack_exact(up), pack_exact(down), 1.0, False)), normal(3, 800)
    expected = x @ unpack(matrix).T
    expected[1:] += x[1:] @ (up @ down).T
    ours = cuda.product(matrix, precision=precision)(x, [(1, None), (2, lora)])
    np.testing.assert_allclose(ours, expected, atol=0.02 if precision == "auto" else 1e-5)


@pytest.mark.skipif(not gpu.INTERPRETED, reason="the matrix exists only as addresses")
def test_a_row_past_two_billion_weights_is_found(cuda):
    import torch

    from sublet.cpu_backend.kv import MAP_NORESERVE
    from sublet.gpu_backend.weights import Packed

    rows, last = (1 << 24) + 16, pack_exact(normal(16, 128).astype(np.float16))
    memory = mmap.mmap(-1, rows * 128 * 2, mmap.MAP_PRIVATE | MAP_NORESERVE)
    memory[-len(last.data) :] = last.data.tobytes()
    matrix = Packed.of("f16", rows, 128, torch.frombuffer(memory, dtype=torch.uint8))
    layer = cuda.ops.load_linear("embed", last, None)._replace(matrix=matrix)
    found = cuda.ops.embed([rows - 1], layer, cuda.ops.segments([(1, None)]))
    np.testing.assert_array_equal(cuda.ops.to_host(found), unpack(last)[-1:])


def test_what_would_read_or_write_astray_is_refused_on_the_host(cuda):
    matrix, cache = pack_exact(normal(5, 9)), cuda.ops.kv_cache(attention_shape(1, 1, 2), 4)
    whole, narrow = (0, matrix, None, 1.0, False), (0, pack_exact(normal(5, 8)), None, 1.0, False)
    engine = cuda.engine(seeded.model(cuda.artifacts, attention_shape(1, 1, 2), "exact"))
    faults = {
        "outside the vocabulary": lambda: finish(engine.logits([Slice([128], 0, [0])])),
        "do not match its shape": lambda: cuda.embed([0], Matrix("f32", 17, 9, matrix.data)),
        "terms overlap": lambda: cuda.patch("layer", whole, whole),
        "halves do not match": lambda: cuda.patch("layer", (0, matrix, matrix, 1.0, False)),
        "not fit its layer": lambda: cuda.product(matrix)(
            normal(1, 9), [(1, cuda.patch("layer", narrow))]
        ),
        "outside the sequence": lambda: cache.metadata([Span(16, 1, [0])]),
        "the sequence's blocks": lambda: cache.metadata([Span(16, 1, [ABSENT, 0])]),
        "outside the cache": lambda: cache.metadata([Span(0, 1, [4])]),
    }
    for cause, fault in faults.items():
        with pytest.raises(ValueError, match=cause):
            fault()
