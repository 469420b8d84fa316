"""The decoder of every family, built from its layer specs and written once for every back end."""

from collections import Counter
from collections.abc import Generator, Sequence
from typing import NamedTuple

from sublet.engine.ops import Filter, Linear, Metadata, Norm, Ops, Rows, Segments
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model
from sublet.models.spec import (
    EMBED,
    FINAL_NORM,
    HEAD,
    PLAIN_VECTORS,
    DeltaRule,
    Experts,
    Layer,
    Mixer,
    Mlp,
    ShortConv,
)


class ForwardBatch(NamedTuple):
    tokens: list[int]
    segments: Segments
    metadata: Sequence[Metadata]  # for each cache group
    wanted_rows: list[int]  # those that need logits
    wanted_segments: Segments


class LayerParams(NamedTuple):
    """None where the layer's spec has no such param."""

    attention_norm: Norm
    qkv: Linear
    q_norm: Norm
    k_norm: Norm
    sinks: Norm
    conv_in: Linear
    conv: Filter
    delta_rate: Norm
    delta_step: Norm
    delta_norm: Norm
    delta_gate: Linear
    out: Linear
    mixer_output_norm: Norm
    mlp_norm: Norm
    gate_up: Linear
    down: Linear
    mlp_output_norm: Norm
    router: Linear
    shared_gate_up: Linear
    shared_down: Linear
    shared_router: Linear


class LoadedLayer(NamedTuple):
    spec: Layer
    params: LayerParams
    experts: list[tuple[Linear, Linear]]
    group: int  # its cache group, and its place among that group's layers
    place: int


