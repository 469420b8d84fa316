"""The encoders that Sublet serves, each as the keys of its config.json that it reads."""

from typing import Annotated, ClassVar, Literal, NamedTuple

import msgspec
from msgspec import Meta

from sublet import limits
from sublet.models.family import AttentionKinds, Epsilon, refusal
from sublet.models.rope import Factor
from sublet.models.spec import Positions, VocabSize, Width

Layers = Annotated[int, Meta(ge=1, le=limits.MAX_LAYERS)]
Activation = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu"]


class Names(NamedTuple):
    """Of a layer's modules, after `layer` and its number."""

    layer: str = "encoder.layer"
    q: str = "attention.self.query"
    k: str = "attention.self.key"
    v: str = "attention.self.value"
    out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


class Encoder(msgspec.Struct, kw_only=True):
    """The defaults are transformers'."""

    vocab_size: VocabSize = 30_522
    hidden_size: Width = 768
    intermediate_size: Width = 3072
    num_hidden_layers: Layers = 12
    num_attention_heads: Width = 12
    max_position_embeddings: Positions = 512

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise refusal("its hidden size must be a multiple of its number of heads")

    @property
    def positions(self) -> int:
        return self.max_position_embeddings


class Bert(Encoder, kw_only=True):
    names: ClassVar[Names] = Names()
    # A classifier's two layers, and the activation between them.
    head: ClassVar[tuple[str, Literal["tanh", "relu"], str]] = (
        "pooler.dense",
        "tanh",
        "classifier",
    )

    hidden_act: Activation = "gelu"
    layer_norm_eps: Epsilon = 1e-12
    type_vocab_size: Annotated[int, Meta(ge=0, le=limits.MAX_VOCAB_SIZE)] = 2
    position_embedding_type: Literal["absolute"] = "absolute"


class Roberta(Bert, kw_only=True):
    """Its positions count on from its padding token's id, and skip that token."""

    head = ("classifier.dense", "tanh", "classifier.out_proj")

    vocab_size: VocabSize = 50_265
    pad_token_id: Annotated[int, Meta(ge=0, le=limits.MAX_VOCAB_SIZE)] = 1

    @property
    def positions(self) -> int:
        return max(1, self.max_position_embeddings - self.pad_token_id - 1)


class DistilBert(Bert, kw_only=True):
    names = Names(
        layer="transformer.layer",
        q="attention.q_lin",
        k="attention.k_lin",
        v="attention.v_lin",
        out="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
    )
    head = ("pre_classifier", "relu", "classifier")

    hidden_size: Width = msgspec.field(default=768, name="dim")
    intermediate_size: Width = msgspec.field(default=3072, name="hidden_dim")
    num_hidden_layers: Layers = msgspec.field(default=6, name="n_layers")
    num_attention_heads: Width = msgspec.field(default=12, name="n_heads")
    hidden_act: Activation = msgspec.field(default="gelu", name="activation")
    type_vocab_size: int = 0


class ModernRope(msgspec.Struct, forbid_unknown_fields=True):
    rope_type: Literal["default"] = "default"
    rope_theta: Factor | None = None


class ModernBert(Encoder, kw_only=True):
    vocab_size: VocabSize = 50_368
    intermediate_size: Width = 1152
    num_hidden_layers: Layers = 22
    max_position_embeddings: Positions = 8192
    hidden_activation: Activation = "gelu"
    norm_eps: Epsilon = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Positions = 128  # a token sees half as many on each side
    layer_types: AttentionKinds | None = None
    global_attn_every_n_layers: Width = 3
    rope_parameters: dict[Literal["full_attention", "sliding_attention"], ModernRope] = {}
    rope_scaling: None = None
    global_rope_theta: Factor = 160_000.0  # these two are the spelling before transformers 5
    local_rope_theta: Factor | None = 10_000.0
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_bias: bool = False
    classifier_activation: Literal["gelu", "relu", "tanh"] = "gelu"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise refusal(f"layer_types must list all {self.num_hidden_layers} layers")

    def slides(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == "sliding_attention"
        return index % self.global_attn_every_n_layers != 0

    def theta(self, slides: bool) -> float:
        rope = self.rope_parameters.get("sliding_attention" if slides else "full_attention")
        older = (slides and self.local_rope_theta) or self.global_rope_theta
        return (rope and rope.rope_theta) or older


ENCODERS: dict[str, type[Bert | ModernBert]] = {
    "bert": Bert,
    "camembert": Roberta,
    "distilbert": DistilBert,
    "modernbert": ModernBert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}
