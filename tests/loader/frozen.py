"""Freezes a small packed file of every kind and matrix format, for every later release to read.

    python -m tests.loader.frozen

Run it when the packed format gets a new version, and keep the older archives. What each file must
give comes from transformers, PEFT, tokenizers or NumPy, and is stored beside it.
"""

import json
import tarfile
import tempfile
from pathlib import Path

from sublet.deltas.lora import pack_adapter
from sublet.loader import graphs, packed, passthrough
from sublet.loader.heads import Head
from sublet.loader.models import pack_model
from sublet.loader.packed import PackedFile, PackedWriter
from sublet.loader.weights import Model, Patch, Term, Variant
from sublet.store.artifacts import FolderArtifacts
from sublet.text.tokenizer_build import pack_tokenizer
from testbed import finetunes, models
from testbed import graphs as tiny_graphs
from testbed.backends import DELTA_FORMATS, random_delta
from tests.support import tokenizers

FOLDER = Path(__file__).with_name("archives")
CURRENT = FOLDER / f"packed{packed.FORMAT_VERSION}.tar.xz"

VOCAB_SIZE = 21
SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 24, "intermediate_size": 20}
TOKENS = [*range(VOCAB_SIZE - 1, 4, -1)]  # more than a window holds
TEXT = "Two wörds, and </s> 😀"
MODELS = {
    "f32": ("exact", {"family": "qwen2", "dtype": "float32"}),
    "f16": ("exact", {"family": "granitemoe", "dtype": "float16", "tied": True}),
    "bf16": ("auto", {"family": "qwen3_moe", "num_experts": 5, "mlp_only_layers": [0]}),
    "int8": ("int8", {"family": "llama", "intermediate_size": 70, "mlp_bias": True}),
    "windows": ("exact", {"family": "gemma3_text", "tied": True, "head_dim": 6}),
    "convolutions": ("exact", {"family": "lfm2", "conv_bias": True}),
}
ADAPTER = {
    "r": 3,
    "use_dora": True,
    "bias": "all",
    "modules_to_save": ["norm", "lm_head"],
    "vocab_size": VOCAB_SIZE + 2,
}


def decoders(work, artifacts):
    """Each is a model, a variant or None, and the log-probabilities that follow TOKENS."""
    found, digests = {}, {}
    for name, (precision, options) in MODELS.items():
        folder = models.tiny_model(work / name, **SIZES | options)
        digests[name] = pack_model(folder, precision, artifacts, lambda _: None)[0].digest
        found[name] = digests[name], None, models.reference_logprobs(folder, TOKENS)
    folder, backbone = work / "f32", digests["f32"]
    adapter = models.tiny_adapter(work / "adapter", folder, **ADAPTER)
    logprobs = models.reference_logprobs(folder, TOKENS, adapter, vocab_size=ADAPTER["vocab_size"])
    found["adapter"] = backbone, pack_adapter(adapter, backbone, artifacts)[0].digest, logprobs
    variant = delta(backbone, artifacts)
    files = (PackedFile.open(artifacts.path(digest)) for digest in (backbone, variant))
    rebuilt = finetunes.decompressed_model(folder, *files)
    found["delta"] = backbone, variant, finetunes.logprobs(rebuilt, TOKENS)
    return {name: [*pair, logprobs[-1].tolist()] for name, (*pair, logprobs) in found.items()}


def delta(backbone, artifacts):
    """With a param in each format."""
    params = PackedFile.open(artifacts.path(backbone)).index(Model).matrices.items()
    with PackedWriter(artifacts) as writer:
        patches = {
            param: Patch((Term(0, writer.matrix(random_delta(format, ref.rows, ref.columns))),))
            for (param, ref), format in zip(reversed(params), DELTA_FORMATS, strict=False)
        }
        return writer.finish(Variant(backbone, VOCAB_SIZE, patches)).digest


def tokenizer(artifacts):
    made = tokenizers.train("prepend")
    digest = pack_tokenizer(made, set(), made.get_vocab_size(), artifacts).digest
    tokens = made.encode(TEXT).ids
    return digest, tokens, made.decode(tokens)


def graph(work, artifacts):
    folder = tiny_graphs.save_graph(work / "graph", data="model.onnx_data") / "onnx"
    index = graphs.Graph(
        parts={},
        readout=graphs.Readout("last_hidden_state", "mean", normalizes=True),
        dimensions=tiny_graphs.DIMENSIONS,
        vocab_size=len(tiny_graphs.WORDS),
        batches=True,
        memory_bytes=1 << 27,
    )
    digest = graphs.pack_graph(
        graphs.graph_paths(folder), index, Head(normalizes=True), artifacts
    ).digest
    return digest, tiny_graphs.expected(TOKENS).tolist()


def kept_checkpoint(folder, artifacts):
    digest = passthrough.keep_checkpoint(
        folder, passthrough.read_foreign(folder), artifacts, lambda _: None
    )
    return digest.digest, json.loads((folder / "config.json").read_text())


def write(work, archive):
    artifacts = FolderArtifacts(work / "artifacts")
    expected = {
        "decoders": decoders(work, artifacts),
        "tokenizer": tokenizer(artifacts),
        "graph": graph(work, artifacts),
        "kept": kept_checkpoint(work / "f32", artifacts),
    }
    (work / "expected.json").write_text(json.dumps(expected))
    archive.parent.mkdir(exist_ok=True)
    with tarfile.open(archive, "w:xz") as tar:
        for name in ("artifacts", "expected.json"):
            tar.add(work / name, name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write(Path(temporary), CURRENT)
    print(CURRENT)
