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
from sublet.models.rope import KNOWN_KEYS, OPTIONAL_KEYS, ORIGINAL, ROPE_KEYS, Factor, Rope, Share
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
    other_classes: ClassVar[tuple[str, ...]] = ()  # that its published configs name
    adopted_code: ClassVar[str | None] = None  # in an auto_map, and now a part of transformers
    quantisations: ClassVar[tuple[str, ...]] = ()  # whose tensors a Checkpoint reads for it
    names: ClassVar[Names] = Names()
    neutral_values: ClassVar[dict[str, tuple[Any, ...]]] = NEUTRAL_VALUES
    has_windows: ClassVar[bool] = False
    default_rope: ClassVar[dict[str, Any]] = {}  # where the config has no rope_parameters
    # Of RoPE's settings, besides those of its type: the ones that it reads, and that it may ignore.
    rope_keys: ClassVar[tuple[str, ...]] = ()
    harmless_rope_keys: ClassVar[tuple[str, ...]] = ()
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
            max_positions=self.positions(),
            tied_head=self.tie_word_embeddings,
            layers=tuple(map(self.layer, range(self.num_hidden_layers))),
            norm_epsilon=self.rms_norm_eps,
            norm_offset=self.norm_offset,
            multipliers=self.multipliers(),
            names=self.names,
        )
        if len(architecture.short_tokens) > 1:
            raise refusal(f"all layers with LongRoPE must have one {ORIGINAL}")
        if (count := sum(experts.count for experts in architecture.experts)) > limits.MAX_EXPERTS:
            raise refusal(f"it has {count:,} experts in all. The limit is {limits.MAX_EXPERTS:,}")
        return architecture

    def positions(self) -> int:
        return min(self.full_rope().positions(self.max_position_embeddings), limits.MAX_POSITIONS)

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
        if rope := self.rope(index):
            pairs = -(-rope.columns(head_size) // 2)
            if not pairs:
                raise refusal("partial_rotary_factor leaves no column of a head to turn")
            for key in ("short_factor", "long_factor") if rope.rope_type == "longrope" else ():
                if len(getattr(rope, key)) != pairs:
                    raise refusal(f"{key} must have {pairs} numbers")
        window = self.window() if self.slides(index) else None
        return Attention(
            heads=heads, kv_heads=kv_heads, head_size=head_size, rope=rope, window=window
        )

    def window(self) -> int | None:
        """Of the layers that slide. One that holds the whole context is none."""
        if not self.sliding_window or self.sliding_window >= self.positions():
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

    def refuse_mixed_layers(self) -> None:
        if self.window() and "full_attention" in (self.layer_types or ()):
            # transformers would give every layer the window, whatever the list says.
            raise refusal(f"it sets layer_types, which {self.model_class} does not have")

    def rope(self, index: int) -> Rope | None:
        return self.full_rope()

    def full_rope(self) -> Rope:
        """That of the layers that see the whole context."""
        key = "rope_scaling" if self.rope_scaling else "rope_parameters"
        given = self.default_rope if self.rope_parameters is None else self.rope_parameters
        return self.read_rope(key, self.rope_scaling or given, self.rope_theta)

    def read_rope(self, key: str, given: dict[str, Any] | None, theta: float | None) -> Rope:
        settings = {name: value for name, value in (given or {}).items() if value is not None}
        kind = str(settings.setdefault("rope_type", settings.pop("type", "default")))
        if kind not in ROPE_KEYS:
            implemented = ", ".join(map(repr, ROPE_KEYS))
            raise BeyondEngine(
                f"config.json: {key} has the type {kind[:80]!r}. Sublet implements {implemented}."
            )
        settings.setdefault("rope_theta", theta)
        settings[ORIGINAL] = original = self.original_max_position_embeddings or settings.get(
            ORIGINAL,
            self.max_position_embeddings,  # at the top it comes first, unlike theta
        )
        if kind in ("yarn", "longrope") and isinstance(original, int | float) and original > 0:
            settings.setdefault("factor", self.max_position_embeddings / original)
        if missing := [name for name in ROPE_KEYS[kind] if name not in settings]:
            raise refusal(f"{kind} RoPE scaling needs a {missing[0]}")
        if settings.get("partial_rotary_factor") == 1:
            del settings["partial_rotary_factor"]
        read = {"rope_type", "rope_theta", *self.rope_keys}
        read.update(ROPE_KEYS[kind], OPTIONAL_KEYS.get(kind, ()))
        if unknown := sorted(settings.keys() - read - KNOWN_KEYS - {*self.harmless_rope_keys}):
            raise BeyondEngine(
                f"config.json: {key} has {unknown[0][:80]!r}, which is not implemented for "
                f"{self.model_class}."
            )
        settings = {name: value for name, value in settings.items() if name in read}
        try:
            return msgspec.convert(settings, Rope)
        except msgspec.ValidationError as error:
            cause = repr(str(error).replace("`$.", "`")[:300])[1:-1]
            raise refusal(f"{key}: {cause}") from None

    def experts(self, count: int, per_token: int, size: int, normalised: bool = True) -> Experts:
        if per_token > count:
            raise refusal(f"num_experts_per_tok ({per_token}) is more than the {count} experts")
        self.refuse_mixed_layers()
        return Experts(count=count, per_token=per_token, size=size, normalised=normalised)

    def keys_for_vllm(self) -> dict[str, Any]:
        """What vLLM needs in config.json to compute as transformers does."""
        return {}

    @staticmethod
    def as_published(tensors: Tensors) -> Tensors:
        """One layer's tensors, where the hub has other names than those of tensor_names.py."""
        return tensors


class PartialRope(Family, kw_only=True):
    """A family whose RoPE may turn only the first columns of a head."""

    rope_keys = ("partial_rotary_factor",)

    partial_rotary_factor: Share = 1.0

    def read_rope(self, key: str, given: dict[str, Any] | None, theta: float | None) -> Rope:
        share = {"partial_rotary_factor": self.partial_rotary_factor}
        return super().read_rope(key, share | (given or {}), theta)


class TwoRopes(Family, kw_only=True):
    """A family whose layers with a window have a RoPE of their own."""

    has_windows = True

    def sliding_theta(self) -> float | None:
        raise NotImplementedError

    def rope(self, index: int) -> Rope:
        if not self.slides(index):
            return self.full_rope()
        given = self.rope_of("sliding_attention")
        return self._read_nested("rope_parameters", given, self.sliding_theta())

    def full_rope(self) -> Rope:
        given = self.rope_of("full_attention") | (self.rope_scaling or {})
        if given.get("type", given.get("rope_type")) != given.get("rope_type"):
            raise refusal(
                f"rope_scaling has a type, which {self.model_class} reads only as rope_type"
            )
        key = "rope_scaling" if self.rope_scaling else "rope_parameters"
        return self._read_nested(key, given, self.rope_theta)

    def rope_of(self, kind: str) -> dict[str, Any]:
        parameters = self.rope_parameters or self.default_rope
        if not all(
            key in ("full_attention", "sliding_attention") and isinstance(value, dict | None)
            for key, value in parameters.items()
        ):
            raise refusal("rope_parameters must hold full_attention's and sliding_attention's")
        return parameters.get(kind) or {"rope_type": "default"}

    def _read_nested(self, key: str, given: dict[str, Any], theta: float | None) -> Rope:
        """transformers passes over two settings here that it reads in other families."""
        rope = self.read_rope(key, given, theta)
        if not rope.truncate:
            raise refusal(f"{key} sets truncate, which {self.model_class} does not have")
        at_top = self.original_max_position_embeddings
        if ORIGINAL in ROPE_KEYS[rope.rope_type] and at_top not in (None, given.get(ORIGINAL)):
            raise refusal(f"{ORIGINAL} must be in {key}, and not beside it")
        return rope


def refusal(cause: str) -> InvalidInput:
    return InvalidInput(f"config.json: {cause}.")