class Decoder:
    def __init__(self, ops: Ops, file: PackedFile) -> None:
        model = file.index(Model)
        model.check()
        shape = self.architecture = model.architecture
        self._ops = ops
        params = _load_params(ops, file, model)
        self._embedding, self._final_norm = params[EMBED], params[FINAL_NORM]
        self._head = params[HEAD]
        self._layers: list[LoadedLayer] = []
        seen, specs = Counter[Mixer](), dict[Layer, Layer]()
        for index, spec in enumerate(shape.layers):
            own = LayerParams(*(params.get(f"{index}.{name}") for name in LayerParams._fields))
            experts = [
                (params[f"{index}.{expert}.gate_up"], params[f"{index}.{expert}.down"])
                for expert in range(spec.mlp.count if isinstance(spec.mlp, Experts) else 0)
            ]
            seen[spec.mixer] += 1
            cache = list(seen).index(spec.mixer), seen[spec.mixer] - 1
            self._layers.append(LoadedLayer(specs.setdefault(spec, spec), own, experts, *cache))

    def forward(self, batch: ForwardBatch) -> Generator[None, None, Rows]:
        """Give the wanted rows' logits. A pass can be parked or dropped wherever it yields."""
        ops, segments, multipliers = self._ops, batch.segments, self.architecture.multipliers
        hidden = ops.embed(batch.tokens, self._embedding, segments)
        hidden, update = self._scaled(hidden, multipliers.embedding), None
        for layer in self._layers:
            params, mlp = layer.params, layer.spec.mlp
            x = self._mix(
                self._input(hidden, update, params.attention_norm, segments), layer, batch
            )
            if layer is self._layers[-1]:
                # The other rows have stored their last KV, and nothing else reads them.
                hidden, x = ops.select(hidden, batch.wanted_rows), ops.select(x, batch.wanted_rows)
                segments = batch.wanted_segments
            update = self._update(x, params.out, params.mixer_output_norm, segments)
            yield
            x = self._input(hidden, update, params.mlp_norm, segments)
            if isinstance(mlp, Mlp):
                x = ops.gate(ops.linear(x, params.gate_up, segments), mlp.activation)
                update = self._update(x, params.down, params.mlp_output_norm, segments)
                yield
            else:
                update = self._shared_expert(x, params, segments) if mlp.shared_size else None
                yield from self._add_experts(hidden, x, layer, mlp, segments)
        x = ops.norm(hidden, update, self._final_norm, segments)
        return self._scaled(ops.linear(x, self._head, segments), multipliers.logits)

    def _input(
        self, hidden: Rows, update: Rows | None, norm: Norm | None, segments: Segments
    ) -> Rows:
        """Add the last block's update to the hidden state, and give what the next block reads."""
        if norm is not None:
            return self._ops.norm(hidden, update, norm, segments)
        if update is not None:
            self._ops.add(hidden, update)
        return hidden

    def _mix(self, x: Rows, layer: LoadedLayer, batch: ForwardBatch) -> Rows:
        """The mixer, up to its output projection."""
        ops, mixer, params, segments = self._ops, layer.spec.mixer, layer.params, batch.segments
        metadata = batch.metadata[layer.group]
        if isinstance(mixer, ShortConv):
            gated = ops.linear(x, params.conv_in, segments)
            return ops.convolve(gated, params.conv, layer.place, metadata, segments)
        if isinstance(mixer, DeltaRule):
            weights = params.conv, params.delta_rate, params.delta_step
            inputs = ops.linear(x, params.conv_in, segments)
            out = ops.delta_rule(inputs, *weights, mixer.key_heads, layer.place, metadata, segments)
            ops.norm_heads(out, 0, mixer.heads, params.delta_norm, segments)
            ops.modulate(out, ops.linear(x, params.delta_gate, segments), "silu")
            return out
        qkv = ops.linear(x, params.qkv, segments)
        if mixer.gated:
            qkv, gates = ops.split_gates(qkv, mixer.heads, mixer.head_size)
        query_width = mixer.heads * mixer.head_size
        if mixer.qk_norm:
            queries, keys = (1, 1) if mixer.norms_span_heads else (mixer.heads, mixer.kv_heads)
            ops.norm_heads(qkv, 0, queries, params.q_norm, segments)
            ops.norm_heads(qkv, query_width, keys, params.k_norm, segments)
        if mixer.query_factor != 1:
            ops.scale(qkv, mixer.query_factor, query_width)
        out = ops.attend(qkv, layer.place, metadata, params.sinks, segments)
        if mixer.gated:
            ops.modulate(out, gates, "sigmoid")
        return out

    def _update(self, x: Rows, projection: Linear, norm: Norm | None, segments: Segments) -> Rows:
        """What a block adds to the hidden state."""
        update = self._ops.linear(x, projection, segments)
        if norm is not None:
            update = self._ops.norm(update, None, norm, segments)
        return self._scaled(update, self.architecture.multipliers.residual)

    def _shared_expert(self, x: Rows, params: LayerParams, segments: Segments) -> Rows:
        ops = self._ops
        inner = ops.gate(ops.linear(x, params.shared_gate_up, segments), "silu")
        update = self._update(inner, params.shared_down, None, segments)
        ops.modulate(update, ops.linear(x, params.shared_router, segments), "sigmoid")
        return update

    def _add_experts(
        self, hidden: Rows, x: Rows, layer: LoadedLayer, experts: Experts, segments: Segments
    ) -> Generator[None, None, None]:
        """Each row gets its experts' outputs in the order of their numbers, whatever its batch."""
        ops, factor = self._ops, self.architecture.multipliers.residual
        scores = ops.linear(x, layer.params.router, segments)
        for expert, queue in ops.route(scores, experts.per_token, experts.normalised, factor):
            gate_up, down = layer.experts[expert]
            ops.add_expert(hidden, x, queue, gate_up, down, segments, experts.activation)
            yield

    def _scaled(self, x: Rows, factor: float) -> Rows:
        if factor != 1:
            self._ops.scale(x, factor)
        return x


def _load_params(ops: Ops, file: PackedFile, model: Model) -> dict[str, Linear | Norm | Filter]:
    shape, params = model.architecture, {}
    for name, module in {one.param: one for one in shape.modules().values()}.items():
        bias = file.array(model.biases[name]) if name in model.biases else None
        if module.is_matrix:
            params[name] = ops.load_linear(name, file.matrix(model.matrices[name]), bias)
        elif len(module.shape) == 1:
            weight = file.array(model.vectors[name])
            offset = 0.0 if name.endswith(PLAIN_VECTORS) else shape.norm_offset
            params[name] = ops.load_norm(name, weight, shape.norm_epsilon, offset)
        else:
            params[name] = ops.load_filter(name, file.array(model.vectors[name]), bias)
    return params
