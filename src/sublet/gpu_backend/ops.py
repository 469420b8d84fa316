"""`Ops` on torch and the Triton kernels.

Rows are float32 tensors. Those that go straight to a product are in the type that it reads.
"""

import functools
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sublet.engine.ops import Gating, SwapSpace
from sublet.engine.step import Pass
from sublet.gpu_backend import rowwise
from sublet.gpu_backend.attention import AttentionMetadata
from sublet.gpu_backend.blocks import Blocks, block_bytes
from sublet.gpu_backend.embeddings import Embeddings
from sublet.gpu_backend.experts import Mixture
from sublet.gpu_backend.indices import Size
from sublet.gpu_backend.kv import PagedKvCache
from sublet.gpu_backend.passes import Passes
from sublet.gpu_backend.products import Products
from sublet.gpu_backend.recurrent import StateMetadata
from sublet.gpu_backend.runtime import Runtime
from sublet.gpu_backend.sampler import Sampler
from sublet.gpu_backend.segments import Segments
from sublet.gpu_backend.tables import Table, plan_for, plan_name
from sublet.gpu_backend.weights import Filter, Linear, Norm, Packed, require
from sublet.loader.matrix import Floats, Matrix, split_order
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Patch
from sublet.models.spec import EMBED, HEAD, ROUTER, TABLES, Activation, Architecture, Experts

