"""LoRAs on stacks of experts and on routers, in one batch, against PEFT in float32."""

import numpy as np
import pytest

from sublet.deltas.lora import pack_adapter
from sublet.engine.step import Slice, finish
from sublet.loader.models import pack_model
from testbed import models

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

TOKENS = [5, 90, 17, 260, 33]
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
MODELS = {
    "gemma4_text": models.GEMMA4_MIXTURE
    | {"layer_types": ["full_attention"], "num_kv_shared_layers": 0},
    "gpt_oss": {"num_local_experts": 3, "layer_types": ["sliding_attention"]},
    "qwen3_5_moe_text": {"num_experts": 3, "layer_types": ["full_attention"]},
}
ADAPTERS = [
    {"r": 5, "target_parameters": ["gate_up_proj", "down_proj", "router.weight", "gate.weight"]},
    {"r": 1, "target_parameters": ["down_proj"]},
]
OWN_ADAPTERS = {"gemma4_text": [{"target_modules": ["up_proj"], "modules_to_save": ["router"]}]}


@pytest.fixture(scope="session", params=MODELS)
def mixture(request, tmp_path_factory, artifacts):
    """The backbone, and the right answer of each variant."""
    root, family = tmp_path_factory.mktemp("mixture"), request.param
    folder = models.tiny_model(root / "model", family, **SMALL | MODELS[family])
    backbone = pack_model(folder, "exact", artifacts, lambda _: None)[0].digest
    answers = {None: models.reference_logprobs(folder, TOKENS)}
    for at, options in enumerate(ADAPTERS + OWN_ADAPTERS.get(family, [])):
        adapter = models.tiny_adapter(root / str(at), folder, **{"target_modules": []} | options)
        variant = pack_adapter(adapter, backbone, artifacts)[0].digest
        answers[variant] = models.reference_logprobs(folder, TOKENS, adapter)
        assert np.abs(answers[variant] - answers[None]).max() > 0.06
    return backbone, answers


def test_adapters_on_experts_match_peft_in_one_batch(backend, mixture):
    backbone, answers = mixture
    engine = backend.engine(backbone, [variant for variant in answers if variant])
    slices = [Slice(TOKENS, 0, [at], variant, scored=TOKENS) for at, variant in enumerate(answers)]
    for ours, expected in zip(finish(engine.logits(slices)), answers.values(), strict=True):
        np.testing.assert_allclose(models.log_softmax(ours), expected, atol=0.02)
