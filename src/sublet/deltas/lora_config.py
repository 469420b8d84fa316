"""adapter_config.json: its keys, and the modules that PEFT applies them to."""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from sublet import limits
from sublet.deltas.lora_files import is_mlx, open_adapter
from sublet.deltas.patterns import first_matches
from sublet.errors import InvalidInput
from sublet.loader.checkpoint import unwrapped
from sublet.loader.files import parse, read_json
from sublet.models.spec import Module
from sublet_client.folders import ADAPTER_CONFIG, MODULES, quoted

EMBED_MODULE, HEAD_MODULE = "model.embed_tokens", "lm_head"
TABLES = (EMBED_MODULE, HEAD_MODULE)  # the modules with a row for each token
TABLE_NAMES = ("embed_tokens", "lm_head")

# These matter only to training or to PEFT's own bookkeeping. The settings of an initialisation
# stay in the file after it is converted, when `init_lora_weights` no longer asks for it.
INERT_KEYS = {
    "astra_config",
    "auto_mapping",
    "corda_config",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_core",
    "qalora_group_size",
    "revision",
    "runtime_config",
}
# With INERT_KEYS and the fields of Config, these are all the keys that PEFT has up to NEWEST_PEFT.
OTHER_MATHEMATICS = {
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "megatron_config",
    "monteclora_config",
    "use_bdlora",
    "use_qalora",
    "velora_config",
}
NEWEST_PEFT = (0, 22, 0)
VERSION = re.compile(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})")
FORK_SWITCH = re.compile(r"use_[a-z]*ra")  # as PEFT's forks name theirs, such as use_mora
TRAINERS_NOTE = re.compile(r"_|(unsloth|axolotl|llamafactory|swift|trl)_|lorap_|lora_dtype$")
PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
CONVERTIBLE_INITS = ("pissa", "olora", "corda", "astra", "lora_ga")
# Unsloth's note of how lora_B orders the experts of a stack. PEFT's own way is the first.
B_LAYOUT, BY_RANK, BY_EXPERT = "lora_B_layout", "rank_major", "grouped_by_expert"

GENERATES, CLASSIFIES, EMBEDS = "CAUSAL_LM", "SEQ_CLS", "FEATURE_EXTRACTION"

FUSE = "Make it a whole model with mlx_lm.fuse --dequantize, and deploy that."

Rank = Annotated[int, Meta(ge=1, le=limits.MAX_LORA_RANK)]
Alpha = Annotated[float, Meta(ge=-1e9, le=1e9)]
Pattern = Annotated[str, Meta(max_length=limits.MAX_PATTERN_CHARS)]
Patterns = Annotated[list[Pattern], Meta(max_length=limits.MAX_PATTERNS)]
PatternSet = Annotated[frozenset[Pattern], Meta(max_length=limits.MAX_PATTERNS)]
Tokens = list[Annotated[int, Meta(ge=0, lt=limits.MAX_VOCAB_SIZE)]]


class Config(msgspec.Struct, kw_only=True):
    """The defaults are PEFT's."""

    peft_type: str
    peft_version: Any = "0.0.0"  # PEFT has written it since 0.18
    task_type: str = GENERATES
    base_model_name_or_path: str | None = None
    init_lora_weights: bool | str = True
    r: Rank = 8
    lora_alpha: Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[Pattern, Rank] = {}
    alpha_pattern: dict[Pattern, Alpha] = {}
    target_modules: Pattern | Patterns = msgspec.field(default_factory=lambda: ["q_proj", "v_proj"])
    target_parameters: PatternSet = frozenset()
    b_layout: str = msgspec.field(default=BY_RANK, name=B_LAYOUT)  # empty if it cannot be told
    exclude_modules: Pattern | Patterns = []
    layers_to_transform: int | list[int] = []
    layers_pattern: Pattern | Patterns = []
    use_dora: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"  # the saved tensors say the rest
    lora_bias: bool = False
    modules_to_save: Patterns = []
    trainable_token_indices: Tokens | dict[Pattern, Tokens] = []
    ensure_weight_tying: bool = False


class MlxParameters(msgspec.Struct):
    rank: Rank
    scale: Alpha


class MlxConfig(msgspec.Struct):
    """mlx-lm saves every argument of the run. Only these bear on what the adapter computes."""

    lora_parameters: MlxParameters
    model: str | None = None


class LowRank(NamedTuple):
    rank: int
    factor: float


class Targets(NamedTuple):
    """What a config trains in one architecture, by module name."""

    low_rank: dict[str, LowRank]
    whole: set[str]  # modules_to_save
    tokens: dict[str, list[int]]
    tied_whole: bool  # the embedding and the head were trained as one matrix


