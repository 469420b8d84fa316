"""The files of a model's or an adapter's folder: which count, and what they are called."""

import re
from collections.abc import Collection, Iterable
from typing import Literal

from sublet_client.errors import InvalidInput

MODEL_CONFIG = "config.json"
MODEL_WEIGHTS = "model.safetensors"
MODEL_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS, MLX_WEIGHTS = "adapter_model.safetensors", "adapters.safetensors"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
# transformers saves a template for calls with tools at this path. It arrives under the plain name.
TOOL_TEMPLATE, TOOL_TEMPLATE_PATH = "tool_use.jinja", "additional_chat_templates/tool_use.jinja"
GRAPH = "model.onnx"
MODULES, SENTENCE_CONFIG = "modules.json", "sentence_bert_config.json"
SENTENCE_MODEL_CONFIG, WORD_PIECES = "config_sentence_transformers.json", "vocab.txt"
POOLING_CONFIG = "pooling_config.json"  # what 1_Pooling/config.json is called once it has arrived
# Early checkpoints of these kinds say nothing of it in config.json.
QUANTISER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
TEXT_FILES = {
    MODEL_CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TEMPLATE,
    TOOL_TEMPLATE,
    "chat_template.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
}
SETTINGS_FILES = {
    *TEXT_FILES,
    *QUANTISER_FILES,
    MODEL_INDEX,
    ADAPTER_CONFIG,
    MODULES,
    SENTENCE_CONFIG,
    SENTENCE_MODEL_CONFIG,
    POOLING_CONFIG,
    WORD_PIECES,
}
# Mistral's repositories hold every weight a second time, as consolidated*.safetensors.
SHARD = re.compile(r"(?!consolidated)\w[\w.-]*\d-of-\d+\.safetensors")
WEIGHTS = re.compile(rf"(adapter_model|adapters|model)\.safetensors|{SHARD.pattern}")
AUTOGPTQ_WEIGHTS = re.compile(r"gptq_model-\dbit(--?\d+g)?\.safetensors")  # as MODEL_WEIGHTS
GRAPH_PART = re.compile(r"model\.onnx([._]data(_\d{1,4})?)?")  # the graph, or its external data
SEARCHED = ("*", "*/*", f"*/{TOOL_TEMPLATE_PATH}")  # all that `wanted_paths` looks at
POOLING_PATH = re.compile(r"\d+_Pooling/config\.json")
# A file of another of sentence-transformers' modules, which arrives with a dot for its slash.
MODULE_FILE = re.compile(
    r"\d{1,2}_(Dense|LayerNorm|LogitScore)[./](config\.json|model\.safetensors)"
)
PICKLED = re.compile(r"(?!training_args|optimizer|scheduler|scaler|rng_).*\.(bin|pth?|ckpt|pkl)")
TRAINER_CHECKPOINT = re.compile(r"checkpoint-(\d{1,12})(?:/|$)")

CONVERT_PICKLE = (
    "Sublet never opens pickles, since they can run code. Load the model where you trust it, "
    "and save it again with save_pretrained(), which writes safetensors."
)
CONVERT_QUANTISED = (
    "Use the original safetensors checkpoint; `--precision int8` or `int4` quantises a backbone "
    "as it is added."
)
CONVERT_GGUF = (
    f"{CONVERT_QUANTISED} If there is only the GGUF, load it in transformers with "
    "from_pretrained(..., gguf_file=...), and save that."
)
MAX_FILE_NAME_BYTES = 255
EXAMPLES_SHOWN, LIST_SHOWN, NAME_CHARS_SHOWN = 5, 100, 160

Pooling = Literal["mean", "cls", "last", "max"]
ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]


def check_name(name: str) -> None:
    """Refuse anything but the name of a file at the top of a folder."""
    is_plain = name.isprintable() and not set(name) & set("/\\:") and name.strip(".") != ""
    if not is_plain or len(name.encode()) > MAX_FILE_NAME_BYTES:
        raise InvalidInput(
            f"{quoted([name])} is not a plain file name: it must have no folder in it, and at "
            f"most {MAX_FILE_NAME_BYTES} bytes."
        )


def is_wanted(name: str) -> bool:
    """Whether serving needs this file. No other is uploaded, downloaded or opened."""
    patterns = (WEIGHTS, GRAPH_PART, MODULE_FILE)
    return name in SETTINGS_FILES or any(pattern.fullmatch(name) for pattern in patterns)


def is_graph_part(name: str) -> bool:
    return GRAPH_PART.fullmatch(name) is not None


def wanted_paths(paths: Iterable[str]) -> dict[str, str]:
    """What serving needs of a folder and its subfolders, by the plain name that each file gets."""
    paths = sorted(paths)
    top = _within(paths, "")
    if pooling := next(filter(POOLING_PATH.fullmatch, paths), None):
        top[POOLING_CONFIG] = pooling
    if (prefix := _graph_prefix(paths)) is None:
        return top | _within(paths, _adapter_prefix(paths))
    beside = {path.removeprefix(prefix): path for path in paths if path.startswith(prefix)}
    beside = {name: path for name, path in beside.items() if "/" not in name}
    # An exporter saves the settings beside the graph, and those at the top come first.
    found = {name: path for name, path in beside.items() if is_wanted(name)}
    return {name: path for name, path in found.items() if not WEIGHTS.fullmatch(name)} | top


