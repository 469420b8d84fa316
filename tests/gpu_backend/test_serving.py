"""The real step loop on the GPU back end, against the same calls on the CPU's."""

import time

import pytest
from msgspec.structs import replace

from sublet.allocator.cache.swap import Swap
from sublet.allocator.residency.memory import Memory
from sublet.cpu_backend.device import CpuDevice
from sublet.engine.request_state import Session
from sublet.loader import seeded
from sublet.protocol.requests import Target, Tenant
from sublet.protocol.sampling import Sampling
from sublet.settings import Settings
from sublet.text.config_build import pack_text
from sublet.worker.profiles import Profiler
from testbed import models
from tests.support.workers import OneChoice, native_loop, received

SHAPE = seeded.llama(models.VOCAB_SIZE, 16, 16, 1, 1, 1, 16)
BLOCK_BYTES, KV_BLOCKS = 1024, 5


def serve(loop, rounds):
    """Each round of calls starts when the one before has ended, and its KV has been saved."""
    session, unsent, statuses, end_s = Session(), rounds[::-1], [], time.monotonic() + 240

    def act():
        assert time.monotonic() < end_s, "the loop is stuck"
        has_unsaved = any(pool.unsaved for pool in loop.engine._memory.pools.values())
        if session.requests or has_unsaved or loop.engine._swap.is_saving:
            time.sleep(1e-3)  # lets the loader and the copier run
        elif unsent:
            loop.obey(session, [call.command() for call in unsent.pop()])
        else:
            statuses.append(loop.engine.status(None))
            return loop.stop()
        return loop.engine.inbox.post(act)

    loop.engine.inbox.post(act)
    loop.run()
    outputs = [one for _ in range(session.outbox.qsize()) for one in received(session)]
    return [output for _, output in sorted(outputs, key=lambda pair: pair[0])], *statuses


def test_a_lora_and_a_delta_are_served_through_swaps(cuda, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(Swap, "pays_for", lambda *_: True)
    monkeypatch.setattr(Memory, "is_tight", True)  # so that every block is saved
    monkeypatch.setattr(Profiler, "advance", lambda *_: False)  # minutes, when interpreted
    monkeypatch.setattr("sublet.gpu_backend.blocks.SLAB_BYTES", 2 * BLOCK_BYTES)
    artifacts = cuda.artifacts
    model = seeded.model(artifacts, SHAPE, "exact")
    variants = [seeded.variant(artifacts, SHAPE, *how) for how in [("f32", 3), ("sparse2",)]]
    tokenizer = pack_text(tiny_llama, artifacts, models.VOCAB_SIZE, None).tokenizer
    lora, delta = (
        OneChoice(
            id=str(number),
            tenant=Tenant(id="a"),
            target=Target(
                id=variant, model=model, variant=variant, tokenizer=tokenizer, keep_alive_s=600
            ),
            prompt=list(range(3, 21)),
            max_tokens=3,
            sampling=Sampling(seed=number, top_p=0.9),
            top_logprobs=1,
        )
        for number, variant in enumerate(variants)
    )
    crowding = replace(
        lora, id="2", prompt=list(range(100, 100 + KV_BLOCKS * 16 - 8)), max_tokens=1
    )
    rounds = [[lora, delta], [crowding], [replace(delta, id="3")]]
    files = [cuda.open(digest) for digest in (model, *variants)]
    weights_bytes = sum(map(cuda.device.size_bytes, files)) + cuda.open(tokenizer).size_bytes
    cuda.device.memory_bytes = weights_bytes + KV_BLOCKS * BLOCK_BYTES
    settings = Settings(data=str(tmp_path), memory="64MB")

    ours, status = serve(native_loop(cuda.device, artifacts, settings), rounds)

    expected, _ = serve(native_loop(CpuDevice(None, 1), artifacts, settings), rounds)
    assert [one.finish.reason for one in ours if one.finish] == ["length"] * 4
    assert [(one.token, one.score.logprob) for one in ours if one.score] == [
        (one.token, pytest.approx(one.score.logprob, abs=2e-3)) for one in expected if one.score
    ]
    assert (status.device, status.kernels) == ("cuda", ["triton bf16 in ieee"])
    assert status.counters["swapped_in_bytes"] == BLOCK_BYTES
    assert status.counters["steps_planned_ahead"]
    assert ours[-1].finish.cached_tokens == 16
