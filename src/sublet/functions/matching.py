"""Which backbone an adapter or a full fine-tune belongs on."""

import contextlib
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sublet.deltas import foreign_lora, lora
from sublet.errors import DamagedArtifact, InvalidInput
from sublet.functions import adapter_model_config
from sublet.functions.backbones import Backbone
from sublet.functions.options import Resolved
from sublet.loader import files
from sublet.loader.config import read_architecture
from sublet.loader.passthrough import read_passthrough
from sublet.models.spec import Foreign
from sublet.store.artifacts import Artifacts
from sublet_client import model_names
from sublet_client.folders import MODEL_CONFIG

BACKBONES_SHOWN = 5


def base_model(folder: Path) -> str | None:
    """The model that the files were trained or exported from, in the trainer's words."""
    name = lora.base_model(folder) if lora.is_adapter(folder) else None
    if not name:
        config = files.read_optional(folder / MODEL_CONFIG, dict[str, Any], {})
        name = config.get("_name_or_path")
    return name.strip()[-model_names.MAX_NAME_CHARS :] or None if isinstance(name, str) else None


def choose_backbone(
    folder: Path, backbones: list[Backbone], asked: str | None, artifacts: Artifacts
) -> Backbone:
    """By the adapter's shapes, and among those that fit by its base model."""
    misfits = {one.name: _adapter_misfits(folder, one, artifacts) for one in backbones}
    fitting = [backbone for backbone in backbones if not misfits[backbone.name]]
    if asked is not None:
        for backbone in fitting:
            if backbone.name == asked:
                return backbone
        others = f"It would fit: {_names(fitting)}." if fitting else "It fits no other either."
        causes = "; ".join(misfits.get(asked, ["the backbone was removed"]))
        raise _refusal(f"The adapter does not fit the backbone {asked!r}: {causes}. {others}")
    if not backbones:
        raise _refusal("There is no backbone yet. The operator adds one: `sublet backbone add`.")
    base = base_model(folder)
    if not fitting:
        nearest = sorted(misfits, key=lambda name: len(misfits[name]))[:BACKBONES_SHOWN]
        causes = " ".join(f"On {name}: {'; '.join(misfits[name])}." for name in nearest)
        trained = f" It was trained on {base!r}." if base else ""
        raise _refusal(f"The adapter fits no backbone here.{trained} {causes}")
    candidates = _named_by(base, fitting) or fitting
    if len(candidates) > 1:
        raise _refusal(
            f"The adapter fits several backbones: {_names(candidates)}. Name the one that it "
            "was trained on with --backbone."
        )
    return candidates[0]


def check_base(
    base: str | None, chosen: Backbone, backbones: list[Backbone], resolved: Resolved
) -> str | None:
    """Refuse another model's fine-tune, unless the tenant vouches for it. Gives any hint.

    Models of one shape take each other's adapters, and only the answers would show the mistake.
    """
    if base is None or _closeness(base, chosen):
        return None
    others = _named_by(base, backbones)
    model = _model(chosen)
    trained = f"It was trained on {base!r}"
    backbone = f"the backbone {chosen.name!r} ({model or 'uploaded files'})"
    is_named = resolved.options.backbone is not None and "backbone" not in resolved.carried
    if not others and not model_names.is_telling(base, [model or chosen.name]):
        if is_named or not model or resolved.kind != "lora":
            return None
        return f"{trained}, which does not say what model that is. It runs on {backbone}."
    before = resolved.overruled.base_model
    is_vouched = "backbone" in resolved.carried and before and model_names.closeness(base, before)
    if is_named or is_vouched:
        cure = f" That model is --backbone {others[0].name}." if others else ""
        return f"{trained}, but runs on {backbone}, as --backbone said.{cure}"
    cure = "Ask the operator to add that model"
    if others:
        cure = f"Use --backbone {others[0].name}"
    elif not (model and model_names.is_telling(model, [])):
        cure = "Ask the operator to say which model that backbone is (`backbone update --origin`)"
    raise _refusal(
        f"{trained}, and would run on {backbone}, where it may answer badly. {cure}, or give "
        f"--backbone {chosen.name} if you mean it to run there."
    )


def check_fine_tune(
    folder: Path, asked: Backbone, backbones: list[Backbone], artifacts: Artifacts
) -> None:
    shape = asked.architecture
    if (
        not isinstance(shape, Foreign)
        and shape.experts
        and replace(read_architecture(folder), kv_bits=shape.kv_bits) == shape
    ):
        return  # any mixture of its shape may be served whole. Compression compares the weights
    if causes := _misfits(folder, asked, artifacts):
        fitting = _fine_tuned(folder, backbones, artifacts)
        others = f"It would fit: {_names(fitting)}. " if fitting else ""
        raise _refusal(
            f"The model is no fine-tune of the backbone {asked.name!r}: {'; '.join(causes)}. "
            f"{others}Without a backbone, it is served whole."
        )


def delta_hint(folder: Path, backbones: list[Backbone], artifacts: Artifacts) -> str | None:
    if fitting := _fine_tuned(folder, backbones, artifacts):
        return (
            f"This looks like a fine-tune of {_names(fitting)}. With --backbone {fitting[0].name} "
            "it would be a compressed delta, which is several times smaller and starts sooner."
        )
    return None


def _fine_tuned(folder: Path, backbones: list[Backbone], artifacts: Artifacts) -> list[Backbone]:
    fitting = []
    for backbone in backbones:
        with contextlib.suppress(DamagedArtifact):  # or removed just now
            if not _misfits(folder, backbone, artifacts):
                fitting.append(backbone)
    return fitting


def _misfits(folder: Path, backbone: Backbone, artifacts: Artifacts) -> list[str]:
    from sublet.deltas import finetune  # here, so that the idle job process does without it

    if isinstance(backbone.architecture, Foreign):
        return ["only vLLM runs that backbone, and there it takes LoRA adapters alone"]
    return finetune.misfits(folder, backbone.digest, artifacts)


def _adapter_misfits(folder: Path, backbone: Backbone, artifacts: Artifacts) -> list[str]:
    shape = backbone.architecture
    if not isinstance(shape, Foreign):
        causes = lora.misfits(folder, shape)
        return causes or adapter_model_config.misfits(folder, shape, artifacts.scratch)
    try:
        kept = read_passthrough(backbone.digest, artifacts)
    except DamagedArtifact:  # which must not stop deploys on the others
        return ["the backbone is damaged, or was removed"]
    causes = foreign_lora.misfits(folder, kept)
    return causes or adapter_model_config.foreign_misfits(folder, kept.config)


def _named_by(base: str | None, backbones: list[Backbone]) -> list[Backbone]:
    """Those that are this model. The very same id comes before a mirror, and that before a twin."""
    ranks = [_closeness(base, backbone) if base else 0 for backbone in backbones]
    return [one for one, rank in zip(backbones, ranks, strict=True) if rank == max(ranks) > 0]


def _closeness(base: str, backbone: Backbone) -> int:
    """The operator's name for it counts, but not against what it is known to be."""
    model = _model(backbone)
    rank = model_names.closeness(base, model) if model else 0
    if model and model_names.is_telling(model, []) and model_names.is_telling(base, [model]):
        return rank
    return max(rank, model_names.closeness(base, backbone.name))


def _model(backbone: Backbone) -> str | None:
    return backbone.origin or backbone.source


def _names(backbones: list[Backbone]) -> str:
    return ", ".join(backbone.name for backbone in backbones)


def _refusal(message: str) -> InvalidInput:
    return InvalidInput(message, param="backbone", code="backbone_mismatch")
