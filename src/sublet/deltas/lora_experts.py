"""LoRA on experts and routers: as a module for each, or on the parameters that stack them."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sublet.deltas.lora_config import (
    B_LAYOUT,
    BY_EXPERT,
    BY_RANK,
    FUSE,
    Config,
    LowRank,
    peft_release,
    rank_modules,
    targets_parameter,
)
from sublet.deltas.lora_files import ADAPTER_NAME
from sublet.errors import InvalidInput
from sublet.models.spec import Architecture, Experts
from sublet.models.tensor_names import BLOCK_NAMES, MIXTRAL_PROJECTIONS
from sublet_client.folders import ADAPTER_CONFIG, examples, quoted

Shapes = dict[str, tuple[int, ...]]

BLOCK = rf"(?P<layer>model\.layers\.\d+)\.(?P<block>{BLOCK_NAMES})"
ROUTED_MODULE = re.compile(
    BLOCK + r"(?:(?P<expert>experts\.\d+\.)(?P<projection>\w+)|(?P<router>gate|router(\.layer)?))\b"
)
STACK_TENSOR = re.compile(BLOCK + r"(?P<holder>experts|(in|out)put_linear)(\.base_layer)*\.lora_")
# A module's stacks, with their params. PEFT wraps it once for each that it targets, in this order.
HOLDERS = {
    "experts": {"gate_up_proj": "gate_up", "down_proj": "down"},
    "input_linear": {"weight": "gate_up"},  # Granite's, in transformers 4
    "output_linear": {"weight": "down"},
}
# Up to the first, PEFT took every stack for [expert, input, output]. From the second, it asks.
LAST_FIXED_AXES, FIRST_TRUE_AXES = (0, 18, 1), (0, 19, 1)


class Stack(NamedTuple):
    """The LoRAs of one param in all of a layer's experts, which share two tensors."""

    params: list[str]  # of each expert
    shape: tuple[int, int]  # of each param
    a: str
    b: str
    low_rank: LowRank
    alternates: bool  # between the rows of the gate and those of `up`
    by_expert: bool = False  # B's columns, of which PEFT has each expert's first, then its second
    transposed: bool = False  # B times A gives the transpose of the change

    def saved_shapes(self, transposed: bool) -> Shapes:
        rows, columns = self.shape[::-1] if transposed else self.shape
        ranks = len(self.params) * self.low_rank.rank
        return {self.a: (ranks, columns), self.b: (rows, ranks)}

    def split(
        self, a: NDArray[Any], b: NDArray[Any]
    ) -> Iterator[tuple[str, NDArray[Any], NDArray[Any]]]:
        """Each param, with the two matrices whose product is added to it."""
        count, rank = len(self.params), self.low_rank.rank
        for at, param in enumerate(self.params):
            own = slice(at * rank, (at + 1) * rank)
            up, down = b[:, own] if self.by_expert else b[:, at::count], a[own]
            if self.transposed:
                up, down = down.T, up.T
            yield param, np.concatenate([up[::2], up[1::2]]) if self.alternates else up, down


def respelled(name: str) -> str:
    """A module's or a tensor's name, with a router or an expert as the architecture has it."""
    if not (match := ROUTED_MODULE.match(name)):
        return name
    return f"{match['layer']}.mlp.{match['expert'] or ''}{_kind(match)}{name[match.end() :]}"


def routed_modules(tensors: Iterable[str], architecture: Architecture) -> dict[str, str]:
    """The routers and the experts' projections, each with the name that its trainer knew.

    Only kinds that have tensors count, as in some releases of transformers they are no modules.
    """
    # A LoRA's names have the last word, since a Checkpoint has respelled whole weights.
    matches = map(ROUTED_MODULE.match, sorted(tensors, key=lambda name: (".lora_" in name, name)))
    kinds = {_kind(match): match for match in matches if match}
    spellings = {}
    for name in architecture.modules() if kinds else ():
        if (ours := ROUTED_MODULE.fullmatch(name)) and (theirs := kinds.get(_kind(ours))):
            end = theirs["router"] or ours["expert"] + theirs["projection"]
            spellings[name] = f"{ours['layer']}.{theirs['block']}{end}"
    return spellings


