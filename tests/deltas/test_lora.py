"""What an adapter's deploy stores, and what it refuses."""

import dataclasses
import json
import random
import shutil
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from sublet import limits
from sublet.deltas import lora_config, rows
from sublet.deltas.lora import base_model, is_adapter, misfits, pack_adapter
from sublet.deltas.lora_config import Config, read_config
from sublet.deltas.lora_files import open_adapter
from sublet.deltas.lora_tensors import ROLES, plan_changes
from sublet.errors import DamagedArtifact, InvalidInput
from sublet.loader.config import read_architecture
from sublet.loader.matrix import pack_exact, pack_int8, unpack
from sublet.loader.models import pack_model
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Variant
from sublet.models.spec import EMBED, HEAD, Module
from sublet.store.artifacts import FolderArtifacts
from testbed import models
from testbed.folders import JSON_VALUES, edit_json, edit_tensors

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
GROWN = models.VOCAB_SIZE + 5


@pytest.fixture(scope="module")
def plain(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("plain")
    return models.tiny_adapter(folder, tiny_llama, target_modules=["q_proj", "down_proj"])


@pytest.fixture
def adapter(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "adapter")


@pytest.fixture
def artifacts(tmp_path):
    return FolderArtifacts(tmp_path / "artifacts")


@pytest.fixture
def pack(artifacts, tiny_llama):
    def pack(folder, backbone=tiny_llama, precision="exact"):
        model, _ = pack_model(backbone, precision, artifacts, lambda _: None)
        stored, _ = pack_adapter(folder, model.digest, artifacts)
        return PackedFile.open(artifacts.path(stored.digest)).verify().index(Variant)

    return pack


def spans(patch):
    return [(term.start, term.matrix.rows) for term in patch.terms if term.replaces]


def test_a_folder_says_what_it_is(plain, tiny_llama):
    assert is_adapter(plain)
    assert not is_adapter(tiny_llama)
    assert base_model(plain) == str(tiny_llama)


def test_low_rank_matrices_keep_their_type(pack, tiny_llama, tmp_path):
    folder = models.tiny_adapter(tmp_path / "a", tiny_llama, dtype="bfloat16", r=5, lora_alpha=7)

    terms = pack(folder).patches["1.qkv"].terms

    assert [term.start for term in terms] == [0, 72, 108]
    assert {(t.matrix.format, t.down.format, t.down.rows, t.factor) for t in terms} == {
        ("bf16", "bf16", 5, 1.4)
    }


@pytest.mark.parametrize(("precision", "format"), [("auto", "f32"), ("int8", "bf16")])
def test_float32_ones_are_narrowed_only_on_a_quantised_backbone(
    pack, tiny_llama, tmp_path, precision, format
):
    folder = models.tiny_adapter(tmp_path / "a", tiny_llama, dtype="float32")

    terms = pack(folder, precision=precision).patches["1.qkv"].terms

    assert {half.format for term in terms for half in (term.matrix, term.down)} == {format}


@pytest.mark.parametrize("precision", ["exact", "int8"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_only_new_rows_of_saved_tables_are_stored(pack, tiny_llama, tmp_path, precision, dtype):
    folder = models.tiny_adapter(tmp_path / "a", tiny_llama, vocab_size=GROWN, dtype=dtype)
    head = "base_model.model.lm_head.weight"
    edit_tensors(folder / WEIGHTS, lambda tensors: tensors[head][40].fill(0.5))

    variant = pack(folder, precision=precision)

    assert variant.vocab_size == GROWN
    assert spans(variant.patches[HEAD])[-1] == (models.VOCAB_SIZE, 5)
    assert (40, 1) in spans(variant.patches[HEAD])
    assert sum(count for _, count in spans(variant.patches[HEAD])) == 6
    assert spans(variant.patches[EMBED]) == [(models.VOCAB_SIZE, 5)]


def test_trained_tokens_are_stored_by_run_and_once_for_a_tied_head(pack, tmp_path):
    tied = models.tiny_model(tmp_path / "tied", tied=True)
    folder = models.tiny_adapter(tmp_path / "a", tied, trainable_token_indices=[9, 3, 4, 5, 200])

    patches = pack(folder, tied).patches

    assert spans(patches[EMBED]) == [(3, 3), (9, 1), (200, 1)]
    assert patches[HEAD] == patches[EMBED]


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 40), st.integers(1, 2500), st.floats(0, 1), st.booleans())
def test_changed_runs_rebuild_the_saved_matrix(start, count, share, is_int8):
    rng = np.random.default_rng(count)
    whole = rng.normal(size=(start + count, 3)).astype(ml_dtypes.bfloat16)
    saved, changed = whole[start:].astype(np.float32), rng.random(count) < share
    saved[changed] += 100
    backbone = pack_int8(whole) if is_int8 else pack_exact(whole)
    matrix = rows.Rows(Module("whole", start, saved.shape), backbone, saved, {})

    runs = matrix.changed_runs()

    rebuilt = unpack(backbone)[start:]
    for run in runs:
        rebuilt[run] = matrix.read(run)
    np.testing.assert_allclose(rebuilt, saved, atol=0.02 * is_int8)
    assert len(runs) <= rows.MAX_RUNS
    assert len(runs) == rows.MAX_RUNS or sum(run.stop - run.start for run in runs) == changed.sum()


def test_a_trainers_checkpoint_of_a_qlora_run_packs_like_the_bare_adapter(pack, plain, adapter):
    for name in ("optimizer.pt", "training_args.bin", "rng_state.pth", "trainer_state.json"):
        (adapter / name).write_bytes(b"\x80\x04 never opened")
    (adapter / "runs").mkdir()
    edit_json(
        adapter / CONFIG,
        base_model_name_or_path="acme/llama-bnb-4bit",
        auto_mapping={"base_model_class": "LlamaForCausalLM", "unsloth_fixed": True},
        lora_dropout=0.05,
        task_type=None,
        next_years_flag=False,
        next_years_config=None,
        next_years_list=[],
    )
    text = (adapter / CONFIG).read_text().replace("\n", "\r\n")
    (adapter / CONFIG).write_bytes(text.encode("utf-8-sig"))

    assert pack(adapter) == pack(plain)


@pytest.mark.parametrize(
    "notes",
    [
        {"peft_version": "0.22.0", "run_name": "x", "use_gradient_checkpointing": True},
        {"peft_version": "0.18.1.dev0@UNKNOWN", "training_config": {"lr": 1e-4}},
        {"peft_version": None, "merge_weights": True, "lorap_emb_lr": 1e-6},
        {"peft_version": "0.99.0", "unsloth_training_method": "qlora", "next_years_flag": False},
    ],
)
def test_a_trainers_notes_change_nothing(pack, plain, adapter, notes):
    edit_json(adapter / CONFIG, **notes)

    assert pack(adapter) == pack(plain)


def test_every_key_of_the_tested_peft_is_known():
    import peft

    known = {
        *Config.__struct_encode_fields__,
        *lora_config.INERT_KEYS,
        *lora_config.OTHER_MATHEMATICS,
    }

    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} == known - {
        "lora_B_layout"
    }
    assert peft.__version__.startswith(".".join(map(str, lora_config.NEWEST_PEFT[:2])))


