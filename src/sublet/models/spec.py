"""A model as a list of layer specs, and where each of a checkpoint's modules goes in the engine.

The engine's unit of weight is a param: one matrix, norm or filter. Modules that read the same input
share a param, so that `3.qkv` holds the rows of layer 3's q_proj, k_proj and v_proj. A layer
with experts has `3.router`, and for its expert 5 `3.5.gate_up` and `3.5.down`.

Specs are stored without the fields that have their defaults, so a default must never change.
"""

import itertools
import math
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from sublet import limits
from sublet.models.rope import Rope

EMBED, FINAL_NORM, HEAD = "embed", "norm", "head"
ROUTER, LAYER_EMBED = "router", "layer_embed"
LAYER_INPUTS, LAYER_INPUTS_NORM = "layer_inputs", "layer_inputs_norm"
TABLES = (EMBED, LAYER_EMBED)  # how the params end whose rows are looked up by token
PLAIN_VECTORS = (
    "delta_rate",
    "delta_step",
    "delta_norm",
    "sinks",
    "factor",
)  # which get no norm_offset

Width = Annotated[int, Meta(ge=1, le=limits.MAX_LAYER_WIDTH)]
Positions = Annotated[int, Meta(ge=1, le=limits.MAX_POSITIONS)]
VocabSize = Annotated[int, Meta(ge=1, le=limits.MAX_VOCAB_SIZE)]
HeadSize = Annotated[int, Meta(ge=1, le=limits.MAX_HEAD_SIZE)]
Taps = Annotated[int, Meta(ge=2, le=limits.MAX_CONV_TAPS)]
# "clamped" is gate sigmoid(1.702 gate) (up + 1), with the gate at most 7 and `up` within 7 of 0.
Activation = Literal["silu", "gelu_tanh", "clamped"]
KvBits = Literal[8, 16]


class Spec(msgspec.Struct, frozen=True, omit_defaults=True):
    pass


class Module(NamedTuple):
    param: str
    start: int  # its first row in the param's matrix
    shape: tuple[int, ...]  # (outputs, inputs), a norm's (width,) or a filter's (width, 1, taps)
    has_bias: bool = False

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2


class Names(Spec, frozen=True, kw_only=True):
    """What a family's checkpoints call their modules. Most defaults are Llama's."""

    final_norm: str = "model.norm"
    mixer_norm: str = "input_layernorm"
    qkv: str | None = None  # one module in place of the next three
    q: str = "self_attn.q_proj"
    k: str = "self_attn.k_proj"
    v: str = "self_attn.v_proj"
    q_norm: str = "self_attn.q_norm"
    k_norm: str = "self_attn.k_norm"
    out: str = "self_attn.o_proj"
    conv_in: str = "conv.in_proj"
    conv: str = "conv.conv"
    conv_out: str = "conv.out_proj"
    mixer_output_norm: str = "post_attention_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    gate_up: str | None = None  # one module in place of the next two
    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    mlp_output_norm: str = "post_feedforward_layernorm"


class Paged(NamedTuple):
    """A cache of every token's keys and values, each this wide."""

    width: int


class Windowed(NamedTuple):
    """A cache of the keys and values of the last `window` tokens."""

    width: int
    window: int


class Recurrent(NamedTuple):
    """A state of float32 for each sequence, whatever its length."""

    width: int
    rows: int


