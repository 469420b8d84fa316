"""Packed files that any release wrote still give what they gave."""

import contextlib
import json
import tarfile

import numpy as np
import pytest
from safetensors.numpy import load_file

from sublet.engine.step import Text, finish
from sublet.errors import DamagedArtifact
from sublet.loader import packed
from sublet.loader.packed import PackedFile
from sublet.store.artifacts import FolderArtifacts
from sublet.text.detokenizer import Detokenizer, Vocabulary
from sublet.text.encoder import Encoder
from sublet.vllm_backend.export import Exports
from sublet.worker.embedding.embedder import Embedder
from testbed import models
from testbed.local import prompt_logits
from tests.loader.frozen import CURRENT, FOLDER, TEXT, TOKENS


@pytest.fixture(scope="module", params=sorted(FOLDER.glob("*.xz")), ids=lambda path: path.name)
def frozen(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    with tarfile.open(request.param) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)
    return FolderArtifacts(folder / "artifacts"), json.loads((folder / "expected.json").read_text())


def test_todays_format_is_frozen():
    assert CURRENT.exists(), "The format has a new version: python -m tests.loader.frozen"


def test_models_and_variants(frozen):
    artifacts, expected = frozen
    for name, (model, variant, logprobs) in expected["decoders"].items():
        ours = models.log_softmax(prompt_logits(artifacts, model, [(variant, TOKENS)])[0][-1])
        # int8 has rounded its weights, and the delta is far larger than any real one.
        tolerance = 0.3 if name in ("int8", "delta") else 0.02
        np.testing.assert_allclose(ours, logprobs, atol=tolerance, err_msg=name)


def test_a_tokenizer(frozen):
    artifacts, expected = frozen
    digest, tokens, text = expected["tokenizer"]
    path = artifacts.path(digest)
    assert Encoder(path).encode(TEXT, 100, framed=True) == tokens
    detokenizer = Detokenizer(Vocabulary(PackedFile.open(path)), [], continues_text=False)
    assert "".join(map(detokenizer.push, tokens)) == text


def test_an_embedding_graph(frozen):
    artifacts, expected = frozen
    digest, vector = expected["graph"]
    with contextlib.closing(Embedder(artifacts.path(digest), 1)) as embedder:
        [result] = finish(embedder.run([[Text(TOKENS)]]))
    np.testing.assert_allclose(np.frombuffer(result.vectors, np.float32), vector, atol=1e-5)


def test_a_checkpoint_that_was_kept_for_vllm(frozen, tmp_path):
    artifacts, expected = frozen
    digest, config = expected["kept"]
    Exports(artifacts).write_model(digest, None, expected["tokenizer"][0], tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == config
    [shard] = (tmp_path / "out").glob("*.safetensors")
    assert len(load_file(shard)["lm_head.weight"]) == config["vocab_size"]


def test_a_newer_format_is_refused(frozen, tmp_path):
    artifacts, expected = frozen
    rest = artifacts.path(expected["graph"][0]).read_bytes()[packed.HEADER.size :]
    (tmp_path / "new").write_bytes(
        packed.HEADER.pack(packed.MAGIC, packed.FORMAT_VERSION + 1) + rest
    )
    with pytest.raises(DamagedArtifact, match="newer Sublet"):
        PackedFile.open(tmp_path / "new")
