"""Writes an encoder as an ONNX graph, a tensor at a time, so that it runs as an export does."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from sublet import limits
from sublet.loader.encoders import Tensors
from sublet.loader.graphs import STATES, VECTOR
from sublet.loader.heads import Layer
from sublet.loader.matrix import Floats
from sublet.models.encoders import Activation, Bert, ModernBert, Roberta
from sublet_client.folders import GRAPH

DATA = f"{GRAPH}_data"
OPSET, IR_VERSION = 18, 9
FUSED = "com.microsoft"  # the domain of ONNX Runtime's own operators
MASKED = -1e9
IDS, MASK, TYPES, POSITIONS = "input_ids", "attention_mask", "token_type_ids", "position_ids"


def write_graph(
    config: Bert | ModernBert, tensors: Tensors, into: Path, first_only: bool
) -> list[Path]:
    """With `first_only` it gives just the first token's state, which saves most of a layer."""
    with (into / DATA).open("wb") as data:
        graph = Writer(data, config.num_attention_heads)
        if isinstance(config, Bert):
            states = _bert(graph, config, tensors, first_only)
        else:
            states = _modern_bert(graph, config, tensors)
    if first_only:
        states = graph.op("Gather", states, graph.integers(0), axis=1)
    output = (VECTOR, ["texts", "width"]) if first_only else (STATES, ["texts", "tokens", "width"])
    (into / GRAPH).write_bytes(graph.finish(states, *output))
    return [into / GRAPH, into / DATA]


class Writer:
    """Each method adds to the graph, and gives the name of the value that results."""

    def __init__(self, data: BinaryIO, heads: int) -> None:
        self._data, self._heads = data, heads
        self._nodes: list[Any] = []
        self._constants: list[TensorProto] = []
        self._mask = self.op("Cast", MASK, to=TensorProto.INT32)

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(kind, inputs, [f"v{len(self._nodes)}"], **attributes))
        return str(self._nodes[-1].output[0])

    def integers(self, values: int | list[int]) -> str:
        name = f"c{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.array(values, np.int64), name))
        return name

    def floats(self, values: Floats) -> str:
        tensor = TensorProto(
            name=f"c{len(self._constants)}",
            data_type=TensorProto.FLOAT,
            dims=values.shape,
            data_location=TensorProto.EXTERNAL,
        )
        place = {"location": DATA, "offset": self._data.tell(), "length": 4 * values.size}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self._data.write(np.ascontiguousarray(values, np.float32).data)
        self._constants.append(tensor)
        return str(tensor.name)

    def look_up(self, table: Floats, indices: str) -> str:
        return self.op("Gather", self.floats(table), indices)

    def linear(self, x: str, layer: Layer, rows: slice = slice(None)) -> str:
        x = self.op("MatMul", x, self.floats(layer.weight[rows].T))
        return x if layer.bias is None else self.op("Add", x, self.floats(layer.bias[rows]))

    def norm(self, x: str, layer: Layer) -> str:
        bias = np.zeros_like(layer.weight) if layer.bias is None else layer.bias
        weights = self.floats(layer.weight), self.floats(bias)
        return self.op("LayerNormalization", x, *weights, epsilon=layer.epsilon)

    def activate(self, x: str, activation: Activation) -> str:
        if activation == "relu":
            return self.op("Relu", x)
        if activation == "silu":
            return self.op("Mul", x, self.op("Sigmoid", x))
        return self.op("Gelu" if activation == "gelu" else "FastGelu", x, domain=FUSED)

    def attend(self, q: str, k: str, v: str, bias: str = "") -> str:
        settings = {"num_heads": self._heads, "mask_filter_value": MASKED, "domain": FUSED}
        return self.op("MultiHeadAttention", q, k, v, "", self._mask, bias, **settings)

    def rotate(self, x: str, cos: str, sin: str) -> str:
        return self.op(
            "RotaryEmbedding", x, POSITIONS, cos, sin, num_heads=self._heads, domain=FUSED
        )

    def finish(self, result: str, name: str, axes: list[str]) -> bytes:
        inputs = [
            helper.make_tensor_value_info(each, TensorProto.INT64, ["texts", "tokens"])
            for each in (IDS, MASK, TYPES, POSITIONS)
        ]
        output = helper.make_tensor_value_info(name, TensorProto.FLOAT, axes)
        nodes = [*self._nodes, helper.make_node("Identity", [result], [name])]
        model = helper.make_model(
            helper.make_graph(nodes, "encoder", inputs, [output], self._constants),
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(FUSED, 1)],
        )
        return bytes(model.SerializeToString())


