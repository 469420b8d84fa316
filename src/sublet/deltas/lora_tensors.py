"""What each tensor of an adapter is for, and whether they all fit a backbone. Reads no values."""

import enum
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from sublet import limits
from sublet.deltas.lora_config import (
    CLASSIFIES,
    EMBED_MODULE,
    GENERATES,
    HEAD_MODULE,
    TABLES,
    Config,
    Targets,
    find_targets,
)
from sublet.deltas.lora_experts import Stack, find_stacks, respelled, routed_modules
from sublet.deltas.lora_files import ADAPTER_NAME, is_score
from sublet.errors import InvalidInput
from sublet.models.spec import EMBED, Architecture, Module
from sublet_client.folders import ADAPTER_CONFIG, examples, quoted

Shape = tuple[int, ...]


class Role(enum.StrEnum):
    """The values are the ends of tensors' names."""

    A = "lora_A.weight"
    B = "lora_B.weight"
    B_BIAS = "lora_B.bias"
    EMBEDDING_A = "lora_embedding_A"
    EMBEDDING_B = "lora_embedding_B"
    MAGNITUDE = "lora_magnitude_vector"
    TOKEN_ROWS = "trainable_tokens_delta"  # despite the name, they replace rows
    WEIGHT = "weight"
    BIAS = "bias"


ROLES = {role.value: role for role in Role} | {"lora_magnitude_vector.weight": Role.MAGNITUDE}
# PEFT's wrappers put these words into the names of tensors.
WRAPPERS = {"base_layer", "modules_to_save", "original_module", "token_adapter"}
MODULE_NAME_PARTS = 7


@dataclass
class Change:
    """What an adapter does to one module."""

    module: Module  # a table's shape has the adapter's vocabulary
    # PEFT saves some tensors under several names, which must then hold the same values.
    tensors: dict[Role, list[str]] = field(default_factory=dict)
    factor: float = 1.0
    tokens: list[int] = field(default_factory=list)

    @property
    def needs_backbone(self) -> bool:
        """Whether packing it reads the backbone's weights, which plain LoRA does not."""
        return bool(self.tensors.keys() & {Role.MAGNITUDE, Role.TOKEN_ROWS, Role.WEIGHT, Role.BIAS})


@dataclass
class Plan:
    changes: dict[str, Change]  # by module name, in the architecture's order
    stacks: list[Stack]
    vocab_size: int
    misfits: list[str]


def plan_changes(
    config: Config, shapes: dict[str, Shape], architecture: Architecture, prefix: str = "model."
) -> Plan:
    if config.task_type == CLASSIFIES:
        shapes = {tensor: shape for tensor, shape in shapes.items() if not is_score(tensor)}
    stacks, stack_misfits = find_stacks(config, shapes, architecture, prefix)
    stacked = {tensor for stack in stacks for tensor in (stack.a, stack.b)}
    shapes = {tensor: shape for tensor, shape in shapes.items() if tensor not in stacked}
    routed = routed_modules(shapes, architecture)
    names = {name: name for name in architecture.modules(routed=False)} | routed
    modules = {
        name: one for name, one in architecture.modules(bool(routed)).items() if name in names
    }
    spelled = {name: re.sub(r"^model\.", prefix, own) for name, own in names.items()}
    targets = find_targets(config, modules, spelled, architecture.tied_head)
    changes = {name: Change(module) for name, module in modules.items()}
    for name, low_rank in targets.low_rank.items():
        changes[name].factor = low_rank.factor
    for name, tokens in targets.tokens.items():
        changes[name].tokens = tokens
    frozen, strays = _sort_tensors(shapes, changes, targets)
    if architecture.tied_head:
        _tie(changes, frozen, targets)
    vocab_size = _vocab_size(changes, shapes, architecture)
    if architecture.layer_input_size and vocab_size > architecture.vocab_size:
        raise InvalidInput(
            "An adapter cannot add tokens to a backbone that has an embedding for each layer. "
            "Merge it, and deploy the whole model."
        )
    for name in TABLES:
        table = changes[name]
        table.module = table.module._replace(shape=(vocab_size, architecture.hidden_size))
    if config.task_type != GENERATES:  # so nothing reads that table
        changes[HEAD_MODULE] = Change(modules[HEAD_MODULE])

    misfits, missing = [], []
    for name, change in changes.items():
        expected = _expected_shapes(name, change, config, targets)
        missing += [f"{name}.{role}" for role in expected if role not in change.tensors]
        expected |= _optional_shapes(change.module)
        for role, tensors in change.tensors.items():
            if role in expected:
                misfits += _other_shapes(tensors, shapes, expected[role], role)
            else:
                strays += tensors
    if not misfits:
        misfits = _unknown_rows(changes, architecture.vocab_size)
    if strays:
        misfits.append(f"no module that {ADAPTER_CONFIG} targets has {examples(strays)}")
    if missing:
        misfits.append(f"{ADAPTER_CONFIG} calls for {examples(missing)}, which the adapter lacks")
    changes = {name: change for name, change in changes.items() if change.tensors}
    params = Counter(param for stack in stacks for param in stack.params)
    params.update({change.module.param for change in changes.values()})
    if max(params.values(), default=0) > 1:
        misfits.append("it changes the same experts both by target_parameters and in another way")
    return Plan(changes, stacks, vocab_size, misfits + stack_misfits)