@pytest.mark.parametrize(
    ("edit", "tensor", "message"),
    [
        ({"fine_tune_type": "full"}, "model.norm.weight", "'full'.*mlx_lm.fuse"),
        ({"lora_layers": 16}, "model.layers.0.mlp.up_proj.lora_a", "lora_layers.*mlx_lm.fuse"),
        ({}, "model.embed_tokens.lora_a", "embedding.*mlx_lm.fuse"),
        ({}, "model.layers.0.mlp.switch_mlp.up_proj.lora_a", "LoRA on experts"),
        ({}, "model.layers.0.mlp.up_proj.lora_a", "lora_B.weight.*lacks"),
        ({"lora_parameters": {"rank": 8, "alpha": 16}}, "lm_head.lora_a", "`scale`"),
    ],
)
def test_what_mlx_computes_differently_is_refused(pack, adapter, edit, tensor, message):
    (adapter / WEIGHTS).unlink()
    save_file({tensor: np.ones((72, 8), np.float32)}, adapter / "adapters.safetensors")
    (adapter / CONFIG).write_text(json.dumps({"lora_parameters": {"rank": 8, "scale": 2}} | edit))

    with pytest.raises(InvalidInput, match=message):
        pack(adapter)


def test_names_from_a_raw_state_dict_are_understood(pack, plain, adapter):
    def rename(tensors):
        for name in list(tensors):
            raw = name.removeprefix("base_model.model.").replace(".weight", ".default.weight")
            tensors[raw] = tensors.pop(name)

    edit_tensors(adapter / WEIGHTS, rename)

    assert pack(adapter) == pack(plain)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"next_years_flag": True, "peft_version": "0.99.0"}, "next_years_flag.*PEFT '0.99.0'"),
        ({"next_years_flag": 0, "peft_version": "1.0.0.dev0@ab"}, "next_years_flag"),
        ({"next_years_flag": True, "peft_version": "main"}, "next_years_flag"),
        ({"alpha": 32, "lora_alpha": None}, "'alpha'.*PEFT did not write it"),
        ({"use_mora": True, "peft_version": None}, "use_mora"),
        (dict.fromkeys("abcdefg", 1) | {"peft_version": "9.0.0"}, "'f', 'g', which"),
        ({"alora_invocation_tokens": [1, 2]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"target_parameters": "mlp.weight"}, "target_parameters"),
        ({"use_qalora": True}, "use_qalora"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"task_type": "TOKEN_CLS"}, "TOKEN_CLS"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*path_initial_model"),
        ({"init_lora_weights": "OLoRA"}, "OLoRA.*path_initial_model"),
        ({"init_lora_weights": "corda"}, "corda.*path_initial_model"),
        ({"init_lora_weights": "loftq"}, "loftq.*merge_and_unload"),
        ({"init_lora_weights": "novel"}, "novel"),
        ({"r": 0}, "`r`"),
        ({"r": limits.MAX_LORA_RANK + 1}, "`r`"),
        ({"r": 4}, "has rank 8.*give it 4"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"use_rslora": "false"}, "use_rslora"),
        ({"rank_pattern": {"q_proj": 8, "(": 8}}, r"'\(' in rank_pattern is not a valid"),
        ({"use_dora": True}, "lora_magnitude_vector.*lacks"),
        ({"lora_bias": True}, "lora_B.bias.*lacks"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight.*lacks"),
        ({"trainable_token_indices": [1]}, "trainable_tokens_delta.*lacks"),
        ({"trainable_token_indices": {"wte": [1]}}, "wte"),
        ({"target_modules": ["q_proj"]}, "no module .* has .*down_proj"),
        ({"target_modules": ["q_proj", "down_proj", "k_proj"]}, "k_proj.*lacks"),
        ({"layers_to_transform": [0]}, r"no module .* has .*layers\.1"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(pack, adapter, edit, message):
    edit_json(adapter / CONFIG, **edit)

    with pytest.raises(InvalidInput, match=message):
        pack(adapter)


@pytest.mark.parametrize(
    "edit", [{"alpha_pattern": {"(.*.*)*(.*.*)*!": 1}}, {"target_modules": "(.*.*)*(.*.*)*!"}]
)
def test_a_pattern_that_never_ends_is_stopped(pack, adapter, edit, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PATTERN_S", 0.1)
    edit_json(adapter / CONFIG, **edit)

    with pytest.raises(InvalidInput, match=f"in {next(iter(edit))} takes more than"):
        pack(adapter)


ONES = np.ones((8, 72), np.float32)


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ({"base_model.model.transformer.h.0.lora_A.weight": ONES}, "transformer.h.0"),
        ({Q.replace(".0.", ".9.") + ".lora_A.weight": ONES}, r"layers\.9"),
        ({f"{Q}.lora_E": ONES}, "lora_E"),
        ({f"{Q}.lora_magnitude_vector": ONES[0]}, "lora_magnitude_vector"),
        ({f"{Q}.base_layer.bias": ONES[0]}, "base_layer.bias"),
        ({f"{Q}.lora_A.default.weight": ONES}, "differ"),
        (
            {f"{Q}.lora_A.a.weight": ONES, f"{Q}.lora_A.b.weight": ONES},
            "several adapters: 'a', 'b'",
        ),
        ({f"_orig_mod.{Q}.lora_A.weight": ONES}, "under two names"),
        ({f"{Q}.lora_A.weight": ONES[0, :0]}, "empty or flattened.*gather"),
        ({f"{Q}._fsdp_wrapped_module._flat_param": ONES[0]}, "empty or flattened.*gather"),
        ({f"{Q}.lora_A.weight": ONES * np.nan}, "q_proj.lora_A.weight' has NaN"),
        ({f"{Q}.lora_A.weight": ONES.astype(np.int8)}, "q_proj.lora_A.weight' has the type I8"),
        ({f"{Q}.lora_A.weight": ONES[0]}, r"is \[72\] where \[8, 72\]"),
        ({"lm_head.weight": np.ones((GROWN, 72), np.float32)}, "new rows of model.embed_tokens"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_refused_by_name(pack, adapter, artifacts, added, message):
    edit_tensors(adapter / WEIGHTS, lambda tensors: tensors.update(added))

    with pytest.raises(InvalidInput, match=message):
        pack(adapter)
    assert len(list(artifacts.scratch.parent.glob("[0-9a-f]*"))) == 1
    assert not list(artifacts.scratch.iterdir())


def test_an_adapter_with_no_tensors_is_refused(pack, adapter):
    edit_tensors(adapter / WEIGHTS, dict.clear)

    with pytest.raises(InvalidInput, match="no tensors"):
        pack(adapter)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"intermediate_size": 128}, "down_proj.lora_A.weight' is [8, 101] where [8, 128]"),
        ({"num_hidden_layers": 1}, "layers.1.mlp.down_proj"),
        ({"num_hidden_layers": 3}, "layers.2.self_attn.q_proj"),
    ],
)
def test_another_backbone_is_told_apart(plain, tiny_llama, tmp_path, edit, message):
    edit_json(shutil.copyfile(tiny_llama / "config.json", tmp_path / "config.json"), **edit)

    assert message in " ".join(misfits(plain, read_architecture(tmp_path)))


