"""The decoder of every family, dense or with experts, written once for every back end."""

from collections.abc import Generator
from typing import NamedTuple

from sublet.engine.ops import Norm, Ops, Paging, Rows, Segments, Site
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model
from sublet.models.spec import EMBED, FINAL_NORM, HEAD, Experts


class ForwardBatch(NamedTuple):
    tokens: list[int]
    segments: Segments
    paging: Paging
    wanted_rows: list[int]  # those that need logits
    wanted_segments: Segments


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: Site
    q_norm: Norm | None
    k_norm: Norm | None
    out: Site
    mlp_norm: Norm
    gate_up: Site | None
    down: Site | None
    router: Site | None  # with experts, in place of the two before


class Decoder:
    def __init__(self, ops: Ops, file: PackedFile) -> None:
        model = file.index(Model)
        model.check()
        self.architecture = model.architecture
        self._ops = ops
        sites = {
            name: ops.load_norm(name, file.array(weight), model.architecture.norm_epsilon)
            for name, weight in model.norms.items()
        }
        for name, matrix in model.matrices.items():
            bias = file.array(model.biases[name]) if name in model.biases else None
            sites[name] = ops.load_site(name, file.matrix(matrix), bias)
        self._embedding, self._final_norm, self._head = sites[EMBED], sites[FINAL_NORM], sites[HEAD]
        self._layers = [
            Layer(*(sites.get(f"{index}.{name}") for name in Layer._fields))
            for index in range(model.architecture.layers)
        ]
        experts = model.architecture.experts
        self._experts = {
            (index, expert): (sites[f"{index}.{expert}.gate_up"], sites[f"{index}.{expert}.down"])
            for index in (experts.layers if experts else ())
            for expert in range(experts.count if experts else 0)
        }

    def forward(self, batch: ForwardBatch) -> Generator[None, None, Rows]:
        """Give the wanted rows' logits. A pass can be parked or dropped wherever it yields."""
        ops, segments = self._ops, batch.segments
        experts, multipliers = self.architecture.experts, self.architecture.multipliers
        hidden = ops.embed(batch.tokens, self._embedding, segments)
        hidden, update = self._scaled(hidden, multipliers.embedding), None
        for index, layer in enumerate(self._layers):
            x = ops.norm(hidden, update, layer.attention_norm, segments)
            x = self._attend(x, index, batch)
            if layer is self._layers[-1]:
                # The other rows have stored their last KV, and nothing else reads them.
                hidden, x = ops.select(hidden, batch.wanted_rows), ops.select(x, batch.wanted_rows)
                segments = batch.wanted_segments
            update = self._scaled(ops.linear(x, layer.out, segments), multipliers.residual)
            yield
            x = ops.norm(hidden, update, layer.mlp_norm, segments)
            if experts and layer.router:
                update = None
                yield from self._add_experts(hidden, x, index, experts, segments)
            else:
                x = ops.gate(ops.linear(x, layer.gate_up, segments))
                update = self._scaled(ops.linear(x, layer.down, segments), multipliers.residual)
                yield
        x = ops.norm(hidden, update, self._final_norm, segments)
        return self._scaled(ops.linear(x, self._head, segments), multipliers.logits)

    def _attend(self, x: Rows, index: int, batch: ForwardBatch) -> Rows:
        ops, shape, layer = self._ops, self.architecture, self._layers[index]
        qkv = ops.linear(x, layer.qkv, batch.segments)
        if shape.qk_norm:
            ops.norm_heads(qkv, 0, shape.heads, layer.q_norm, batch.segments)
            ops.norm_heads(qkv, shape.heads, shape.kv_heads, layer.k_norm, batch.segments)
        qkv = self._scaled(qkv, shape.multipliers.query, shape.heads * shape.head_size)
        return ops.attend(qkv, index, shape.windows[index], batch.paging)

    def _add_experts(
        self, hidden: Rows, x: Rows, index: int, experts: Experts, segments: Segments
    ) -> Generator[None, None, None]:
        """Each row gets its experts' outputs in the order of their numbers, whatever its batch."""
        ops, factor = self._ops, self.architecture.multipliers.residual
        scores = ops.linear(x, self._layers[index].router, segments)
        for expert, queue in ops.route(scores, experts.per_token, experts.normalised, factor):
            gate_up, down = self._experts[index, expert]
            ops.add_expert(hidden, x, queue, gate_up, down, segments)
            yield

    def _scaled(self, x: Rows, factor: float, columns: int | None = None) -> Rows:
        if factor != 1:
            self._ops.scale(x, factor, columns)
        return x
