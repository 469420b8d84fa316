"""Plain LoRA for a checkpoint that only vLLM runs. Each module is a param of its own."""

import re
from collections import defaultdict
from pathlib import Path

from sublet.deltas import lora
from sublet.deltas.lora_config import LowRank, rank_modules, read_config, targets_parameter
from sublet.deltas.lora_files import ADAPTER_NAME, open_adapter
from sublet.deltas.lora_tensors import Role
from sublet.loader.checkpoint import Checkpoint
from sublet.loader.matrix import pack_exact
from sublet.loader.packed import PackedWriter
from sublet.loader.passthrough import PassthroughCheckpoint, read_passthrough
from sublet.loader.weights import Patch, Term, Variant
from sublet.store.artifacts import Artifacts, Stored
from sublet_client.folders import examples, quoted

ROUTED = re.compile(r"\.(block_sparse_moe|experts|switch_mlp|mlp\.gate)\.")
NO_EXPERTS = "a backbone that only vLLM runs takes no LoRA on experts, routers or bare parameters"


def misfits(folder: Path, kept: PassthroughCheckpoint) -> list[str]:
    return _plan(folder, kept)[2]


def pack_adapter(folder: Path, backbone_digest: str, artifacts: Artifacts) -> Stored:
    """Of an adapter that has no misfits."""
    kept = read_passthrough(backbone_digest, artifacts)
    adapter, low_ranks, _ = _plan(folder, kept)
    saved = {ADAPTER_NAME.sub(r"\1", tensor): tensor for tensor in adapter.shapes}
    patches = {}
    with PackedWriter(artifacts) as writer:
        for module, low_rank in low_ranks.items():
            up, down = (
                writer.matrix(pack_exact(adapter.read(saved[f"{module}.{role}"])))
                for role in (Role.B, Role.A)
            )
            patches[module] = Patch((Term(0, up, down, low_rank.factor),))
        return writer.finish(Variant(backbone_digest, kept.foreign.vocab_size, patches))


def _plan(
    folder: Path, kept: PassthroughCheckpoint
) -> tuple[Checkpoint, dict[str, LowRank], list[str]]:
    adapter, config = open_adapter(folder), read_config(folder)
    if routed := sorted(filter(ROUTED.search, adapter.shapes)):
        return adapter, {}, [f"{NO_EXPERTS}, and the adapter has {examples(routed)}"]
    shapes: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    strays = []
    for tensor, shape in sorted(adapter.shapes.items()):
        name = ADAPTER_NAME.sub(r"\1", tensor)
        module, role = name[: -len(Role.A) - 1], name[-len(Role.A) :]
        if role in (Role.A, Role.B) and kept.saved_name(module) and role not in shapes[module]:
            shapes[module][role] = shape
        else:
            strays.append(tensor)
    low_ranks, causes = rank_modules(config, list(shapes)), []
    if bare := [module for module in shapes if targets_parameter(config, f"{module}.weight")]:
        causes.append(f"{NO_EXPERTS}, and target_parameters names {examples(bare)}")
    if strays:
        causes.append(f"it takes plain LoRA on its layers' matrices alone, not {examples(strays)}")
    for module, (rank, _) in low_ranks.items():
        rows, columns = kept.linears[kept.saved_name(module) or module]
        if shapes[module] != {Role.A: (rank, columns), Role.B: (rows, rank)}:
            causes.append(
                f"{quoted([module])} needs a lora_A of {[rank, columns]} and a lora_B of "
                f"{[rows, rank]}"
            )
    return adapter, low_ranks, causes[: lora.MISFITS_SHOWN]
