"""Builds a backbone: packed for our engine, or kept as it was saved for vLLM."""

import time
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import Connection

from sublet import limits
from sublet.deltas import lora
from sublet.errors import InvalidInput
from sublet.functions import backbones, fit, pipeline
from sublet.functions.backbones import Backbone
from sublet.functions.pipeline import Build, Publish
from sublet.functions.specs import BackboneSpec
from sublet.loader import passthrough
from sublet.loader.checkpoint import weight_paths
from sublet.loader.config import read_architecture
from sublet.loader.models import pack_model
from sublet.models.family import BeyondEngine
from sublet.models.spec import Architecture, Foreign
from sublet.settings import Settings
from sublet.store.artifacts import Stored


def run(build: Build, spec: BackboneSpec) -> Publish:
    if pipeline.contents_of(build.folder) == "graph":
        raise InvalidInput("An ONNX model cannot be a backbone. Deploy it as a function.")
    capacities = pipeline.capacities(build.settings)
    stored, architecture = _store(build, spec, capacities)
    positions = architecture.max_positions
    if spec.context_tokens and spec.context_tokens > positions:
        raise InvalidInput(f"This model has {positions:,} positions.", param="context_tokens")
    backbone = Backbone(
        id=build.id,
        name=spec.name,
        source=spec.source,
        origin=spec.origin,
        precision=spec.precision,
        digest=stored.digest,
        size_bytes=stored.size_bytes,
        architecture=architecture,
        text=pipeline.pack_text(build, architecture.vocab_size, None),
        vocab_size=architecture.vocab_size,
        context_tokens=spec.context_tokens or min(positions, limits.DEFAULT_CONTEXT_TOKENS),
        prices=spec.prices,
        created_at=time.time(),
    )
    fit.check_backbone(backbone, capacities)
    if isinstance(architecture, Architecture):
        pipeline.profile(build, stored)

    def publish(connection: Connection) -> dict[str, Any]:
        backbones.add(connection, backbone)
        return {"size_bytes": stored.size_bytes}

    return publish


def read_shape(settings: Settings, folder: Path) -> Architecture | Foreign:
    """What its settings describe, if some worker could run that."""
    try:
        return read_architecture(folder)
    except BeyondEngine as refusal:
        if pipeline.capacities(settings).vllm_bytes:
            return passthrough.read_foreign(folder)
        try:
            passthrough.read_foreign(folder)
        except InvalidInput:
            raise refusal from None
        raise InvalidInput(
            f"{refusal.message} A vLLM worker may run it, and none is up: install vLLM, and start "
            "one with `sublet serve --device vllm` (docs/vllm.md)."
        ) from None


def _store(
    build: Build, spec: BackboneSpec, capacities: fit.Capacities
) -> tuple[Stored, Architecture | Foreign]:
    """Packed for our engine, unless that lacks the model or the room for it."""
    folder, packing = build.folder, partial(build.progress, "packing")
    if lora.is_adapter(folder):
        raise InvalidInput("This is an adapter, not a whole model. Deploy it on its backbone.")
    shape = read_shape(build.settings, folder)
    is_as_saved = spec.precision in ("auto", "exact")
    if isinstance(shape, Architecture):
        size_bytes = sum(path.stat().st_size for path in weight_paths(folder) if path.exists())
        most_bytes = capacities.engine_bytes or build.settings.memory_bytes
        is_large = most_bytes < max(size_bytes, 2 * shape.parameters())  # MXFP4 is widened
        is_for_vllm = is_large and size_bytes <= capacities.vllm_bytes
        if not (is_as_saved and is_for_vllm):
            return pack_model(folder, spec.precision, build.artifacts, packing)
        shape = Foreign(shape.family, shape.vocab_size, shape.max_positions, None)
    if not is_as_saved:
        raise InvalidInput(
            "Only vLLM runs this model, from the weights as they are. Leave out --precision.",
            param="precision",
        )
    return passthrough.keep_checkpoint(folder, shape, build.artifacts, packing), shape
