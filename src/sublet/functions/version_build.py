"""Builds a version of a function, of whichever kind its files are."""

import time
from functools import partial
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection

from sublet import limits, system
from sublet.deltas import foreign_lora, lora
from sublet.deltas.presets import DEFAULT_PRESET, CompressionReport
from sublet.errors import InvalidInput
from sublet.functions import backbones, collection, compression, fit, matching, pipeline, releases
from sublet.functions.backbones import Backbone
from sublet.functions.pipeline import Build, Publish
from sublet.functions.specs import FunctionSpec, Kind
from sublet.loader import passthrough
from sublet.loader.config import read_architecture
from sublet.loader.graphs import Graph
from sublet.loader.models import pack_model
from sublet.models.spec import Architecture, Foreign
from sublet.store.artifacts import Stored
from sublet.text.config import TextConfig
from sublet.text.config_build import pack_text


class Packed(NamedTuple):
    """What differs between the kinds of version."""

    backbone: Backbone | None
    architecture: Architecture | Foreign | Graph
    weights: Stored
    text: TextConfig
    vocab_size: int
    context_tokens: int
    report: CompressionReport | None = None
    hint: str | None = None


def run(build: Build, spec: FunctionSpec) -> Publish:
    is_graph = build.is_graph
    spec.check_options(is_graph)
    kind: Kind = "embedding" if is_graph else spec.kind(lora.is_adapter(build.folder))
    packers = {"lora": _adapter, "delta": _delta, "model": _whole_model, "embedding": _embedding}
    packed = packers[kind](build, spec)
    _check_fit(build, spec, kind, packed)
    if kind == "model":
        pipeline.profile(build, packed.weights)
    backbone, text, shape = packed.backbone, packed.text, packed.architecture
    shares_tokenizer = backbone and text.tokenizer == backbone.text.tokenizer
    built = releases.Built(
        id=build.id,
        kind=kind,
        backbone_id=backbone.id if backbone else None,
        source=spec.source,
        digest=packed.weights.digest,
        size_bytes=packed.weights.size_bytes,
        storage_bytes=packed.weights.size_bytes + (0 if shares_tokenizer else text.size_bytes),
        text=text,
        vocab_size=packed.vocab_size,
        context_tokens=packed.context_tokens,
        dimensions=shape.dimensions if isinstance(shape, Graph) else None,
        isolated=spec.isolated or is_graph,
        keep_alive_s=spec.keep_alive_s,
        slo=spec.slo,
        report=packed.report,
        created_at=time.time(),
    )

    def publish(connection: Connection) -> dict[str, Any]:
        if backbone:
            _check_present(connection, backbone)
        return {
            "version": releases.publish(connection, spec.tenant_id, spec.name, built),
            "kind": kind,
            "backbone": backbone.name if backbone else None,
            "size_bytes": built.size_bytes,
            "report": msgspec.to_builtins(packed.report),
            "hint": packed.hint,
        }

    return publish


def _adapter(build: Build, spec: FunctionSpec) -> Packed:
    choices = _all_backbones(build)
    backbone = matching.choose_backbone(build.folder, choices, spec.backbone, build.artifacts)
    _claim(build, backbone)
    if isinstance(backbone.architecture, Foreign):
        stored = foreign_lora.pack_adapter(build.folder, backbone.digest, build.artifacts)
        vocab_size = backbone.vocab_size
    else:
        stored, vocab_size = lora.pack_adapter(build.folder, backbone.digest, build.artifacts)
    text = pack_text(build.folder, build.artifacts, vocab_size, backbone.text)
    hint = matching.base_hint(build.folder, backbone, choices)
    shape, context_tokens = backbone.architecture, backbone.context_tokens
    return Packed(backbone, shape, stored, text, vocab_size, context_tokens, hint=hint)


