"""config.json as an Architecture, read the way transformers reads it.

transformers ignores keys that it does not know, and real checkpoints are full of them, so they
pass here too. Those that ask for other mathematics are refused by name.
"""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from sublet import limits
from sublet.errors import InvalidInput
from sublet.loader.files import (
    CONVERT_QUANTISED,
    MODEL_CONFIG,
    QUANTISER_FILES,
    parse,
    quoted,
    read_json,
)
from sublet.loader.rope import ROPE_KEYS, Factor, Rope
from sublet.models.families import FAMILIES, Family
from sublet.models.spec import Architecture, Experts, Multipliers

Width = Annotated[int, Meta(ge=1, le=limits.MAX_LAYER_WIDTH)]
Positions = Annotated[int, Meta(ge=1, le=limits.MAX_POSITIONS)]
Multiplier = Annotated[float, Meta(ge=1e-6, le=1e6)]

# Settings that a family may lack, each with the values, null aside, that switch it off.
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
QUANTISATION_KEYS = ("quantization_config", "quantization", "compression_config")
QUANTISATION_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "bitsandbytes": "bitsandbytes"}


class BeyondEngine(InvalidInput):
    """The checkpoint may be sound, but our engine does not implement it."""


class Config(msgspec.Struct, kw_only=True):
    model_type: str
    vocab_size: Annotated[int, Meta(ge=1, le=limits.MAX_VOCAB_SIZE)]
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Annotated[int, Meta(ge=1, le=limits.MAX_LAYERS)]
    num_attention_heads: Width
    num_key_value_heads: Width | None = None
    head_dim: Width | None = None
    max_position_embeddings: Positions
    rms_norm_eps: Annotated[float, Meta(gt=0, le=1)] = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: Factor | None = 10_000.0  # null where rope_parameters has it
    original_max_position_embeddings: Factor | None = None
    rope_scaling: dict[str, Any] | None = None  # the spelling before transformers 5
    rope_parameters: dict[str, Any] | None = None
    sliding_window: Positions | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None


class ExpertConfig(msgspec.Struct, kw_only=True):
    num_local_experts: Width = 8
    num_experts: Width | None = None  # another spelling
    num_experts_per_tok: Width = 2


class QwenExpertConfig(msgspec.Struct, kw_only=True):
    moe_intermediate_size: Width = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Width = 1
    mlp_only_layers: set[int] | None = None


class GraniteConfig(msgspec.Struct, kw_only=True):
    attention_multiplier: Multiplier = 1.0
    embedding_multiplier: Multiplier = 1.0
    logits_scaling: Multiplier = 1.0
    residual_multiplier: Multiplier = 1.0


def read_architecture(folder: Path) -> Architecture:
    raw = read_json(folder / MODEL_CONFIG)
    if method := quantisation_of(folder, raw).get("quant_method"):
        name = QUANTISATION_NAMES.get(method, quoted([method]))
        raise BeyondEngine(
            f"Checkpoints quantised with {name} are not supported. {CONVERT_QUANTISED}"
        )
    family = _family(raw)
    _refuse_other_mathematics(raw, family)
    raw = family.defaults | raw
    config = parse(MODEL_CONFIG, raw, Config)
    kv_heads, head_size = _head_shape(config)
    has_bias = config.attention_bias and "attention_bias" in family.features
    rope = _rope(config)
    return Architecture(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_epsilon=config.rms_norm_eps,
        max_positions=config.max_position_embeddings,
        rope_frequencies=rope.frequencies(head_size),
        rope_settings=rope.settings(),
        windows=_windows(config, family),
        tied_head=config.tie_word_embeddings,
        qkv_bias=has_bias or config.model_type == "qwen2",
        out_bias=has_bias,
        mlp_bias=config.mlp_bias and "mlp_bias" in family.features,
        qk_norm=config.model_type.startswith("qwen3"),
        experts=_experts(raw, config) if "num_experts" in family.features else None,
        multipliers=_multipliers(raw, family, head_size),
    )


def quantisation_of(folder: Path, raw: dict[str, Any]) -> dict[str, Any]:
    """The quantiser's settings, with their `quant_method`. Empty for plain weights."""
    for key in QUANTISATION_KEYS:
        if settings := raw.get(key):
            settings = settings if isinstance(settings, dict) else {}
            implied = "bitsandbytes" if "load_in_8bit" in settings else key
            return settings | {"quant_method": str(settings.get("quant_method") or implied).lower()}
    for name, method in QUANTISER_FILES.items():
        if (folder / name).exists():
            return read_json(folder / name) | {"quant_method": method}
    return {}


def _refuse_other_mathematics(raw: dict[str, Any], family: Family) -> None:
    used = [key for key, values in NEUTRAL_VALUES.items() if raw.get(key) not in (None, *values)]
    if keys := [key for key in used if key not in family.features]:
        settings = quoted(f"{key}: {raw[key]}" for key in keys)
        raise BeyondEngine(f"{MODEL_CONFIG} has settings that are not implemented: {settings}.")


