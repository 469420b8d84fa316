"""config.json as an Architecture, read the way transformers reads it.

transformers ignores keys that it does not know, and real checkpoints are full of them, so they
pass here too. Those that ask for other mathematics are refused by name.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

from sublet.errors import InvalidInput
from sublet.loader.files import parse, read_json
from sublet.loader.schemes import Scheme, read_scheme
from sublet.models.families import FAMILIES
from sublet.models.family import BeyondEngine, Family
from sublet.models.spec import Architecture
from sublet_client.folders import MODEL_CONFIG, quoted

# By a wrapper's model_type, the families of its text part. The first is its default.
WRAPPED = {
    wrapper: sorted(
        (family for family in FAMILIES.values() if wrapper in family.wrappers),
        key=lambda family: len(family.__mro__),
    )
    for family in FAMILIES.values()
    for wrapper in family.wrappers
}


class Config(NamedTuple):
    architecture: Architecture
    settings: dict[str, Any]  # the keys that the file gave and its family read
    scheme: Scheme


def read_architecture(folder: Path) -> Architecture:
    return read_config(folder).architecture


def read_config(folder: Path) -> Config:
    raw = read_json(folder / MODEL_CONFIG)
    family = _family(raw)
    scheme = read_scheme(folder, raw, family.quantisations)
    if raw["model_type"] in family.wrappers:
        family, raw = _text_part(raw)
    _refuse_other_mathematics(raw, family)
    parsed = parse(MODEL_CONFIG, raw, family)
    settings = {key: getattr(parsed, key) for key in family.__struct_fields__ if key in raw}
    return Config(parsed.architecture(), settings, scheme)


def _refuse_other_mathematics(raw: dict[str, Any], family: type[Family]) -> None:
    neutral = family.neutral_values
    used = [key for key, values in neutral.items() if raw.get(key) not in (None, *values)]
    if keys := [key for key in used if key not in family.__struct_fields__]:
        settings = quoted(f"{key}: {raw[key]}" for key in keys)
        raise BeyondEngine(f"{MODEL_CONFIG} has settings that are not implemented: {settings}.")


def _family(raw: dict[str, Any]) -> type[Family]:
    model_type = str(raw.get("model_type"))
    if not (
        family := WRAPPED[model_type][0] if model_type in WRAPPED else FAMILIES.get(model_type)
    ):
        raise BeyondEngine(
            f"{MODEL_CONFIG} has the model_type {quoted([model_type])}, which is not supported. "
            f"Sublet serves {', '.join(sorted([*FAMILIES, *WRAPPED]))}."
        )
    model_class = family.wrappers.get(model_type, family.model_class)
    classes = str(raw.get("architectures") or [model_class]).replace(
        "'FSDP", "'"
    )  # FSDP2 renames it
    generating = (model_class, *family.other_classes)
    stems = "|".join(name.rpartition("For")[0] for name in generating)
    if pooled := re.search(rf"'(?:{stems})(?:Text)?(Model|ForSequenceClassification)'", classes):
        is_bare = pooled[1] == "Model"
        refuse_own_code(raw, "AutoModel" if is_bare else f"AutoModel{pooled[1]}", pooled[0])
        return family
    if not any(repr(one).lower() in classes.lower() for one in generating):
        raise InvalidInput(
            f"{MODEL_CONFIG} has the architectures {quoted([classes])}. Of this family, Sublet "
            f"serves only {model_class}, classifiers of whole texts, and embedding models."
        )
    code = raw.get("auto_map")
    own = code.get("AutoModelForCausalLM") if isinstance(code, dict) else None
    if str(own).rpartition("--")[2] != family.adopted_code:  # a hub id may come first
        refuse_own_code(raw, "AutoModelForCausalLM", model_class)
    return family


def refuse_own_code(raw: dict[str, Any], auto_class: str, plain: str) -> None:
    if auto_class in str(raw.get("auto_map")):
        raise InvalidInput(
            f"{MODEL_CONFIG} has an auto_map, which asks for the model's own code. Sublet runs "
            f"none: remove the key if the model is a plain {plain}."
        )


def _text_part(raw: dict[str, Any]) -> tuple[type[Family], dict[str, Any]]:
    """The language model inside a vision or audio model, which owns the head."""
    text, families = raw.get("text_config") or {}, WRAPPED[raw["model_type"]]
    for family in families:
        if isinstance(text, dict) and text.get("model_type") in (None, family.model_type):
            # A head that was saved, and differs, unties them whatever this says.
            is_tied = raw.get("tie_word_embeddings") is not False
            return family, text | {"tie_word_embeddings": is_tied}
    kinds = " or ".join(family.model_type for family in families)
    raise BeyondEngine(f"{MODEL_CONFIG}: text_config must describe a {kinds} model.")
