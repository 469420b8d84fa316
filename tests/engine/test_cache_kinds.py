"""What windowed and recurrent layers hold, and where the prefix cache can resume them."""

import dataclasses
import json

import pytest

from sublet.allocator.cache.layout import CacheLayout
from sublet.allocator.request import Prompt
from sublet.cpu_backend.kv import block_bytes
from sublet.engine.cache import cache_layout
from sublet.loader.config import read_architecture
from sublet.simulation.simulator import Device, Simulation
from sublet.simulation.workload import WorkloadCall


class Calls(Simulation):
    def __init__(self, layout):
        super().__init__(Device())
        self.pool = self._model.kv
        self.pool.layout, self.most_blocks = layout, 0

    def request_for(self, call):
        return dataclasses.replace(super().request_for(call), prompt=self._prompt)

    def cached_tokens(self, prompt, output_tokens=2):
        lengths = {"prompt_tokens": len(prompt), "output_tokens": output_tokens, "max_tokens": 200}
        self._prompt = Prompt(prompt)
        self.send(WorkloadCall(arrival_s=self.now_s, tenant="a", function="f", **lengths))
        [request] = self.live
        while self.live and self.step():
            self.most_blocks = max(self.most_blocks, len(self.pool.holders))
        self.last = request.span(0, request.total_tokens)
        return request.cached_tokens


@pytest.mark.parametrize(
    ("layers", "kv_heads", "window"),
    [(18, 1, 512), (26, 1, 512), (34, 4, 1024), (48, 8, 1024), (62, 16, 1024)],
    ids=["270M", "1B", "4B", "12B", "27B"],
)
def test_gemma_keeps_little_more_than_its_windows_need(tmp_path, layers, kv_heads, window):
    sizes = {"num_hidden_layers": layers, "num_key_value_heads": kv_heads, "sliding_window": window}
    config = {"model_type": "gemma3_text", "num_attention_heads": 16} | sizes
    (tmp_path / "config.json").write_text(json.dumps(config))
    shape = read_architecture(tmp_path)
    calls = Calls(cache_layout(shape))

    calls.cached_tokens([*range(7990)], 10)

    tokens = layers // 6 * 8000 + (layers - layers // 6) * window
    need_blocks = tokens * 2 * kv_heads * 256 * 2 / block_bytes(shape)
    assert (
        need_blocks < calls.most_blocks <= calls.pool.layout.peak_blocks(8000) < 1.2 * need_blocks
    )
    assert need_blocks < len(calls.pool.idle) < 1.2 * need_blocks


@pytest.mark.parametrize(
    ("layout", "at_first"),
    [
        (CacheLayout(), 1008),
        (CacheLayout(windows=(100,)), 1008),
        (CacheLayout(windows=(100, 100, 0)), 0),
        (CacheLayout(state_blocks=1), 960),
        (CacheLayout(state_blocks=96), 0),
    ],
)
def test_the_prefix_cache_hits_where_calls_usually_go_on(layout, at_first):
    calls, system = Calls(layout), [*range(1010)]
    prompt = system + [1] * 500
    assert calls.cached_tokens(prompt, 150) == 0
    conversation = calls.last

    assert calls.cached_tokens(prompt) == 1504
    assert calls.cached_tokens(conversation + [2] * 30) == 1648
    # Where prompts branch is known once two have.
    assert calls.cached_tokens(system + [3] * 500) == at_first
    assert calls.cached_tokens(system + [4] * 500) == 1008


def test_a_prompt_that_differs_only_at_its_end_hits_a_window_at_once():
    calls = Calls(CacheLayout(windows=(100, 0)))
    calls.cached_tokens([*range(1010)] + [1] * 100)
    assert calls.cached_tokens([*range(1010)] + [2] * 100) == 1008


@pytest.mark.parametrize("layout", [CacheLayout(), CacheLayout((512, 0)), CacheLayout((0,), 3)])
def test_the_room_is_the_longest_sequence_that_fits(layout):
    for blocks in (0, 1, 7, 300):
        tokens = layout.room_tokens(blocks)
        assert not tokens or layout.peak_blocks(tokens) <= blocks
        assert layout.peak_blocks(tokens + 1) > blocks
