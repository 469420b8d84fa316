"""The families that are more than a Llama, through a real server."""

import contextlib
from typing import NamedTuple

import numpy as np
import pytest

from testbed import finetunes, models
from testbed.server import Tenant

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

# Longer than a step of a windowed model, and than many of its windows.
TOKENS = np.random.default_rng(0).integers(3, models.VOCAB_SIZE, 300).tolist()
OWN_MODULES = {
    "gemma3_text": {"tied": True},
    "lfm2": {"conv_bias": True},
    "olmo3": {},
    "phi3": {},
    "qwen3_5_text": {},
    "gemma4_text": {"tied": True},
    # Every token takes both experts, as a near tie between two could fall either way.
    "gemma4 mixture": {"family": "gemma4_text", **models.GEMMA4_MIXTURE, "num_experts": 2},
    "qwen3_5_moe_text": {"num_experts": 2},
    "gpt_oss": {"num_local_experts": 2},
}
# Compression and rounding see only modules, and these have another family's.
OPTIONS = OWN_MODULES | {family: {} for family in ("ministral", "ministral3", "smollm3")}
OPTIONS["qwen3"] = {"rope_parameters": models.YARN, "max_position_embeddings": 64}


class Served(NamedTuple):
    tenant: Tenant
    folder: object
    adapter: object


@contextlib.contextmanager
def backbone(server, tenant, name, folder, precision="exact", **fields):
    added = server.add_backbone(name, folder, precision=precision, **fields)
    try:
        yield added
    finally:
        for function in tenant.get("/v1/functions")["data"]:
            tenant.http.delete(f"/v1/functions/{function['name']}")
        server.admin.call("DELETE", f"/admin/backbones/{name}")


def errors(tenant, name, table, tokens=TOKENS):
    reply = tenant.openai.completions.create(
        model=name, prompt=tokens, max_tokens=1, temperature=0, echo=True, logprobs=0
    )
    expected = [*table[range(len(tokens) - 1), tokens[1:]], table[-1].max()]
    return np.abs(np.subtract(reply.choices[0].logprobs.token_logprobs[1:], expected))


def answer(tenant, name, prompt):
    """The cached tokens, and the answer with its log-probabilities."""
    reply = tenant.openai.completions.create(
        model=name,
        prompt=prompt,
        max_tokens=40,
        seed=1,
        logprobs=0,
        extra_body={"ignore_eos": True},
    )
    scores = reply.choices[0].logprobs
    return reply.usage.prompt_tokens_details.cached_tokens, (scores.tokens, scores.token_logprobs)


@pytest.fixture(scope="module", params=OPTIONS)
def served(request, server, tmp_path_factory):
    root, tenant = tmp_path_factory.mktemp("family"), server.tenant()
    options = {"family": request.param} | OPTIONS[request.param]
    folder = models.tiny_model(root / "model", **options)
    adapter = models.tiny_adapter(root / "lora", folder)
    with backbone(server, tenant, "family", folder) as added:
        assert added["architecture"] == options["family"]
        tenant.deploy(adapter, "tuned", backbone="family")
        yield Served(tenant, folder, adapter)


def test_the_backbone_and_an_adapter_answer_as_in_transformers_and_peft(served):
    for name, adapter in (("family", None), ("tuned", served.adapter)):
        table = models.reference_logprobs(served.folder, TOKENS, adapter)
        assert errors(served.tenant, name, table).max() < 0.02


def test_cached_and_isolated_answers_are_the_same(served):
    tenant, prompt = served.tenant, TOKENS[::-1]
    tenant.deploy(served.adapter, "apart", backbone="family", isolated=True)
    cached_tokens, first = answer(tenant, "tuned", prompt)
    assert cached_tokens == 0

    assert answer(tenant, "tuned", prompt) == (288, first)
    assert answer(tenant, "apart", prompt) == (0, first)
    assert answer(tenant, "apart", prompt) == (288, first)


@pytest.mark.parametrize("served", ["phi3"], indirect=True)
def test_an_answer_that_outgrows_longropes_short_context_is_computed_again(served):
    tenant, short = served.tenant, models.PHI_SHORT_TOKENS
    model, tokens, expected = models.reference_model(served.folder, served.adapter), TOKENS[1:], []
    while len(tokens) < short + 12:
        last = finetunes.logprobs(model, tokens)[-1]
        tokens, expected = [*tokens, int(last.argmax())], [*expected, last.max()]

    def greedy(length):
        reply = tenant.openai.completions.create(
            model="tuned",
            prompt=tokens[:length],
            max_tokens=len(tokens) - length,
            temperature=0,
            logprobs=0,
            extra_body={"ignore_eos": True},
        )
        scores = reply.choices[0].logprobs.token_logprobs
        return reply.usage.prompt_tokens_details.cached_tokens, scores

    _, scores = greedy(len(TOKENS) - 1)
    np.testing.assert_allclose(scores, expected, atol=0.02)
    # Each finds the KV of its own kind, though both are of the same tokens.
    assert greedy(short) == (304, scores[-12:])
    assert greedy(short + 1) == (304, scores[-11:])
    table = models.reference_logprobs(served.folder, tokens)
    assert errors(tenant, "family", table, tokens).max() < 0.02


@pytest.mark.parametrize("served", OWN_MODULES, indirect=True)
def test_a_full_fine_tune_becomes_a_delta(served, tmp_path):
    tuned = finetunes.perturbed(tmp_path / "tuned", served.folder)
    served.tenant.deploy(tuned, "delta", backbone="family", compression="quality", max_kl=0.05)

    table = models.reference_logprobs(tuned, TOKENS)
    ours, bare = (errors(served.tenant, name, table).mean() for name in ("delta", "family"))
    assert ours < bare / 5


@pytest.mark.parametrize("served", OWN_MODULES, indirect=True)
def test_int8_stays_close(server, served):
    with backbone(server, tenant := server.tenant(), "rounded", served.folder, "int8"):
        tenant.deploy(served.adapter, "tuned", backbone="rounded")
        table = models.reference_logprobs(served.folder, TOKENS, served.adapter)
        assert 0.003 < np.median(errors(tenant, "tuned", table)) < 0.1


@pytest.mark.parametrize("kind", models.VISION_MODELS)
def test_the_text_part_of_a_vision_model_and_its_adapter(server, tmp_path, kind):
    folder, tenant = models.tiny_vision_model(tmp_path / "model", kind), server.tenant()
    patterns = {
        "target_modules": r".*(language_model.*_proj|vis.*(fc1|linear|forward.up_proj))",
        "alpha_pattern": {r"language_model\.layers\.1\.mlp\.up_proj": 90},
    }
    if kind in ("gemma4", "qwen3_5_moe"):
        patterns["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    adapter = models.tiny_adapter(tmp_path / "lora", folder, **patterns)
    with backbone(server, tenant, "vision", folder):
        tenant.deploy(adapter, "tuned", backbone="vision")
        table = models.reference_logprobs(folder, TOKENS[:40], adapter)
        assert errors(tenant, "tuned", table, TOKENS[:40]).max() < 0.02
