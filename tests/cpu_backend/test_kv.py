"""The mapped KV cache: its bounds and its memory."""

import psutil
import pytest

from sublet.cpu_backend.kv import MappedKvCache, block_bytes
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
