"""An ONNX embedding model: what its folder says about it, and its packed file."""

from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from sublet import limits
from sublet.errors import InvalidInput
from sublet.loader import files
from sublet.loader.files import Pooling
from sublet.loader.matrix import Floats
from sublet.loader.packed import ArrayRef, PackedWriter
from sublet.store.artifacts import Artifacts, Stored

DEFAULT_CONTEXT_TOKENS = 512
# By sentence-transformers' names: those of its flags, and then those of its `pooling_mode`.
POOLINGS: dict[str, Pooling] = {
    "cls_token": "cls",
    "mean_tokens": "mean",
    "max_tokens": "max",
    "lasttoken": "last",
    "cls": "cls",
    "mean": "mean",
    "max": "max",
}
KNOWN_MODULES = {"Transformer", "Pooling", "Normalize"}

Length = Annotated[float, msgspec.Meta(ge=1)]  # "no limit" is written as 1e30


class Readout(msgspec.Struct, frozen=True):
    """How a graph's output becomes a vector for each text."""

    output: str
    pooling: Pooling | None  # None if the graph has pooled it
    normalizes: bool


class Graph(msgspec.Struct, frozen=True, kw_only=True):
    """The index of a packed embedding model."""

    parts: dict[str, ArrayRef]  # the graph and its external data, by their files' names
    readout: Readout
    dimensions: int
    vocab_size: int
    batches: bool  # a text's vector does not depend on its neighbours, or on their padding
    memory_bytes: int  # of its process, after its longest input


class Recipe(NamedTuple):
    pooling: Pooling | None  # this and `normalizes` are None if the files do not say
    obstacle: str | None  # what it asks for that we cannot do outside the graph
    normalizes: bool | None
    lowercases: bool
    context_tokens: int


class Module(msgspec.Struct):
    type: str


class Settings(msgspec.Struct):
    """Each of three files has one of the lengths."""

    max_seq_length: Length | None = None
    model_max_length: Length | None = None
    max_position_embeddings: Length | None = None
    do_lower_case: bool | None = None


def read_recipe(folder: Path) -> Recipe:
    """What sentence-transformers' files say."""
    listed = files.read_optional(folder / files.MODULES, list[Module], [])
    modules = {module.type.rpartition(".")[2] for module in listed}
    modes = _pooling_modes(folder)
    obstacle = None
    if others := sorted(modules - KNOWN_MODULES):
        obstacle = f"{files.MODULES} lists the module {files.quoted(others)}"
    elif modes is not None and (len(modes) != 1 or modes[0] not in POOLINGS):
        obstacle = f"The pooling's config.json asks for {files.quoted(modes) or 'no mode'}"
    own, tokenizer, model = (
        files.read_optional(folder / name, Settings, {})
        for name in (files.SENTENCE_CONFIG, files.TOKENIZER_CONFIG, files.MODEL_CONFIG)
    )
    lengths = (own.max_seq_length or tokenizer.model_max_length, model.max_position_embeddings)
    longest = min(filter(None, lengths), default=DEFAULT_CONTEXT_TOKENS)
    return Recipe(
        pooling=POOLINGS[modes[0]] if modes and not obstacle else None,
        obstacle=obstacle,
        normalizes="Normalize" in modules if modules else None,
        lowercases=bool(own.do_lower_case),
        context_tokens=int(min(longest, limits.MAX_EMBEDDING_CONTEXT_TOKENS)),
    )


def graph_paths(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.iterdir() if files.is_graph_part(path.name))
    if empty := [path.name for path in paths if not path.stat().st_size]:
        raise InvalidInput(f"The file {files.quoted(empty)} is empty.")
    return paths


def pack_graph(paths: list[Path], graph: Graph, artifacts: Artifacts) -> Stored:
    with PackedWriter(artifacts) as writer:
        parts = {path.name: writer.array(np.memmap(path, np.uint8, "r")) for path in paths}
        return writer.finish(msgspec.structs.replace(graph, parts=parts))


def normalized(vectors: Floats) -> Floats:
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    unit: Floats = (vectors / np.maximum(lengths, 1e-12)).astype(np.float32)
    return unit


def _pooling_modes(folder: Path) -> list[str] | None:
    if not (folder / files.POOLING_CONFIG).exists():
        return None
    config = files.read_json(folder / files.POOLING_CONFIG)
    if named := config.get("pooling_mode"):
        return list(map(str, named if isinstance(named, list) else [named]))
    prefix = "pooling_mode_"
    return [key.removeprefix(prefix) for key, on in config.items() if key.startswith(prefix) and on]
