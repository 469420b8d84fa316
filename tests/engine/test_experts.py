"""Models with experts against transformers and PEFT in float32."""

import json
import shutil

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
from sublet.text.config_build import pack_text
from sublet.vllm_backend.export import Exports
from testbed import models
from testbed.local import load_engine, prompt_logits

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

TOKENS = np.random.default_rng(0).integers(3, models.VOCAB_SIZE, 60).tolist()
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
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
        ("mixtral", {"target_modules": "all-linear"}),  # which PEFT turns into stacks and routers
        ("qwen mixed", {"target_modules": "all-linear"}),
    ],
)
def test_adapters_match_peft_beside_the_backbone(tmp_path, folders, artifacts, name, lora):
    adapter = models.tiny_adapter(tmp_path, folders[name], **lora)
    assert_matches_peft(folders[name], adapter, artifacts)


def assert_matches_peft(folder, adapter, artifacts):
    backbone = pack(folder, artifacts)
    variant = pack_adapter(adapter, backbone, artifacts)[0].digest
    bare, tuned = prompt_logits(artifacts, backbone, [(None, TOKENS), (variant, TOKENS)])
    expected = models.reference_logprobs(folder, TOKENS, adapter)
    assert error(tuned, expected) < 0.003 < 0.01 < error(bare, expected)


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("granite", {"target_parameters": [*STACKS, "router.weight"], "use_rslora": True}),
        ("granite", {"target_parameters": ["1.block_sparse_moe.experts.gate_up_proj"], "r": 1}),
        ("qwen", {"target_parameters": STACKS, "rank_pattern": {"0.mlp.experts.down_proj": 3}}),
        ("qwen", {"target_modules": ["q_proj"], "modules_to_save": ["gate", "1.mlp.experts"]}),
        ("mixtral", {"target_modules": None, "target_parameters": ["down_proj", "o_proj.weight"]}),
    ],
)
def test_adapters_on_stacks_match_peft(tmp_path, folders, artifacts, name, lora):
    adapter = models.tiny_adapter(tmp_path, folders[name], **{"target_modules": []} | lora)
    assert_matches_peft(folders[name], adapter, artifacts)