def test_nothing_is_derived_from_a_damaged_backbone(tiny_llama, artifacts, tmp_path):
    folder = models.tiny_adapter(tmp_path / "a", tiny_llama, use_dora=True)
    model, _ = pack_model(tiny_llama, "exact", artifacts, lambda _: None)
    artifacts.path(model.digest).chmod(0o600)
    with artifacts.path(model.digest).open("r+b") as file:
        file.seek(model.size_bytes // 2)
        file.write(bytes(8))

    with pytest.raises(DamagedArtifact):
        pack_adapter(folder, model.digest, artifacts)


def test_any_config_uses_every_tensor_or_is_refused(plain, tiny_llama, tmp_path):
    saved, shapes = json.loads((plain / CONFIG).read_text()), open_adapter(plain).shapes
    architecture, outcomes = read_architecture(tiny_llama), Counter()

    @settings(max_examples=150, deadline=None, derandomize=True, database=None)
    @given(
        st.dictionaries(st.sampled_from(Config.__struct_encode_fields__), JSON_VALUES, max_size=2)
    )
    def check(edit):
        (tmp_path / CONFIG).write_text(json.dumps(saved | edit))
        try:
            plan = plan_changes(read_config(tmp_path), shapes, architecture)
        except InvalidInput as error:
            assert CONFIG in error.message
            outcomes["refused"] += 1
        else:
            assert plan.misfits or used(plan) == set(shapes)
            outcomes["fits"] += bool(edit) and not plan.misfits

    check()
    assert min(outcomes["refused"], outcomes["fits"]) >= 5, outcomes


def test_any_tensor_is_used_or_named(tiny_llama):
    """Among a backbone's own weights, which an adapter may replace, some have a part changed."""
    architecture, outcomes = read_architecture(tiny_llama), Counter()
    config, modules = Config(peft_type="LORA", target_modules=[]), architecture.modules()
    for draw in map(random.Random, range(200)):
        shapes, odd = {}, set()
        for name in draw.sample(sorted(modules), draw.randint(1, 3)):
            parts, shape = [name + draw.choice(["", ".base_layer"]), "weight"], modules[name].shape
            fault = draw.choice(["module", "role", "shape", *[None] * 6])
            if fault == "module":
                parts[0] = draw.choice(["model.layers", "", f"x.{name}"])
            elif fault == "role":
                parts[1] = draw.choice(sorted(set(ROLES) - {"weight"}))
            shapes[".".join(parts)] = (*shape, 8) if fault == "shape" else shape
            odd |= {".".join(parts)} if fault else set()

        plan = plan_changes(config, shapes, architecture)

        assert {name for name in shapes if repr(name) in " ".join(plan.misfits)} == odd
        assert odd or (used(plan), plan.misfits) == (set(shapes), [])
        outcomes[bool(odd)] += 1
    assert min(outcomes[True], outcomes[False]) > 50


def used(plan):
    return {name for c in plan.changes.values() for names in c.tensors.values() for name in names}