def _sort_tensors(
    shapes: dict[str, Shape], changes: dict[str, Change], targets: Targets
) -> tuple[dict[str, list[str]], list[str]]:
    """File each tensor under its change. Returns each module's frozen weights, and the strays."""
    frozen, strays = defaultdict(list), []
    for tensor in sorted(shapes):
        wrapped = ADAPTER_NAME.sub(r"\1", tensor).split(".")
        parts = respelled(".".join(part for part in wrapped if part not in WRAPPERS)).split(".")
        prefixes = (".".join(parts[: end + 1]) for end in range(MODULE_NAME_PARTS))
        name = next((prefix for prefix in prefixes if prefix in changes), "")
        role = ROLES.get(".".join(parts[name.count(".") + 1 :]))
        if not name or not role:
            strays.append(tensor)
            continue
        is_trained_copy = name in targets.whole and ".original_module." not in tensor
        if role == Role.WEIGHT and not is_trained_copy:
            frozen[name].append(tensor)
        if is_trained_copy or name not in targets.whole:  # the copy supersedes its original
            changes[name].tensors.setdefault(role, []).append(tensor)
    return frozen, strays


def _tie(changes: dict[str, Change], frozen: dict[str, list[str]], targets: Targets) -> None:
    """In a tied backbone the two tables are one matrix, until modules_to_save copies either."""
    embed, head = changes[EMBED_MODULE], changes[HEAD_MODULE]
    shared = frozen[EMBED_MODULE] + frozen[HEAD_MODULE]
    for name in TABLES:
        if shared and name not in targets.whole:
            changes[name].tensors[Role.WEIGHT] = shared
    if targets.tied_whole:
        _share(embed, head, Role.WEIGHT)
    if embed.tokens and head.tokens in ([], embed.tokens):
        head.tokens = embed.tokens
        _share(embed, head, Role.TOKEN_ROWS)


def _share(embed: Change, head: Change, role: Role) -> None:
    if tensors := embed.tensors.get(role, []) + head.tensors.get(role, []):
        embed.tensors[role] = head.tensors[role] = tensors


def _vocab_size(
    changes: dict[str, Change], shapes: dict[str, Shape], architecture: Architecture
) -> int:
    """That of a saved table, or else the backbone's and any tokens trained beyond it."""
    for name in TABLES:
        for tensor in changes[name].tensors.get(Role.WEIGHT, []):
            rows = shapes[tensor][0] if shapes[tensor] else 0
            if not 0 < rows <= limits.MAX_VOCAB_SIZE:
                raise InvalidInput(
                    f"{quoted([tensor])} must have from 1 to {limits.MAX_VOCAB_SIZE:,} rows."
                )
            return rows
    tokens = [token for name in TABLES for token in changes[name].tokens]
    return max(architecture.vocab_size, max(tokens, default=0) + 1)


def _expected_shapes(
    name: str, change: Change, config: Config, targets: Targets
) -> dict[Role, Shape]:
    module = change.module
    expected = _optional_shapes(module) if name in targets.whole else {}
    if change.tokens:
        expected[Role.TOKEN_ROWS] = (len(change.tokens), module.shape[1])
    if name not in targets.low_rank:
        return expected
    rank, (rows, columns) = targets.low_rank[name].rank, module.shape
    if module.param == EMBED:
        expected |= {Role.EMBEDDING_A: (rank, rows), Role.EMBEDDING_B: (columns, rank)}
    else:
        expected |= {Role.A: (rank, columns), Role.B: (rows, rank)}
        if config.lora_bias:
            expected[Role.B_BIAS] = (rows,)
    if config.use_dora:
        expected[Role.MAGNITUDE] = (columns if module.param == EMBED else rows,)
    return expected


def _optional_shapes(module: Module) -> dict[Role, Shape]:
    """PEFT loads these over the backbone's own, whatever the config says."""
    return {Role.WEIGHT: module.shape} | ({Role.BIAS: module.shape[:1]} if module.has_bias else {})


def _other_shapes(
    tensors: list[str], shapes: dict[str, Shape], expected: Shape, role: Role
) -> list[str]:
    rank_axis = {Role.A: 0, Role.EMBEDDING_A: 0, Role.B: 1, Role.EMBEDDING_B: 1}.get(role)
    misfits = []
    for tensor in tensors:
        shape, shown = shapes[tensor], quoted([tensor])
        if rank_axis is not None and len(shape) == 2 and shape[rank_axis] != expected[rank_axis]:
            raise InvalidInput(
                f"{shown} has rank {shape[rank_axis]}, but r and rank_pattern in {ADAPTER_CONFIG} "
                f"give it {expected[rank_axis]}. Are the two files from the same run?"
            )
        if shape != expected:
            misfits.append(f"{shown} is {list(shape[:8])} where {list(expected)} is needed")
    return misfits


def _unknown_rows(changes: dict[str, Change], backbone_rows: int) -> list[str]:
    misfits = []
    for name in TABLES:
        table = changes[name]
        rows = table.module.shape[0]
        if max(table.tokens, default=0) >= rows:
            misfits.append(f"trainable_token_indices reaches past the {rows} rows of {name}")
        elif Role.WEIGHT not in table.tensors and set(range(backbone_rows, rows)) - {*table.tokens}:
            misfits.append(
                f"the vocabulary grows from {backbone_rows} to {rows} tokens, but the new rows of "
                f"{name} were not saved (list it in modules_to_save, or save with "
                "save_embedding_layers=True)"
            )
    return misfits
