"""The GPU's memory follows the allocator's accounts, and KV survives moves and swaps."""

import gc
import random
import weakref

import numpy as np
import pytest

from sublet.allocator.cache.swap import Run
from sublet.engine.step import Slice, finish
from sublet.loader import seeded

SHAPE = seeded.llama(32, 16, 16, 2, 1, 1, 6)
BLOCK_BYTES, SLAB_BLOCKS = 768, 3


@pytest.fixture(autouse=True)
def tiny_scale(cuda, monkeypatch):
    monkeypatch.setattr("sublet.gpu_backend.blocks.SLAB_BYTES", SLAB_BLOCKS * BLOCK_BYTES)
    monkeypatch.setattr("sublet.gpu_backend.swap.CHUNK_BYTES", 2048)
    monkeypatch.setattr("sublet.gpu_backend.runtime.UPLOAD_CHUNK_BYTES", 1000)


def load(cuda):
    return cuda.engine(seeded.model(cuda.artifacts, SHAPE, "exact"), blocks=1000)


def test_scattered_blocks_take_only_their_own_memory_and_keep_their_bytes(cuda):
    import torch

    rng, cache, contents = random.Random(0), cuda.ops.kv_cache(SHAPE, 1000), {}
    for _ in range(150):
        first, count = rng.randrange(12) * 64, rng.randint(1, 7)
        for block in range(first, first + count):
            contents[block] = torch.tensor(list(rng.randbytes(BLOCK_BYTES)), dtype=torch.uint8)
            cache.blocks.memory(block).copy_(contents[block])
        offset_bytes = rng.randrange(9) * BLOCK_BYTES
        cache.swap.copy(cache, Run(first, count, offset_bytes), saves=True)
        restored = {900 + at: contents[first + at] for at in range(count)}
        gone = rng.sample(sorted(contents), rng.randint(0, len(contents)))
        cache.release([*gone, 999])  # the last was never written
        cache.swap.copy(cache, Run(900, count, offset_bytes), saves=False)
        contents = {block: contents[block] for block in contents.keys() - gone} | restored

        assert 0 <= cache.blocks.size_bytes // BLOCK_BYTES - len(contents) < SLAB_BLOCKS
        for block, content in contents.items():
            assert cache.blocks.memory(block).cpu().equal(content)
    cache.release(contents)
    assert cache.blocks.size_bytes == 0


def test_a_parked_pass_finds_its_blocks_where_they_have_moved(cuda, monkeypatch):
    monkeypatch.setattr("sublet.gpu_backend.passes.GRAPH_ROWS", [0])
    engine, tokens = load(cuda), list(range(18))
    finish(engine.logits([Slice([1], 0, [0]), Slice([2], 0, [1]), Slice(tokens[:17], 0, [64, 65])]))
    step = Slice(tokens[17:], 17, [64, 65], scored=[0])
    expected = finish(engine.logits([step]))

    parked = engine.logits([step])
    next(parked)
    engine.release([0, 1])
    engine.cache.blocks.memory(7).fill_(255)  # in a slot that the pass had

    np.testing.assert_array_equal(finish(parked), expected)


def test_a_tied_model_is_held_once_and_goes_with_its_last_reference(cuda):
    engine = load(cuda)
    finish(engine.logits([Slice([1], 0, [0])]))
    decoder = engine._decoder
    assert decoder._head.matrix.data is decoder._embedding.matrix.data
    held = [weakref.ref(decoder._head.matrix.data), weakref.ref(engine.cache.blocks)]
    gc.disable()  # the allocator lends the memory out again at once
    try:
        del engine, decoder
        assert [one() for one in held] == [None, None]
    finally:
        gc.enable()
