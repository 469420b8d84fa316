"""LoRA adapters, packed as variants of a backbone."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from sublet.deltas.lora_config import EMBEDS, read_config
from sublet.deltas.lora_files import is_adapter as is_adapter
from sublet.deltas.lora_files import open_adapter
from sublet.deltas.lora_patches import PatchWriter
from sublet.deltas.lora_tensors import Plan, plan_changes
from sublet.errors import InvalidInput
from sublet.loader.checkpoint import Checkpoint
from sublet.loader.heads import Head
from sublet.loader.packed import FORMAT_VERSION, PackedFile, PackedWriter
from sublet.loader.weights import Model, Patch, Variant
from sublet.models.spec import Architecture
from sublet.store.artifacts import Artifacts, Stored

MISFITS_SHOWN = 4


def base_model(folder: Path) -> str | None:
    """What the trainer called the backbone: a hub id, or a path on the trainer's machine."""
    return read_config(folder).base_model_name_or_path or None


def misfits(folder: Path, architecture: Architecture) -> list[str]:
    """The first few reasons why the adapter is not for this backbone, from its header alone.

    Faults that no backbone would cure are raised instead.
    """
    return _first_misfits(_open(folder, architecture)[1])


def pack_adapter(
    folder: Path, backbone_digest: str, artifacts: Artifacts, head: Head | None = None
) -> tuple[Stored, int]:
    """Returns the variant's artifact and its vocabulary size."""
    backbone = PackedFile.open(artifacts.path(backbone_digest))
    adapter, plan = _open(folder, backbone.index(Model).architecture)
    if plan.misfits:
        causes = "; ".join(_first_misfits(plan))
        raise InvalidInput(f"The adapter does not fit this backbone: {causes}.")
    if any(change.needs_backbone for change in plan.changes.values()):
        backbone.verify()  # or its damage would outlive its repair, in this variant
    params = defaultdict(list)
    for change in plan.changes.values():
        params[change.module.param].append(change)
    # Whatever overflows is refused when it is written.
    with (
        PackedWriter(artifacts, FORMAT_VERSION if head else 1) as writer,
        np.errstate(over="ignore", invalid="ignore"),
    ):
        patcher = PatchWriter(writer, adapter, backbone)
        patches = {param: patcher.write(param, changes) for param, changes in params.items()}
        for stack in plan.stacks:
            patches |= patcher.write_stack(stack)
        patches = {param: patch for param, patch in patches.items() if patch != Patch()}
        variant = Variant(
            backbone_digest, plan.vocab_size, patches, head.pack(writer) if head else None
        )
        return writer.finish(variant), plan.vocab_size


def _open(folder: Path, architecture: Architecture) -> tuple[Checkpoint, Plan]:
    config = read_config(folder)
    adapter = open_adapter(folder, is_bare=config.task_type == EMBEDS)
    return adapter, plan_changes(config, adapter.shapes, architecture, adapter.prefix)


def _first_misfits(plan: Plan) -> list[str]:
    more = len(plan.misfits) - MISFITS_SHOWN
    return plan.misfits[:MISFITS_SHOWN] + [f"and {more} more"] * (more > 0)
