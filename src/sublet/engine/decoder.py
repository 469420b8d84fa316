"""The decoder of every family, built from its layer specs and written once for every back end."""

from collections import Counter
from collections.abc import Generator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from sublet.engine.ops import Filter, ForwardBatch, Linear, Mixture, Norm, Ops, Rows, Segments
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model
from sublet.models.spec import (
    EMBED,
    FINAL_NORM,
    HEAD,
    LAYER_INPUTS,
    LAYER_INPUTS_NORM,
    PLAIN_VECTORS,
    Attention,
    DeltaRule,
    Experts,
    Layer,
    Mixer,
    Mlp,
    ShortConv,
    has_cache,
)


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
    router_norm: Norm
    router: Linear
    expert_factor: Norm
    experts_norm: Norm
    experts_output_norm: Norm
    shared_gate_up: Linear
    shared_down: Linear
    shared_router: Linear
    shared_output_norm: Norm
    layer_embed: Linear
    input_gate: Linear
    input_out: Linear
    input_norm: Norm
    factor: Norm


class LoadedLayer(NamedTuple):
    spec: Layer
    params: LayerParams
    experts: Mixture | None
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
        self._layer_inputs = params.get(LAYER_INPUTS), params.get(LAYER_INPUTS_NORM)
        mixers = {layer.mixer for layer in shape.layers}
        self._value_norms = {
            size: ops.load_norm("v_norm", np.ones(size, np.float32), shape.norm_epsilon, 0.0)
            for size in {
                one.head_size for one in mixers if isinstance(one, Attention) and one.v_norm
            }
        }
        self._layers: list[LoadedLayer] = []
        seen, specs = Counter[Mixer](), dict[Layer, Layer]()
        for index, spec in enumerate(shape.layers):
            own = LayerParams(*(params.get(f"{index}.{name}") for name in LayerParams._fields))
            experts = None
            if isinstance(spec.mlp, Experts):
                names = (f"{index}.{expert}" for expert in range(spec.mlp.count))
                mlps = [(params[f"{name}.gate_up"], params[f"{name}.down"]) for name in names]
                experts = ops.load_experts(spec.mlp, mlps, own.expert_factor)
            mixer = spec.mixer if has_cache(spec.mixer) else replace(spec.mixer, shares_kv=False)
            seen[mixer] += has_cache(spec.mixer)
            cache = list(seen).index(mixer), seen[mixer] - 1
            self._layers.append(LoadedLayer(specs.setdefault(spec, spec), own, experts, *cache))

    def forward(self, batch: ForwardBatch) -> Generator[None, None, Rows]:
        """Give the wanted rows' logits. A pass can be parked or dropped wherever it yields."""
        return self.logits((yield from self.states(batch)), batch.wanted_segments)

    def logits(self, states: Rows, segments: Segments) -> Rows:
        logits = self._ops.linear(states, self._head, segments)
        logits = self._scaled(logits, self.architecture.multipliers.logits)
        if limit := self.architecture.logit_cap:
            self._ops.cap(logits, limit)
        return logits

    def states(self, batch: ForwardBatch) -> Generator[None, None, Rows]:
        """The wanted rows, as a head reads them."""
        ops, segments, multipliers = self._ops, batch.segments, self.architecture.multipliers
        hidden = ops.embed(batch.tokens, self._embedding, segments)
        hidden, update = self._scaled(hidden, multipliers.embedding), None
        projected = (
            self._projected(hidden, segments) if self.architecture.layer_input_size else None
        )
        for index, layer in enumerate(self._layers):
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
            elif mlp.own_norms:
                update = yield from self._normalised_experts(hidden, x, layer, mlp, segments)
            else:
                update = self._shared_expert(x, params, segments) if mlp.shared_size else None
                scores, factor = ops.linear(x, params.router, segments), multipliers.residual
                yield from ops.add_experts(hidden, x, scores, layer.experts, factor, segments)
            if projected is not None:
                x = self._layer_input(projected, index, batch)
                gates = ops.linear(
                    self._input(hidden, update, None, segments), params.input_gate, segments
                )
                ops.modulate(x, gates, "gelu_tanh")
                update = self._update(x, params.input_out, params.input_norm, segments)
            if params.factor is not None:
                ops.scale_by(self._input(hidden, update, None, segments), params.factor, segments)
                update = None
        return ops.norm(hidden, update, self._final_norm, segments)

    def _projected(self, embedded: Rows, segments: Segments) -> Rows:
        """One half of every layer's own input, side by side."""
        projection, norm = self._layer_inputs
        x = self._ops.linear(embedded, projection, segments)
        self._ops.scale(x, self.architecture.hidden_size**-0.5)
        self._ops.norm_heads(x, 0, len(self._layers), norm, segments)
        return x

    def _layer_input(self, projected: Rows, index: int, batch: ForwardBatch) -> Rows:
        ops, layer, size = self._ops, self._layers[index], self.architecture.layer_input_size
        assert size
        x = self._scaled(
            ops.embed(batch.tokens, layer.params.layer_embed, batch.segments), size**0.5
        )
        ops.add(x, ops.columns(projected, [(index * size, size)]))
        ops.scale(x, 2**-0.5)
        return ops.select(x, batch.wanted_rows) if layer is self._layers[-1] else x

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
        return self._attend(ops.linear(x, params.qkv, segments), mixer, layer, batch)

    def _attend(self, qkv: Rows, mixer: Attention, layer: LoadedLayer, batch: ForwardBatch) -> Rows:
        ops, params, segments = self._ops, layer.params, batch.segments
        if mixer.gated:
            qkv, gates = ops.split_gates(qkv, mixer.heads, mixer.head_size)
        query_width = mixer.heads * mixer.head_size
        kv_width = 0 if mixer.shares_kv else mixer.kv_heads * mixer.head_size
        if mixer.keys_are_values and kv_width:
            qkv = ops.columns(qkv, [(0, query_width + kv_width), (query_width, kv_width)])
        if mixer.v_norm and kv_width:
            norm = self._value_norms[mixer.head_size]
            ops.norm_heads(qkv, query_width + kv_width, mixer.kv_heads, norm, segments)
        if mixer.qk_norm:
            queries, keys = (1, 1) if mixer.norms_span_heads else (mixer.heads, mixer.kv_heads)
            ops.norm_heads(qkv, 0, queries, params.q_norm, segments)
            if kv_width:
                ops.norm_heads(qkv, query_width, keys, params.k_norm, segments)
        if mixer.query_factor != 1:
            ops.scale(qkv, mixer.query_factor, query_width)
        out = ops.attend(qkv, layer.place, batch.metadata[layer.group], params.sinks, segments)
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

    def _normalised_experts(
        self, hidden: Rows, x: Rows, layer: LoadedLayer, spec: Experts, segments: Segments
    ) -> Generator[None, None, Rows]:
        """The update of `Experts` with `own_norms`. Only the shared one reads `x`."""
        ops, params, width = self._ops, layer.params, self.architecture.hidden_size
        inner = ops.gate(ops.linear(x, params.shared_gate_up, segments), spec.activation)
        shared = self._update(inner, params.shared_down, params.shared_output_norm, segments)
        routing = self._scaled(ops.norm(hidden, None, params.router_norm, segments), width**-0.5)
        scores = ops.linear(routing, params.router, segments)
        inputs = ops.norm(hidden, None, params.experts_norm, segments)
        total = self._scaled(x, 0)  # rows of zeros, as nothing reads `x` again
        yield from ops.add_experts(total, inputs, scores, layer.experts, 1.0, segments)
        routed = ops.norm(total, None, params.experts_output_norm, segments)
        return ops.norm(shared, routed, params.mlp_output_norm, segments)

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
