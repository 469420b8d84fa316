"""What a folder holds, by its settings alone, as its weights may still be on their way."""

from pathlib import Path
from typing import Any

from sublet.deltas import lora, lora_config
from sublet.functions.options import Contents
from sublet.functions.specs import TaskName
from sublet.loader import encoders, files, recipes, selection
from sublet.loader.config import WRAPPED, read_architecture
from sublet.models.families import FAMILIES
from sublet_client.folders import MODEL_CONFIG, MODULES, POOLING_CONFIG

ADAPTER_TASKS: dict[str, TaskName] = {
    lora_config.GENERATES: "generate",
    lora_config.CLASSIFIES: "classify",
    lora_config.EMBEDS: "embed",
}


def contents_of(folder: Path) -> Contents:
    is_export = selection.is_export(folder)
    scores = recipes.read_model_settings(folder).model_type == "CrossEncoder"
    if not is_export and lora.is_adapter(folder):
        task = ADAPTER_TASKS[lora_config.read_config(folder).task_type]
        return Contents("adapter", "classify" if scores else task)
    is_graph = is_export or encoders.is_encoder(folder)
    config = files.read_optional(folder / MODEL_CONFIG, dict[str, Any], {})
    classes = str(config.get("architectures"))
    pools = (folder / POOLING_CONFIG).exists()
    if scores or ("ForSequenceClassification'" in classes and not pools):
        task = "classify"
    else:
        has_modules = pools or (folder / MODULES).exists()
        # In families that only vLLM runs, a language model's class may end so too.
        is_bare = (
            classes.endswith("Model']") and str(config.get("model_type")) in FAMILIES | WRAPPED
        )
        task = "embed" if has_modules or is_graph or is_bare else "generate"
    return Contents("graph" if is_graph else "model", task)


def check_model(folder: Path) -> None:
    """Refuse a whole model that could not be served, before its weights are fetched."""
    (encoders.read_encoder if encoders.is_encoder(folder) else read_architecture)(folder)
