"""Codes a fine-tune's changes param by param, while the engine runs the calibration text.

It is one pass of the backbone over all the text. Before each product the param's delta is coded and
patched in, so every param is calibrated on the inputs that it will really get: those of the
compressed layers before it.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import msgspec
import numpy as np

from sublet.cpu_backend import _native
from sublet.cpu_backend.kv import MappedKvCache
from sublet.cpu_backend.ops import NativeOps
from sublet.deltas.changes import Pair, Piece
from sublet.deltas.quantize import Feedback, quantize
from sublet.deltas.rows import narrowed
from sublet.deltas.samples import Sample, slices
from sublet.engine.cache import cache_layout
from sublet.engine.runner import LoadedVariant, ModelRunner
from sublet.engine.step import Pass, finish
from sublet.errors import InvalidInput
from sublet.loader.matrix import CodedFormat, Floats, Matrix, pack_exact
from sublet.loader.packed import PackedFile, PackedWriter
from sublet.loader.weights import Model, Patch, Term
from sublet.models.spec import EMBED, HEAD, LAYER_EMBED, Architecture, Experts, has_cache
from sublet.store.artifacts import Progress

DAMPING = 0.02  # of the inputs' typical strength
TABLE_DAMPING = 0.3  # a tied head's errors are also the embedding's, where all directions count
TABLE_SAMPLE_STEP = 3  # the head has few inputs, so a third of the text shows them
ROUNDING = 1e-4  # more than float32 sums are wrong by, so the moments stay positive definite
CHUNK_TOKENS = 1024
OVERFLOW = "The fine-tune's weights are so large that they overflow."

Watch = Callable[[str, Floats, _native.Variant], None]  # given a param's inputs, it may patch it


class WatchedOps(NativeOps):
    """Shows each matrix's inputs before its product. It gives no logits, and layers of one kind
    take turns in one layer's cache."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch
        self._names: dict[_native.Linear, str] = {}
        self._routed: dict[_native.Queue, list[int]] = {}  # a queue does not show its rows

    def load_linear(self, name: str, matrix: Matrix, bias: Floats | None) -> _native.Linear:
        layer = super().load_linear(name, matrix, bias)
        self._names[layer] = name
        return layer

    def kv_cache(self, architecture: Architecture, blocks: int) -> MappedKvCache:
        return super().kv_cache(_one_of_each(architecture), blocks)

    def attend(
        self,
        qkv: _native.Rows,
        layer: int,
        metadata: _native.AttentionMetadata,
        sinks: _native.Norm | None = None,
        segments: _native.Segments | None = None,
        /,
    ) -> _native.Rows:
        return super().attend(qkv, 0, metadata, sinks, segments)

    def linear(
        self, x: _native.Rows, layer: _native.Linear, segments: _native.Segments, /
    ) -> _native.Rows:
        patched = self._show(x, layer, _native.Variant())
        return x if self._names[layer] == HEAD else super().linear(x, layer, patched)

    def route(
        self, scores: _native.Rows, per_row: int, normalises: bool, factor: float, /
    ) -> list[tuple[int, _native.Queue]]:
        if not np.isfinite(scores.numpy()).all():
            raise InvalidInput(OVERFLOW)
        queues = super().route(scores, per_row, normalises, factor)
        least = np.sort(scores.numpy(), axis=1)[:, -per_row]
        self._routed = {
            queue: np.flatnonzero(scores.numpy()[:, expert] >= least).tolist()
            for expert, queue in queues
        }
        return queues

    def add_expert(
        self,
        hidden: _native.Rows,
        x: _native.Rows,
        queue: _native.Queue,
        gate_up: _native.Linear,
        down: _native.Linear,
        segments: _native.Segments,
        activation: str = "silu",
        /,
    ) -> None:
        variant, inputs = _native.Variant(), self.select(x, self._routed[queue])
        patched = self._show(inputs, gate_up, variant)
        self._show(self.gate(super().linear(inputs, gate_up, patched), activation), down, variant)
        patched = self.segments([(len(x.numpy()), variant)])
        super().add_expert(hidden, x, queue, gate_up, down, patched, activation)

    def _show(
        self, x: _native.Rows, layer: _native.Linear, variant: _native.Variant
    ) -> _native.Segments:
        self._watch(self._names[layer], x.numpy(), variant)
        return self.segments([(len(x.numpy()), variant)])