def _delta(build: Build, spec: FunctionSpec) -> Packed:
    assert spec.backbone is not None and spec.compression != "none"
    backbone = _fine_tuned_backbone(build, spec.backbone)
    vocab_size = read_architecture(build.folder).vocab_size
    text = pack_text(build.folder, build.artifacts, vocab_size, backbone.text)
    task = compression.Task(
        folder=str(build.folder),
        backbone=backbone.digest,
        text=text,
        preset=spec.compression or DEFAULT_PRESET,
        max_kl=spec.max_kl,
        calibration=str(build.calibration) if spec.calibration else None,
    )
    stored, report = compression.run(
        task, backbone, _caps(build, spec), build.settings, build.artifacts, build.progress
    )
    shape, context_tokens = backbone.architecture, backbone.context_tokens
    return Packed(backbone, shape, stored, text, vocab_size, context_tokens, report)


def _whole_model(build: Build, spec: FunctionSpec) -> Packed:
    """A backbone gives it only its prices, and whatever text the folder lacks."""
    backbone = None if spec.backbone is None else _fine_tuned_backbone(build, spec.backbone)
    packing = partial(build.progress, "packing")
    stored, architecture = pack_model(build.folder, "auto", build.artifacts, packing)
    vocab_size = architecture.vocab_size
    text = pack_text(build.folder, build.artifacts, vocab_size, backbone.text if backbone else None)
    longest = backbone.context_tokens if backbone else limits.DEFAULT_CONTEXT_TOKENS
    hint = None
    if backbone is None and spec.compression is None:
        hint = matching.delta_hint(build.folder, _all_backbones(build), build.artifacts)
    context_tokens = min(architecture.max_positions, longest)
    return Packed(backbone, architecture, stored, text, vocab_size, context_tokens, hint=hint)


def _embedding(build: Build, spec: FunctionSpec) -> Packed:
    from sublet.functions import embedding  # here, so that the idle job process does without it

    threads = build.settings.threads or system.usable_cores()
    made = embedding.build(build.folder, spec, threads, build.artifacts)
    sizes = made.graph.vocab_size, made.context_tokens
    return Packed(None, made.graph, made.weights, made.text, *sizes, hint=made.hint)


def _check_fit(build: Build, spec: FunctionSpec, kind: Kind, packed: Packed) -> None:
    if isinstance(packed.architecture, Graph):
        capacities = pipeline.capacities(build.settings)
        fit.check_graph(packed.architecture.memory_bytes, _caps(build, spec), capacities)
        return
    backbone_bytes = packed.backbone.size_bytes if packed.backbone and kind != "model" else 0
    fit.check_version(
        own_bytes=packed.weights.size_bytes,
        shared_bytes=backbone_bytes + packed.text.size_bytes,
        architecture=packed.architecture,
        isolated=spec.isolated,
        caps=_caps(build, spec),
        capacities=pipeline.capacities(build.settings),
    )


def _caps(build: Build, spec: FunctionSpec) -> fit.Caps:
    with build.database.reading() as connection:
        return fit.caps_of(connection, spec.tenant_id)


def _all_backbones(build: Build) -> list[Backbone]:
    with build.database.reading() as connection:
        return backbones.page(connection)


def _fine_tuned_backbone(build: Build, name: str) -> Backbone:
    with build.database.reading() as connection:
        backbone = backbones.get(connection, name)
    _claim(build, backbone)
    matching.check_fine_tune(build.folder, backbone, _all_backbones(build), build.artifacts)
    return backbone


def _claim(build: Build, backbone: Backbone) -> None:
    """For good: a call may outlive both its function and the backbone."""
    digests = [backbone.digest, backbone.text.tokenizer]
    if isinstance(backbone.architecture, Foreign):
        digests += [
            one.digest
            for one in passthrough.read_passthrough(backbone.digest, build.artifacts).shards
        ]
    with build.database.writing() as connection:
        _check_present(connection, backbone)
        for digest in digests:
            collection.claim(connection, build.id, digest)


def _check_present(connection: Connection, backbone: Backbone) -> None:
    if backbones.get(connection, backbone.name).id != backbone.id:
        raise InvalidInput(f"The backbone {backbone.name!r} was replaced during the build.")
