"""The decoder against transformers in float32."""

import numpy as np
import pytest

from sublet.cpu_backend import _native
from sublet.loader.models import pack_model
from sublet.store.artifacts import FolderArtifacts
from testbed import models
from testbed.local import prompt_logits

TOKENS = np.random.default_rng(0).integers(3, models.VOCAB_SIZE, 90).tolist()
# Two layers to a block, in three block tables.
SHARED_BLOCKS = {"num_hidden_layers": 6, "layer_types": None, "sliding_window_pattern": 3}
CHAT = (
    "<|im_start|>user\nWhy does bread go stale, and can I do anything about it?<|im_end|>\n"
    "<|im_start|>assistant\nBread goes stale because its starch slowly crystallises and pushes "
    "water out of the crumb. Cold speeds this up, so the fridge is the worst place for a loaf. "
    "Keep it in a paper bag at room temperature for two or three days, or slice it and freeze "
    "it. A stale loaf softens again after 10 minutes in an oven at 150 degrees.<|im_end|>"
)


def packed(folder, tmp_path, precision="exact"):
    artifacts = FolderArtifacts(tmp_path / "artifacts")
    return artifacts, pack_model(folder, precision, artifacts, lambda _: None)[0].digest


def logprobs(artifacts, digest, tokens, isa):
    return models.log_softmax(prompt_logits(artifacts, digest, [(None, tokens)], isa)[0])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"dtype": "float32", "attention_bias": True, "mlp_bias": True}),
        ("llama", {"tied": True}),
        ("granite", {"tied": True, "attention_bias": True, "mlp_bias": True}),
        ("mistral", {"dtype": "float16", "sharded": True}),
        ("qwen2", {"tied": True}),
        ("qwen3", {}),
        ("gemma3_text", {"tied": True, "attention_bias": True} | SHARED_BLOCKS),
        ("qwen3_5_text", {"linear_key_head_dim": 20, "linear_value_head_dim": 70}),
        ("lfm2", {"conv_bias": True, "conv_L_cache": 4}),
    ],
)
def test_each_architecture_matches_transformers(tmp_path, family, options):
    folder = models.tiny_model(tmp_path / "model", family, **options)
    expected, model = models.reference_logprobs(folder, TOKENS), packed(folder, tmp_path)
    for isa in _native.instruction_sets():
        assert np.abs(logprobs(*model, TOKENS, isa) - expected).mean() < 0.003, isa


def test_the_real_model_matches_transformers_and_int8_stays_close(tmp_path, smol_instruct):
    from tokenizers import Tokenizer

    tokens = Tokenizer.from_file(str(smol_instruct / "tokenizer.json")).encode(CHAT).ids
    expected = models.reference_logprobs(smol_instruct, tokens)
    exact, int8 = packed(smol_instruct, tmp_path), packed(smol_instruct, tmp_path, "int8")
    for isa in _native.instruction_sets():
        ours = logprobs(*exact, tokens, isa)
        assert np.abs(ours - expected).mean() < 0.02, isa
        kl = (np.exp(ours) * (ours - logprobs(*int8, tokens, isa))).sum(-1).mean()
        print(f"{isa}: error {np.abs(ours - expected).mean():.5f}, int8 KL {kl:.5f}")
        assert 0 < kl <= 0.01, isa