class Attention(Spec, frozen=True, kw_only=True, tag="attention"):
    heads: Width
    kv_heads: Width
    head_size: Annotated[int, Meta(ge=2, le=limits.MAX_HEAD_SIZE, multiple_of=2)]
    rope: Rope | None
    window: Positions | None = None  # the tokens that a query sees, its own included
    query_factor: float = 1.0  # besides the usual division by the root of the head size
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    norms_span_heads: bool = False  # all queries are normalised as one, and so are all keys
    gated: bool = False  # each query is followed by the logits of a gate on its head's output
    sinks: bool = False  # each head has a learned score that takes a share of its softmax
    v_norm: bool = False  # with no weights
    keys_are_values: bool = False  # one projection gives both, before their norms
    # It has only queries, and reads the KV of the last layer before it that is otherwise the same.
    shares_kv: bool = False

    @property
    def cache(self) -> Paged | Windowed:
        width = self.kv_heads * self.head_size
        return Windowed(width, self.window) if self.window else Paged(width)

    def modules(self, hidden: int, names: Names) -> dict[str, Module]:
        q, kv = self.heads * self.head_size, self.kv_heads * self.head_size
        head_norms = {
            name: Module(param, 0, (width if self.norms_span_heads else self.head_size,))
            for name, param, width in ((names.q_norm, "q_norm", q), (names.k_norm, "k_norm", kv))
        }
        rows = {names.q: 2 * q if self.gated else q, names.k: kv, names.v: kv}
        if self.shares_kv or self.keys_are_values:
            del rows[names.v]
        if self.shares_kv:
            del rows[names.k], head_norms[names.k_norm]
        return {
            **_stacked("qkv", rows, hidden, self.qkv_bias, names.qkv),
            **(head_norms if self.qk_norm else {}),
            **({"self_attn.sinks": Module("sinks", 0, (self.heads,))} if self.sinks else {}),
            names.out: Module("out", 0, (hidden, q), self.out_bias),
        }


class ShortConv(Spec, frozen=True, kw_only=True, tag="short_conv"):
    """Of the projections B, C and x, it gives C times a causal depthwise convolution of B x."""

    width: Width
    taps: Taps
    bias: bool = False

    @property
    def cache(self) -> Recurrent:
        return Recurrent(self.width, self.taps - 1)

    def modules(self, hidden: int, names: Names) -> dict[str, Module]:
        return {
            names.conv_in: Module("conv_in", 0, (3 * self.width, hidden), self.bias),
            names.conv: Module("conv", 0, (self.width, 1, self.taps), self.bias),
            names.conv_out: Module("out", 0, (hidden, self.width), self.bias),
        }


