"""What sentence-transformers' files say: its modules, its prompts and its longest input."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from sublet import limits
from sublet.errors import InvalidInput
from sublet.loader import files
from sublet.loader.checkpoint import Checkpoint
from sublet.loader.encoders import Tensors
from sublet.loader.heads import ACTIVATIONS, Activation, Layer
from sublet.loader.packed import Dimension
from sublet.loader.selection import is_export
from sublet_client.folders import (
    MODEL_CONFIG,
    MODEL_WEIGHTS,
    MODULES,
    POOLING_CONFIG,
    SENTENCE_CONFIG,
    SENTENCE_MODEL_CONFIG,
    TOKENIZER_CONFIG,
    Pooling,
    check_name,
    quoted,
)

# By sentence-transformers' names: those of its flags, and then those of its `pooling_mode`.
POOLINGS: dict[str, Pooling] = {
    "cls_token": "cls",
    "mean_tokens": "mean",
    "max_tokens": "max",
    "lasttoken": "last",
    "cls": "cls",
    "mean": "mean",
    "max": "max",
}
LAYERS = ("Dense", "LayerNorm")
ORDER = re.compile(
    r"Transformer( LogitScore|( Pooling( Dense| LayerNorm| Dropout){0,8})?( Normalize)?)"
)
LAYER_NORM_EPSILON = 1e-5

Length = Annotated[float, Meta(ge=1)]  # "no limit" is written as 1e30
Prompt = Annotated[str, Meta(max_length=limits.MAX_DEFAULT_PROMPT_CHARS)]
PromptName = Annotated[str, Meta(max_length=limits.MAX_LABEL_CHARS)]


class Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]

    def file(self, folder: Path, name: str) -> Path:
        """One of its subfolder's, under the name that it has once it has arrived."""
        check_name(flat := f"{self.path}.{name}")
        return folder / flat


class Message(Struct):
    format: Literal["flat", "structured"] = "flat"


class Modalities(Struct):
    message: Message | None = None


class Processing(Struct):
    text: dict[str, Any] = {}
    common: dict[str, Any] = {}
    chat_template: dict[str, Any] = {}


class Settings(Struct):
    """Each of three files has one of the lengths."""

    max_seq_length: Length | None = None
    model_max_length: Length | None = None
    max_position_embeddings: Length | None = None
    do_lower_case: bool | None = None
    modality_config: Modalities | None = None
    processing_kwargs: Processing | None = None


class ModelSettings(Struct):
    model_type: str = "SentenceTransformer"
    prompts: (
        Annotated[dict[PromptName, Prompt | None], Meta(max_length=limits.MAX_DEFAULT_PROMPTS)]
        | None
    ) = None
    default_prompt_name: str | None = None
    truncate_dim: Dimension | None = None
    activation_fn: str | None = None


class DenseConfig(Struct):
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    use_residual: bool = False


class Recipe(NamedTuple):
    pooling: Pooling | None  # this and `normalizes` are None if the files do not say
    obstacle: str | None  # what it asks for that only an exported graph can do
    normalizes: bool | None
    lowercases: bool
    context_tokens: int | None
    modules: list[Module]
    model: ModelSettings
    pools_prompt: bool
    message: Message | None  # if texts go through the chat template
    template_kwargs: dict[str, Any]

    def module(self, kind: str) -> Module | None:
        return next((module for module in self.modules if module.kind == kind), None)

    def layers(self, folder: Path) -> tuple[Layer, ...]:
        return tuple(_layer(folder, module) for module in self.modules if module.kind in LAYERS)


def read_modules(folder: Path) -> list[Module]:
    return files.read_optional(folder / MODULES, list[Module], [])


def read_model_settings(folder: Path) -> ModelSettings:
    return files.read_optional(folder / SENTENCE_MODEL_CONFIG, ModelSettings, {})


