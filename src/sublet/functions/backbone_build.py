"""Builds a backbone: packed for our engine, or kept as it was saved for vLLM."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from sqlalchemy import Connection

from sublet import limits
from sublet.deltas import lora
from sublet.deltas.presets import CompressionReport
from sublet.errors import InvalidInput
from sublet.functions import backbones, compression, fit, pipeline
from sublet.functions.backbones import Backbone
from sublet.functions.contents import contents_of
from sublet.functions.pipeline import Build, Publish
from sublet.functions.specs import BackboneSpec
from sublet.loader import passthrough
from sublet.loader.checkpoint import Checkpoint, weight_paths
from sublet.loader.config import read_architecture, read_config
from sublet.loader.models import pack_model
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model
from sublet.models.family import BeyondEngine
from sublet.models.spec import Architecture, Foreign
from sublet.settings import Settings
from sublet.store.artifacts import Stored
from sublet.text.config import TextConfig
from sublet.vllm_backend.config import export_obstacle


def run(build: Build, spec: BackboneSpec) -> Publish:
    if contents_of(build.folder).task != "generate":
        message = "A classifier or an embedding model cannot be a backbone."
        raise InvalidInput(f"{message} Deploy it as a function.")
    capacities = pipeline.capacities(build.settings)
    if lora.is_adapter(build.folder):
        raise InvalidInput("This is an adapter, not a whole model. Deploy it on its backbone.")
    shape = _shape_to_store(build, spec, capacities)
    positions = shape.max_positions
    if spec.context_tokens and spec.context_tokens > positions:
        raise InvalidInput(f"This model has {positions:,} positions.", param="context_tokens")
    stored, architecture, text, report = _store(build, spec, shape)
    backbone = Backbone(
        id=build.id,
        name=spec.name,
        source=spec.source,
        origin=spec.origin,
        precision=spec.precision,
        digest=stored.digest,
        size_bytes=stored.size_bytes,
        architecture=architecture,
        text=text,
        vocab_size=architecture.vocab_size,
        context_tokens=spec.context_tokens or min(positions, limits.DEFAULT_CONTEXT_TOKENS),
        prices=spec.prices,
        report=report,
        created_at=time.time(),
    )
    fit.check_backbone(backbone, capacities)
    if isinstance(architecture, Architecture):
        pipeline.profile(build, stored)

    def publish(connection: Connection) -> dict[str, Any]:
        backbones.add(connection, backbone)
        return {"size_bytes": stored.size_bytes, "report": msgspec.to_builtins(report)}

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


def _shape_to_store(
    build: Build, spec: BackboneSpec, capacities: fit.Capacities
) -> Architecture | Foreign:
    """Ours, unless our engine lacks the model or the room for it, or no worker could run that.
    A vLLM worker that is up also takes codes, which it would otherwise be given in 16 bits."""
    shape = read_shape(build.settings, build.folder)
    is_as_saved = spec.precision in ("auto", "exact")
    if (
        isinstance(shape, Architecture)
        and not capacities.engine_bytes
        and export_obstacle(shape, read_config(build.folder).settings)
    ):
        shape = passthrough.read_foreign(build.folder)
    if isinstance(shape, Architecture) and is_as_saved and spec.kv_bits == 16:
        paths, method = weight_paths(build.folder), read_config(build.folder).scheme.method
        size_bytes = sum(path.stat().st_size for path in paths if path.exists())
        is_large = size_bytes > (capacities.engine_bytes or build.settings.memory_bytes)
        if (is_large or method) and 0 < size_bytes <= capacities.vllm_bytes:
            return Foreign(shape.family, shape.vocab_size, shape.max_positions, method or None)
    if isinstance(shape, Foreign) and not is_as_saved:
        raise InvalidInput(
            "Only vLLM runs this model, from the weights as they are. Leave out --precision.",
            param="precision",
        )
    if isinstance(shape, Foreign) and spec.kv_bits != 16:
        raise InvalidInput(
            "Only vLLM runs this model, and keeps its KV as SUBLET_VLLM_FLAGS say. Leave out "
            "--kv-bits.",
            param="kv_bits",
        )
    return shape


def _store(
    build: Build, spec: BackboneSpec, shape: Architecture | Foreign
) -> tuple[Stored, Architecture | Foreign, TextConfig, CompressionReport | None]:
    folder, artifacts, packing = build.folder, build.artifacts, partial(build.progress, "packing")
    if isinstance(shape, Foreign):
        stored = passthrough.keep_checkpoint(folder, shape, artifacts, packing)
    elif spec.precision != "int4" or _has_4_bit_codes(folder):
        stored, shape = pack_model(folder, spec.precision, artifacts, packing, spec.kv_bits)
    else:
        text = pipeline.pack_text(build, shape.vocab_size, None)
        task = compression.Int4Task(str(folder), text, spec.kv_bits)
        stored, report = compression.run_int4(task, build.settings, artifacts, build.progress)
        model = PackedFile.open(artifacts.path(stored.digest)).index(Model)
        return stored, model.architecture, text, report
    return stored, shape, pipeline.pack_text(build, shape.vocab_size, None), None


def _has_4_bit_codes(folder: Path) -> bool:
    """Wider ones are refused, since rounding them again would add a second error."""
    checkpoint = Checkpoint.of_model(folder)
    first = next(filter(checkpoint.is_quantised, checkpoint.shapes), None)
    bits = read_config(folder).scheme.bits
    if first and (least := min([checkpoint.codes(first).bits, *bits])) > 4:
        raise InvalidInput(
            f"This checkpoint is already quantised, to {least} bits. Leave out --precision, or "
            "give the original checkpoint.",
            param="precision",
        )
    return first is not None
