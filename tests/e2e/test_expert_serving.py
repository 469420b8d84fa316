"""A mixture of experts and an adapter for it, through a real server."""

import numpy as np

from testbed import models

TOKENS = np.random.default_rng(0).integers(3, models.VOCAB_SIZE, 40).tolist()


def test_a_mixture_and_its_adapter_answer_as_in_transformers(server, tmp_path):
    backbone = models.tiny_model(tmp_path / "model", "granitemoe", tied=True)
    targets = {
        "target_modules": ["q_proj", "o_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "router.weight"],
    }
    adapter = models.tiny_adapter(tmp_path / "lora", backbone, **targets)
    tenant = server.tenant()
    assert server.add_backbone("experts", backbone)["architecture"] == "granitemoe"
    try:
        tenant.deploy(adapter, "tuned", backbone="experts")
        for name, lora in (("experts", None), ("tuned", adapter)):
            reply = tenant.openai.completions.create(
                model=name, prompt=TOKENS, max_tokens=1, temperature=0, echo=True, logprobs=0
            )
            table = models.reference_logprobs(backbone, TOKENS, lora)
            expected = [*table[range(len(TOKENS) - 1), TOKENS[1:]], table[-1].max()]
            ours = reply.choices[0].logprobs.token_logprobs[1:]
            np.testing.assert_allclose(ours, expected, atol=0.02)
    finally:
        tenant.http.delete("/v1/functions/tuned")
        server.admin.call("DELETE", "/admin/backbones/experts")