def find_stacks(
    config: Config, shapes: Shapes, architecture: Architecture, prefix: str
) -> tuple[list[Stack], list[str]]:
    """The stacks that target_parameters names, and why their tensors do not fit."""
    if mlx := [tensor for tensor in shapes if ".switch_mlp." in tensor]:
        raise InvalidInput(f"mlx-lm's LoRA on experts is not supported: {examples(mlx)}. {FUSE}")
    stacks = _targeted(config, shapes, architecture, prefix)
    fits = [
        transposed
        for transposed in (False, True)
        if not any(_misfits(stacks, shapes, transposed))  # square stacks fit either way
    ]
    if not stacks or not fits:
        return stacks, list(_misfits(stacks, shapes, transposed=False))
    if len(fits) > 1:
        _check_axes(config, architecture)
    if config.b_layout not in (BY_RANK, BY_EXPERT) and any(s.low_rank.rank > 1 for s in stacks):
        raise InvalidInput(
            f"Unsloth has ordered the experts in lora_B in two ways, and {ADAPTER_CONFIG} does not "
            f'name one. Set {B_LAYOUT} to "{BY_EXPERT}" if it was trained with an unsloth_zoo '
            f'from before 2026.9.6, and to "{BY_RANK}" otherwise.'
        )
    by_expert = config.b_layout == BY_EXPERT
    return [stack._replace(by_expert=by_expert, transposed=fits[0]) for stack in stacks], []


def _kind(match: re.Match[str]) -> str:
    projection = match["projection"]
    return MIXTRAL_PROJECTIONS.get(projection, projection) if projection else "gate"


def _targeted(
    config: Config, shapes: Shapes, architecture: Architecture, prefix: str
) -> list[Stack]:
    matches = filter(None, map(STACK_TENSOR.match, shapes))
    holders = sorted({(match["block"], match["holder"]) for match in matches})
    places = {}  # by the parameter's name
    for index, layer in enumerate(architecture.layers):
        for block, holder in holders or [("mlp.", "experts")]:
            module = f"layers.{index}.{block}{holder}"
            names = {f"{prefix}{module}.{name}": param for name, param in HOLDERS[holder].items()}
            chosen = [name for name in names if targets_parameter(config, name)]
            for depth, name in enumerate(reversed(chosen)):
                if isinstance(experts := layer.mlp, Experts):
                    wrapper = f"model.{module}{'.base_layer' * depth}"
                    places[name] = index, experts, names[name], wrapper
    saved = {ADAPTER_NAME.sub(r"\1", tensor): tensor for tensor in shapes}
    stacks, hidden = [], architecture.hidden_size
    for name, low_rank in rank_modules(config, list(places)).items():
        index, experts, param, wrapper = places[name]
        params = [f"{index}.{expert}.{param}" for expert in range(experts.count)]
        shape = (hidden, experts.size) if param == "down" else (2 * experts.size, hidden)
        a, b = (saved.get(own := f"{wrapper}.lora_{side}.weight", own) for side in "AB")
        alternates = param == "gate_up" and _is_input_first(architecture)
        stacks.append(Stack(params, shape, a, b, low_rank, alternates))
    return stacks


def _misfits(stacks: list[Stack], shapes: Shapes, transposed: bool) -> Iterator[str]:
    for stack in stacks:
        for tensor, needed in stack.saved_shapes(transposed).items():
            if tensor not in shapes:
                yield f"target_parameters calls for {quoted([tensor])}, which the adapter lacks"
            elif shapes[tensor] != needed:
                yield (
                    f"{quoted([tensor])} is {list(shapes[tensor][:8])} where {len(stack.params)} "
                    f"experts of rank {stack.low_rank.rank} need {list(needed)}"
                )


def _check_axes(config: Config, architecture: Architecture) -> None:
    release = peft_release(config.peft_version)
    if not release or not (
        release >= FIRST_TRUE_AXES or (release <= LAST_FIXED_AXES and _is_input_first(architecture))
    ):
        raise InvalidInput(
            "The experts' matrices that this adapter changes are square, and PEFT before 0.19.1 "
            "may have saved their LoRA transposed. Make it a whole model with merge_and_unload(), "
            "in the PEFT that trained it, and deploy that."
        )


def _is_input_first(architecture: Architecture) -> bool:
    """Such stacks are [expert, input, output], and alternate their projections' outputs."""
    return architecture.family == "gpt_oss"
