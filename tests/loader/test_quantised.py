"""Checkpoints that came quantised, against their own libraries: see quantisers.py."""

import json
import shutil
import tarfile

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sublet.errors import InvalidInput
from sublet.loader.matrix import unpack, unpack_rows
from sublet.loader.models import pack_model
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model
from sublet.store.artifacts import FolderArtifacts
from testbed import models
from testbed.folders import edit_json
from testbed.local import prompt_logits
from tests.loader.quantisers import ARCHIVE, CASES, EXPECTED, TOKENS

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def artifacts(tmp_path):
    return FolderArtifacts(tmp_path / "artifacts")


def pack(folder, artifacts, precision="auto"):
    return pack_model(folder, precision, artifacts, lambda _: None)[0].digest


def matrices(artifacts, digest):
    file = PackedFile.open(artifacts.path(digest))
    return {param: file.matrix(ref) for param, ref in file.index(Model).matrices.items()}


def edited(source, folder, edit):
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("case", CASES)
def test_codes_are_kept_and_give_their_librarys_answers(saved, artifacts, case):
    digest = pack(saved / case, artifacts)

    [logits] = prompt_logits(artifacts, digest, [(None, TOKENS)])

    np.testing.assert_allclose(
        models.log_softmax(logits), np.load(saved / case / EXPECTED), atol=0.02
    )
    exact, fast = (
        matrices(artifacts, one) for one in (digest, pack(saved / case, artifacts, "int8"))
    )
    for param in ("0.qkv", "0.out", "0.gate_up", "0.down"):
        assert exact[param].data.tobytes() == fast[param].data.tobytes()
        np.testing.assert_array_equal(
            unpack_rows(exact[param], 19, 50), unpack(exact[param])[19:50]
        )
    assert (exact["0.down"].format, fast["embed"].format) == (CASES[case][1], "int8")


def test_autogptq_s_own_settings_file_and_biases_of_zeros_change_nothing(
    saved, artifacts, tmp_path
):
    def add_bias(tensors):
        tensors[f"{UP}.bias"] = np.zeros(128, np.float16)
        del tensors[f"{UP}.g_idx"]

    old = edited(saved / "gptq", tmp_path / "old", add_bias)
    (old / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64}))
    edit_json(old / "config.json", quantization_config=None)

    assert pack(old, artifacts) == pack(saved / "gptq", artifacts)


def test_parts_of_a_param_in_different_orders_are_widened(saved, artifacts, tmp_path):
    def reverse(tensors):
        tensors[f"{UP}.g_idx"] = tensors[f"{UP}.g_idx"][::-1].copy()

    source = saved / "gptq-g-idx"
    before = matrices(artifacts, pack(source, artifacts))["0.gate_up"]
    after = matrices(artifacts, pack(edited(source, tmp_path / "mixed", reverse), artifacts))

    assert after["0.gate_up"].format == "f16"
    np.testing.assert_allclose(unpack(after["0.gate_up"])[:128], unpack(before)[:128], rtol=1e-3)


@pytest.mark.parametrize(
    ("case", "role", "change", "message"),
    [
        ("gptq", "qzeros", None, "has no qzeros"),
        ("gptq", "g_idx", lambda index: index + 1, "groups that have no scale"),
        ("gptq", "scales", lambda scales: scales[:, 1:].copy(), r"scales is \[1, 127\]"),
        ("gptq", "scales", lambda scales: scales * np.float16("nan"), "NaN"),
        ("gptq", "qweight", lambda words: words.view(np.float32), "type F32"),
        ("gptq", "bias", lambda _: np.ones(128, np.float16), "Not part of the model"),
        ("awq", "qweight", lambda words: words.reshape(-1), "no matrix"),
        ("w8a8", "weight_scale", None, "has no weight_scale"),
        ("w8a8", "weight_scale", lambda scales: scales[:3], "3 scales do not divide"),
        ("w4a16", "weight_shape", lambda shape: -shape, "another shape"),
    ],
)
def test_a_damaged_matrix_is_named(saved, artifacts, tmp_path, case, role, change, message):
    def damage(tensors):
        before = tensors.pop(f"{UP}.{role}", None)
        if change:
            tensors[f"{UP}.{role}"] = change(before)

    with pytest.raises(InvalidInput, match=message) as refusal:
        pack(edited(saved / case, tmp_path / "damaged", damage), artifacts)
    assert UP in refusal.value.message


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"load_in_4bit": True, "load_in_8bit": False}, r"bitsandbytes.*int4.*dequantize\(\)"),
        ({"quant_method": "hqq"}, "Sublet reads gptq, awq"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "gemv"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 5}, "5 bits"),
        ({"quant_method": "gptq", "bits": "four"}, "bits"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"quant_method": "compressed-tensors", "transform_config": {"R1": {}}}, "transform"),
    ],
)
def test_what_is_not_read_is_refused_by_name(saved, artifacts, tmp_path, settings, message):
    folder = shutil.copytree(saved / "gptq", tmp_path / "other")
    edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(InvalidInput, match=message):
        pack(folder, artifacts)
