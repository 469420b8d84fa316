"""A job holds little of the models that it reads."""

from pathlib import Path

import numpy as np
import psutil
import pytest

from sublet.deltas import backbone, finetune, large, samples
from sublet.deltas.divergence import divergence
from sublet.loader.matrix import unpack
from sublet.loader.models import pack_model
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model
from sublet.models.spec import HEAD, ROUTER, TABLES
from sublet.store.artifacts import FolderArtifacts
from sublet.text.config_build import pack_text
from testbed import finetunes, models


def unseen(*_):
    pass


def mapped_bytes(folder: Path) -> int:
    """Of the files there that still have a name, which the rough copy has not."""
    maps = psutil.Process().memory_maps()
    return sum(
        one.rss for one in maps if folder in Path(one.path).parents and Path(one.path).exists()
    )


@pytest.mark.parametrize("precision", ["exact", "int8"])
def test_a_rough_copy_is_the_model_in_4_bits(tmp_path, monkeypatch, precision):
    monkeypatch.setattr(large, "INT8_CHUNK_ROWS", 48)
    folder = models.tiny_model(tmp_path / "model", "mixtral", tied=True)
    artifacts = FolderArtifacts(tmp_path / "artifacts")
    file = PackedFile.open(
        artifacts.path(pack_model(folder, precision, artifacts, unseen)[0].digest)
    )

    copy = large.rough_copy(file, artifacts.scratch).verify()

    model = copy.index(Model)
    for param, ref in file.index(Model).matrices.items():
        weights, matrix = unpack(file.matrix(ref)), copy.matrix(model.matrices[param])
        kept = "bf16" if param.endswith(ROUTER) else param.endswith((*TABLES, HEAD)) and "int8"
        assert matrix.format == (kept or "int4")
        assert np.linalg.norm(unpack(matrix) - weights) < 0.1 * np.linalg.norm(weights)
    assert model.matrices[HEAD] == model.matrices["embed"]
    assert not list(artifacts.scratch.iterdir())


@pytest.mark.parametrize("job", ["delta", "int4"])
def test_a_job_has_let_go_of_both_models_once_it_has_compared_them(tmp_path, monkeypatch, job):
    monkeypatch.setattr(large, "LARGE_BYTES", 0)
    monkeypatch.setattr(samples, "LARGE_HELD_OUT_TOKENS", 1)
    monkeypatch.setattr(samples, "TOKENS_PER_INPUT", 1)
    folder = models.tiny_model(tmp_path / "model")
    artifacts, held = FolderArtifacts(tmp_path / "artifacts"), []
    text = pack_text(folder, artifacts, models.VOCAB_SIZE, None)
    base, _ = pack_model(folder, "int8", artifacts, unseen)

    def weighed(*sides):
        loss = divergence(*sides)
        held.append(mapped_bytes(tmp_path))
        return loss

    monkeypatch.setattr(backbone if job == "int4" else finetune, "divergence", weighed)
    if job == "int4":
        backbone.quantize(folder, artifacts, text, unseen)
    else:
        tuned = finetunes.perturbed(tmp_path / "tuned", folder)
        options = {"preset": "smallest", "max_kl": 1, "calibration": None}
        finetune.compress(tuned, base.digest, artifacts, text=text, progress=unseen, **options)

    assert held[0] < base.size_bytes / 2  # the delta itself stays