def _bert(graph: Writer, config: Bert, tensors: Tensors, first_only: bool) -> str:
    size, inner, names = config.hidden_size, config.intermediate_size, config.names

    def look_up(name: str, rows: int, indices: str) -> str:
        return graph.look_up(tensors.read(f"embeddings.{name}.weight", rows, size), indices)

    def linear(x: str, name: str, outputs: int = size, inputs: int = size) -> str:
        return graph.linear(x, tensors.linear(name, outputs, inputs))

    def add_and_norm(x: str, update: str, name: str) -> str:
        norm = tensors.norm(name, size, config.layer_norm_eps)
        return graph.norm(graph.op("Add", update, x), norm)

    x = look_up("word_embeddings", config.vocab_size, IDS)
    if config.type_vocab_size:
        x = graph.op("Add", x, look_up("token_type_embeddings", config.type_vocab_size, TYPES))
    positions = _skipping_padding(graph, config) if isinstance(config, Roberta) else POSITIONS
    placed = look_up("position_embeddings", config.max_position_embeddings, positions)
    x = add_and_norm(x, placed, "embeddings.LayerNorm")
    for index in range(config.num_hidden_layers):
        at = f"{names.layer}.{index}."
        k, v = linear(x, at + names.k), linear(x, at + names.v)
        if first_only and index == config.num_hidden_layers - 1:
            x = graph.op("Gather", x, graph.integers([0]), axis=1)
        mixed = graph.attend(linear(x, at + names.q), k, v)
        x = add_and_norm(x, linear(mixed, at + names.out), at + names.attention_norm)
        up = graph.activate(linear(x, at + names.up, inner), config.hidden_act)
        x = add_and_norm(x, linear(up, at + names.down, size, inner), at + names.mlp_norm)
    return x


def _skipping_padding(graph: Writer, config: Roberta) -> str:
    pad = graph.integers(config.pad_token_id)
    counts = graph.op("Cast", graph.op("Not", graph.op("Equal", IDS, pad)), to=TensorProto.INT64)
    return graph.op(
        "Add", graph.op("Mul", graph.op("CumSum", counts, graph.integers(1)), counts), pad
    )


def _modern_bert(graph: Writer, config: ModernBert, tensors: Tensors) -> str:
    size, inner = config.hidden_size, config.intermediate_size

    def norm(x: str, name: str) -> str:
        return graph.norm(x, tensors.norm(name, size, config.norm_eps, config.norm_bias))

    def parts(x: str, name: str, count: int, width: int, has_bias: bool) -> list[str]:
        layer = tensors.linear(name, count * width, size, has_bias)
        return [graph.linear(x, layer, slice(n * width, (n + 1) * width)) for n in range(count)]

    ropes = {slides: _rope(graph, config, config.theta(slides)) for slides in (False, True)}
    window = _window(graph, config.local_attention // 2)
    table = tensors.read("embeddings.tok_embeddings.weight", config.vocab_size, size)
    x = norm(graph.look_up(table, IDS), "embeddings.norm")
    for index in range(config.num_hidden_layers):
        at, slides = f"layers.{index}.", config.slides(index)
        read = norm(x, f"{at}attn_norm") if index else x
        q, k, v = parts(read, f"{at}attn.Wqkv", 3, size, config.attention_bias)
        q, k = graph.rotate(q, *ropes[slides]), graph.rotate(k, *ropes[slides])
        mixed = graph.attend(q, k, v, window if slides else "")
        x = graph.op("Add", x, *parts(mixed, f"{at}attn.Wo", 1, size, config.attention_bias))
        up, gate = parts(norm(x, f"{at}mlp_norm"), f"{at}mlp.Wi", 2, inner, config.mlp_bias)
        gated = graph.op("Mul", graph.activate(up, config.hidden_activation), gate)
        down = tensors.linear(f"{at}mlp.Wo", size, inner, config.mlp_bias)
        x = graph.op("Add", x, graph.linear(gated, down))
    return norm(x, "final_norm")


def _rope(graph: Writer, config: ModernBert, theta: float) -> tuple[str, str]:
    head_size = min(config.hidden_size // config.num_attention_heads, limits.MAX_HEAD_SIZE)
    positions = np.arange(min(config.positions, limits.MAX_EMBEDDING_CONTEXT_TOKENS))
    angles = np.outer(positions, theta ** -(np.arange(0, head_size, 2) / head_size))
    return graph.floats(np.cos(angles)), graph.floats(np.sin(angles))


def _window(graph: Writer, reach: int) -> str:
    """[1, 1, query, key]: what is added to the scores, so that a token sees only its neighbours."""
    tokens = graph.op("Gather", graph.op("Shape", IDS), graph.integers(1))
    places = graph.op("Range", graph.integers(0), tokens, graph.integers(1))
    rows = graph.op("Unsqueeze", places, graph.integers([0, 1, 3]))
    distances = graph.op("Abs", graph.op("Sub", rows, places))
    is_far = graph.op(
        "Cast", graph.op("Greater", distances, graph.integers(reach)), to=TensorProto.FLOAT
    )
    return graph.op("Mul", is_far, graph.floats(np.array([MASKED], np.float32)))
