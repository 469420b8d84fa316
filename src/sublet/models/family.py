"""What families share. docs/families.md says how to add one.

A family is a struct of the keys of config.json that it reads, with transformers' defaults. Its
methods turn those into layer specs. Here they are Llama's, and a family overrides what differs.
"""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta
from numpy.typing import NDArray

from sublet import limits
from sublet.errors import InvalidInput
from sublet.models.rope import ROPE_KEYS, Factor, Rope
from sublet.models.spec import (
    Architecture,
    Attention,
    Experts,
    Layer,
    Mixer,
    Mlp,
    Multipliers,
    Names,
    Positions,
    VocabSize,
    Width,
)

Kind = TypeVar("Kind")
Tensors = dict[str, NDArray[Any]]
Epsilon = Annotated[float, Meta(gt=0, le=1)]
AttentionKinds = list[Literal["full_attention", "sliding_attention"]]

# Settings that change the mathematics, each with the values, null aside, that switch it off. Any
# other value is refused, unless the family reads the key.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "add_cross_attention": (False,),
    "alibi": (False,),
    "attention_chunk_size": (),
    "attention_multiplier": (),
    "attn_logit_softcapping": (0,),
    "clip_qkv": (),
    "dual_chunk_attention_config": ({},),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (0,),
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "llama_4_scaling": ({},),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "no_rope_layers": ([],),
    "num_experts": (0, 1),
    "num_local_experts": (0, 1),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({},),
    "pruned_heads": ({},),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "rope_traditional": (False,),
    "use_bidirectional_attention": (False,),
    "use_mrope": (False,),
}


class BeyondEngine(InvalidInput):
    """The checkpoint may be sound, but our engine does not implement it."""


class Family(msgspec.Struct, kw_only=True):
    model_type: ClassVar[str]
    model_class: ClassVar[str]
    # The model_type and class of each vision or audio model that has this one as its text part.
    wrappers: ClassVar[dict[str, str]] = {}
    names: ClassVar[Names] = Names()
    neutral_values: ClassVar[dict[str, tuple[Any, ...]]] = NEUTRAL_VALUES
    has_windows: ClassVar[bool] = False
    norm_offset: ClassVar[float] = 0.0

    vocab_size: VocabSize
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Annotated[int, Meta(ge=1, le=limits.MAX_LAYERS)]
    num_attention_heads: Width
    num_key_value_heads: Width | None = None
    head_dim: Width | None = None
    max_position_embeddings: Positions = 2048
    rms_norm_eps: Epsilon = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: Factor | None = 10_000.0  # null where rope_parameters has it
    original_max_position_embeddings: Positions | None = None
    rope_scaling: dict[str, Any] | None = None  # the spelling before transformers 5
    rope_parameters: dict[str, Any] | None = None
    sliding_window: Positions | None = None
    layer_types: AttentionKinds | None = None

    def architecture(self) -> Architecture:
        architecture = Architecture(
            family=self.model_type,
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            max_positions=self.max_position_embeddings,
            tied_head=self.tie_word_embeddings,
            layers=tuple(map(self.layer, range(self.num_hidden_layers))),
            norm_epsilon=self.rms_norm_eps,
            norm_offset=self.norm_offset,
            multipliers=self.multipliers(),
            names=self.names,
        )
        if (count := sum(experts.count for experts in architecture.experts)) > limits.MAX_EXPERTS:
            raise refusal(f"it has {count:,} experts in all. The limit is {limits.MAX_EXPERTS:,}")
        return architecture

    def multipliers(self) -> Multipliers:
        return Multipliers()

    def layer(self, index: int) -> Layer:
        return Layer(self.mixer(index), self.mlp(index))

    def mixer(self, index: int) -> Mixer:
        return self.attention(index)

    def mlp(self, index: int) -> Mlp | Experts:
        return Mlp(size=self.intermediate_size)

    def attention(self, index: int) -> Attention:
        heads = self.num_attention_heads
        kv_heads = self.num_key_value_heads or heads
        head_size = self.head_dim or self.hidden_size // heads
        if heads % kv_heads:
            raise refusal(
                f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads "
                f"({kv_heads})"
            )
        if head_size % 2 or not 0 < head_size <= limits.MAX_HEAD_SIZE:
            raise refusal(
                f"head_dim, or hidden_size over num_attention_heads, is {head_size}. It must be "
                f"even, from 2 to {limits.MAX_HEAD_SIZE}"
            )
        window = self.window() if self.slides(index) else None
        return Attention(
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            rope=self.rope(index),
            window=window,
        )

    def window(self) -> int | None:
        """Of the layers that slide. One that holds the whole context is none."""
        if not self.sliding_window or self.sliding_window >= self.max_position_embeddings:
            return None
        if not self.has_windows:
            raise refusal(f"it sets sliding_window, which {self.model_class} does not have")
        return self.sliding_window

    def slides(self, index: int) -> bool:
        kinds = self.layer_types
        return kinds is None or self.kind_of(index, kinds) == "sliding_attention"

    def kind_of(self, index: int, layer_types: Sequence[Kind]) -> Kind:
        if len(layer_types) != self.num_hidden_layers:
            raise refusal(f"layer_types must list all {self.num_hidden_layers} layers")
        return layer_types[index]

    def rope(self, index: int) -> Rope:
        key = "rope_scaling" if self.rope_scaling else "rope_parameters"
        return self.read_rope(key, self.rope_scaling or self.rope_parameters, self.rope_theta)

    def read_rope(self, key: str, given: dict[str, Any] | None, theta: float | None) -> Rope:
        settings = {name: value for name, value in (given or {}).items() if value is not None}
        kind = str(settings.setdefault("rope_type", settings.pop("type", "default")))
        if kind not in ROPE_KEYS:
            implemented = ", ".join(map(repr, ROPE_KEYS))
            raise BeyondEngine(
                f"config.json: {key} has the type {kind[:80]!r}. Sublet implements {implemented}."
            )
        settings.setdefault("rope_theta", theta)
        original = "original_max_position_embeddings"  # at the top it comes first, unlike theta
        settings[original] = self.original_max_position_embeddings or settings.get(
            original, self.max_position_embeddings
        )
        if missing := [name for name in ROPE_KEYS[kind] if name not in settings]:
            raise refusal(f"{kind} RoPE scaling needs a {missing[0]}")
        if settings.get("partial_rotary_factor") == 1:
            del settings["partial_rotary_factor"]
        for unread in set().union(*ROPE_KEYS.values()).difference(ROPE_KEYS[kind]):
            settings.pop(unread, None)
        try:
            return msgspec.convert(settings, Rope)
        except msgspec.ValidationError as error:
            cause = repr(str(error).replace("`$.", "`")[:300])[1:-1]
            raise refusal(f"{key}: {cause}") from None

    def experts(self, count: int, per_token: int, size: int, normalised: bool = True) -> Experts:
        if per_token > count:
            raise refusal(f"num_experts_per_tok ({per_token}) is more than the {count} experts")
        if self.window() and "full_attention" in (self.layer_types or ()):
            # transformers would give every layer the window, whatever the list says.
            raise refusal(f"it sets layer_types, which {self.model_class} does not have")
        return Experts(count=count, per_token=per_token, size=size, normalised=normalised)

    def keys_for_vllm(self) -> dict[str, Any]:
        """What vLLM reads from config.json, and transformers does not."""
        return {}

    @staticmethod
    def as_published(tensors: Tensors) -> Tensors:
        """One layer's tensors, where the hub has other names than those of tensor_names.py."""
        return tensors


def refusal(cause: str) -> InvalidInput:
    return InvalidInput(f"config.json: {cause}.")