def check_listing(names: Iterable[str]) -> None:
    """Refuse a folder that has nothing to serve. `names` may include subfolders and their files."""
    names = sorted(names)
    wanted = wanted_paths(names)
    _check_one_model(wanted)
    if GRAPH in wanted:
        return
    if not any(map(WEIGHTS.fullmatch, wanted)):
        raise InvalidInput(_why_no_weights(names))
    needed = ADAPTER_CONFIG if names_an_adapter(wanted) else MODEL_CONFIG
    if needed not in wanted:
        raise InvalidInput(f"The folder has weights but no {needed}, which was saved beside them.")


def adapter_weights(names: Collection[str]) -> str | None:
    """A conversion leaves mlx-lm's file beside PEFT's, and the config is then for the second."""
    return next((name for name in (ADAPTER_WEIGHTS, MLX_WEIGHTS) if name in names), None)


def names_an_adapter(names: Collection[str]) -> bool:
    """With both configs beside a whole model's file names, only the tensors can tell."""
    return bool(adapter_weights(names)) or (ADAPTER_CONFIG in names and MODEL_CONFIG not in names)


def quoted(names: Iterable[str], most: int = LIST_SHOWN) -> str:
    """Names for a message, escaped. Only a list that is too long to act on is cut short."""
    names = list(names)
    shown = ", ".join(repr(name[:NAME_CHARS_SHOWN]) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def examples(names: Iterable[str]) -> str:
    """For tensors and the like, which share their fault by the hundred."""
    return quoted(names, EXAMPLES_SHOWN)


def _within(paths: list[str], prefix: str) -> dict[str, str]:
    """What a model that is no graph needs of one folder."""
    inside = {path.removeprefix(prefix): path for path in paths if path.startswith(prefix)}
    found = {name.replace("/", "."): path for name, path in inside.items() if is_wanted(name)}
    quantised = [path for name, path in inside.items() if AUTOGPTQ_WEIGHTS.fullmatch(name)]
    if len(quantised) == 1 and not any(map(WEIGHTS.fullmatch, found)):
        found[MODEL_WEIGHTS] = quantised[0]
    if TOOL_TEMPLATE_PATH in inside:
        found[TOOL_TEMPLATE] = inside[TOOL_TEMPLATE_PATH]
    return {name: path for name, path in found.items() if not is_graph_part(name)}


def _adapter_prefix(paths: list[str]) -> str:
    """PEFT saves an adapter that has a name in a subfolder, and leaves the tokenizer at the top."""
    top = [path for path in paths if "/" not in path]
    if ADAPTER_CONFIG in top or any(WEIGHTS.fullmatch(n) or PICKLED.fullmatch(n) for n in top):
        return ""
    found = _adapter_subfolders(paths)
    return f"{found[0]}/" if len(found) == 1 and not TRAINER_CHECKPOINT.match(found[0]) else ""


def _adapter_subfolders(paths: list[str]) -> list[str]:
    split = (path.partition("/") for path in paths)
    return [folder for folder, _, name in split if name == ADAPTER_CONFIG]


def _check_one_model(names: Collection[str]) -> None:
    """Saving into a used folder leaves the earlier weights, and nothing says which are newer."""
    shards = sorted(filter(SHARD.fullmatch, names))
    rivals = [repr(name) for name in (adapter_weights(names), MODEL_WEIGHTS) if name in names]
    if shards and (MODEL_INDEX in names or any(name.startswith("model") for name in shards)):
        rivals.append(f"the shards {examples(shards)}")
    if len(rivals) > 1:
        raise InvalidInput(
            f"The folder is ambiguous: it has {' and also '.join(rivals)}, and each could be "
            "the model. Remove those that an earlier run left, or that should not be served."
        )


def _graph_prefix(paths: list[str]) -> str | None:
    """Where an embedding model's graph is. Language models often come with an export too."""
    has_weights = any(WEIGHTS.fullmatch(path) for path in paths)
    if adapter_weights(paths) or (has_weights and MODULES not in paths):
        return None
    return next((prefix for prefix in ("", "onnx/") if prefix + GRAPH in paths), None)


def _why_no_weights(names: list[str]) -> str:
    top = [name for name in names if "/" not in name]
    if pickled := [name for name in top if PICKLED.fullmatch(name)]:
        return f"The only weights are pickled ({examples(pickled)}). {CONVERT_PICKLE}"
    if gguf := [name for name in names if name.lower().endswith(".gguf")]:
        return f"GGUF checkpoints are not supported ({examples(gguf)}). {CONVERT_GGUF}"
    if graphs := [name for name in names if name.endswith(".onnx")]:
        return f"An ONNX graph must be {GRAPH} or onnx/{GRAPH}. The folder has {quoted(graphs)}."
    cause = f"The folder has no weights: neither {ADAPTER_WEIGHTS} nor {MODEL_WEIGHTS} or shards."
    adapters = [name for name in _adapter_subfolders(names) if not TRAINER_CHECKPOINT.match(name)]
    if adapters:
        return f"{cause} Give the subfolder of one adapter instead: {quoted(adapters)}."
    if steps := [match[1] for name in names if (match := TRAINER_CHECKPOINT.match(name))]:
        return f"{cause} Give its subfolder checkpoint-{max(steps, key=int)} instead."
    if others := [name for name in names if name.endswith(".safetensors")]:
        return f"{cause} It has {examples(others)}: weights need those names, at the folder's top."
    return cause
