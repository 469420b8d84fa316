"""The mapped KV cache: its bounds and its memory."""

import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from sublet.cpu_backend import _native
from sublet.cpu_backend.kv import MappedKvCache, block_bytes
from sublet.cpu_backend.ops import NativeOps
from sublet.engine.cache import Span
from testbed.backends import attention_shape


@pytest.mark.parametrize(
    "span", [Span(0, 1, [4]), Span(0, 1, [-1]), Span(16, 1, [0]), Span(-1, 1, [0])]
)
def test_positions_outside_the_cache_are_refused(span):
    with pytest.raises(ValueError, match="outside"):
        MappedKvCache(attention_shape(2, 1, 8), 4).metadata([span])


def test_kv_takes_memory_as_it_is_written_and_gives_it_back():
    shape = attention_shape(8, 8, 128, layers=16)
    assert block_bytes(shape) == 1 << 20

    def resident_mib():
        return psutil.Process().memory_info().rss / 2**20

    before = resident_mib()
    cache = MappedKvCache(shape, 1024)
    cache.blocks[:64] = 1
    assert 60 < resident_mib() - before < 70
    cache.release(range(64))
    assert resident_mib() - before < 6


def test_kv_in_8_bits_takes_half_the_memory_besides_its_scales():
    shape = replace(attention_shape(8, 8, 128, layers=16), kv_bits=8)
    assert block_bytes(shape) == (1 << 19) * (128 + 2) / 128


@pytest.mark.parametrize(("value", "expected"), [(0, 0), (1e30, 127 * 65504), (np.nan, np.nan)])
def test_a_value_in_8_bits_may_be_zero_or_huge_and_an_overflow_still_shows(value, expected):
    cache = MappedKvCache(replace(attention_shape(1, 1, 2), kv_bits=8), 1)
    qkv = _native.Rows(np.array([[1, 1, 1, 1, value, value]], np.float32))
    out = NativeOps(threads=1).attend(qkv, 0, *cache.metadata([Span(0, 1, [0])]))
    np.testing.assert_array_equal(out.numpy(), [[expected] * 2])