GATINGS: dict[Gating, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


class TorchOps:
    def __init__(
        self, runtime: Runtime, passes: Passes, swap: SwapSpace, rounds: bool, routes: bool
    ) -> None:
        """`rounds` lets tensor cores multiply, but for the routers of a model that `routes`.

        A router's rounding would send tokens to other experts.
        """
        sampler = Sampler(runtime)
        self.forward, self.sample, self.score = passes.run, sampler.sample, sampler.score
        self._runtime, self._swap, self._rounds = runtime, swap, rounds
        self._products, self._exact = Products(runtime, rounds), Products(runtime, rounds=False)
        self._normalised = torch.float32 if routes else self._products.operand
        self._embeddings, self._by_row = Embeddings(runtime), self._products.by_row
        self._embedding: tuple[Matrix, Packed] | None = None  # until the head is loaded

    def load_linear(self, name: str, matrix: Matrix, bias: Floats | None) -> Linear:
        (matrix, order), earlier = split_order(matrix), self._embedding if name == HEAD else None
        if earlier and np.may_share_memory(earlier[0].data, matrix.data):
            packed = earlier[1]
        else:
            packed = Packed.of(*matrix[:3], self._runtime.upload(matrix.data))
            packed = packed.row_major() if self._rounds and not name.endswith(ROUTER) else packed
        if name in (EMBED, HEAD):
            self._embedding = (matrix, packed) if name == EMBED else None
        if name.endswith(TABLES):
            self._embeddings.compile_matrix(packed.layout)
        elif plan_name(name) == name:  # an expert's is a job
            self._products_at(name).compile_matrix(packed.layout)
        require(order is None or order.max() < matrix.columns, "an order names no such input")
        shuffle = None if order is None else self._runtime.send(order)
        return Linear(name, packed, None if bias is None else self._vector(bias), shuffle)

    def load_norm(self, name: str, weight: Floats, epsilon: float, offset: float) -> Norm:
        norm = Norm(name, self._vector(weight), epsilon, offset)
        rowwise.compile_for(self._runtime, norm, self._products.operand)
        return norm

    def load_filter(self, name: str, weight: Floats, bias: Floats | None) -> Filter:
        return Filter(name, self._vector(weight), None if bias is None else self._vector(bias))

    def load_experts(
        self, spec: Experts, mlps: list[tuple[Linear, Linear]], factors: Norm | None = None
    ) -> Mixture:
        return Mixture(self._runtime, self._products, spec, mlps, factors)

    def load_patches(self, file: PackedFile, patches: dict[str, Patch]) -> Table:
        table = Table.load(self._runtime, file, patches)
        kinds = {
            (name.endswith(TABLES), need.sort, need.layout) for name, need in table.needs.items
        }
        for looks_up, sort, layout in kinds:
            if looks_up:
                self._embeddings.compile_patch(sort, layout)
            else:
                for rounds in (False, True):  # its model's precision is not known here
                    Products(self._runtime, rounds).compile_patch(sort, layout)
        return table

    def kv_cache(self, architecture: Architecture, blocks: int) -> PagedKvCache:
        memory = Blocks(self._runtime, block_bytes(architecture), blocks)
        return PagedKvCache(architecture, memory, self._swap, self._rounds)

    def segments(self, runs: Iterable[tuple[int, Table | None]]) -> Segments:
        runs = list(runs)
        size = Size(sum(rows for rows, _ in runs), sum(rows > 0 for rows, _ in runs))
        plan = plan_for({variant.needs for _, variant in runs if variant})
        return Segments.of(runs, size, plan, self._runtime.send)

    def embed(self, tokens: Tensor, layer: Linear, segments: Segments, /) -> Tensor:
        ids = torch.as_tensor(tokens, device=self._runtime.device)
        return self._embeddings.embed(ids, layer, segments)

    def linear(self, x: Tensor, layer: Linear, segments: Segments, /) -> Tensor:
        return self._products_at(layer.name).linear(x, layer, segments)

    def norm(
        self, hidden: Tensor, update: Tensor | None, norm: Norm, segments: Segments, /
    ) -> Tensor:
        out = torch.empty_like(hidden, dtype=self._normalised)
        require(hidden.shape[1] == len(norm.weight), "the rows do not fit the norm")
        rowwise.rms_norm(hidden, update, out, norm, self._by_row(norm.weight, norm.name, segments))
        return out

    def add(self, hidden: Tensor, update: Tensor, /) -> None:
        hidden += update

    def norm_heads(
        self, qkv: Tensor, column: int, count: int, norm: Norm, segments: Segments, /
    ) -> None:
        weights = self._by_row(norm.weight, norm.name, segments)
        rowwise.rms_norm(qkv, None, qkv, norm, weights, column, count)

    def attend(
        self,
        qkv: Tensor,
        layer: int,
        metadata: AttentionMetadata,
        sinks: Norm | None = None,
        segments: Segments | None = None,
        /,
    ) -> Tensor:
        scores = self._by_row(sinks.weight, sinks.name, segments) if sinks and segments else None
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
        b, c, x = gated.chunk(3, dim=1)
        weight = self._by_row(filter.weight, filter.name, segments)
        out = metadata.group.convolve(b * x, weight, layer, metadata)
        if filter.bias is not None:
            out += filter.bias
        if filter.name in segments.plan:
            number = self._runtime.numbers[filter.name]
            self._products.patch_vector(out, segments.tiles, number, "bias", combines=True)
        return out.mul_(c)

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
        _, b, a = x.tensor_split([-2 * len(rate.weight), -len(rate.weight)], dim=1)
        weight = self._by_row(filter.weight, filter.name, segments)
        rates, steps = (self._by_row(one.weight, one.name, segments) for one in (rate, step))
        decays = torch.exp(-rates.exp() * functional.softplus(a + steps))
        return metadata.group.delta_rule(x, weight, decays, b.sigmoid(), layer, metadata)

    def split_gates(self, qkv: Tensor, heads: int, size: int, /) -> tuple[Tensor, Tensor]:
        width = heads * size
        queries, gates = qkv[:, : 2 * width].view(len(qkv), heads, 2, size).unbind(2)
        return torch.cat([queries.flatten(1), qkv[:, 2 * width :]], dim=1), gates.flatten(1)

    def modulate(self, x: Tensor, gates: Tensor, activation: Gating, /) -> None:
        x *= GATINGS[activation](gates)

    def gate(self, gate_up: Tensor, activation: Activation, /) -> Tensor:
        return rowwise.gate(gate_up, activation, self._products.operand)

    def select(self, x: Tensor, rows: Tensor, /) -> Tensor:
        return x.index_select(0, torch.as_tensor(rows, device=x.device))

    def scale(self, x: Tensor, factor: float, columns: int | None = None, /) -> None:
        x[:, :columns].mul_(factor)

    def columns(self, x: Tensor, spans: list[tuple[int, int]], /) -> Tensor:
        return torch.cat([x.narrow(1, start, count) for start, count in spans], dim=1)

    def scale_by(self, x: Tensor, factor: Norm, segments: Segments, /) -> None:
        x *= self._by_row(factor.weight, factor.name, segments)

    def cap(self, x: Tensor, limit: float, /) -> None:
        x.div_(limit).tanh_().mul_(limit)

    def add_experts(
        self,
        hidden: Tensor,
        x: Tensor,
        scores: Tensor,
        mixture: Mixture,
        factor: float,
        segments: Segments,
        /,
    ) -> Pass[None]:
        if len(x):
            mixture.add(hidden, x, scores, factor, segments)
        yield

    def to_host(self, x: Tensor) -> Floats:
        return self._runtime.fetch(x.float())

    def _products_at(self, param: str) -> Products:
        return self._exact if param.endswith(ROUTER) else self._products

    def _vector(self, values: Floats) -> Tensor:
        return self._runtime.upload(values).view(torch.float32)
