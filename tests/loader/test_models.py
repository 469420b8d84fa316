"""Packing a checkpoint, and every way in which its files can be wrong."""

import pickle
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from sublet.errors import InvalidInput
from sublet.loader.matrix import unpack
from sublet.loader.models import pack_model
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model
from sublet.models.spec import EMBED, HEAD
from sublet.store.artifacts import FolderArtifacts
from testbed import models
from testbed.folders import edit_json, edit_tensors

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
K = "model.layers.1.self_attn.k_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.fixture
def artifacts(tmp_path):
    return FolderArtifacts(tmp_path / "artifacts")


@pytest.fixture
def pack(artifacts):
    return lambda folder: pack_model(folder, "exact", artifacts, lambda _: None)


def opened(artifacts, stored):
    file = PackedFile.open(artifacts.path(stored.digest)).verify()
    return file, file.index(Model)


@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen2", "bfloat16"), ("qwen3", "float16"), ("mistral", "float32")]
)
def test_every_tensor_is_stored_unchanged_and_in_order(artifacts, tmp_path, family, dtype):
    folder, progress = models.tiny_model(tmp_path / "model", family, dtype=dtype), []

    stored, architecture = pack_model(folder, "exact", artifacts, progress.append)

    file, model = opened(artifacts, stored)
    for name, expected in load_file(folder / WEIGHTS).items():
        module_name, _, kind = name.rpartition(".")
        param, start, shape, _ = architecture.modules()[module_name]
        if expected.ndim == 2:
            values = unpack(file.matrix(model.matrices[param]))
        else:
            values = file.array((model.biases if kind == "bias" else model.vectors)[param])
        np.testing.assert_array_equal(values[start : start + shape[0]], expected.astype("f4"))
    order = [EMBED, "0.qkv", "0.out", "0.gate_up", "0.down", "1.qkv", HEAD]
    offsets = [model.matrices[param].data.offset_bytes for param in order]
    assert offsets == sorted(offsets)
    assert progress == sorted(progress)
    assert 0 < progress[0] < progress[-1] == 1


def test_shards_and_old_buffers_do_not_change_the_digest(pack, tiny_llama, folder, tmp_path):
    sharded = models.tiny_model(tmp_path / "sharded", sharded=True)
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(9, np.float32)}
    edit_tensors(folder / WEIGHTS, lambda tensors: tensors.update(buffer))

    assert (sharded / INDEX).exists()
    assert pack(sharded) == pack(folder) == pack(tiny_llama)


def test_a_param_of_mixed_types_loses_nothing(pack, artifacts, folder):
    fine = np.full((36, 72), 1 + 2**-20, np.float32)
    edit_tensors(folder / WEIGHTS, lambda tensors: tensors.update({K: fine}))

    file, model = opened(artifacts, pack(folder)[0])

    np.testing.assert_array_equal(unpack(file.matrix(model.matrices["1.qkv"]))[72:108], fine)


@pytest.mark.parametrize(
    ("edit", "is_tied"),
    [
        (lambda tensors: tensors.pop("lm_head.weight"), True),
        (lambda tensors: tensors.pop(EMBEDDING), True),
        (lambda tensors: tensors.update({"lm_head.weight": tensors[EMBEDDING]}), True),
        (lambda tensors: None, False),
    ],
)
def test_a_tied_head_is_stored_once_unless_it_differs(pack, artifacts, folder, edit, is_tied):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder / WEIGHTS, edit)

    stored, architecture = pack(folder)

    _, model = opened(artifacts, stored)
    assert architecture.tied_head == (model.matrices[HEAD] == model.matrices[EMBED]) == is_tied


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(K), f"Missing: '{K}'"),
        (lambda tensors: tensors.pop("lm_head.weight"), "Missing: 'lm_head.weight'"),
        (lambda tensors: tensors.update({"score.weight": tensors[K]}), "Not part.*score.weight"),
        (lambda tensors: tensors.update({K: tensors[K][:5]}), rf"{K} is \[5, 72\], not \[36, 72\]"),
        (lambda tensors: tensors[K][3].fill(np.nan), f"{K}' has NaN"),
        (lambda tensors: tensors[K][3].fill(-np.inf), f"{K}' has NaN or infinite"),
        (lambda tensors: tensors.update({K: np.ones((36, 72), np.int8)}), f"{K}' has the type I8"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(pack, artifacts, folder, edit, message):
    edit_tensors(folder / WEIGHTS, edit)

    with pytest.raises(InvalidInput, match=message):
        pack(folder)
    assert list(artifacts.scratch.parent.iterdir()) == [artifacts.scratch]
    assert not list(artifacts.scratch.iterdir())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-10], "cut short, and lacks 'model.norm.weight'"),
        (lambda data: data[:100], "damaged"),
        (lambda data: data + b"more", "damaged"),
        (lambda data: b"", "empty"),
        (lambda data: pickle.dumps({"weight": 1}), "pickled.*save_pretrained"),
        (lambda data: b"PK\3\4" + bytes(100), "pickled.*save_pretrained"),
        (lambda data: b"GGUF" + bytes(100), "GGUF"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_file_that_is_not_whole_safetensors_is_refused(pack, folder, damage, message):
    (folder / WEIGHTS).write_bytes(damage((folder / WEIGHTS).read_bytes()))

    with pytest.raises(InvalidInput, match=f"{WEIGHTS}.*{message}"):
        pack(folder)


def test_a_damaged_header_is_refused_or_harmless(pack, folder):
    whole, rng = (folder / WEIGHTS).read_bytes(), np.random.default_rng(0)
    refusals = 0
    for position in rng.integers(8 + int.from_bytes(whole[:8], "little"), size=100):
        (folder / WEIGHTS).write_bytes(whole[:position] + rng.bytes(1) + whole[position + 1 :])
        try:
            pack(folder)
        except InvalidInput:
            refusals += 1
    assert refusals > 90


@pytest.mark.parametrize(
    ("shard", "message"),
    [("../outside.safetensors", "not a plain file name"), ("model-2-of-2.safetensors", "has no")],
)
def test_an_index_must_point_at_the_folders_own_files(pack, folder, shard, message):
    shutil.copy(folder / WEIGHTS, folder.parent / "outside.safetensors")
    (folder / WEIGHTS).rename(folder / "model-1-of-2.safetensors")
    (folder / INDEX).write_text(f'{{"weight_map": {{"{K}": "{shard}"}}}}')

    with pytest.raises(InvalidInput, match=message):
        pack(folder)


def test_an_adapter_is_not_a_model(pack, tiny_llama, tmp_path):
    with pytest.raises(InvalidInput, match="is an adapter"):
        pack(models.tiny_adapter(tmp_path / "adapter", tiny_llama))
