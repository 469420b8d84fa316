"""Models with experts against transformers and PEFT in float32."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sublet.cpu_backend import _native
from sublet.deltas.lora import pack_adapter
from sublet.engine.step import Slice, finish
from sublet.errors import InvalidInput
from sublet.loader.config import read_architecture
from sublet.loader.models import pack_model
from sublet.store.artifacts import FolderArtifacts
from testbed import models
from testbed.local import load_engine, prompt_logits

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

TOKENS = np.random.default_rng(0).integers(3, models.VOCAB_SIZE, 60).tolist()
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MODELS = {
    "granite": {"family": "granitemoe", "tied": True, "attention_bias": True},
    "mixtral": {"family": "mixtral", "dtype": "float16", "sharded": True},
    "qwen": {"family": "qwen3_moe", "use_sliding_window": True, "sliding_window": 11},
    "qwen mixed": {
        "family": "qwen3_moe",
        "dtype": "float32",
        "norm_topk_prob": True,
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
    },
}


@pytest.fixture(scope="module")
def artifacts(tmp_path_factory):
    return FolderArtifacts(tmp_path_factory.mktemp("artifacts"))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: models.tiny_model(tmp_path_factory.mktemp("model"), **options)
        for name, options in MODELS.items()
    }


def pack(folder, artifacts, precision="exact"):
    return pack_model(folder, precision, artifacts, lambda _: None)[0].digest


def error(logits, expected):
    return np.abs(models.log_softmax(logits) - expected).mean()


@pytest.mark.parametrize("name", MODELS)
def test_each_family_matches_transformers_and_int8_stays_close(folders, artifacts, name):
    expected = models.reference_logprobs(folders[name], TOKENS)
    exact, int8 = pack(folders[name], artifacts), pack(folders[name], artifacts, "int8")
    for isa in _native.instruction_sets():
        assert error(prompt_logits(artifacts, exact, [(None, TOKENS)], isa)[0], expected) < 0.003
        rounded = models.log_softmax(prompt_logits(artifacts, int8, [(None, TOKENS)], isa)[0])
        assert 0.003 < np.median(np.abs(rounded - expected)) < 0.1, isa


@pytest.mark.parametrize("name", MODELS)
def test_both_ways_of_saving_experts_pack_alike(tmp_path, folders, artifacts, name):
    stacked = models.tiny_model(tmp_path, hub_names=False, **MODELS[name])
    assert any(b"experts.gate_up_proj" in path.read_bytes() for path in stacked.glob("model*"))
    assert pack(stacked, artifacts) == pack(folders[name], artifacts)


@pytest.mark.parametrize("name", MODELS)
def test_weights_are_counted_as_transformers_holds_them(folders, name):
    model, ours = models.reference_model(folders[name]), read_architecture(folders[name])
    weights = {key: weight for key, weight in model.named_parameters() if "bias" not in key}
    active = sum(
        weight[: model.config.num_experts_per_tok if weight.ndim == 3 else None].numel()
        for key, weight in weights.items()
        if ".layers." in key and weight.ndim > 1
    )
    assert ours.parameters() == sum(weight.numel() for weight in weights.values())
    assert ours.active_parameters() == active


@pytest.mark.parametrize("precision", ["exact", "int8"])
@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_a_row_has_the_same_bits_alone_batched_and_parked(folders, artifacts, precision, isa):
    engine = load_engine(artifacts, pack(folders["granite"], artifacts, precision), isa=isa)
    ours = Slice(TOKENS[:30], 0, [0, 1], scored=TOKENS[:30])
    other = Slice(TOKENS[30:], 0, [2, 3], scored=TOKENS[30:])
    alone = [
        finish(engine.logits([Slice([token], at, [4, 5], scored=[token])]))[0]
        for at, token in enumerate(ours.tokens)
    ]
    np.testing.assert_array_equal(finish(engine.logits([other, ours]))[1], np.concatenate(alone))

    def parked_at_every_stop():
        (logits,) = yield from engine.logits([ours])
        resumed.append(logits)

    resumed = []
    for _ in parked_at_every_stop():
        finish(engine.logits([other]))
    np.testing.assert_array_equal(resumed[0], np.concatenate(alone))


def test_a_pass_stops_only_at_experts_that_have_rows(folders, artifacts):
    engine = load_engine(artifacts, pack(folders["qwen mixed"], artifacts))
    assert len(list(engine.logits([Slice([5], 0, [0], scored=[5])]))) == 3 * 2 + (1 + 4)
    engine = load_engine(artifacts, pack(folders["qwen"], artifacts))
    assert len(list(engine.logits([Slice([5], 0, [0])]))) == (1 + 4) + 1  # no row is wanted


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        *((name, {"target_modules": ATTENTION}) for name in MODELS),
        ("granite", {"target_modules": ATTENTION, "use_dora": True, "bias": "all"}),
        ("granite", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("granite", {"target_modules": "all-linear"}),
    ],
)
def test_adapters_match_peft_beside_the_backbone(tmp_path, folders, artifacts, name, lora):
    backbone = pack(folders[name], artifacts)
    adapter = models.tiny_adapter(tmp_path, folders[name], **lora)
    variant = pack_adapter(adapter, backbone, artifacts)[0].digest
    bare, tuned = prompt_logits(artifacts, backbone, [(None, TOKENS), (variant, TOKENS)])
    expected = models.reference_logprobs(folders[name], TOKENS, adapter)
    assert error(tuned, expected) < 0.003 < 0.03 < error(bare, expected)


def test_an_adapter_on_experts_is_refused_by_name(tmp_path, folders, artifacts):
    backbone = pack(folders["mixtral"], artifacts)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]}
    adapter = models.tiny_adapter(tmp_path, folders["mixtral"], **targets)
    with pytest.raises(InvalidInput, match=r"experts\.down_proj.*q_proj, k_proj"):
        pack_adapter(adapter, backbone, artifacts)

    # Before transformers 5, routers and experts were linear layers like any other.
    config = {"peft_type": "LORA", "target_modules": ["gate", "w1"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    for module in ("block_sparse_moe.gate", "block_sparse_moe.experts.0.w1", "mlp.gate"):
        name = f"base_model.model.model.layers.0.{module}.lora_A.weight"
        save_file({name: np.ones((8, 72), np.float32)}, adapter / "adapter_model.safetensors")
        with pytest.raises(InvalidInput, match=f"{module}.*q_proj, k_proj"):
            pack_adapter(adapter, backbone, artifacts)


STACK = "model.layers.0.block_sparse_moe.input_linear.weight"
SECOND_NAME = "model.layers.0.block_sparse_moe.experts.gate_up_proj"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda stack: {STACK: stack[:6]}, r"Missing.*experts\.6\.gate_proj"),
        (lambda stack: {STACK: stack[:, 1:]}, "Not part of the model.*input_linear"),
        (lambda stack: {STACK: stack[:, 2:]}, r"is \[100, 72\], not \[101, 72\]"),
        (lambda stack: {STACK: stack * np.nan}, "input_linear.*NaN"),
        (lambda stack: {SECOND_NAME: stack}, "under two names"),
        (lambda stack: {STACK: np.zeros((10**12, 0, 0), np.float32)}, "empty or flattened"),
    ],
)
def test_unsound_experts_are_refused(tmp_path, folders, artifacts, edit, message):
    (tmp_path / "config.json").write_bytes((folders["granite"] / "config.json").read_bytes())
    tensors = load_file(folders["granite"] / "model.safetensors")
    edited = edit(tensors[STACK].astype(np.float32))
    tensors |= {name: np.ascontiguousarray(values) for name, values in edited.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InvalidInput, match=message):
        pack(tmp_path, artifacts)
