"""What a model's latency learns from the times at which vLLM's tokens arrive."""

import pytest

from sublet.allocator.prediction.latency import Costs, Latency
from sublet.allocator.request import Prompt, Request
from sublet.allocator.residency.instances import Instance
from sublet.allocator.residency.memory import Item
from sublet.engine.timeline import Timeline
from sublet.vllm_backend.meter import StepMeter


@pytest.mark.parametrize(("has_prompt", "pass_s"), [(False, 0.2), (True, 0.01)])
def test_slow_steps_are_learned_unless_a_prompt_slows_them(has_prompt, pass_s):
    """Or one tenant's long prompts would get another's strict calls refused as impossible."""
    latency = Latency(Costs(0.01, 0, 1e-5, 0, 0, 0, 0, 0))
    model = Item("model", "model", 0, latency=latency)
    instance = Instance("a", "target", (model,), model, 0)
    stream, prompt = (Request("id", instance, Prompt([0] * n), 999, 0) for n in (1, 50_000))
    stream.advance(1, [0])
    meter = StepMeter(Timeline(), 0)
    for step in range(1, 200):
        meter.note(stream, stream.computed, 1)
        stream.advance(1, [0])
        meter.review(0.2 * step, [stream, prompt] if has_prompt else [stream])
    assert latency.pass_s == pytest.approx(pass_s, rel=0.01)
