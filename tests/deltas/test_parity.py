"""Each kind of adapter that PEFT writes gives PEFT's log-probabilities, alone and batched."""

from typing import NamedTuple

import numpy as np
import pytest

from sublet.deltas.lora import misfits, pack_adapter
from sublet.loader.models import pack_model
from sublet.store.artifacts import FolderArtifacts
from testbed import models
from testbed.local import prompt_logits

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

BACKBONES = {
    "llama": {"family": "llama", "attention_bias": True, "mlp_bias": True},
    "tied": {"family": "qwen2", "tied": True},
    "qwen3": {"family": "qwen3", "dtype": "float16"},
    "mistral": {"family": "mistral", "dtype": "float32"},
}
# Tests of one feature keep the LoRA beside it too weak to pass for that feature.
FAINT = {"target_modules": ["q_proj"], "lora_alpha": 0.01}
TABLES = ["embed_tokens", "lm_head"]
TRAINED_TOKENS = [9, 3, 4, 5, 200]
GROWN, SHRUNK = models.VOCAB_SIZE + 20, models.VOCAB_SIZE - 30
ADDED_TOKENS = list(range(models.VOCAB_SIZE, GROWN))

ON_BOTH = {
    "plain": {},
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "dora": {"use_dora": True},
    "dora tables": {"target_modules": TABLES, "use_dora": True},
    "lora tying": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "saved embedding": FAINT | {"modules_to_save": ["embed_tokens"]},
    "saved head": FAINT | {"modules_to_save": ["lm_head"]},
    "saved tying": FAINT | {"modules_to_save": TABLES, "ensure_weight_tying": True},
    "tokens": FAINT | {"trainable_token_indices": TRAINED_TOKENS},
    "tokens by table": FAINT
    | {"trainable_token_indices": {"embed_tokens": TRAINED_TOKENS, "lm_head": [7, 8]}},
    "tokens and head lora": {"target_modules": ["lm_head"], "trainable_token_indices": [3, 4]},
    "all biases": FAINT | {"bias": "all"},
    "grown": {"vocab_size": GROWN},
    "grown lora": {"vocab_size": GROWN, "target_modules": TABLES},
    "grown dora": {"vocab_size": GROWN, "target_modules": ["lm_head"], "use_dora": True}
    | {"modules_to_save": ["embed_tokens"]},
    "grown saved": FAINT | {"vocab_size": GROWN, "modules_to_save": ["embed_tokens"]},
    "grown tokens": FAINT | {"vocab_size": GROWN, "trainable_token_indices": ADDED_TOKENS},
    "shrunk": {"vocab_size": SHRUNK},
    "shrunk dora": {"vocab_size": SHRUNK, "target_modules": TABLES, "use_dora": True},
}
KINDS = {
    "llama": ON_BOTH
    | {
        "rank 1": {"r": 1, "lora_alpha": 2},
        "rank 5": {"r": 5},
        "rank 256": {"r": 256, "lora_alpha": 512},
        "rslora": {"use_rslora": True, "lora_alpha": 4},
        "patterns": {
            "use_rslora": True,
            "lora_alpha": 4,
            "rank_pattern": {r"layers\.0\..*_proj": 3, "q_proj": 17, "^mlp": 2},
            "alpha_pattern": {"(up|down)_proj": 1.5, "model.layers.1.self_attn.v_proj": 20},
        },
        "regex targets": {"target_modules": r".*\.1\.mlp\.(up|down)_proj"},
        "excluded": {"target_modules": ["v_proj", "up_proj"], "exclude_modules": r".*0\.mlp.*"},
        "one layer": {
            "target_modules": ["v_proj", "model.layers.0.mlp.up_proj"],
            "layers_to_transform": [1],
            "layers_pattern": "layers",
        },
        "layer zero": {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": 0},
        "bfloat16": {"dtype": "bfloat16"},
        "float16": {"dtype": "float16"},
        "gaussian": {"init_lora_weights": "gaussian"},
        "orthogonal": {"init_lora_weights": "orthogonal"},
        "mica": {"init_lora_weights": "mica"},
        "nora": {"init_lora_weights": "nora"},
        "own biases": {"bias": "lora_only", "lora_alpha": 0.01},
        "lora bias": {"lora_bias": True, "target_modules": ["v_proj", "up_proj", "lm_head"]},
        "dora and biases": {"use_dora": True, "bias": "all"},
        "saved norms": FAINT | {"modules_to_save": ["norm", "input_layernorm"]},
        "saved linears": {"modules_to_save": ["k_proj", "mlp"], "bias": "all"},
        "tokens and saved head": FAINT
        | {"modules_to_save": ["lm_head"], "trainable_token_indices": TRAINED_TOKENS},
        "saved layer": {"modules_to_save": ["layers.0"]},
    },
    "tied": ON_BOTH,
    "qwen3": {"plain": {}, "head norms": FAINT | {"modules_to_save": ["q_norm", "k_norm"]}},
    "mistral": {"dora": {"use_dora": True}, "lora bias": {"lora_bias": True}},
}


class Served(NamedTuple):
    variant: str
    tokens: list[int]
    expected: np.ndarray
    logits: np.ndarray  # from a batch of its own


class Bench:
    """A packed backbone, and each of its adapters from when a test first asks for it."""

    def __init__(self, root, name):
        self.root, self.kinds, self.served = root, KINDS[name], {}
        self.folder = models.tiny_model(root / "backbone", **BACKBONES[name])
        self.artifacts = FolderArtifacts(root / "artifacts")
        stored, self.architecture = pack_model(self.folder, "exact", self.artifacts, lambda _: None)
        self.digest = stored.digest

    def logits(self, prompts):
        return prompt_logits(self.artifacts, self.digest, prompts)

    def serve(self, kind):
        if kind not in self.served:
            seed, settings = list(self.kinds).index(kind), self.kinds[kind]
            folder = models.tiny_adapter(self.root / kind, self.folder, seed=seed, **settings)
            self.served[kind] = self.serve_folder(folder, settings.get("vocab_size"), seed)
        return self.served[kind]

    def serve_folder(self, folder, resized=None, seed=0):
        assert misfits(folder, self.architecture) == []
        stored, vocab_size = pack_adapter(folder, self.digest, self.artifacts)
        assert vocab_size == (resized or models.VOCAB_SIZE)
        random = np.random.default_rng(seed).integers(vocab_size, size=10 + seed % 9).tolist()
        tokens = [*TRAINED_TOKENS, *random, vocab_size - 1, 7]
        expected = models.reference_logprobs(self.folder, tokens, folder, vocab_size=resized)
        return Served(stored.digest, tokens, expected, self.logits([(stored.digest, tokens)])[0])


@pytest.fixture(scope="module")
def benches(tmp_path_factory):
    return {name: Bench(tmp_path_factory.mktemp(name), name) for name in BACKBONES}


def assert_matches_peft(bench, served):
    assert served.logits.shape == served.expected.shape
    errors = np.abs(models.log_softmax(served.logits) - served.expected)
    # The promise is a mean of 0.02. One wrong row would hide in that, so bound the worst too.
    assert errors.mean() < 0.005
    assert errors.max() < 0.05
    known = [min(token, models.VOCAB_SIZE - 1) for token in served.tokens]
    bare = models.log_softmax(bench.logits([(None, known)])[0])
    assert np.abs(bare[:, :SHRUNK] - served.expected[:, :SHRUNK]).mean() > 0.04


@pytest.mark.parametrize(("name", "kind"), [(name, kind) for name in KINDS for kind in KINDS[name]])
def test_an_adapter_matches_peft(benches, name, kind):
    assert_matches_peft(benches[name], benches[name].serve(kind))


@pytest.mark.parametrize("name", KINDS)
def test_a_mixed_batch_gives_each_adapter_its_own_answer(benches, name):
    bench = benches[name]
    served = [bench.serve(kind) for kind in KINDS[name]]
    bare = (None, list(range(20)))

    *mixed, mixed_bare = bench.logits([*((one.variant, one.tokens) for one in served), bare])

    for one, logits in zip(served, mixed, strict=True):
        np.testing.assert_array_equal(logits, one.logits)
    np.testing.assert_array_equal(mixed_bare, bench.logits([bare])[0])


def test_pissa_converted_as_the_refusal_says_matches_peft(benches, tmp_path):
    from peft import LoraConfig, get_peft_model

    bench = benches["llama"]
    config = LoraConfig(init_lora_weights="pissa", target_modules=["v_proj", "up_proj"])
    model = get_peft_model(models.reference_model(bench.folder), config)
    config.init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    config.init_lora_weights = "pissa"
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data *= 1.3
    model.save_pretrained(
        tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "initial")
    )

    assert_matches_peft(bench, bench.serve_folder(tmp_path / "plain"))