def _family(raw: dict[str, Any]) -> Family:
    model_type = str(raw.get("model_type"))
    if model_type not in FAMILIES:
        raise BeyondEngine(
            f"{MODEL_CONFIG} has the model_type {quoted([model_type])}, which is not supported. "
            f"Sublet serves {quoted(FAMILIES)}."
        )
    family = FAMILIES[model_type]
    classes = str(raw.get("architectures") or [family.model_class])
    if repr(family.model_class).lower() not in classes.lower():
        raise InvalidInput(
            f"{MODEL_CONFIG} has the architectures {quoted([classes])}. Of this family, Sublet "
            f"serves only {family.model_class}."
        )
    if "AutoModelForCausalLM" in str(raw.get("auto_map")):
        raise InvalidInput(
            f"{MODEL_CONFIG} has an auto_map, which asks for the model's own code. Sublet runs "
            f"none: remove the key if the model is a plain {family.model_class}."
        )
    return family


def _head_shape(config: Config) -> tuple[int, int]:
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    head_size = config.head_dim or config.hidden_size // heads
    if heads % kv_heads:
        raise InvalidInput(
            f"{MODEL_CONFIG}: num_attention_heads ({heads}) must be a multiple of "
            f"num_key_value_heads ({kv_heads})."
        )
    if head_size % 2 or not 0 < head_size <= limits.MAX_HEAD_SIZE:
        raise InvalidInput(
            f"{MODEL_CONFIG}: head_dim, or hidden_size over num_attention_heads, is {head_size}. "
            f"It must be even, from 2 to {limits.MAX_HEAD_SIZE}."
        )
    return kv_heads, head_size


def _experts(raw: dict[str, Any], config: Config) -> Experts:
    given = parse(MODEL_CONFIG, raw, ExpertConfig)
    count, per_token = given.num_experts or given.num_local_experts, given.num_experts_per_tok
    layers = tuple(range(config.num_hidden_layers))
    size, normalised = config.intermediate_size, True
    if config.model_type == "qwen3_moe":
        qwen = parse(MODEL_CONFIG, raw, QwenExpertConfig)
        step, dense = qwen.decoder_sparse_step, qwen.mlp_only_layers or set()
        layers = tuple(layer for layer in layers[step - 1 :: step] if layer not in dense)
        size, normalised = qwen.moe_intermediate_size, qwen.norm_topk_prob
    if per_token > count:
        raise InvalidInput(
            f"{MODEL_CONFIG}: num_experts_per_tok ({per_token}) is more than the {count} experts."
        )
    if count * len(layers) > limits.MAX_EXPERTS:
        raise InvalidInput(
            f"{MODEL_CONFIG} has {count:,} experts in each of {len(layers)} layers. The limit is "
            f"{limits.MAX_EXPERTS:,} in all."
        )
    return Experts(
        layers=layers, count=count, per_token=per_token, mlp_size=size, normalised=normalised
    )


def _multipliers(raw: dict[str, Any], family: Family, head_size: int) -> Multipliers:
    if "attention_multiplier" not in family.features:
        return Multipliers()
    granite = parse(MODEL_CONFIG, raw, GraniteConfig)
    return Multipliers(
        embedding=granite.embedding_multiplier,
        query=granite.attention_multiplier * math.sqrt(head_size),
        residual=granite.residual_multiplier,
        logits=1 / granite.logits_scaling,
    )


def _windows(config: Config, family: Family) -> tuple[int, ...]:
    layers, window = config.num_hidden_layers, config.sliding_window or 0
    first_sliding = 0
    if config.model_type.startswith("qwen"):
        window *= config.use_sliding_window
    if config.model_type in ("qwen2", "qwen3"):
        first_sliding = config.max_window_layers
    if window >= config.max_position_embeddings:
        window = 0
    if window and "sliding_window" not in family.features:
        raise InvalidInput(
            f"{MODEL_CONFIG} sets sliding_window, which {family.model_class} does not have."
        )
    if config.layer_types is None:
        return tuple(window * (layer >= first_sliding) for layer in range(layers))
    if len(config.layer_types) != layers:
        raise InvalidInput(f"{MODEL_CONFIG}: layer_types must list all {layers} layers.")
    if window and "full_attention" in config.layer_types and "num_experts" in family.features:
        # transformers would give every layer the window, whatever the list says.
        raise InvalidInput(
            f"{MODEL_CONFIG} sets layer_types, which {family.model_class} does not have."
        )
    return tuple(window * (kind == "sliding_attention") for kind in config.layer_types)


def _rope(config: Config) -> Rope:
    key = "rope_scaling" if config.rope_scaling else "rope_parameters"
    given = config.rope_scaling or config.rope_parameters or {}
    settings = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.rope_theta,
        "original_max_position_embeddings": config.max_position_embeddings,
    } | {name: value for name, value in given.items() if value is not None and name != "type"}
    if config.original_max_position_embeddings:  # at the top it comes first, unlike rope_theta
        settings["original_max_position_embeddings"] = config.original_max_position_embeddings
    if settings["rope_type"] not in tuple(ROPE_KEYS):
        raise BeyondEngine(
            f"{MODEL_CONFIG}: {key} has the type {quoted([str(settings['rope_type'])])}. Sublet "
            "implements 'default', 'linear' and 'llama3'."
        )
    return parse(f"{MODEL_CONFIG}, {key}", settings, Rope)