def read_recipe(folder: Path) -> Recipe:
    modules, model = read_modules(folder), read_model_settings(folder)
    if model.default_prompt_name not in (None, *(model.prompts or ())):
        name = quoted([str(model.default_prompt_name)])
        raise InvalidInput(f"{SENTENCE_MODEL_CONFIG} has no prompt {name}, its default.")
    own, tokenizer, config = (
        files.read_optional(folder / name, Settings, {})
        for name in (SENTENCE_CONFIG, TOKENIZER_CONFIG, MODEL_CONFIG)
    )
    processing = own.processing_kwargs or Processing()
    tokenising = processing.common | processing.text
    if others := sorted(tokenising.keys() - {"max_length", "padding", "truncation"}):
        raise InvalidInput(
            f"{SENTENCE_CONFIG} has processing_kwargs that are not implemented: {quoted(others)}."
        )
    asked = files.parse(SENTENCE_CONFIG, tokenising.get("max_length"), Length | None)  # type: ignore[arg-type]
    lengths = (
        asked or own.max_seq_length or tokenizer.model_max_length,
        config.max_position_embeddings,
    )
    longest = min(filter(None, lengths), default=None)
    pooling = files.read_optional(folder / POOLING_CONFIG, dict[str, Any], {})
    modes = _pooling_modes(pooling) if (folder / POOLING_CONFIG).exists() else None
    obstacle = _obstacle(folder, modules, modes)
    return Recipe(
        pooling=POOLINGS[modes[0]] if modes and not obstacle else None,
        obstacle=obstacle,
        normalizes=any(module.kind == "Normalize" for module in modules) if modules else None,
        lowercases=bool(own.do_lower_case),
        context_tokens=int(min(longest, limits.MAX_POSITIONS)) if longest else None,
        modules=modules,
        model=model,
        pools_prompt=pooling.get("include_prompt") is not False,
        message=own.modality_config.message if own.modality_config else None,
        template_kwargs=processing.chat_template,
    )


def torch_activation(path: str) -> Activation | None:
    """By the path of its class, which sentence-transformers would import."""
    name = path.rpartition(".")[2].lower() if path.startswith("torch.") else None
    return next((known for known in ACTIVATIONS if known == name), None)


def _obstacle(folder: Path, modules: list[Module], modes: list[str] | None) -> str | None:
    run = modules[1:] if is_export(folder) else modules
    own = [one.type for one in run if not one.type.startswith("sentence_transformers.")]
    if own:
        return f"{MODULES} lists {quoted(own)}, and Sublet runs no model's own code"
    if modules and not ORDER.fullmatch(" ".join(module.kind for module in modules)):
        return f"{MODULES} lists the modules {quoted(module.kind for module in modules)}"
    for module in modules:
        if module.kind in LAYERS and not module.file(folder, MODEL_WEIGHTS).exists():
            return f"The module {quoted([module.path or module.kind])} has no {MODEL_WEIGHTS}"
    if modes is not None and (len(modes) != 1 or modes[0] not in POOLINGS):
        return f"The pooling's config.json asks for {quoted(modes) or 'no mode'}"
    return None


def _layer(folder: Path, module: Module) -> Layer:
    tensors = Tensors(Checkpoint([module.file(folder, MODEL_WEIGHTS)]))
    if module.kind == "LayerNorm":
        return tensors.norm("norm", None, LAYER_NORM_EPSILON)
    path = module.file(folder, MODEL_CONFIG)
    config = files.parse(path.name, files.read_json(path), DenseConfig)
    if (activation := torch_activation(config.activation_function)) is None or config.use_residual:
        setting = "use_residual" if activation else quoted([config.activation_function])
        raise InvalidInput(f"{path.name} asks for {setting}, which is not implemented.")
    return tensors.linear("linear", None, None, config.bias, activation)


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    if named := config.get("pooling_mode"):
        return list(map(str, named if isinstance(named, list) else [named]))
    prefix = "pooling_mode_"
    return [key.removeprefix(prefix) for key, on in config.items() if key.startswith(prefix) and on]
