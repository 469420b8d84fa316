"""Builds a version of a function, of whichever kind its files are."""

import time
from functools import partial
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection

from sublet import limits, system
from sublet.deltas import foreign_lora, lora, lora_files
from sublet.deltas.presets import DEFAULT_PRESET, CompressionReport
from sublet.errors import InvalidInput
from sublet.functions import (
    adapter_text,
    backbones,
    collection,
    compression,
    decoder_heads,
    effect,
    fit,
    matching,
    pipeline,
    releases,
    succession,
    traffic,
)
from sublet.functions.backbones import Backbone
from sublet.functions.contents import contents_of
from sublet.functions.decoder_heads import DecoderHead
from sublet.functions.options import Declared, Resolved
from sublet.functions.pipeline import Build, Publish
from sublet.functions.releases import Version
from sublet.functions.specs import GRAPH_KINDS, FunctionSpec
from sublet.loader import passthrough
from sublet.loader.config import read_architecture
from sublet.loader.graphs import Graph
from sublet.loader.models import pack_model
from sublet.loader.packed import PackedFile
from sublet.models.spec import Architecture, Foreign
from sublet.store.artifacts import Stored
from sublet.text.config import TextConfig
from sublet_client.fingerprints import files_digest
from sublet_client.folders import POOLING_CONFIG


class Packed(NamedTuple):
    """What differs between the kinds of version."""

    backbone: Backbone | None
    architecture: Architecture | Foreign | Graph
    weights: Stored
    text: TextConfig
    vocab_size: int
    context_tokens: int
    report: CompressionReport | None = None
    declared: Declared = Declared()
    hint: str | None = None
    dimensions: int | None = None  # of its embedding or its scores


def run(build: Build, spec: FunctionSpec) -> Publish:
    with build.database.reading() as connection:
        live = releases.live_version(connection, spec.tenant_id, spec.name)
        earlier = live or releases.newest_version(connection, spec.tenant_id, spec.name)
    resolved = succession.resolve(spec, contents_of(build.folder), live, build.artifacts)
    kind, options = resolved.kind, resolved.options
    sent = {path.name: path for path in build.folder.iterdir()}
    digest = files_digest(sent, build.calibration if options.calibration else None)
    if not spec.force:
        succession.check_task(earlier, resolved.task)
    packers = {"lora": _adapter, "delta": _delta, "model": _whole_model}
    with resolved.explaining():
        packed = packers.get(kind, _graph)(build, spec, resolved)
        _check_fit(build, spec, resolved, packed)
    backbone, text, dimensions = packed.backbone, packed.text, packed.dimensions
    if not spec.force:
        succession.check_calls(earlier, text, dimensions)
    hints = [packed.hint]
    if backbone and kind != "model" and resolved.task == "generate":
        hints.append(_check_effect(build, spec, packed.weights, backbone))
    if kind == "model":
        pipeline.profile(build, packed.weights)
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
        dimensions=dimensions,
        isolated=options.isolated or kind in GRAPH_KINDS,
        keep_alive_s=options.keep_alive_s,
        slo=options.slo,
        report=packed.report,
        options=options,
        declared=packed.declared,
        hint=" ".join(filter(None, hints)) or None,
        labels=None if spec.labels is msgspec.UNSET else spec.labels,
        deployed_by=spec.deployed_by or None,
        files_digest=digest,
        created_at=time.time(),
    )

    def publish(connection: Connection) -> dict[str, Any]:
        if backbone:
            _check_present(connection, backbone)
        now_live = releases.live_version(connection, spec.tenant_id, spec.name)
        if (now_live and now_live.id) != (live and live.id):
            raise pipeline.Outdated
        same = live if live and succession.repeats(live, built, backbone) else None
        return _release(connection, spec, built, same) | {
            "kind": kind,
            "task": resolved.task,
            "backbone": backbone.name if backbone else None,
            "size_bytes": built.size_bytes,
            "report": msgspec.to_builtins(packed.report),
            "hint": built.hint,
            "carried_over": sorted(resolved.carried),
        }

    return publish


