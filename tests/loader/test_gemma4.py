"""What Gemma 4's checkpoints and adapters have that others' do not."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sublet.deltas.lora import pack_adapter
from sublet.errors import InvalidInput
from sublet.loader.models import pack_model
from sublet.store.artifacts import FolderArtifacts
from testbed import models

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


@pytest.fixture
def folder(tmp_path):
    return models.tiny_model(tmp_path / "model", "gemma4_text")


@pytest.fixture
def artifacts(tmp_path):
    return FolderArtifacts(tmp_path / "packed")


def pack(folder, artifacts):
    return pack_model(folder, "exact", artifacts, lambda _: None)[0].digest


def test_tensors_that_nothing_reads_are_left_out(folder, artifacts):
    before, path = pack(folder, artifacts), folder / "model.safetensors"
    unread = ["layers.2.self_attn.v_proj", "layers.3.self_attn.k_norm", "audio_tower.output_proj"]
    tensors = load_file(path) | {f"model.{name}.weight": np.ones(3, "f") for name in unread}
    save_file(tensors, path)
    assert pack(folder, artifacts) == before

    save_file(tensors | {"model.layers.1.self_attn.v_proj.weight": np.ones(3, "f")}, path)
    with pytest.raises(InvalidInput, match=r"layers\.1\.self_attn\.v_proj"):
        pack(folder, artifacts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vocab_size": models.VOCAB_SIZE + 3}, "cannot add tokens"),
        ({"modules_to_save": ["embed_tokens_per_layer"]}, "embed_tokens_per_layer"),
    ],
)
def test_an_adapter_cannot_change_the_layers_embeddings(folder, artifacts, options, message):
    adapter = models.tiny_adapter(folder.parent / "adapter", folder, **options)
    with pytest.raises(InvalidInput, match=message):
        pack_adapter(adapter, pack(folder, artifacts), artifacts)
