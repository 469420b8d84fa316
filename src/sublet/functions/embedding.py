"""Builds a function that ONNX Runtime runs: an export, or an encoder that is written as a graph.

The graph is tried in a confined process, and then packed.
"""

import contextlib
import random
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from msgspec.structs import replace

from sublet import limits
from sublet.engine.step import Text
from sublet.errors import InvalidInput
from sublet.functions import pipeline, readouts, tasks
from sublet.functions.options import Declared, Resolved
from sublet.functions.readouts import Choice
from sublet.loader import encoders, graphs, recipes
from sublet.loader.graphs import STATES, VECTOR, Graph, Readout
from sublet.loader.heads import Head
from sublet.loader.matrix import Floats
from sublet.loader.recipes import Recipe
from sublet.loader.selection import is_export
from sublet.models.encoders import Bert, ModernBert
from sublet.store.artifacts import Artifacts, Stored
from sublet.text import encoder_tokenizer, tokenizer_build
from sublet.text.config import TextConfig
from sublet.worker.embedding.graph_process import GraphFailed, GraphLost, GraphProcess, Run
from sublet_client.folders import SENTENCE_CONFIG

SHORT_TOKENS = (12, 7, 3)
USUAL_TOKENS = 512  # the longest input, where no file names one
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
    recipe = recipes.read_recipe(folder)
    if recipe.message:
        raise InvalidInput(f"{SENTENCE_CONFIG} asks for a chat template: only decoders' are read.")
    config = None if is_export(folder) else encoders.read_encoder(folder)
    with pipeline.tokenizer_limits():
        tokenizer = encoder_tokenizer.read(folder, recipe.lowercases)
        vocab_size = max(tokenizer.get_vocab().values(), default=0) + 1
        if vocab_size > limits.MAX_VOCAB_SIZE:
            raise InvalidInput(f"The tokenizer has more than {limits.MAX_VOCAB_SIZE:,} tokens.")
        vocab_size = min(vocab_size, config.vocab_size) if config else vocab_size
        stored = tokenizer_build.pack_tokenizer(tokenizer, set(), vocab_size, artifacts)
    with contextlib.ExitStack() as stack:
        if config:
            into = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=artifacts.scratch)))
            paths, choice = _write_encoder(folder, config, recipe, resolved, into)
        else:
            paths = graphs.graph_paths(folder)
        trial = stack.enter_context(contextlib.closing(Trial(paths, threads, vocab_size)))
        signature = trial.process.signature
        if not config:
            choice = readouts.of_export(
                folder, signature.ranks, recipe, resolved, artifacts.scratch
            )
        most = config.positions if config else signature.fixed_tokens or limits.MAX_POSITIONS
        wanted = min(
            recipe.context_tokens or USUAL_TOKENS, most, limits.MAX_EMBEDDING_CONTEXT_TOKENS
        )
        graph, context_tokens = trial.run(choice, wanted)
        task, declared, hint = tasks.describe(folder, choice, graph.dimensions, resolved)
        weights = graphs.pack_graph(paths, graph, choice.head, artifacts)
    if config and not (isinstance(config, Bert) and config.type_vocab_size > 1):
        task = replace(task, has_token_types=False)
    text = TextConfig(tokenizer=stored.digest, size_bytes=stored.size_bytes, task=task)
    shortened = f" (it failed on {wanted:,})" if context_tokens < wanted else ""
    hint += f", for inputs of up to {context_tokens:,} tokens{shortened}."
    return Embedding(weights, graph, text, context_tokens, declared, hint)


def _write_encoder(
    folder: Path, config: Bert | ModernBert, recipe: Recipe, resolved: Resolved, into: Path
) -> tuple[list[Path], Choice]:
    from sublet.loader.encoder_graph import write_graph  # here, as an export does without onnx

    tensors = encoders.Tensors.of_encoder(folder)
    if resolved.task == "classify" and not recipe.modules[1:]:
        head = Head(encoders.classifier_layers(config, tensors))
        choice = Choice(VECTOR, None, head, recipe)
        if isinstance(config, ModernBert) and config.classifier_pooling == "mean":
            choice = Choice(STATES, "mean", head, recipe)
    else:
        choice = readouts.of_states(folder, recipe, resolved)
    paths = write_graph(config, tensors, into, first_only=choice.output == VECTOR)
    tensors.check_rest()
    return paths, choice


class Trial:
    def __init__(self, paths: list[Path], threads: int, vocab_size: int) -> None:
        self._parts = {path.name: (path, 0, path.stat().st_size) for path in paths}
        self._threads, self._vocab_size = threads, vocab_size
        self._random = random.Random(0)
        self.process = GraphProcess(self._parts, threads, is_trial=True)

    def close(self) -> None:
        self.process.close()

    def run(self, choice: Choice, context_tokens: int) -> tuple[Graph, int]:
        """What the graph turns out to be, and the longest input that it can take."""
        self._readout = Readout(choice.output, choice.pooling, normalizes=choice.head.normalizes)
        texts = [self._text(min(tokens, context_tokens)) for tokens in SHORT_TOKENS]
        alone = [self._embed([text]) for text in texts]
        if len(sizes := {vector.size for vector in alone}) > 1:
            raise GraphFailed("the size of its vectors depends on the text")
        if not 0 < (pooled_size := sizes.pop()) <= limits.MAX_EMBEDDING_DIMENSIONS:
            raise GraphFailed(f"its vectors have {pooled_size:,} dimensions")
        dimensions = choice.head.width(pooled_size)
        batches = self._batches(texts, np.concatenate(alone))
        context_tokens = self._longest(context_tokens)
        used_bytes = psutil.Process(self.process.pid).memory_info().rss
        graph = Graph(
            parts={},
            readout=self._readout,
            dimensions=dimensions,
            vocab_size=self._vocab_size,
            batches=batches,
            memory_bytes=used_bytes + -used_bytes % MEMORY_STEP_BYTES,
            pooled_size=None if pooled_size == dimensions else pooled_size,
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
        """Its settings may promise more positions than it has, or than time and memory allow."""
        while True:
            is_long = tokens > USUAL_TOKENS
            try:  # a long one must leave time for a busy worker
                self._embed([self._text(tokens)], limits.GRAPH_RUN_S / (2 if is_long else 1))
                return tokens
            except GraphFailed as error:
                is_lost = isinstance(error, GraphLost)
                if (is_lost and not is_long) or tokens <= max(SHORT_TOKENS):
                    raise
            # In a new process, as this one keeps the memory that it took.
            self.process.close()
            self.process = GraphProcess(self._parts, self._threads, is_trial=True)
            tokens = 1 << (tokens - 1).bit_length() - 1

    def _text(self, tokens: int) -> list[int]:
        """With the tokenizer's last token, which the graph must have a row for."""
        return [self._vocab_size - 1, *self._random.choices(range(self._vocab_size), k=tokens - 1)]

    def _embed(self, texts: list[list[int]], limit_s: float | None = None) -> Floats:
        self.process.send(Run([*map(Text, texts)], self._readout), limit_s or limits.GRAPH_RUN_S)
        vectors = np.frombuffer(self.process.receive(tuple[bytes])[0], np.float32)
        if not np.isfinite(vectors).all():
            raise GraphFailed("its output has values that are not finite")
        return vectors
