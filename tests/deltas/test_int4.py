"""Backbones at 4 bits: the rounding of one matrix, and the job for a whole model."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sublet.deltas import backbone, feedback, large, samples
from sublet.deltas.feedback import feedback_for, no_inputs
from sublet.deltas.int4 import round_int4
from sublet.loader.matrix import unpack
from sublet.loader.models import pack_model
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model
from sublet.models.spec import HEAD, ROUTER, TABLES
from sublet.store.artifacts import FolderArtifacts
from sublet.text.config_build import pack_text
from testbed import models
from testbed.local import prompt_logits


@settings(deadline=None, max_examples=30, derandomize=True, database=None)
@given(st.integers(1, 40), st.integers(1, 150), st.sampled_from([0, 1e-12, 1, 1e30]))
def test_any_matrix_comes_back_close_and_with_its_zeros(rows, columns, size):
    weights = np.random.default_rng(0).standard_normal((rows, columns), np.float32)
    weights[::3] = weights[:, 1::5] = 0

    result = unpack(round_int4(weights * np.float32(size), feedback_for(no_inputs(columns))))

    assert not result[weights == 0].any()
    assert np.linalg.norm(result / (size or 1) - weights * bool(size)) <= 0.12 * np.linalg.norm(
        weights
    )


@pytest.mark.parametrize(("band_columns", "gain"), [(4096, 0.3), (128, 0.5)])
def test_knowing_the_inputs_brings_the_products_closer(monkeypatch, band_columns, gain):
    monkeypatch.setattr(feedback, "MAX_BAND_COLUMNS", band_columns)
    random = np.random.default_rng(0)
    weights = random.standard_normal((50, 250), np.float32)
    mixing = random.standard_normal((250, 250)) / np.arange(1, 251)[:, None]
    seen, unseen = (random.standard_normal((2, 3000, 250)) @ mixing).astype(np.float32)

    blind, calibrated = (
        np.square((unpack(round_int4(weights, feedback_for(x))) - weights) @ unseen.T).mean()
        for x in (no_inputs(250), seen)
    )

    assert calibrated < gain * blind


@pytest.mark.parametrize(
    ("family", "is_large"), [("qwen2", False), ("qwen3_5_moe_text", True), ("gemma4_text", False)]
)
def test_a_model_gets_4_bits_and_its_report_is_true(tmp_path, monkeypatch, family, is_large):
    monkeypatch.setattr(samples, "HELD_OUT_TOKENS", 600)
    if is_large:
        monkeypatch.setattr(large, "LARGE_BYTES", 0)
    folder = models.tiny_model(tmp_path / "model", family, tied=family == "qwen2")
    artifacts, stages = FolderArtifacts(tmp_path / "artifacts"), {}
    text = pack_text(folder, artifacts, models.VOCAB_SIZE, None)

    stored, report = backbone.quantize(folder, artifacts, text, stages.__setitem__)

    assert list(stages) == ["reading", "sampling", "quantising", "checking"]
    assert stages["quantising"] == 1
    exact, _ = pack_model(folder, "exact", artifacts, lambda _: None)
    file, whole = (PackedFile.open(artifacts.path(one.digest)).verify() for one in (stored, exact))
    model = file.index(Model)
    for param, matrix in model.matrices.items():
        kept = "bf16" if param.endswith(ROUTER) else param.endswith((*TABLES, HEAD)) and "int8"
        assert matrix.format == (kept or "int4")
        weights = unpack(whole.matrix(whole.index(Model).matrices[param]))
        assert np.linalg.norm(unpack(file.matrix(matrix)) - weights) < 0.2 * np.linalg.norm(weights)
    assert (model.matrices[HEAD] == model.matrices["embed"]) == (family == "qwen2")
    tokens = np.random.default_rng(0).integers(3, models.VOCAB_SIZE, 200).tolist()
    expected = models.reference_logprobs(folder, tokens)
    ours = models.log_softmax(prompt_logits(artifacts, stored.digest, [(None, tokens)])[0])
    kl = (np.exp(expected) * (expected - ours)).sum(axis=1).mean()
    assert report.kl == pytest.approx(kl, rel=0.6)
    assert not list(artifacts.scratch.iterdir())
