"""A mixture of experts, an adapter and a full fine-tune of it, through a real server."""

import numpy as np

from testbed import finetunes, models

TOKENS = np.random.default_rng(0).integers(3, models.VOCAB_SIZE, 40).tolist()


def errors(tenant, name, folder, adapter=None):
    reply = tenant.openai.completions.create(
        model=name, prompt=TOKENS, max_tokens=1, temperature=0, echo=True, logprobs=0
    )
    table = models.reference_logprobs(folder, TOKENS, adapter)
    expected = [*table[range(len(TOKENS) - 1), TOKENS[1:]], table[-1].max()]
    return np.abs(np.subtract(reply.choices[0].logprobs.token_logprobs[1:], expected))


def test_a_mixture_and_its_variants_answer_as_in_transformers(server, tmp_path):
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
            assert errors(tenant, name, backbone, lora).max() < 0.02
        whole = finetunes.perturbed(tmp_path / "whole", backbone)
        tenant.deploy(whole, "delta", backbone="experts", compression="quality")
        ours, bare = (np.median(errors(tenant, name, whole)) for name in ("delta", "experts"))
        assert ours < bare / 5
    finally:
        for name in ("tuned", "delta"):
            tenant.http.delete(f"/v1/functions/{name}")
        server.admin.call("DELETE", "/admin/backbones/experts")
