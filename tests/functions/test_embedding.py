"""Graphs as tenants bring them: built as a deploy does, and run as a worker does."""

import contextlib
import itertools
import shutil

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sublet import limits
from sublet.engine.step import Text, finish
from sublet.errors import InvalidInput
from sublet.functions import embedding
from sublet.functions.contents import check_model
from sublet.functions.options import Declared, Options, Resolved
from sublet.loader import hub
from sublet.platform.calls.embeddings import pack
from sublet.store.artifacts import FolderArtifacts
from sublet.worker.embedding.embedder import Embedder
from sublet_client.builds import local_files
from sublet_client.folders import check_listing, wanted_paths
from testbed.classifiers import reference, save_settings, tiny_encoder
from testbed.graphs import (
    DIMENSIONS,
    INPUTS,
    OUTPUTS,
    PLAIN,
    expected,
    modules,
    save_graph,
    tokenizer,
)
from testbed.hub import MockHub

TEXTS = [Text([2, 9, 3]), Text([2, *range(4, 20), 3]), Text([2, 30, 31, 3])]
POOLED = "sentence_embedding = Gather<axis=1>(states, first)"
POOLED_OUTPUT = f"float[b, {DIMENSIONS}] sentence_embedding"
LOOP = """
    rounds = Constant<value_int=1000000000000>()
    last_hidden_state = Loop(rounds, , states)
        <body = again (int64 i, bool go, float[b, n, d] x) => (bool on, float[b, n, d] y) {
            on = Identity(go)
            y = Tanh(x)
        }>
"""
EXPLOSION = """
    times = Constant<value_ints=[1, 1, 2000000]>()
    huge = Tile(states, times)
    total = ReduceSum(huge, two)
    last_hidden_state = Add(states, total)
"""


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Through a hub, which gives the files their plain names."""
    artifacts = FolderArtifacts(tmp_path / "artifacts")

    def run(pooling=None, normalize=None, **graph):
        served.add("acme/tiny", save_graph(tmp_path / "saved", **graph))
        hub.fetch("acme/tiny", tmp_path / "files", None, lambda _: None)
        options = Options(pooling=pooling, normalize=normalize)
        resolved = Resolved("embedding", "embed", options, frozenset(), Declared())
        made = embedding.build(tmp_path / "files", resolved, 1, artifacts)
        return made, stack.enter_context(
            contextlib.closing(Embedder(artifacts.path(made.weights.digest), 1))
        )

    with MockHub() as served, contextlib.ExitStack() as stack:
        monkeypatch.setenv("HF_ENDPOINT", served.url)
        yield run


def check(result, texts, *how):
    vectors = np.frombuffer(result.vectors, np.float32).reshape(len(texts), -1)
    np.testing.assert_allclose(vectors, [expected(text.tokens, *how) for text in texts], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "how", "context_tokens"),
    [
        (
            {
                "data": "model.onnx_data",
                "settings": {
                    "modules.json": modules("Pooling"),
                    "1_Pooling/config.json": {"pooling_mode_lasttoken": True},
                    "sentence_bert_config.json": {"max_seq_length": 40},
                },
            },
            ("last", False),
            40,
        ),
        (
            {
                "ending": f"{PLAIN} {POOLED}",
                "outputs": f"{OUTPUTS}, {POOLED_OUTPUT}",
                "settings": {"modules.json": modules("Dense", "Normalize")},
            },
            ("cls", True),
            64,
        ),
        (
            {
                "pooling": "max",
                "normalize": False,
                "inputs": INPUTS.replace("b, n", "1, 32"),
            },
            ("max", False),
            32,
        ),
        ({"settings": {"config.json": {"max_position_embeddings": 130}}}, ("mean", True), 64),
    ],
    ids=["its own files", "pooled by the graph", "fixed sizes", "fewer positions than it says"],
)
def test_a_graph_gives_its_vectors(build, options, how, context_tokens):
    made, embedder = build(**options)
    assert (made.context_tokens, made.graph.batches) == (context_tokens, "inputs" not in options)
    check(finish(embedder.run([TEXTS]))[0], TEXTS, *how)


def test_its_process_has_nothing_and_serves_a_pass_while_another_is_parked(build, monkeypatch):
    monkeypatch.setenv("SUBLET_ADMIN_KEY", "secret")
    _, embedder = build()
    with contextlib.suppress(psutil.AccessDenied):
        process = psutil.Process(embedder.pid)
        assert "SUBLET_ADMIN_KEY" not in process.environ() and not process.open_files()
        assert process.rlimit(psutil.RLIMIT_NOFILE) == (0, 0)
    parked = embedder.run([TEXTS[:1], TEXTS[1:]])
    next(parked)
    check(finish(embedder.run([TEXTS[2:]]))[0], TEXTS[2:])
    first, others = finish(parked)
    check(first, TEXTS[:1])
    check(others, TEXTS[1:])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ending": LOOP}, "more time or memory"),
        ({"ending": EXPLOSION}, "alloc"),
        ({"ending": "last_hidden_state = acme.Secret(states)"}, "acme:Secret"),
        ({"ending": "last_hidden_state = Log(states)"}, "not finite"),
        ({"data": "../weights.bin"}, "external data"),
        ({"inputs": f"{INPUTS}, float[b] pixel_values"}, "pixel_values"),
        ({"ending": "logits = Identity(states)", "outputs": "float[b, n, d] logits"}, "'logits'"),
        ({"settings": {"modules.json": modules("Dense")}}, "Dense"),
    ],
)
def test_a_graph_is_refused_with_its_cause(build, monkeypatch, options, cause):
    if options.get("ending") == LOOP:
        monkeypatch.setattr(limits, "GRAPH_RUN_S", 0.2)
    with pytest.raises(InvalidInput, match=cause):
        build(**options)


def test_external_data_is_not_read_from_a_path_that_exists(build, tmp_path):
    with pytest.raises(InvalidInput, match="external data"):
        build(data=tmp_path / "weights.bin")


@pytest.mark.parametrize("is_upload", [True, False])
@pytest.mark.parametrize("positions", ["absolute", "alibi"])
def test_an_export_is_served_only_if_the_safetensors_beside_it_cannot_be(
    tmp_path, monkeypatch, positions, is_upload
):
    recipe = {
        "modules.json": modules("Pooling", "Normalize"),
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
    }
    saved, files = save_graph(tmp_path / "saved", settings=recipe), tmp_path / "files"
    tiny_encoder(saved, auto="AutoModel")  # as a fine-tune that is saved over an earlier model
    [states] = reference(saved, ["hello"], auto="AutoModel", field="last_hidden_state")
    save_settings(saved, {"config.json": {"position_embedding_type": positions}})
    if is_upload:
        files.mkdir()
        for name, path in local_files(str(saved)).items():
            shutil.copy(path, files / name)
    else:
        with MockHub() as served:
            monkeypatch.setenv("HF_ENDPOINT", served.url)
            served.add("acme/tiny", saved)
            hub.fetch("acme/tiny", files, None, lambda _: None, check_model)
        assert (files / "model.onnx").exists() != (files / "model.safetensors").exists()
    artifacts = FolderArtifacts(tmp_path / "artifacts")
    resolved = Resolved("embedding", "embed", Options(), frozenset(), Declared())
    made = embedding.build(files, resolved, 1, artifacts)
    with contextlib.closing(Embedder(artifacts.path(made.weights.digest), 1)) as embedder:
        [result] = finish(embedder.run([[Text(tokenizer().encode("hello").ids)]]))
    tuned = states.mean(0) / np.linalg.norm(states.mean(0))
    wanted = tuned if positions == "absolute" else expected("hello")
    np.testing.assert_allclose(np.frombuffer(result.vectors, np.float32), wanted, atol=1e-4)


def test_only_the_one_graph_is_wanted():
    exported = ["config.json", "onnx/model.onnx", "onnx/model_q4.onnx", "onnx/model_q4.onnx_data"]
    graph = {"config.json": "config.json", "model.onnx": "onnx/model.onnx"}
    assert wanted_paths(exported) == graph
    language_model = [*exported, "model.safetensors"]
    assert [*wanted_paths(language_model)] == ["config.json", "model.safetensors"]
    both = ["model.safetensors", "modules.json"]
    assert {*wanted_paths([*exported, "onnx/model.safetensors", *both])} == {*graph, *both}
    with pytest.raises(InvalidInput, match=r"must be model\.onnx.*model_q4"):
        check_listing(exported[2:])


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.integers(1, 600), min_size=1), st.integers(1, 400))
def test_a_call_is_packed_into_few_requests(lengths, copies):
    lengths = (lengths * copies)[: limits.MAX_EMBEDDING_INPUTS]
    packs = pack(lengths)
    assert sorted(itertools.chain(*packs)) == [*range(len(lengths))]
    assert len(packs) <= limits.MAX_QUEUED_PER_TENANT // 3
