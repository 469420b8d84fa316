"""One pass of a model over all the calibration text, which shows each matrix's inputs."""

from collections.abc import Callable

import msgspec
import numpy as np

from sublet.cpu_backend import _native
from sublet.cpu_backend.kv import MappedKvCache
from sublet.cpu_backend.ops import NativeOps
from sublet.deltas.feedback import OVERFLOW
from sublet.deltas.large import streamed
from sublet.deltas.samples import Sample, slices
from sublet.engine.cache import cache_layout
from sublet.engine.runner import LoadedVariant, ModelRunner
from sublet.engine.step import Pass
from sublet.errors import InvalidInput
from sublet.loader.matrix import Floats, Matrix
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model
from sublet.models.spec import HEAD, Architecture, has_cache

# Given a param's inputs, it may patch the param, or give a matrix to take its place.
Watch = Callable[[str, Floats, _native.Variant], Matrix | None]


class WatchedOps(NativeOps):
    """Shows each matrix's inputs before its product. It gives no logits, and layers of one kind
    take turns in one layer's cache."""

    def __init__(self, watch: Watch, rounds: bool) -> None:
        super().__init__(rounds=rounds)
        self._watch = watch
        self._params: dict[_native.Linear, tuple[str, Floats | None]] = {}  # with their biases
        self._routed: dict[_native.Queue, list[int]] = {}  # a queue does not show its rows

    def load_linear(self, name: str, matrix: Matrix, bias: Floats | None) -> _native.Linear:
        layer = super().load_linear(name, matrix, bias)
        self._params[layer] = name, bias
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
        variant = _native.Variant()
        shown, patched = self._show(x, layer, variant), self._all(x, variant)
        return x if self._params[layer][0] == HEAD else super().linear(x, shown, patched)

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
        gate_up = self._show(inputs, gate_up, variant)
        inner = self.gate(super().linear(inputs, gate_up, self._all(inputs, variant)), activation)
        down = self._show(inner, down, variant)
        super().add_expert(hidden, x, queue, gate_up, down, self._all(x, variant), activation)

    def _show(
        self, x: _native.Rows, layer: _native.Linear, variant: _native.Variant
    ) -> _native.Linear:
        name, bias = self._params[layer]
        matrix = self._watch(name, x.numpy(), variant)
        return layer if matrix is None else super().load_linear(name, matrix, bias)

    def _all(self, x: _native.Rows, variant: _native.Variant) -> _native.Segments:
        return self.segments([(len(x.numpy()), variant)])


def _one_of_each(architecture: Architecture) -> Architecture:
    layers = {layer.mixer: layer for layer in architecture.layers if has_cache(layer.mixer)}
    return msgspec.structs.replace(architecture, layers=tuple(layers.values()))


def watched_pass(
    watch: Watch,
    model: PackedFile,
    samples: list[Sample],
    variants: dict[str, LoadedVariant],
    rounds: bool = False,
) -> Pass[list[Floats]]:
    layout = cache_layout(_one_of_each(model.index(Model).architecture))
    batch = slices(samples, layout, next(iter(variants), None))
    engine = ModelRunner(WatchedOps(watch, rounds), model, batch[-1].blocks[-1] + 1, variants)
    return streamed(engine.logits(batch), model)
