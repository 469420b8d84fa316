"""What a classifier's or an embedding model's files say of its inputs and its outputs."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from sublet import limits
from sublet.errors import InvalidInput
from sublet.functions.options import Declared, Resolved
from sublet.functions.readouts import Choice
from sublet.loader import files
from sublet.loader.recipes import Recipe, torch_activation
from sublet.text.config import TaskConfig
from sublet_client.folders import MODEL_CONFIG, TOKENIZER_CONFIG, ProblemType, examples, quoted

SINGLE: ProblemType = "single_label_classification"
MULTI: ProblemType = "multi_label_classification"
ACTIVATIONS: dict[ProblemType, Literal["softmax", "sigmoid", "none"]] = {
    SINGLE: "softmax",
    MULTI: "sigmoid",
    "regression": "none",
}
READINGS = {"softmax": "a softmax", "sigmoid": "a sigmoid of each", "none": "raw scores"}
# Those that give token types. Only transformers 4 saves PreTrained, and there it gave them.
TYPING_FAMILIES = (
    "Bert",
    "ConvBert",
    "Deberta",
    "DebertaV2",
    "Electra",
    "MobileBert",
    "SqueezeBert",
)
TYPING_TOKENIZERS = [f"{family}Tokenizer" for family in (*TYPING_FAMILIES, "PreTrained")]
LABELS_SHOWN = 8

Label = Annotated[str, Meta(max_length=limits.MAX_LABEL_CHARS)]


class Labelling(Struct):
    """Of config.json."""

    id2label: dict[int, Label | int | bool] | None = None
    problem_type: ProblemType | None = None
    sentence_transformers: dict[str, Any] | None = None
    sbert_ce_default_activation_function: str | None = None


class Tokenising(Struct):
    """Of tokenizer_config.json."""

    tokenizer_class: str | None = None
    model_input_names: list[str] | None = None
    truncation_side: Literal["left", "right"] | None = None


class Described(NamedTuple):
    task: TaskConfig
    declared: Declared
    hint: str


def describe(folder: Path, choice: Choice, dimensions: int, resolved: Resolved) -> Described:
    recipe, declared = choice.recipe, choice.declared
    if len(msgspec.json.encode(recipe.template_kwargs)) > limits.MAX_TEMPLATE_BYTES:
        raise InvalidInput(f"The processing_kwargs are over {limits.MAX_TEMPLATE_BYTES:,} bytes.")
    tokenising = files.read_optional(folder / TOKENIZER_CONFIG, Tokenising, {})
    task = TaskConfig(
        name="embed",
        has_token_types=_has_token_types(tokenising),
        prompts={name: text or "" for name, text in (recipe.model.prompts or {}).items()},
        default_prompt=recipe.model.default_prompt_name,
        pools_prompt=recipe.pools_prompt,
        message_format=recipe.message.format if recipe.message else None,
        template_kwargs=recipe.template_kwargs,
        truncate_tokens=resolved.options.truncate_prompt_tokens,
        truncation_side=tokenising.truncation_side or "right",
    )
    if resolved.task == "classify":
        config = files.read_optional(folder / MODEL_CONFIG, Labelling, {})
        problem_type = _problem_type(config, recipe, dimensions, resolved)
        declared = replace(declared, problem_type=problem_type)
        activation = ACTIVATIONS[resolved.options.problem_type or problem_type]
        if (activation, dimensions) == ("softmax", 1):  # which would always give 1
            activation = "sigmoid"
        labels = _labels(config, dimensions)
        task = replace(task, name="classify", labels=labels, activation=activation)
        hint = f"It gives {READINGS[activation]} for {quoted(labels, LABELS_SHOWN)}"
        is_told = config.problem_type or config.id2label or resolved.options.problem_type
        if not is_told and recipe.model.model_type != "CrossEncoder":
            hint += f" (no {MODEL_CONFIG} names its labels or its problem_type: see --problem-type)"
    else:
        pooling = f"{choice.pooling} pooling" if choice.pooling else "pooled by the graph"
        normalised = "normalised" if choice.head.normalizes else "not normalised"
        hint = f"{dimensions:,} dimensions, {pooling}, {normalised}"
    if prompt := task.prompts.get(task.default_prompt or ""):
        hint += f", after the prompt {quoted([prompt])}"
    resolved.check_carried(declared)
    return Described(task, declared, hint)


def _has_token_types(tokenising: Tokenising) -> bool:
    if tokenising.model_input_names is not None:
        return "token_type_ids" in tokenising.model_input_names
    return (tokenising.tokenizer_class or "BertTokenizer").removesuffix("Fast") in TYPING_TOKENIZERS


def _problem_type(
    config: Labelling, recipe: Recipe, outputs: int, resolved: Resolved
) -> ProblemType:
    """As sentence-transformers reads a cross-encoder, and otherwise as transformers' pipeline."""
    named = (
        recipe.model.activation_fn
        or (config.sentence_transformers or {}).get("activation_fn")
        or config.sbert_ce_default_activation_function
    )
    activation = torch_activation(str(named)) if named else None
    if named and activation not in ("identity", "sigmoid") and not resolved.options.problem_type:
        raise InvalidInput(
            f"The model's scores go through {quoted([str(named)])}, which is not implemented. "
            "Choose raw ones with --problem-type regression.",
            param="problem_type",
        )
    if activation == "sigmoid":
        return MULTI
    if outputs > 1:
        return config.problem_type or SINGLE
    if activation == "identity":
        return "regression"
    # With one output, transformers trains a regression, and says so only in a config.
    is_configured = config.id2label or recipe.model.model_type == "CrossEncoder"
    return config.problem_type or (MULTI if is_configured else "regression")


def _labels(config: Labelling, outputs: int) -> list[str]:
    if not config.id2label:
        return [f"LABEL_{index}" for index in range(outputs)]
    if sorted(config.id2label) != [*range(outputs)]:
        raise InvalidInput(
            f"The head has {outputs:,} outputs, so id2label in {MODEL_CONFIG} must have the keys 0 "
            f"to {outputs - 1}. It has {examples(map(str, config.id2label))}."
        )
    return [str(config.id2label[index]) for index in range(outputs)]