class DeltaRule(Spec, frozen=True, kw_only=True, tag="delta_rule"):
    """The gated delta rule. Queries, keys and values pass a causal convolution and SiLU, and the
    first two get a length of 1. Then each head updates a matrix S, and reads it:

        S = S exp(-exp(rate) softplus(a + step))
        S = S + key (value - S' key)' sigmoid(b)
        out = S' query / sqrt(key_size)

    `out` is normalised, and multiplied by SiLU of a gate.
    """

    key_heads: Width
    heads: Width  # of values. Neighbours share a query and a key.
    key_size: HeadSize
    value_size: HeadSize
    taps: Taps

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def cache(self) -> Recurrent:
        """Each head's S, then the convolution's last inputs, each padded to whole rows."""
        kept = (self.taps - 1) * -(-self.channels // self.value_size)
        return Recurrent(self.value_size, self.heads * self.key_size + kept)

    def modules(self, hidden: int, names: Names) -> dict[str, Module]:
        """By Qwen3.5's names."""
        width = self.heads * self.value_size
        rows = {"in_proj_qkv": self.channels, "in_proj_b": self.heads, "in_proj_a": self.heads}
        modules = _stacked("conv_in", rows, hidden, bias=False) | {
            "conv1d": Module("conv", 0, (self.channels, 1, self.taps)),
            "A_log": Module("delta_rate", 0, (self.heads,)),
            "dt_bias": Module("delta_step", 0, (self.heads,)),
            "norm": Module("delta_norm", 0, (self.value_size,)),
            "in_proj_z": Module("delta_gate", 0, (width, hidden)),
            "out_proj": Module("out", 0, (hidden, width)),
        }
        return {f"linear_attn.{name}": module for name, module in modules.items()}


class Mlp(Spec, frozen=True, kw_only=True, tag="mlp"):
    size: Width
    activation: Activation = "silu"  # of the gate
    bias: bool = False

    def modules(self, hidden: int, names: Names) -> dict[str, Module]:
        rows = {names.gate: self.size, names.up: self.size}
        return _stacked("gate_up", rows, hidden, self.bias, names.gate_up) | {
            names.down: Module("down", 0, (hidden, self.size), self.bias)
        }


class Experts(Spec, frozen=True, kw_only=True, tag="experts"):
    count: Width
    per_token: Width
    size: Width  # of each one's MLP
    normalised: bool  # the weights of a token's experts are made to add up to 1
    shared_size: Width | None = None  # of one more that every token passes, behind a sigmoid gate
    activation: Activation = "silu"
    bias: bool = False  # in the router too
    # Gemma 4's. The shared expert has no gate. The router and the others each read their own norm
    # of the hidden state, each expert has a learned factor, and both sums are normalised.
    own_norms: bool = False

    def unrouted_modules(self, hidden: int) -> dict[str, Module]:
        """Those that keep their family's names."""
        if not self.shared_size:
            return {}
        prefix = "mlp." if self.own_norms else "mlp.shared_expert."
        shared = {
            name.replace("mlp.", prefix): one._replace(param=f"shared_{one.param}")
            for name, one in Mlp(size=self.shared_size).modules(hidden, Names()).items()
        }
        if not self.own_norms:
            return shared | {"mlp.shared_expert_gate": Module(f"shared_{ROUTER}", 0, (1, hidden))}
        return shared | {
            "post_feedforward_layernorm_1": Module("shared_output_norm", 0, (hidden,)),
            "router.scale": Module("router_norm", 0, (hidden,)),
            "router.proj": Module(ROUTER, 0, (self.count, hidden)),
            "router.per_expert_scale": Module("expert_factor", 0, (self.count,)),
            "pre_feedforward_layernorm_2": Module("experts_norm", 0, (hidden,)),
            "post_feedforward_layernorm_2": Module("experts_output_norm", 0, (hidden,)),
        }

    def modules(self, hidden: int, names: Names) -> dict[str, Module]:
        """By the names of tensor_names.py, whatever the family."""
        one = Mlp(size=self.size, bias=self.bias).modules(hidden, Names())
        router = {"mlp.gate": Module(ROUTER, 0, (self.count, hidden), self.bias)}
        return ({} if self.own_norms else router) | {
            name.replace("mlp.", f"mlp.experts.{expert}."): _within(expert, module)
            for expert in range(self.count)
            for name, module in one.items()
        }


Mixer = Attention | ShortConv | DeltaRule


def has_cache(mixer: Mixer) -> bool:
    """Of its own."""
    return not (isinstance(mixer, Attention) and mixer.shares_kv)


class Layer(Spec, frozen=True):
    """Two blocks, each of which adds to the hidden state what it makes of that state's norm."""

    mixer: Mixer
    mlp: Mlp | Experts
    output_norms: bool = False  # what each block adds is normalised too
    input_norms: bool = True  # without them, a block reads the hidden state as it is
    # Gemma 4's, by its names. A third block gates an input of the layer's own, which is made from
    # the token alone, and a learned factor ends the layer.
    input_size: Width | None = None
    has_factor: bool = False

    def modules(self, hidden: int, names: Names, routed: bool = True) -> dict[str, Module]:
        def norm(name: str, param: str, exists: bool) -> dict[str, Module]:
            return {name: Module(param, 0, (hidden,))} if exists else {}

        return (
            norm(names.mixer_norm, "attention_norm", self.input_norms)
            | self.mixer.modules(hidden, names)
            | norm(names.mixer_output_norm, "mixer_output_norm", self.output_norms)
            | norm(names.mlp_norm, "mlp_norm", self.input_norms)
            | (self.mlp.unrouted_modules(hidden) if isinstance(self.mlp, Experts) else {})
            | (self.mlp.modules(hidden, names) if routed or isinstance(self.mlp, Mlp) else {})
            | norm(names.mlp_output_norm, "mlp_output_norm", self.output_norms)
            | self._input_modules(hidden)
            | ({"layer_scalar": Module("factor", 0, (1,))} if self.has_factor else {})
        )

    def _input_modules(self, hidden: int) -> dict[str, Module]:
        if not self.input_size:
            return {}
        return {
            "per_layer_input_gate": Module("input_gate", 0, (self.input_size, hidden)),
            "per_layer_projection": Module("input_out", 0, (hidden, self.input_size)),
            "post_per_layer_input_norm": Module("input_norm", 0, (hidden,)),
        }

    def active_parameters(self, hidden: int) -> int:
        """The matrix weights that one token is multiplied by."""
        modules = self.modules(hidden, Names(), routed=False).values()
        total = sum(
            math.prod(module.shape)
            for module in modules
            if module.is_matrix and module.param != ROUTER
        )
        if isinstance(self.mlp, Experts):
            total += (self.mlp.count + self.mlp.per_token * 3 * self.mlp.size) * hidden
        return total


class Multipliers(Spec, frozen=True, kw_only=True):
    embedding: float = 1.0
    residual: float = 1.0  # of what each block adds to the hidden state
    logits: float = 1.0


class Foreign(msgspec.Struct, frozen=True, tag="foreign"):
    """All that we know of a model that only vLLM runs."""

    family: str
    vocab_size: int
    max_positions: int
    quantisation: str | None


class Architecture(Spec, frozen=True, kw_only=True, tag="layers"):
    family: str  # the checkpoint's model_type
    vocab_size: VocabSize
    hidden_size: Width
    max_positions: Positions
    tied_head: bool
    layers: Annotated[tuple[Layer, ...], Meta(min_length=1, max_length=limits.MAX_LAYERS)]
    norm_epsilon: float
    norm_offset: float = 0.0  # added to every norm's weights
    multipliers: Multipliers = Multipliers()
    names: Names = Names()
    logit_cap: float | None = None  # a logit becomes cap tanh(logit / cap)
    kv_bits: KvBits = 16  # the operator's choice, and no checkpoint's

    @property
    def layer_input_size(self) -> int | None:
        return self.layers[0].input_size

    @property
    def experts(self) -> list[Experts]:
        """Those of each layer that has some."""
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, Experts)]

    @property
    def short_tokens(self) -> set[int]:
        """That of its layers with LongRoPE, which all agree. It is empty if there is none."""
        ropes = (one.mixer.rope for one in self.layers if isinstance(one.mixer, Attention))
        return {rope.short_tokens for rope in ropes if rope and rope.short_tokens}

    def parameters(self) -> int:
        """All the model's weights, biases aside. A tied head counts once."""
        total = sum(math.prod(module.shape) for module in self.modules().values())
        return total - self.tied_head * self.vocab_size * self.hidden_size

    def active_parameters(self) -> int:
        """The matrix weights that one token is multiplied by, without the head."""
        return sum(layer.active_parameters(self.hidden_size) for layer in self.layers)

    def attention_multiplies(self) -> int:
        """For one pair of a query and a key, in all layers."""
        mixers = (layer.mixer for layer in self.layers)
        return sum(2 * one.heads * one.head_size for one in mixers if isinstance(one, Attention))

    def modules(self, routed: bool = True) -> dict[str, Module]:
        """Every module by its name in a Checkpoint, in order. A tied head is listed too.

        Without `routed`, those that adapters do not name are left out: routers, experts, and the
        layers' own embeddings.
        """
        table = (self.vocab_size, self.hidden_size)
        modules = {"model.embed_tokens": Module(EMBED, 0, table)}
        if size := self.layer_input_size:
            projection = (len(self.layers) * size, self.hidden_size)
            modules["model.per_layer_model_projection"] = Module(LAYER_INPUTS, 0, projection)
            modules["model.per_layer_projection_norm"] = Module(LAYER_INPUTS_NORM, 0, (size,))
        for index, layer in enumerate(self.layers):
            if size and routed:
                own = Module(f"{index}.{LAYER_EMBED}", 0, (self.vocab_size, size))
                modules[f"model.layers.{index}.{LAYER_EMBED}"] = own
            for name, module in layer.modules(self.hidden_size, self.names, routed).items():
                modules[f"model.layers.{index}.{name}"] = _within(index, module)
        modules[self.names.final_norm] = Module(FINAL_NORM, 0, (self.hidden_size,))
        modules["lm_head"] = Module(HEAD, 0, table)
        return modules


def _stacked(
    param: str, rows: dict[str, int], inputs: int, bias: bool, fused: str | None = None
) -> dict[str, Module]:
    """Modules that share a param, or the one that a checkpoint has for them all."""
    rows = {fused: sum(rows.values())} if fused else rows
    starts = itertools.accumulate(rows.values(), initial=0)
    return {
        name: Module(param, start, (count, inputs), bias)
        for (name, count), start in zip(rows.items(), starts, strict=False)
    }


def _within(index: int, module: Module) -> Module:
    return module._replace(param=f"{index}.{module.param}")