@pytest.mark.parametrize(
    ("name", "block", "projections"),
    [
        ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]),
        ("qwen", "mlp", ["gate_proj", "up_proj", "down_proj"]),
    ],
)
def test_a_module_for_each_expert_matches_peft(
    tmp_path, folders, artifacts, name, block, projections
):
    """As transformers 4 had them. PEFT converts such an adapter when it loads it."""
    draw, tensors, path = np.random.default_rng(0), {}, tmp_path / "adapter_model.safetensors"
    renamed = dict(zip(["gate_proj", "up_proj", "down_proj"], projections, strict=True))
    for ours, module in read_architecture(folders[name]).modules().items():
        if ".mlp." in ours:
            start, _, end = ours.replace("mlp", block).rpartition(".")
            for side, shape in (("A", (4, module.shape[1])), ("B", (module.shape[0], 4))):
                tensor = f"base_model.model.{start}.{renamed.get(end, end)}.lora_{side}.weight"
                tensors[tensor] = draw.normal(0, 0.08, shape).astype(np.float32)
    save_file(tensors, path)
    config = {"peft_type": "LORA", "r": 4, "target_modules": ["gate", *projections]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert_matches_peft(folders[name], tmp_path, artifacts)

    save_file({key: one for key, one in tensors.items() if ".experts.3." not in key}, path)
    with pytest.raises(InvalidInput, match=r"experts\.3\.gate_proj.*lacks"):
        pack_adapter(tmp_path, pack(folders[name], artifacts), artifacts)


def resave(adapter, config, edit=lambda name, values, other: (name, values)):
    """`edit` is given each tensor, and the other of its pair."""
    path, swap = adapter / "adapter_model.safetensors", str.maketrans("AB", "BA")
    saved = load_file(path)
    edited = (edit(name, values, saved[name.translate(swap)]) for name, values in saved.items())
    save_file({name: np.ascontiguousarray(values) for name, values in edited}, path)
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


def as_old_peft(name, values, other):
    """It took a stack's outputs for its inputs. Granite has 7 experts."""
    if "lora_A" in name:
        return name, other.reshape(len(other), -1, 7).T.reshape(-1, len(other))
    return name, other.reshape(7, -1, other.shape[1]).T.reshape(other.shape[1], -1)


def as_old_unsloth(name, values, other):
    by_expert = values.reshape(len(values), -1, 7).swapaxes(1, 2) if "lora_B" in name else values
    return name, by_expert.reshape(values.shape)


def as_old_granite(name, values, other):
    name = name.replace("experts.base_layer", "input_linear").replace("experts", "output_linear")
    return name, values


@pytest.fixture(scope="module")
def stacked(tmp_path_factory, folders):
    targets = {"target_modules": [], "target_parameters": STACKS}
    return models.tiny_adapter(tmp_path_factory.mktemp("stacked"), folders["granite"], **targets)


@pytest.mark.parametrize(
    ("config", "edit"),
    [
        ({"peft_version": "0.18.1"}, as_old_peft),
        ({"lora_B_layout": "grouped_by_expert", "unsloth_fixed": True}, as_old_unsloth),
        ({"target_parameters": ["input_linear.weight", "output_linear.weight"]}, as_old_granite),
    ],
)
def test_stacks_saved_in_other_ways_answer_alike(
    tmp_path, folders, artifacts, stacked, config, edit
):
    backbone, other = pack(folders["granite"], artifacts), shutil.copytree(stacked, tmp_path / "a")
    resave(other, config, edit)
    calls = [(pack_adapter(one, backbone, artifacts)[0].digest, TOKENS) for one in (other, stacked)]
    np.testing.assert_array_equal(*prompt_logits(artifacts, backbone, calls))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"auto_mapping": {"unsloth_fixed": True}}, "Unsloth.*Set lora_B_layout"),
        ({"lora_B_layout": "rank_major", "unsloth_x": {"lora_B_layout": "other"}}, "Unsloth"),
        ({"r": 4}, r"is \[56, 72\] where 7 experts of rank 4 need \[28, 72\]"),
        ({"target_parameters": ["down_proj"]}, "no module .* has .*experts.base_layer.lora_A"),
    ],
)
def test_stacks_in_doubt_are_refused(tmp_path, folders, artifacts, stacked, config, message):
    resave(other := shutil.copytree(stacked, tmp_path / "a"), config)
    with pytest.raises(InvalidInput, match=message):
        pack_adapter(other, pack(folders["granite"], artifacts), artifacts)


def test_square_stacks_need_a_peft_that_knew_their_axes(tmp_path, artifacts):
    folder = models.tiny_model(tmp_path / "model", "granitemoe", intermediate_size=36)
    targets = {"target_modules": [], "target_parameters": ["gate_up_proj"]}
    adapter = models.tiny_adapter(tmp_path / "lora", folder, **targets)
    assert_matches_peft(folder, adapter, artifacts)
    resave(adapter, {"peft_version": "0.18.1"})
    with pytest.raises(InvalidInput, match=r"square.*merge_and_unload"):
        pack_adapter(adapter, pack(folder, artifacts), artifacts)


def test_vllm_is_given_an_adapter_on_experts_merged(tmp_path, folders, artifacts, stacked):
    folder, exports = folders["granite"], Exports(artifacts)
    backbone = pack(folder, artifacts)
    variant = pack_adapter(stacked, backbone, artifacts)[0].digest
    assert exports.rank(backbone, variant) is None
    tokenizer = pack_text(folder, artifacts, models.VOCAB_SIZE, None).tokenizer
    exports.write_model(backbone, variant, tokenizer, tmp_path / "out")
    expected = models.reference_logprobs(folder, TOKENS, stacked)
    merged, bare = (models.reference_logprobs(one, TOKENS) for one in (tmp_path / "out", folder))
    assert error(merged, expected) < error(bare, expected) / 5  # it is rounded to bfloat16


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
