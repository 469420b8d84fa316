"""gpt-oss as it is published, against the weights that transformers makes of it."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sublet.errors import InvalidInput
from sublet.loader.matrix import unpack
from sublet.loader.models import pack_model
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model
from sublet.store.artifacts import FolderArtifacts
from testbed import models
from testbed.folders import edit_json

SCALES = "model.layers.1.mlp.experts.down_proj_scales"


def test_mxfp4_keeps_its_codes_and_gives_the_weights_of_transformers(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def pack(folder, tensors):
        save_file(tensors, folder / "model.safetensors")
        artifacts = FolderArtifacts(tmp_path / "packed")
        stored, _ = pack_model(folder, "exact", artifacts, lambda _: None)
        file = PackedFile.open(artifacts.path(stored.digest))
        return {param: file.matrix(ref) for param, ref in file.index(Model).matrices.items()}

    plain = models.tiny_model(tmp_path / "plain", "gpt_oss", hidden_size=64, intermediate_size=96)
    published = shutil.copytree(plain, tmp_path / "published")
    edit_json(published / "config.json", quantization_config={"quant_method": "mxfp4"})
    widened, random = load_file(plain / "model.safetensors"), np.random.default_rng(0)
    narrow = dict(widened)
    for name in [name for name in widened if name.endswith("_proj")]:
        experts, inputs, outputs = narrow.pop(name).shape
        blocks = random.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        scales = random.integers(110, 135, blocks.shape[:3], np.uint8)
        narrow |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        theirs = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
        widened[name] = theirs.float().numpy().astype(widened[name].dtype)

    ours = pack(published, narrow)
    for param, theirs in pack(plain, widened).items():
        np.testing.assert_array_equal(unpack(ours[param]), unpack(theirs))
        assert (ours[param].format == "fp4") == param.endswith(("gate_up", "down"))
    with pytest.raises(InvalidInput, match="NaN"):
        pack(published, narrow | {SCALES: np.full_like(narrow[SCALES], 255)})
    del narrow[SCALES]
    with pytest.raises(InvalidInput, match=SCALES):
        pack(published, narrow)