class Sweep:
    def __init__(
        self,
        pair: Pair,
        formats: dict[Piece, CodedFormat],
        exact: list[Piece],
        writer: PackedWriter,
    ) -> None:
        self._pair, self._formats, self._writer = pair, formats, writer
        self._coded, self._exact = _by_param(formats), _by_param(exact)
        self._seen: set[str] = set()
        self._sparse = any(format.startswith("sparse") for format in formats.values())
        self._ops = NativeOps()
        self._patches: dict[str, Patch] = {}

    def run(self, samples: list[Sample], progress: Progress) -> dict[str, Patch]:
        # Only vectors and embeddings are held throughout. Other patches go after one product.
        variant, store = _native.Variant(), self._writer.array
        for param, weight in self._pair.changed_vectors().items():
            bias = self._pair.bias_change(param)
            variant.add(param, [], weight, bias)
            self._patches[param] = Patch((), store(weight), None if bias is None else store(bias))
        self._write(EMBED, self._code(EMBED, lambda: self._table_moments(samples)), variant)
        size = self._pair.shape.layer_input_size or 0
        for index in range(len(self._pair.shape.layers) if size else 0):
            param = f"{index}.{LAYER_EMBED}"
            self._write(param, self._code(param, partial(_unknown_moments, size)), variant)
        variants = {"delta": LoadedVariant(variant, self._pair.shape.vocab_size)}
        shape, stops = self._pair.shape, _start(self._patch, self._pair.backbone, samples, variants)
        total = 2 * len(shape.layers) + sum(experts.count - 1 for experts in shape.experts)
        for done, _ in enumerate(itertools.chain(stops, self._patch_idle_experts()), 1):
            progress(done / total)
        if self._pair.tied and EMBED in self._patches:
            self._patches[HEAD] = self._patches[EMBED]
        return self._patches

    def _patch_idle_experts(self) -> Iterator[None]:
        """Nothing is known of the inputs of those that no token chose, so all count alike."""
        shape = self._pair.shape
        for index, layer in enumerate(shape.layers):
            if not isinstance(experts := layer.mlp, Experts):
                continue
            for expert in (f"{index}.{number}" for number in range(experts.count)):
                if f"{expert}.down" in self._seen:
                    continue
                for kind, width in (("gate_up", shape.hidden_size), ("down", experts.size)):
                    param, moments = f"{expert}.{kind}", partial(_unknown_moments, width)
                    self._write(param, self._code(param, moments), _native.Variant())
                yield

    def _patch(self, param: str, x: Floats, variant: _native.Variant) -> None:
        self._seen.add(param)
        self._write(param, self._code(param, lambda: self._moments(x, DAMPING)), variant)

    def _code(self, param: str, moments: Callable[[], Floats]) -> dict[Piece, Matrix]:
        coded = {}
        if pieces := self._coded[param]:
            feedback = Feedback.of(moments(), self._sparse)
            for piece in pieces:
                backbone, tuned = self._pair.read(piece)
                coded[piece] = quantize(tuned - backbone, self._formats[piece], feedback)
        return coded

    def _write(self, param: str, coded: dict[Piece, Matrix], variant: _native.Variant) -> None:
        """Store the param's patch, and add it to `variant`."""
        matrices = [(piece.start, matrix, False) for piece, matrix in coded.items()] + [
            (piece.start, pack_exact(narrowed(self._pair.read(piece)[1])), True)
            for piece in self._exact[param]
        ]
        bias = self._pair.bias_change(param)
        if matrices or bias is not None:
            variant.add(param, [(at, m, None, 1, exact) for at, m, exact in matrices], None, bias)
            self._patches[param] = Patch(
                tuple(
                    Term(at, self._writer.matrix(m), replaces=exact) for at, m, exact in matrices
                ),
                bias=None if bias is None else self._writer.array(bias),
            )

    def _table_moments(self, samples: list[Sample]) -> Floats:
        """A tied embedding is calibrated as the head, on the fine-tune's own last hidden states."""
        moments = np.eye(self._pair.shape.hidden_size, dtype=np.float32)

        def watch(param: str, x: Floats, _: _native.Variant) -> None:
            if param == HEAD:
                moments[:] = self._moments(x, TABLE_DAMPING)

        if self._pair.tied:
            finish(_start(watch, self._pair.tuned, samples[::TABLE_SAMPLE_STEP], {}))
        return moments

    def _moments(self, x: Floats, damping: float) -> Floats:
        """X'X, damped. The kernels compute it: they use every core, and a job's BLAS has one."""
        tokens, width = x.shape
        moments = np.zeros((width, width), np.float32)
        segments = self._ops.segments([(width, None)])
        for start in range(0, tokens, CHUNK_TOKENS):
            columns = np.ascontiguousarray(x[start : start + CHUNK_TOKENS].T)
            layer = self._ops.load_linear("", pack_exact(columns), None)
            moments += self._ops.linear(_native.Rows(columns), layer, segments).numpy()
            if not np.isfinite(moments).all():
                raise InvalidInput(OVERFLOW)
        strengths = moments.diagonal().copy()
        # The median, since a few inputs are often thousands of times as strong as the rest.
        typical = max(np.median(strengths), ROUNDING * strengths.mean()) or 1.0
        # Few tokens show only some of the directions that inputs take, so they are trusted less.
        damping += (width / tokens) ** 2
        np.fill_diagonal(moments, strengths * (1 + ROUNDING) + damping * typical)
        return moments


def _unknown_moments(width: int) -> Floats:
    return np.eye(width, dtype=np.float32)


def _by_param(pieces: Iterable[Piece]) -> dict[str, list[Piece]]:
    grouped = defaultdict(list)
    for piece in pieces:
        grouped[piece.param].append(piece)
    return grouped


def _one_of_each(architecture: Architecture) -> Architecture:
    layers = {layer.mixer: layer for layer in architecture.layers if has_cache(layer.mixer)}
    return msgspec.structs.replace(architecture, layers=tuple(layers.values()))


def _start(
    watch: Watch, model: PackedFile, samples: list[Sample], variants: dict[str, LoadedVariant]
) -> Pass[list[Floats]]:
    layout = cache_layout(_one_of_each(model.index(Model).architecture))
    batch = slices(samples, layout, next(iter(variants), None))
    return ModelRunner(WatchedOps(watch), model, batch[-1].blocks[-1] + 1, variants).logits(batch)