def test_added_tokens_need_no_saved_table_when_all_are_trained(benches, tmp_path):
    bench = benches["tied"]
    bench.serve("grown tokens")
    model = models.reference_model(bench.folder, bench.root / "grown tokens", vocab_size=GROWN)
    model.save_pretrained(tmp_path, save_embedding_layers=False)

    assert (tmp_path / "adapter_model.safetensors").stat().st_size < 20_000
    assert_matches_peft(bench, bench.serve_folder(tmp_path, GROWN))


def test_an_adapter_of_the_real_model_matches_peft(smol_instruct, tmp_path):
    artifacts = FolderArtifacts(tmp_path / "artifacts")
    model, _ = pack_model(smol_instruct, "exact", artifacts, lambda _: None)
    folder = models.tiny_adapter(tmp_path / "adapter", smol_instruct, r=4, lora_alpha=32)
    variant, _ = pack_adapter(folder, model.digest, artifacts)
    tokens = [1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198]

    logits = prompt_logits(artifacts, model.digest, [(variant.digest, tokens), (None, tokens)])

    expected = models.reference_logprobs(smol_instruct, tokens, folder)
    adapted, bare = (np.abs(models.log_softmax(one) - expected).mean() for one in logits)
    assert adapted < 0.02
    assert bare > 0.2
