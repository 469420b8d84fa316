"""Seeded runs of the real scheduler under pressure, with its invariants checked at every step."""

import dataclasses
import random
from collections import Counter
from functools import partial

import pytest

from sublet.allocator.cache.layout import ABSENT, CacheLayout, first_block
from sublet.allocator.request import Prompt
from sublet.protocol.slo import TIERS, Slo, Workflow
from sublet.simulation.simulator import Device, Simulation
from sublet.simulation.workload import WorkloadCall

BASE = Device(yields=6)
LAYOUTS = [
    *[CacheLayout()] * 2,
    CacheLayout(windows=(40,)),
    CacheLayout(windows=(11, 0)),
    CacheLayout(state_blocks=1),
    CacheLayout(windows=(0, 70), state_blocks=2),
]


def random_call(draw, at_s):
    slo = draw.choice(
        [Slo(), Slo(ttft_ms=300, tbt_ms=40), Slo(deadline_ms=2000), Slo(ttft_ms=400, strict=True)]
    )
    return WorkloadCall(
        arrival_s=at_s,
        tenant=draw.choice("abc"),
        function=draw.choice("fgh"),
        prompt_tokens=draw.choice([1, 15, 16, 17, 200, 500]),
        output_tokens=draw.choice([1, 2, 16, 90]),
        max_tokens=100,
        tier=draw.choice(TIERS),
        slo=slo,
        workflow=draw.choice([None, None, Workflow(draw.choice("xyz"), 5000)]),
    )


class Checked(Simulation):
    """Keeps what each block would hold, as a runner and the swap file would, and reads it back."""

    def __init__(self, layout, device, policy, seed):
        super().__init__(device, policy)
        self._random.seed(seed)
        self.kv, self.file, tables = {}, {}, len(layout.windows)
        self._model.kv.layout = self.layout = layout
        plan, commit, transferred = (
            getattr(self.scheduler, name) for name in ("plan", "commit", "transferred")
        )

        def content(request, table, end):
            return request.instance.scope, table, request.span(0, end)

        def checked_plan(now_s):
            batch = plan(now_s)
            for request, rows in batch.work.items() if batch else ():
                for at, state in request.step_states(rows).items():
                    if at > request.computed:  # it may be dropped at any point
                        self.kv |= dict.fromkeys(state, "half written")
            return batch

        def checked_commit(request, rows, tokens, now_s):
            start, end, states = (
                request.computed,
                request.computed + rows,
                request.step_states(rows),
            )
            for table, window in enumerate(layout.windows):
                blocks = request.blocks[table::tables]
                for at in range(first_block(window, start) * 16, start, 16):
                    assert self.kv[blocks[at // 16]] == content(request, table, min(at + 16, start))
                for at in range(start // 16 * 16, end, 16):
                    assert blocks[at // 16] != ABSENT
                    self.kv[blocks[at // 16]] = content(request, table, min(at + 16, end))
            for part in range(layout.state_blocks):
                assert not start or self.kv[states[start][part]] == content(request, ~part, start)
                for at in {end, *states} - {start}:
                    self.kv[states[at][part]] = content(request, ~part, at)
            commit(request, rows, tokens, now_s)

        def checked_transfer(transfer, seconds, now_s):
            if self._random.random() < 0.02:
                return transferred(transfer, None, now_s)
            for run in transfer.runs:
                for index in range(run.blocks):
                    offset = run.offset_bytes + index * BASE.block_bytes
                    if transfer.saves:
                        self.file[offset] = self.kv[run.block + index]
                    else:
                        self.kv[run.block + index] = self.file[offset]
            return transferred(transfer, seconds, now_s)

        self.scheduler.plan, self.scheduler.commit = checked_plan, checked_commit
        self.scheduler.transferred = checked_transfer

    def request_for(self, call):
        prompt = Prompt([self._random.randrange(2)] * call.prompt_tokens)  # to share prefixes
        return dataclasses.replace(super().request_for(call), prompt=prompt)

    def cancel_one(self):
        if idle := [request for request in self.live if not request.is_in_pass]:
            self.cancelled.append(self.live[request := self._random.choice(idle)][0])
            self.end(request)

    def check(self):
        assert self.memory.free_bytes >= 0
        assert self.swap.used_bytes <= self._device.swap_bytes
        for pool in self.memory.pools.values():
            pool.check()
        for request, cache in self.scheduler.kv.running.items():
            assert all(item.state != "absent" for item in request.instance.items)
            assert len(cache.held) <= self.layout.peak_blocks(request.total_tokens)


# With seed 32, two tiers compete for the room of one variant. A GPU plans during its passes.
@pytest.mark.parametrize(
    ("seed", "name"), [(seed, "cpu" if seed < 12 else "cuda") for seed in range(24)] + [(32, "cpu")]
)
def test_blocks_are_conserved_kv_is_right_and_every_request_ends_once(seed, name):
    draw = random.Random(seed)
    layout = LAYOUTS[seed % len(LAYOUTS)]
    variants, spare_blocks = draw.choice([1, 2, 9]), draw.choice([2, 32, 262])
    blocks = layout.peak_blocks(600) + spare_blocks
    spare_bytes = variants * BASE.variant_bytes + blocks * BASE.block_bytes
    swap_bytes = draw.choice([0, 50, 2000]) * BASE.block_bytes
    memory_bytes = BASE.model_bytes + spare_bytes
    device = BASE._replace(name=name, memory_bytes=memory_bytes, swap_bytes=swap_bytes)
    policy = draw.choice(["goodput"] * 6 + ["fcfs", "edf", "shortest"])
    simulation = Checked(layout, device, policy, seed)
    simulation.cancelled = []
    calls = [random_call(draw, draw.uniform(0, 15)) for _ in range(120)]
    for call in calls:
        simulation.at(call.arrival_s, partial(simulation.send, call))
    for _ in range(8):
        simulation.at(draw.uniform(0, 15), simulation.cancel_one)

    while simulation.step():
        simulation.check()
        assert simulation.now_s < 200, "somebody starves"

    assert Counter(id(outcome.call) for outcome in simulation.outcomes) == Counter(map(id, calls))
    for outcome in simulation.outcomes:
        if not any(outcome is cancelled for cancelled in simulation.cancelled):
            is_refused = outcome.call.slo.strict and not outcome.token_times_s
            assert is_refused or len(outcome.token_times_s) == outcome.call.output_tokens
    simulation.instances.review(simulation.now_s + 1e6)
    assert not simulation.memory.resident and not simulation.instances.known
    assert simulation.memory.free_bytes == device.memory_bytes and simulation.swap.is_empty
