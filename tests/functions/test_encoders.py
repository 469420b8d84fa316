"""Encoders as transformers and sentence-transformers save them, built as a deploy does."""

import contextlib
import itertools
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sublet import limits
from sublet.engine.step import Text, finish
from sublet.errors import InvalidInput
from sublet.functions import embedding, options
from sublet.functions.contents import contents_of
from sublet.functions.specs import FunctionSpec
from sublet.functions.tasks import TYPING_FAMILIES
from sublet.store.artifacts import FolderArtifacts
from sublet.text import encoder_tokenizer
from sublet.text.config import TaskConfig, TextConfig
from sublet.text.inputs import InputEncoder, shares
from sublet.text.prompt_tasks import EncodeInputs
from sublet.text.tokenizer import Tokenizer
from sublet.worker.embedding.embedder import Embedder
from sublet_client.builds import local_files
from testbed import classifiers, graphs
from testbed.classifiers import WINDOW, modules, reference, save_settings, tiny_encoder

QUERIES = ["a [PAD] one", "Hi", "what a long way to ask this is"]
TEXTS = ["b", "Héllo, 世界", "and its answer is long too"]


@pytest.fixture
def build(tmp_path):
    def run(source, **chosen):
        folder, artifacts = tmp_path / "sent", FolderArtifacts(tmp_path / "artifacts")
        folder.mkdir()
        for name, path in local_files(str(source)).items():
            shutil.copy(path, folder / name)
        spec = FunctionSpec(tenant_id="t", name="f", source=None, **chosen)
        resolved = options.resolve(spec, contents_of(folder), options.Options(), options.Declared())
        made = embedding.build(folder, resolved, 1, artifacts)
        return made, artifacts.path(made.weights.digest)

    return run


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("bert"))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, {}) for family in classifiers.ENCODERS),
        (
            "modernbert",
            {"classifier_pooling": "mean", "hidden_activation": "silu"}
            | {f"{part}_bias": True for part in ("norm", "attention", "mlp", "classifier")},
        ),
    ],
)
def test_a_classifier_gives_the_logits_of_transformers(build, tmp_path, family, config):
    folder = tiny_encoder(tmp_path / "saved", family, num_labels=3, **config)
    made, path = build(folder)
    assert (made.context_tokens, made.graph.batches) == (WINDOW, True)
    order = EncodeInputs(
        text=made.text, queries=QUERIES, texts=TEXTS, max_tokens=WINDOW, max_total_tokens=999
    )
    tokenizer = Tokenizer((folder / "tokenizer.json").read_bytes(), adds_space=False)
    texts = [Text(one.tokens, one.typed_from) for one in InputEncoder(tokenizer, order).encode()]
    with contextlib.closing(Embedder(path, 1)) as embedder:
        [result] = finish(embedder.run([texts]))
    ours = np.frombuffer(result.vectors, np.float32).reshape(len(texts), -1)
    np.testing.assert_allclose(ours, reference(folder, QUERIES, TEXTS), atol=1e-4)


@pytest.mark.parametrize("family", [*TYPING_FAMILIES, "DistilBert", "Roberta", "XLMRoberta"])
def test_token_types_are_given_where_the_tokenizer_class_gives_them(build, tmp_path, family):
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    folder, name = tiny_encoder(tmp_path / "saved", num_labels=1), f"{family}Tokenizer"
    kind = tokenizer_class_from_name(name)
    (folder / "tokenizer_config.json").write_text(f'{{"tokenizer_class": "{name}Fast"}}')
    made, _ = build(folder)
    assert made.text.task.has_token_types == ("token_type_ids" in kind.model_input_names)


def test_a_slow_template_is_stopped_over_all_the_texts_of_a_call(monkeypatch):
    slow = "{% for _ in range(20000) %}{% endfor %}{{ messages[0].content }}"
    task = TaskConfig(name="embed", message_format="flat")
    text = TextConfig(tokenizer="", size_bytes=0, templates={"default": slow}, task=task)
    tokenizer = Tokenizer(graphs.tokenizer().to_str().encode(), adds_space=False)

    def encode(texts):
        order = EncodeInputs(text=text, texts=texts, max_tokens=9, max_total_tokens=1 << 20)
        return InputEncoder(tokenizer, order).encode()

    assert [len(one.tokens) for one in encode(["a", "a b"])] == [1, 2]
    monkeypatch.setattr(limits, "TEMPLATES_CPU_S", 0.05)
    with pytest.raises(InvalidInput, match="too slow for so many texts"):
        encode(["a"] * 10_000)