def _release(
    connection: Connection, spec: FunctionSpec, built: releases.Built, same: Version | None
) -> dict[str, Any]:
    """`same` is the live version, if that is what was built. Storing its files has repaired it."""
    function, promotes = (spec.tenant_id, spec.name), spec.promote is not False
    if same:
        releases.describe_again(connection, same, built)
        if promotes:
            traffic.promote(connection, *function, same.number)
    number = same.number if same else releases.publish(connection, *function, built, promotes)
    if spec.keep_versions is not msgspec.UNSET:
        releases.keep(connection, *function, spec.keep_versions)
    removed = releases.prune(connection, *function)
    if not same:
        room_bytes = releases.room_bytes(connection, spec.tenant_id) + built.storage_bytes
        releases.check_room(built.storage_bytes, room_bytes)
    is_live = promotes or bool(same)
    return {"version": number, "live": is_live, "unchanged": bool(same), "removed": list(removed)}


def _adapter(build: Build, spec: FunctionSpec, resolved: Resolved) -> Packed:
    choices, asked, head = _all_backbones(build), resolved.options.backbone, None
    if resolved.task == "classify" and not (build.folder / POOLING_CONFIG).exists():
        lora_files.score_tensor(lora_files.open_adapter(build.folder))  # which no backbone cures
    backbone = matching.choose_backbone(build.folder, choices, asked, build.artifacts)
    declared = Declared(base_model=matching.base_model(build.folder))
    hint = matching.check_base(declared.base_model, backbone, choices, resolved)
    _claim(build, backbone)
    if isinstance(backbone.architecture, Foreign):
        if resolved.task != "generate":
            message = f"Only vLLM runs the backbone {backbone.name!r}, and there it only generates."
            raise InvalidInput(message, param="backbone")
        stored = foreign_lora.pack_adapter(build.folder, backbone.digest, build.artifacts)
        vocab_size = backbone.vocab_size
    else:
        if resolved.task != "generate":
            head = decoder_heads.read(build.folder, backbone.architecture, resolved)
        stored, vocab_size = lora.pack_adapter(
            build.folder, backbone.digest, build.artifacts, head.choice.head if head else None
        )
    text, text_digest = adapter_text.pack(build, spec, stored.digest, vocab_size, backbone.text)
    declared = msgspec.structs.replace(declared, text_digest=text_digest)
    shape, context_tokens = backbone.architecture, backbone.context_tokens
    packed = Packed(backbone, shape, stored, text, vocab_size, context_tokens, None, declared, hint)
    return _with_head(build, resolved, packed, head) if head else packed


def _delta(build: Build, spec: FunctionSpec, resolved: Resolved) -> Packed:
    options = resolved.options
    assert options.compression != "none"
    backbone, declared, hint = _fine_tuned_backbone(build, resolved)
    vocab_size = read_architecture(build.folder).vocab_size
    text = pipeline.pack_text(build, vocab_size, backbone.text)
    task = compression.Task(
        folder=str(build.folder),
        backbone=backbone.digest,
        text=text,
        preset=options.compression or DEFAULT_PRESET,
        max_kl=options.max_kl,
        calibration=str(build.calibration) if options.calibration else None,
    )
    stored, report = compression.run(
        task, backbone, _caps(build, spec), build.settings, build.artifacts, build.progress
    )
    shape, context_tokens = backbone.architecture, backbone.context_tokens
    return Packed(backbone, shape, stored, text, vocab_size, context_tokens, report, declared, hint)


