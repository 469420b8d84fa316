"""The config.json that a trainer saves beside an adapter: the model as it was while training.

An adapter runs with its backbone's mathematics, so it fits only a backbone that has the same.
"""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from sublet.errors import InvalidInput
from sublet.loader import files
from sublet.loader.config import read_architecture
from sublet.loader.schemes import QUANTISATION_KEYS
from sublet.models.differences import differences
from sublet.models.spec import Architecture
from sublet_client.folders import MODEL_CONFIG, quoted

# These say how the trainer loaded the model, as QLoRA's quantisation does.
LOADING_KEYS = (*QUANTISATION_KEYS, "architectures", "auto_map")
MATHEMATICS = re.compile(r"rope|rotary|window|_eps|softcap|multiplier|_scal|hidden_act|per_tok")
ROPE_SPELLINGS = ("rope_scaling", "rope_parameters", "rope_theta")


def misfits(folder: Path, backbone: Architecture, scratch: Path) -> list[str]:
    config = _read(folder)
    if not config:
        return []
    with tempfile.TemporaryDirectory(dir=scratch) as plain:
        (Path(plain) / MODEL_CONFIG).write_text(json.dumps(config))
        try:
            trained = read_architecture(Path(plain))
        except InvalidInput as error:
            return [_cause(error.message.rstrip("."))]
    found = differences(trained, backbone)
    return [_cause("; ".join(found))] if found else []


def foreign_misfits(folder: Path, backbone_config: str) -> list[str]:
    """Only vLLM knows this family's defaults, so the keys that both files have are compared."""
    theirs, ours = _read(folder), json.loads(backbone_config)
    if not theirs:
        return []
    theirs, ours = _respelled(theirs), _respelled(ours)
    keys = filter(MATHEMATICS.search, sorted(theirs.keys() & ours))
    return _differences([key for key in keys if theirs[key] != ours[key]])


def _read(folder: Path) -> dict[str, Any]:
    """Empty if it says nothing of the mathematics, as one with only end tokens does."""
    config = files.read_optional(folder / MODEL_CONFIG, dict[str, Any], {})
    if not any(map(MATHEMATICS.search, config)):
        return {}
    return {key: value for key, value in config.items() if key not in LOADING_KEYS}


def _respelled(config: dict[str, Any]) -> dict[str, Any]:
    """With RoPE's settings at the top, wherever its version of transformers put them."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    rope = rope if isinstance(rope, dict) else {}
    values = {key: config[key] for key in config if key not in ROPE_SPELLINGS}
    values |= {f"rope_{key.removeprefix('rope_')}": value for key, value in rope.items()}
    values = {"rope_type": "default", "rope_theta": config.get("rope_theta")} | values
    return {key: value for key, value in values.items() if value is not None}


def _differences(names: list[str]) -> list[str]:
    return [_cause(f"it differs in {quoted(names)}")] if names else []


def _cause(difference: str) -> str:
    return (
        f"by the {MODEL_CONFIG} beside it, it was trained on a model that computes otherwise "
        f"({difference}). Merge it into that model and deploy the whole, or remove the file if it "
        "is left over from another run"
    )