def test_a_pair_is_cut_as_the_tokenizer_would():
    tokenizer = graphs.tokenizer()
    for first, second, room in itertools.product(range(1, 9), range(1, 9), (2, 5, 8)):
        tokenizer.enable_truncation(room + 3)
        kept = tokenizer.encode("a " * first, "b " * second).tokens
        ours = tuple(map(min, (first, second), shares(first, second, room)))
        assert ours == (kept.count("a"), kept.count("b")), (first, second, room)


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", " \r\n")])
def test_a_vocab_txt_is_read_as_transformers_reads_it(tmp_path, start, newline):
    from transformers import BertTokenizer

    words, text = [*graphs.WORDS, "[MASK]", "A", "é", "\u2028"], "A é [MASK] b<new>c 世"
    (tmp_path / "vocab.txt").write_text("\n".join(words) + "\n")
    settings = {"tokenizer_config.json": {"do_lower_case": False}}
    save_settings(tmp_path, settings | {"added_tokens.json": {"<new>": len(words)}})
    theirs = BertTokenizer.from_pretrained(tmp_path)(text, "b")
    (tmp_path / "vocab.txt").write_bytes((start + newline.join(words)).encode())
    ours = encoder_tokenizer.read(tmp_path, lowercases=False).encode(text, "b")
    assert (ours.ids, ours.type_ids) == (theirs.input_ids, theirs.token_type_ids)


def config(**keys):
    return {"config.json": keys}


def pooled(*kinds, **pooling):
    pooling = {"1_Pooling/config.json": {"pooling_mode": "mean"} | pooling}
    return pooling | {"modules.json": modules("Pooling", *kinds)}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (config(auto_map={"AutoModelForSequenceClassification": "own.Own"}), "own code"),
        (config(architectures=["BertForTokenClassification"]), "BertForTokenClassification"),
        (config(architectures=["BertModel"]), "--pooling mean"),
        (config(position_embedding_type="relative_key"), "position_embedding_type"),
        (config(is_decoder=True), "is_decoder"),
        (config(num_hidden_layers=1), "Not part of the model: 'encoder.layer.1"),
        (config(num_hidden_layers=3), "Missing: 'encoder.layer.2"),
        (config(intermediate_size=5), r"is \[37, 24\], not \[5, 24\]"),
        (config(id2label={"1": "no", "2": "yes"}), "must have the keys 0 to 1"),
        (pooled("Dense"), "'2_Dense' has no model.safetensors"),
        (pooled("Normalize", "Dropout"), "lists the modules"),
        (pooled(pooling_mode="weightedmean"), "weightedmean"),
        (pooled() | {"modules.json": [{"type": "own.Transformer"}]}, "own code"),
        (pooled() | {"config_sentence_transformers.json": {"default_prompt_name": "q"}}, "'q'"),
    ],
)
def test_an_encoder_is_refused_with_its_cause(build, bert, tmp_path, settings, cause):
    with pytest.raises(InvalidInput, match=cause):
        build(save_settings(shutil.copytree(bert, tmp_path / "saved"), settings))


def test_tensors_under_their_old_names_give_the_same_model(build, bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "saved")
    tensors = {"bert.embeddings.position_ids": np.arange(WINDOW)[None]}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors[name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")] = (
            tensor
        )
    save_file(tensors, folder / "model.safetensors")
    with contextlib.closing(Embedder(build(folder)[1], 1)) as embedder:
        [result] = finish(embedder.run([[Text(graphs.tokenizer().encode(TEXTS[2]).ids)]]))
    ours = np.frombuffer(result.vectors, np.float32)
    np.testing.assert_allclose(ours, reference(bert, TEXTS[2:])[0], atol=1e-4)