def read_config(folder: Path) -> Config:
    raw = read_json(folder / ADAPTER_CONFIG)
    raw = {key: value for key, value in raw.items() if value is not None}
    if is_mlx(folder):
        return _from_mlx(raw, list(open_adapter(folder).shapes))
    if raw.get("peft_type", "LORA") != "LORA":
        raise InvalidInput(
            f"{ADAPTER_CONFIG} has the peft_type {quoted([str(raw['peft_type'])])}, and only "
            "'LORA' is supported."
        )
    if raw.get("target_parameters"):
        raw = {"target_modules": []} | raw | {B_LAYOUT: _b_layout(raw)}
    _check_other_keys(raw)
    config = parse(ADAPTER_CONFIG, raw, Config)
    if config.task_type not in (GENERATES, CLASSIFIES, EMBEDS):
        raise InvalidInput(
            f"{ADAPTER_CONFIG} has the task_type {quoted([config.task_type])}, and only "
            f"{quoted([GENERATES, CLASSIFIES, EMBEDS])} are supported."
        )
    # PEFT needs no task_type, and trains the same with the wrong one.
    if "score" in config.modules_to_save:
        config.task_type = CLASSIFIES
    elif "task_type" not in raw and (folder / MODULES).exists():
        config.task_type = EMBEDS
    _check_init(str(config.init_lora_weights))
    return config


def find_targets(
    config: Config, modules: dict[str, Module], spelled: dict[str, str], tied_head: bool
) -> Targets:
    """`spelled` has each module's name as the trainer knew it, which the config's patterns use."""
    matrices = {spelled[name]: name for name, module in modules.items() if module.is_matrix}
    saved = set(config.modules_to_save)
    whole = {
        name for name in modules if any(_tails(part) & saved for part in _lineage(spelled[name]))
    }
    adapted = _named(config.target_modules, "target_modules", matrices)
    adapted -= _other_layers(config, adapted)
    adapted -= _named(config.exclude_modules, "exclude_modules", matrices)
    keeps_tied = config.ensure_weight_tying and tied_head
    tied_whole = keeps_tied and _mentions_table(config.modules_to_save)
    if tied_whole:
        whole.update(TABLES)
    elif keeps_tied and _mentions_table(config.target_modules):
        adapted.update(TABLES)
    if config.task_type != GENERATES:  # its model has no such module
        whole.discard(HEAD_MODULE)
        adapted.discard(HEAD_MODULE)
    adapted -= whole
    names = {own: name for own, name in matrices.items() if name in adapted} | {
        f"{own}.weight": name
        for own, name in matrices.items()
        if name not in TABLES and targets_parameter(config, f"{own}.weight")
    }
    low_rank = {names[own]: rank for own, rank in rank_modules(config, list(names)).items()}
    return Targets(low_rank, whole, _tokens(config), tied_whole)


def targets_parameter(config: Config, name: str) -> bool:
    return not config.target_parameters.isdisjoint(_tails(name))


def peft_release(version: object) -> tuple[int, ...] | None:
    return tuple(map(int, match.groups())) if (match := VERSION.match(str(version))) else None


def _b_layout(raw: dict[str, Any]) -> str:
    """Unsloth notes it at several depths, and used its own order before it noted any."""
    text = json.dumps(raw)
    noted = set(re.findall(rf'"{B_LAYOUT}": "(\w*)"', text))
    if not noted and not re.search(r'"unsloth_\w+": ', text):
        return BY_RANK
    return str(noted.pop()) if len(noted) == 1 else ""


def _from_mlx(raw: dict[str, Any], tensors: list[str]) -> Config:
    """Its targets are the modules that have tensors, since it leaves any other unchanged."""
    kind = raw.get("fine_tune_type", "lora")
    if kind not in ("lora", "dora"):
        raise InvalidInput(f"{ADAPTER_CONFIG} has the fine_tune_type {quoted([str(kind)])}. {FUSE}")
    if "lora_layers" in raw:
        raise InvalidInput(
            f"{ADAPTER_CONFIG} has lora_layers, so it is from an mlx-lm of 2024 or before, whose "
            f"releases scaled adapters in different ways. Use the one that trained it: {FUSE}"
        )
    modules = [name.removesuffix(".lora_A.weight") for name in tensors if ".lora_A." in name]
    if EMBED_MODULE in modules:
        raise InvalidInput(f"mlx-lm's LoRA on the embedding is not supported. {FUSE}")
    mlx = parse(ADAPTER_CONFIG, raw, MlxConfig)
    return Config(
        peft_type="LORA",
        base_model_name_or_path=mlx.model,
        r=mlx.lora_parameters.rank,
        lora_alpha=mlx.lora_parameters.scale * mlx.lora_parameters.rank,
        target_modules=modules,
        use_dora=kind == "dora",
    )


