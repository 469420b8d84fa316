"""The packed file of an ONNX graph, and how its output is read."""

from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from sublet.errors import InvalidInput
from sublet.loader.heads import Head, PackedHead
from sublet.loader.packed import ArrayRef, PackedWriter
from sublet.store.artifacts import Artifacts, Stored
from sublet_client.folders import Pooling, is_graph_part, quoted

STATES, VECTOR, LOGITS = "last_hidden_state", "sentence_embedding", "logits"  # usual outputs


class Readout(PackedHead, frozen=True):
    """How a graph's output becomes a vector for each text."""

    output: str
    pooling: Pooling | None  # None if the graph has pooled it


class Graph(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The index of a packed graph."""

    parts: dict[str, ArrayRef]  # the graph and its external data, by their files' names
    readout: Readout
    dimensions: int
    vocab_size: int
    batches: bool  # a text's vector does not depend on its neighbours, or on their padding
    memory_bytes: int  # of its process, after its longest input
    pooled_size: int | None = None  # of what its head reads, if that is not `dimensions`


def graph_paths(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.iterdir() if is_graph_part(path.name))
    if empty := [path.name for path in paths if not path.stat().st_size]:
        raise InvalidInput(f"The file {quoted(empty)} is empty.")
    return paths


def pack_graph(paths: list[Path], graph: Graph, head: Head, artifacts: Artifacts) -> Stored:
    with PackedWriter(artifacts, head.format) as writer:
        parts = {path.name: writer.array(np.memmap(path, np.uint8, "r")) for path in paths}
        readout = replace(graph.readout, **asdict(head.pack(writer)))
        return writer.finish(replace(graph, parts=parts, readout=readout))
