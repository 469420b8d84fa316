"""Short passes replay what was launched for an earlier batch. On CPU tensors, that is a closure."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from sublet.cpu_backend.device import CpuDevice
from sublet.engine.cache import cache_layout
from sublet.engine.step import Slice, finish
from sublet.loader import seeded
from sublet.models.spec import DeltaRule, Experts, Layer
from testbed.backends import Backend

DENSE = seeded.llama(40, 32, 16, 1, 2, 1, 16)
RULE = DeltaRule(key_heads=1, heads=1, key_size=4, value_size=4, taps=2)
EXPERTS = Experts(count=3, per_token=2, size=8, normalised=True)
HYBRID = replace(DENSE, layers=(Layer(RULE, EXPERTS), *DENSE.layers))


def count_captures(cuda, monkeypatch):
    captured, capture = [], cuda.device.runtime.capture
    monkeypatch.setattr(
        cuda.device.runtime, "capture", lambda launch: captured.append(1) or capture(launch)
    )
    return captured


@pytest.mark.parametrize(("shape", "precision"), [(DENSE, "auto"), (HYBRID, "exact")])
def test_one_graph_serves_batches_that_streams_join_and_leave(cuda, monkeypatch, shape, precision):
    captured, artifacts, draw = count_captures(cuda, monkeypatch), cuda.artifacts, random.Random(0)
    model = seeded.model(artifacts, shape, precision)
    ranks = [("f32", 3, 1), ("f32", 3, 2), ("f32", 20, 3)]
    variants = [seeded.variant(artifacts, shape, *how) for how in ranks]
    ours, cpu = (
        backend.engine(model, variants, blocks=200)
        for backend in (cuda, Backend(CpuDevice(None, 1), artifacts))
    )
    owners, lengths, size = [None, *variants], [0] * 4, cache_layout(shape).state_blocks

    def step(stream, rows):
        start, lengths[stream] = lengths[stream], lengths[stream] + rows
        firsts = {at: 10 + (stream * 8 + at) * size for at in (start, start + rows) if size}
        states = {at: [*range(first, first + size)] for at, first in firsts.items()}
        tokens = draw.choices(range(shape.vocab_size), k=rows)
        return Slice(tokens, start, [stream], owners[stream], scored=tokens, states=states)

    for batch in [{0: 1, 1: 1, 2: 1, 3: 1}, {2: 1, 0: 2}, {3: 1, 1: 1, 2: 1}, {1: 3, 3: 1}]:
        slices = [step(*one) for one in batch.items()]
        logits = [np.vstack(finish(engine.logits(slices))) for engine in (ours, cpu)]
        np.testing.assert_allclose(*logits, atol=0.05 if precision == "auto" else 5e-3)
        if 0 in batch and lengths[0] > 1:
            ours.release([0])  # which moves another stream's block
    assert len(captured) == 1


def test_a_variant_that_does_not_fit_spoils_no_later_batch(cuda):
    artifacts, wider = cuda.artifacts, seeded.llama(40, 48, 16, 1, 2, 1, 16)
    good, bad = (seeded.variant(artifacts, shape, "f32", 1) for shape in (DENSE, wider))
    engine = cuda.engine(seeded.model(artifacts, DENSE, "exact"), [good, bad])
    with pytest.raises(ValueError, match="does not fit its layer"):
        finish(engine.logits([Slice([1], 0, [0], bad)]))
    (logits,) = finish(engine.logits([Slice([1], 0, [0], good, scored=[1])]))
    assert np.isfinite(logits).all()


def test_the_graph_that_was_used_longest_ago_makes_room(cuda, monkeypatch):
    monkeypatch.setattr("sublet.gpu_backend.passes.MOST_GRAPHS", 2)
    captured = count_captures(cuda, monkeypatch)
    engine, counts = cuda.engine(seeded.model(cuda.artifacts, DENSE, "exact")), []
    for rows in (1, 2, 1, 4, 1, 2):
        finish(engine.logits([Slice([1] * rows, 0, [0])]))
        counts.append(len(captured))
    assert counts == [1, 2, 2, 3, 3, 4]


def test_a_long_pass_can_be_parked_after_each_block_for_a_short_one(cuda, monkeypatch):
    engine = cuda.engine(seeded.model(cuda.artifacts, DENSE, "exact"))
    long, short = Slice([1, 2, 3], 0, [0], scored=[1, 2, 3]), Slice([4], 0, [1], scored=[4])
    (expected,), stops, resumed = finish(engine.logits([long])), 0, []
    monkeypatch.setattr("sublet.gpu_backend.passes.GRAPH_ROWS", [1])

    def parked():
        resumed.extend((yield from engine.logits([long])))

    for _ in parked():
        stops += 1
        finish(engine.logits([short]))
    assert stops == 2
    np.testing.assert_allclose(resumed[0], expected, atol=1e-5)


def test_a_graph_outlives_another_and_the_memory_that_went_with_it(cuda):
    import torch

    runtime = cuda.device.runtime
    x, weights = (
        torch.randn(shape, device=runtime.device).bfloat16() for shape in [(4, 8192), (8192, 64)]
    )
    kept, dropped = (runtime.capture(lambda: runtime.multiply(x, weights)) for _ in range(2))
    del dropped
    torch.cuda.empty_cache()
    torch.testing.assert_close(kept(), x.float() @ weights.float(), atol=0.1, rtol=0.01)