def _check_other_keys(raw: dict[str, Any]) -> None:
    """A key is a trainer's note, which PEFT ignores too, if the PEFT that saved it had no such."""
    known = INERT_KEYS.union(Config.__struct_encode_fields__)
    others = [key for key, value in raw.items() if key not in known and _is_on(value)]
    if settings := [
        key for key in others if key in OTHER_MATHEMATICS or FORK_SWITCH.fullmatch(key)
    ]:
        raise InvalidInput(
            f"{ADAPTER_CONFIG} has settings that Sublet does not implement: {quoted(settings)}."
        )
    version = str(raw.get("peft_version", "0.0.0"))
    release = peft_release(version)
    if not {"r", "lora_alpha"} <= raw.keys():
        doubt = "It lacks r or lora_alpha, so PEFT did not write it"
    elif release is None or release > NEWEST_PEFT:
        newest = ".".join(map(str, NEWEST_PEFT))
        doubt = f"It is from PEFT {quoted([version])}, and Sublet knows the keys up to {newest}"
    else:
        return
    if unknown := [key for key in others if not TRAINERS_NOTE.match(key)]:
        raise InvalidInput(
            f"{ADAPTER_CONFIG} has {quoted(unknown)}, which may change what the adapter computes. "
            f"{doubt}. Remove each key that is only a note, or matters only to training."
        )


def _is_on(value: Any) -> bool:
    return value is not False and value not in ("", [], {})


def _check_init(init: str) -> None:
    if init.lower() in PLAIN_INITS:
        return
    setting = f"{ADAPTER_CONFIG} has the init_lora_weights {quoted([init])}"
    altered = f"{setting}, so the adapter assumes altered base weights."
    if init.lower().startswith(CONVERTIBLE_INITS):
        raise InvalidInput(
            f"{altered} Convert it to plain LoRA with PEFT: save_pretrained(folder, "
            "path_initial_model_for_weight_conversion=<the adapter as saved before training>)."
        )
    if init.lower() == "loftq":
        raise InvalidInput(
            f"{altered} Convert it to a whole model with PEFT's merge_and_unload(), or add the "
            "base model that LoftQ wrote as a backbone and set init_lora_weights to true."
        )
    raise InvalidInput(f"{setting}, which Sublet does not implement.")


def _named(selector: str | list[str], key: str, names: dict[str, str]) -> set[str]:
    """A list names modules by the ends of their paths; a string is a regular expression."""
    if isinstance(selector, list):
        listed = set(map(unwrapped, selector))
        return {name for own, name in names.items() if _tails(own) & listed}
    if selector.lower() == "all-linear":
        return set(names.values()).difference(TABLES)
    return {names[own] for own in first_matches(key, [selector], names, method="fullmatch")}


def _other_layers(config: Config, names: set[str]) -> set[str]:
    """What layers_to_transform leaves out. It spares modules that are named in full."""
    layers, patterns = config.layers_to_transform, config.layers_pattern
    targets = config.target_modules
    if layers == [] or (isinstance(targets, str) and targets.lower() != "all-linear"):
        return set()
    kept = {f"model.layers.{layer}" for layer in ([layers] if isinstance(layers, int) else layers)}
    inside = {name for name in names if kept.intersection(_lineage(name))}
    if patterns:
        patterns = [patterns] if isinstance(patterns, str) else patterns
        inside = set(first_matches("layers_pattern", patterns, inside, r"(?:^|.*?\.){}\.\d+\."))
    return names.difference(inside, targets if isinstance(targets, list) else [])


def _mentions_table(selector: str | list[str]) -> bool:
    """PEFT's own test, which looks at the last part of a name only."""
    if isinstance(selector, str):
        return bool(first_matches("target_modules", [selector], TABLE_NAMES, method="fullmatch"))
    return any(name.rpartition(".")[2] in TABLE_NAMES for name in selector)


def rank_modules(config: Config, names: list[str]) -> dict[str, LowRank]:
    template = r"(.*\.)?({})$"
    ranks = first_matches("rank_pattern", config.rank_pattern, names, template)
    alphas = first_matches("alpha_pattern", config.alpha_pattern, names, template)
    low_rank = {}
    for name in names:
        rank = config.rank_pattern[ranks[name]] if name in ranks else config.r
        alpha = config.alpha_pattern[alphas[name]] if name in alphas else config.lora_alpha
        low_rank[name] = LowRank(rank, alpha / (math.sqrt(rank) if config.use_rslora else rank))
    return low_rank


def _tokens(config: Config) -> dict[str, list[int]]:
    indices = config.trainable_token_indices
    if isinstance(indices, list):
        return {EMBED_MODULE: indices} if indices else {}
    if unknown := indices.keys() - set().union(*map(_tails, TABLES)):
        raise InvalidInput(
            f"{ADAPTER_CONFIG}: trainable_token_indices names {quoted(sorted(unknown))}, and only "
            f"{quoted(TABLE_NAMES)} have tokens."
        )
    return {name: indices[key] for name in TABLES for key in indices if key in _tails(name)}


def _tails(name: str) -> set[str]:
    """a.b.c gives a.b.c, b.c and c."""
    parts = name.split(".")
    return {".".join(parts[start:]) for start in range(len(parts))}


def _lineage(name: str) -> list[str]:
    """a.b.c gives a, a.b and a.b.c."""
    parts = name.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]