def _whole_model(build: Build, spec: FunctionSpec, resolved: Resolved) -> Packed:
    """A backbone gives it only its prices, and whatever text the folder lacks."""
    backbone, declared, hint = None, Declared(), None
    if resolved.options.backbone is not None:
        backbone, declared, hint = _fine_tuned_backbone(build, resolved)
    packing = partial(build.progress, "packing")
    head = None
    if resolved.task != "generate":
        head = decoder_heads.read(build.folder, read_architecture(build.folder), resolved)
    stored, shape = pack_model(
        build.folder, "auto", build.artifacts, packing, head=head.choice.head if head else None
    )
    vocab_size = shape.vocab_size
    text = pipeline.pack_text(build, vocab_size, backbone.text if backbone else None)
    longest = backbone.context_tokens if backbone else limits.DEFAULT_CONTEXT_TOKENS
    if backbone is None and resolved.options.compression is None and not head:
        hint = matching.delta_hint(build.folder, _all_backbones(build), build.artifacts)
    context_tokens = min(shape.max_positions, longest)
    packed = Packed(backbone, shape, stored, text, vocab_size, context_tokens, None, declared, hint)
    return _with_head(build, resolved, packed, head) if head else packed


def _with_head(build: Build, resolved: Resolved, packed: Packed, head: DecoderHead) -> Packed:
    _, declared, summary = head.described
    tokens = min(packed.context_tokens, head.choice.recipe.context_tokens or packed.context_tokens)
    return packed._replace(
        text=head.text(build.folder, packed.text, resolved, build.artifacts),
        context_tokens=tokens,
        declared=msgspec.structs.replace(declared, base_model=packed.declared.base_model),
        hint=f"{summary}, for inputs of up to {tokens:,} tokens. {packed.hint or ''}".strip(),
        dimensions=head.dimensions,
    )


def _graph(build: Build, spec: FunctionSpec, resolved: Resolved) -> Packed:
    from sublet.functions import embedding  # here, so that the idle job process does without it

    threads = build.settings.threads or system.usable_cores()
    made = embedding.build(build.folder, resolved, threads, build.artifacts)
    sizes = made.graph.vocab_size, made.context_tokens
    packed = Packed(None, made.graph, made.weights, made.text, *sizes)
    return packed._replace(declared=made.declared, hint=made.hint, dimensions=made.graph.dimensions)


def _check_effect(
    build: Build, spec: FunctionSpec, variant: Stored, backbone: Backbone
) -> str | None:
    """Gives the hint of one that is forced."""
    opened = (PackedFile.open(build.artifacts.path(d)) for d in (variant.digest, backbone.digest))
    if (cause := effect.why_none(*opened)) is None:
        return None
    message = f"This fine-tune has no effect on the backbone {backbone.name!r}: {cause}"
    if spec.force:
        return f"{message}."
    raise InvalidInput(f"{message}, or give --force.", param="force", code="no_effect")


def _check_fit(build: Build, spec: FunctionSpec, resolved: Resolved, packed: Packed) -> None:
    if isinstance(packed.architecture, Graph):
        capacities = pipeline.capacities(build.settings)
        fit.check_graph(packed.architecture.memory_bytes, _caps(build, spec), capacities)
        return
    is_whole, capacities = resolved.kind == "model", pipeline.capacities(build.settings)
    if resolved.task != "generate":
        capacities = capacities.without_vllm()
    backbone_bytes = packed.backbone.size_bytes if packed.backbone and not is_whole else 0
    fit.check_version(
        own_bytes=packed.weights.size_bytes,
        shared_bytes=backbone_bytes + packed.text.size_bytes,
        architecture=packed.architecture,
        isolated=resolved.options.isolated,
        caps=_caps(build, spec),
        capacities=capacities,
    )


def _caps(build: Build, spec: FunctionSpec) -> fit.Caps:
    with build.database.reading() as connection:
        return fit.caps_of(connection, spec.tenant_id)


def _all_backbones(build: Build) -> list[Backbone]:
    with build.database.reading() as connection:
        return backbones.page(connection)


def _fine_tuned_backbone(build: Build, resolved: Resolved) -> tuple[Backbone, Declared, str | None]:
    """With what the files call it, and any hint."""
    assert resolved.options.backbone is not None
    with build.database.reading() as connection:
        backbone = backbones.get(connection, resolved.options.backbone)
    _claim(build, backbone)
    choices, base = _all_backbones(build), matching.base_model(build.folder)
    matching.check_fine_tune(build.folder, backbone, choices, build.artifacts)
    hint = matching.check_base(base, backbone, choices, resolved)
    return backbone, Declared(base_model=base), hint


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
