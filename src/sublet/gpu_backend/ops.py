"""`Ops` on torch and the Triton kernels. Rows are float32 tensors."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from sublet.engine.ops import Forward, ForwardBatch, ForwardInputs, Gating, SwapSpace
from sublet.engine.step import Pass
from sublet.gpu_backend.attention import AttentionMetadata
from sublet.gpu_backend.blocks import Blocks, block_bytes
from sublet.gpu_backend.kv import PagedKvCache
from sublet.gpu_backend.products import Products
from sublet.gpu_backend.recurrent import DeltaGroup, StateMetadata
from sublet.gpu_backend.runtime import Runtime
from sublet.gpu_backend.segments import Segments
from sublet.gpu_backend.weights import Filter, Linear, Norm, Packed, Patches, require
from sublet.loader.matrix import Floats, Matrix
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Patch
from sublet.models.spec import EMBED, HEAD, TABLES, Activation, Architecture

KEPT_BATCHES = 8  # while streams decode, batch after batch has the same segments
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


class Queue(NamedTuple):
    rows: NDArray[np.intp]
    indices: Tensor  # the same, on the GPU
    weights: Tensor


class TorchOps:
    def __init__(self, runtime: Runtime, sampler: Any, swap: SwapSpace, rounds: bool) -> None:
        """`rounds` lets tensor cores multiply, which take fewer bits than float32 has."""
        self._sampler = sampler
        self._runtime, self._swap, self._rounds = runtime, swap, rounds
        self._products = Products(runtime, rounds)
        self._plans = functools.lru_cache(KEPT_BATCHES)(lambda _: dict[str, Any]())
        self._embedding: tuple[Matrix, Tensor] | None = None  # until the head is loaded

    def load_linear(self, name: str, matrix: Matrix, bias: Floats | None) -> Linear:
        earlier = self._embedding if name == HEAD else None
        is_tied = earlier and np.may_share_memory(earlier[0].data, matrix.data)
        data = earlier[1] if earlier and is_tied else self._runtime.upload(matrix.data)
        if name in (EMBED, HEAD):
            self._embedding = (matrix, data) if name == EMBED else None
        packed = Packed.of(matrix.format, matrix.rows, matrix.columns, data)
        return self._products.load(name, packed, None if bias is None else self._vector(bias))

    def load_norm(self, name: str, weight: Floats, epsilon: float, offset: float) -> Norm:
        return Norm(name, self._vector(weight), epsilon, offset)

    def load_filter(self, name: str, weight: Floats, bias: Floats | None) -> Filter:
        return Filter(name, self._vector(weight), None if bias is None else self._vector(bias))

    def load_patches(self, file: PackedFile, patches: dict[str, Patch]) -> Patches:
        loaded = Patches.load(self._runtime, file, patches)
        looks_up = any(param.endswith(TABLES) for param in patches)
        for layout in loaded.layouts():
            for rounds in (False, True):  # its model's precision is not known here
                self._products.compile(layout, rounds, looks_up)
        return loaded

    def kv_cache(self, architecture: Architecture, blocks: int) -> PagedKvCache:
        memory = Blocks(self._runtime, block_bytes(architecture), blocks)
        return PagedKvCache(architecture, memory, self._swap, self._rounds)

    def segments(self, runs: Iterable[tuple[int, Patches | None]]) -> Segments:
        self._runtime.check()  # every pass starts here
        segments = Segments(self._runtime, runs)
        segments.plans = self._plans(segments.key)
        return segments

    def embed(self, tokens: list[int], layer: Linear, segments: Segments, /) -> Tensor:
        return self._products.embed(tokens, layer, segments)

    def linear(self, x: Tensor, layer: Linear, segments: Segments, /) -> Tensor:
        return self._products.linear(x, layer, segments)

    def norm(
        self, hidden: Tensor, update: Tensor | None, norm: Norm, segments: Segments, /
    ) -> Tensor:
        self._runtime.keep_pace()  # every block starts here
        if update is not None:
            hidden += update
        return _normalised(hidden[:, None], norm, segments)[:, 0]

    def add(self, hidden: Tensor, update: Tensor, /) -> None:
        hidden += update

    def norm_heads(
        self, qkv: Tensor, column: int, count: int, norm: Norm, segments: Segments, /
    ) -> None:
        size = len(norm.weight)
        heads = qkv[:, column : column + count * size].view(len(qkv), count, size)
        heads.copy_(_normalised(heads, norm, segments))

    def attend(
        self,
        qkv: Tensor,
        layer: int,
        metadata: AttentionMetadata,
        sinks: Norm | None = None,
        segments: Segments | None = None,
        /,
    ) -> Tensor:
        scores = _by_row(sinks.weight, sinks.name, segments) if sinks and segments else None
        return metadata.group.attend(qkv, layer, metadata, scores)

    def convolve(
        self,
        gated: Tensor,
        filter: Filter,
        layer: int,
        metadata: StateMetadata,
        segments: Segments,
        /,
    ) -> Tensor:
        require(len(gated) == segments.rows, "the segments do not cover the rows")
        width = gated.shape[1] // 3
        weight = _by_row(filter.weight, filter.name, segments).unflatten(1, (width, -1))  # type: ignore[no-untyped-call]
        bias = gated.new_zeros(len(gated), width)
        if filter.bias is not None:
            bias += filter.bias
        for first, end, patch in segments.patched(filter.name):
            if patch.bias is not None:
                bias[first:end] += patch.bias
        return metadata.group.convolve(gated, weight, bias, layer, metadata)

    def delta_rule(
        self,
        x: Tensor,
        filter: Filter,
        rate: Norm,
        step: Norm,
        key_heads: int,
        layer: int,
        metadata: StateMetadata,
        segments: Segments,
        /,
    ) -> Tensor:
        heads, group = len(rate.weight), metadata.group
        require(len(x) == segments.rows, "the segments do not cover the rows")
        inputs, b, a = x.tensor_split([-2 * heads, -heads], dim=1)
        weight = _by_row(filter.weight, filter.name, segments).unflatten(1, (inputs.shape[1], -1))  # type: ignore[no-untyped-call]
        rates, steps = (_by_row(one.weight, one.name, segments) for one in (rate, step))
        decays = torch.exp(-rates.exp() * functional.softplus(a + steps))
        assert isinstance(group, DeltaGroup)
        return group.delta_rule(inputs, weight, decays, b.sigmoid(), layer, metadata)

    def split_gates(self, qkv: Tensor, heads: int, size: int, /) -> tuple[Tensor, Tensor]:
        width = heads * size
        queries, gates = qkv[:, : 2 * width].view(len(qkv), heads, 2, size).unbind(2)
        return torch.cat([queries.flatten(1), qkv[:, 2 * width :]], dim=1), gates.flatten(1)

    def modulate(self, x: Tensor, gates: Tensor, activation: Gating, /) -> None:
        x *= gates.sigmoid() if activation == "sigmoid" else ACTIVATIONS[activation](gates)

    def gate(self, gate_up: Tensor, activation: Activation, /) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        if activation == "clamped":
            gate = gate.clamp(max=7)
            return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
        return ACTIVATIONS[activation](gate) * up

    def select(self, x: Tensor, rows: list[int], /) -> Tensor:
        require(all(0 <= row < len(x) for row in rows), "no such row")
        return x.index_select(0, self._runtime.send(rows))

    def scale(self, x: Tensor, factor: float, columns: int | None = None, /) -> None:
        x[:, :columns].mul_(factor)

    def columns(self, x: Tensor, spans: list[tuple[int, int]], /) -> Tensor:
        return torch.cat([x.narrow(1, start, count) for start, count in spans], dim=1)

    def scale_by(self, x: Tensor, factor: Norm, segments: Segments, /) -> None:
        x *= _by_row(factor.weight, factor.name, segments)

    def cap(self, x: Tensor, limit: float, /) -> None:
        x.div_(limit).tanh_().mul_(limit)

    def route(
        self, scores: Tensor, per_row: int, normalises: bool, factor: float, /
    ) -> list[tuple[int, Queue]]:
        """On the host, which has to know the busy experts anyway."""
        host = self._runtime.fetch(scores)
        chosen = np.argsort(-host, axis=1, kind="stable")[:, :per_row]
        with np.errstate(invalid="ignore"):  # an overflow spoils its own row, which is reported
            shares = np.exp(host - host.max(axis=1, keepdims=True))
        weights = np.take_along_axis(shares, chosen, axis=1)
        weights *= factor / (weights if normalises else shares).sum(axis=1, keepdims=True)
        order = np.argsort(chosen, axis=None, kind="stable")
        rows, send = order // per_row, self._runtime.send
        whole = Queue(rows, send(rows), send(weights.reshape(-1, 1)[order], np.float32))
        busy = np.unique(chosen.ravel()[order], return_index=True, return_counts=True)
        return [
            (expert, Queue._make(part[first : first + count] for part in whole))
            for expert, first, count in np.transpose(busy).tolist()
        ]

    def add_expert(
        self,
        hidden: Tensor,
        x: Tensor,
        queue: Queue,
        gate_up: Linear,
        down: Linear,
        batch: Segments,
        activation: Activation = "silu",
        /,
    ) -> None:
        self._runtime.keep_pace()
        segments, inputs = batch.of(queue.rows), x.index_select(0, queue.indices)
        gated = self.gate(self.linear(inputs, gate_up, segments), activation)
        outputs = self.linear(gated, down, segments)
        hidden.index_add_(0, queue.indices, outputs.mul_(queue.weights))

    def load_experts(self, spec: Any, mlps: Any, factors: Norm | None = None) -> Any:
        return spec, mlps, factors

    def add_experts(
        self,
        hidden: Tensor,
        x: Tensor,
        scores: Tensor,
        mixture: Any,
        factor: float,
        segments: Segments,
        /,
    ) -> Pass[None]:
        spec, mlps, factors = mixture
        for expert, queue in self.route(scores, spec.per_token, spec.normalised, factor):
            gate_up, down = mlps[expert]
            if factors:
                own = _by_row(factors.weight, factors.name, segments.of(queue.rows))
                queue.weights.mul_(own[:, expert, None])
            self.add_expert(hidden, x, queue, gate_up, down, segments, spec.activation)
            yield

    def forward(self, model: Forward, cache: Any, inputs: ForwardInputs) -> Pass[Any]:
        tokens, spans, variants, wanted = inputs
        whole, last = (
            self.segments(run for run in zip(counts, variants, strict=True) if run[0])
            for counts in ([span.rows for span in spans], [*map(len, wanted)])
        )
        rows = [row for own in wanted for row in own]
        return model(ForwardBatch(tokens, whole, cache.metadata(spans), rows, last))

    def sample(self, logits: Tensor, draws: Any) -> Any:
        return self._sampler.sample(logits.cpu(), draws)

    def score(self, logits: Tensor, scorings: Any) -> Any:
        return self._sampler.score(logits.cpu(), scorings)

    def to_host(self, x: Tensor) -> Floats:
        return self._runtime.fetch(x)

    def _vector(self, values: Floats) -> Tensor:
        return self._runtime.upload(values).view(torch.float32)


def _normalised(x: Tensor, norm: Norm, segments: Segments) -> Tensor:
    """`x` is [row, head, column]."""
    require(len(x) == segments.rows, "the segments do not cover the rows")
    size, weights = [len(norm.weight)], _by_row(norm.weight, norm.name, segments)
    if norm.offset:
        weights = weights + norm.offset
    if len(weights) == 1:
        return functional.rms_norm(x, size, weights[0], norm.epsilon)
    return functional.rms_norm(x, size, None, norm.epsilon).mul_(weights[:, None])


def _by_row(weight: Tensor, param: str, segments: Segments) -> Tensor:
    """Each row has its variant's weight, or else the model's. One row stands for all the same."""
    patches = [one.patch(param) for one in segments.all]
    if not any(patches):
        return weight[None]
    weights = [weight if not one or one.scale is None else one.scale for one in patches]
    return torch.stack(weights).index_select(0, segments.owners)
