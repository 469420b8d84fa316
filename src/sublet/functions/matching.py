"""Which backbone an adapter or a full fine-tune belongs on."""

import contextlib
import re
from pathlib import Path, PurePosixPath

from sublet.deltas import foreign_lora, lora
from sublet.errors import DamagedArtifact, InvalidInput
from sublet.functions.backbones import Backbone
from sublet.loader.config import read_architecture
from sublet.loader.passthrough import read_passthrough
from sublet.models.spec import Foreign
from sublet.store.artifacts import Artifacts

BACKBONES_SHOWN = 5
HUB_CACHE = re.compile(r"/models--[^/]{1,96}?--([^/]{1,96})/snapshots/")


def choose_backbone(
    folder: Path, backbones: list[Backbone], asked: str | None, artifacts: Artifacts
) -> Backbone:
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
    base = lora.base_model(folder)
    if not fitting:
        nearest = sorted(misfits, key=lambda name: len(misfits[name]))[:BACKBONES_SHOWN]
        causes = " ".join(f"On {name}: {'; '.join(misfits[name])}." for name in nearest)
        trained = f" It was trained on {base[:200]!r}." if base else ""
        raise _refusal(f"The adapter fits no backbone here.{trained} {causes}")
    candidates = _named_by(base, fitting) or fitting
    if len(candidates) > 1:
        raise _refusal(
            f"The adapter fits several backbones: {_names(candidates)}. Name the one that it "
            "was trained on with --backbone."
        )
    return candidates[0]


def base_hint(folder: Path, chosen: Backbone, backbones: list[Backbone]) -> str | None:
    """Models of one shape take each other's adapters, and only the answers show the mistake."""
    base = lora.base_model(folder)
    if base is None or _last(base) == _last(_repository(chosen)):
        return None
    others = [backbone for backbone in _named_by(base, backbones) if backbone is not chosen]
    if not others and not chosen.source and base.startswith(("/", ".")):
        return None  # a path on the trainer's machine says nothing about uploaded files
    cure = f"Did you mean --backbone {others[0].name}?" if others else "Check its answers."
    return (
        f"The adapter was trained on {base[:200]!r}, but runs on the backbone {chosen.name!r} "
        f"({chosen.source or 'uploaded files'}). Unless that is the same model, it may answer "
        f"badly. {cure}"
    )


def check_fine_tune(
    folder: Path, asked: Backbone, backbones: list[Backbone], artifacts: Artifacts
) -> None:
    shape = asked.architecture
    if not isinstance(shape, Foreign) and shape.experts and read_architecture(folder) == shape:
        return  # experts cannot be compared or compressed, but can be served whole
    if causes := _misfits(folder, asked, artifacts):
        fitting = _fine_tuned(folder, backbones, artifacts)
        others = f"It would fit: {_names(fitting)}. " if fitting else ""
        raise _refusal(
            f"The model is no fine-tune of the backbone {asked.name!r}: {'; '.join(causes)}. "
            f"{others}Without --backbone, it is served whole."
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
    if not isinstance(backbone.architecture, Foreign):
        return lora.misfits(folder, backbone.architecture)
    try:
        return foreign_lora.misfits(folder, read_passthrough(backbone.digest, artifacts))
    except DamagedArtifact:  # which must not stop deploys on the others
        return ["the backbone is damaged, or was removed"]


def _named_by(base: str | None, backbones: list[Backbone]) -> list[Backbone]:
    """Those with this hub id, or else those that the last part of this id or path names."""
    if not base:
        return []
    exact = [b for b in backbones if _repository(b) == base.lower()]
    return exact or [b for b in backbones if _last(base) in (b.name.lower(), _last(_repository(b)))]


def _repository(backbone: Backbone) -> str:
    return (backbone.source or backbone.name).partition("@")[0].lower()


def _last(path: str) -> str:
    cached = HUB_CACHE.search(path)
    return (cached[1] if cached else PurePosixPath(path).name).lower()


def _names(backbones: list[Backbone]) -> str:
    return ", ".join(backbone.name for backbone in backbones)


def _refusal(message: str) -> InvalidInput:
    return InvalidInput(message, param="backbone", code="backbone_mismatch")
