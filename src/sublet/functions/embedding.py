"""Builds an embedding function: its graph is tried in a confined process, and then packed."""

import contextlib
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from tokenizers import Tokenizer, decoders, normalizers

from sublet import limits
from sublet.errors import InvalidInput
from sublet.functions import pipeline, readouts
from sublet.functions.options import Declared, Resolved
from sublet.loader import files, graphs
from sublet.loader.graphs import Graph, Readout, Recipe
from sublet.loader.matrix import Floats
from sublet.store.artifacts import Artifacts, Stored
from sublet.text import tokenizer_build
from sublet.text.config import TextConfig
from sublet.text.tokenizer_settings import apply_settings
from sublet.worker.embedding.graph_process import GraphFailed, GraphLost, GraphProcess, Run

SHORT_TOKENS = (12, 7, 3)
MOST_DEVIATION = 0.003  # relative; rounding in float16 stays below it
MEMORY_STEP_BYTES = 16 * limits.MIB


class Embedding(NamedTuple):
    weights: Stored
    graph: Graph
    text: TextConfig
    context_tokens: int
    declared: Declared
    hint: str


def build(folder: Path, resolved: Resolved, threads: int, artifacts: Artifacts) -> Embedding:
    recipe, paths = graphs.read_recipe(folder), graphs.graph_paths(folder)
    with pipeline.tokenizer_limits():
        tokenizer = _tokenizer(folder, recipe)
        vocab_size = max(tokenizer.get_vocab().values(), default=0) + 1
    if vocab_size > limits.MAX_VOCAB_SIZE:
        raise InvalidInput(f"The tokenizer has more than {limits.MAX_VOCAB_SIZE:,} tokens.")
    parts = {path.name: (path, 0, path.stat().st_size) for path in paths}
    with contextlib.closing(GraphProcess(parts, threads)) as process:
        ranks = process.signature.ranks
        readout, declared = readouts.choose(folder, ranks, recipe, resolved, artifacts.scratch)
        trial = Trial(process, readout, vocab_size)
        wanted = min(recipe.context_tokens, process.signature.fixed_tokens or recipe.context_tokens)
        graph, context_tokens = trial.run(wanted)
    with pipeline.tokenizer_limits():
        stored = tokenizer_build.pack_tokenizer(tokenizer, set(), vocab_size, artifacts)
    text = TextConfig(tokenizer=stored.digest, size_bytes=stored.size_bytes)
    hint = _summary(graph, context_tokens, wanted)
    weights = graphs.pack_graph(paths, graph, artifacts)
    return Embedding(weights, graph, text, context_tokens, declared, hint)


class Trial:
    def __init__(self, process: GraphProcess, readout: Readout, vocab_size: int) -> None:
        self._process, self._readout, self._vocab_size = process, readout, vocab_size
        self._random = random.Random(0)

    def run(self, context_tokens: int) -> tuple[Graph, int]:
        """What the graph turns out to be, and the longest input that it can take."""
        texts = [self._text(min(tokens, context_tokens)) for tokens in SHORT_TOKENS]
        alone = [self._embed([text]) for text in texts]
        if len(sizes := {vector.size for vector in alone}) > 1:
            raise GraphFailed("the size of its vectors depends on the text")
        if not 0 < (dimensions := sizes.pop()) <= limits.MAX_EMBEDDING_DIMENSIONS:
            raise GraphFailed(f"its vectors have {dimensions:,} dimensions")
        batches = self._batches(texts, np.concatenate(alone))
        context_tokens = self._longest(context_tokens)
        used_bytes = psutil.Process(self._process.pid).memory_info().rss
        graph = Graph(
            parts={},
            readout=self._readout,
            dimensions=dimensions,
            vocab_size=self._vocab_size,
            batches=batches,
            memory_bytes=used_bytes + -used_bytes % MEMORY_STEP_BYTES,
        )
        return graph, context_tokens

    def _batches(self, texts: list[list[int]], alone: Floats) -> bool:
        """Not if it has no mask, a fixed batch size, or activations quantised by their range."""
        try:
            together = self._embed(texts)
        except GraphLost:
            raise
        except GraphFailed:
            return False
        return together.shape == alone.shape and bool(
            np.linalg.norm(together - alone) <= MOST_DEVIATION * np.linalg.norm(alone)
        )

    def _longest(self, tokens: int) -> int:
        """Its settings may promise more positions than it has, or than its memory allows."""
        while True:
            try:
                self._embed([self._text(tokens)])
                return tokens
            except GraphFailed as error:
                if isinstance(error, GraphLost) or tokens <= max(SHORT_TOKENS):
                    raise
                tokens = 1 << (tokens - 1).bit_length() - 1

    def _text(self, tokens: int) -> list[int]:
        """With the tokenizer's last token, which the graph must have a row for."""
        return [self._vocab_size - 1, *self._random.choices(range(self._vocab_size), k=tokens - 1)]

    def _embed(self, texts: list[list[int]]) -> Floats:
        self._process.send(Run(texts, self._readout), limits.GRAPH_RUN_S)
        vectors = np.frombuffer(self._process.receive(tuple[bytes])[0], np.float32)
        if not np.isfinite(vectors).all():
            raise GraphFailed("its output has values that are not finite")
        return vectors


def _tokenizer(folder: Path, recipe: Recipe) -> Tokenizer:
    definition = files.read_json(folder / "tokenizer.json", limits.MAX_TOKENIZER_BYTES)
    tokenizer = tokenizer_build.parse(definition)
    apply_settings(tokenizer, folder)
    tokenizer.decoder = decoders.ByteLevel()  # nothing is ever decoded, so any sort will do
    if recipe.lowercases:
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    return tokenizer


def _summary(graph: Graph, context_tokens: int, wanted_tokens: int) -> str:
    readout = graph.readout
    pooling = f"{readout.pooling} pooling" if readout.pooling else "pooled by the graph"
    shortened = f" (it failed on {wanted_tokens:,})" if context_tokens < wanted_tokens else ""
    return (
        f"{graph.dimensions:,} dimensions, {pooling}, {'' if readout.normalizes else 'not '}"
        f"normalised, for inputs of up to {context_tokens:,} tokens{shortened}."
    )
