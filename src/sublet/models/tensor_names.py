"""One set of names for the tensors that each release of transformers spells in its own way.

Routers and experts have those of Qwen3-MoE on the hub: `mlp.gate`, and `mlp.experts.N.` with
`gate_proj`, `up_proj` and `down_proj`. A tensor that stacks experts is seen as its slices.
The text part of a vision model has the names that it has alone, and the rest is left out. So are
layers that predict further tokens (`mtp`).
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from sublet.models.spec import LAYER_EMBED

UNSERVED = re.compile(
    r"(model\.)?(vision_tower|audio_tower|embed_vision|embed_audio|multi_modal_projector|visual|mtp)\."
)
WRAPPED = re.compile(r"^(model\.language_model\.|language_model\.model\.)")
# Parameters of no module, which are seen as the weights of one.
BARE = (".A_log", ".dt_bias", ".sinks", ".layer_scalar", ".router.scale", ".per_expert_scale")
# Gemma 4's embeddings for each layer lie side by side, each as wide as this norm.
LAYER_TABLES, LAYER_TABLES_NORM = (
    "model.embed_tokens_per_layer.weight",
    ".per_layer_projection_norm.weight",
)
BLOCK_NAMES = r"(?:mlp|block_sparse_moe)\.|(?=experts\.)"  # Gemma 4's experts are in no block
BLOCK = re.compile(rf"(model\.layers\.\d+)\.(?:{BLOCK_NAMES})(.+)")
EXPERT = re.compile(r"(experts\.\d+)\.(\w+)\.weight")
ROUTERS = ("gate.weight", "router.weight", "router.layer.weight")
MIXTRAL_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
STACKS = {  # [expert, output, input], with the outputs of these projections one after the other
    "experts.gate_up_proj": ("gate_proj", "up_proj"),
    "experts.down_proj": ("down_proj",),
    "input_linear.weight": ("gate_proj", "up_proj"),
    "output_linear.weight": ("down_proj",),
}
# gpt-oss, the one family with biased experts, alternates the outputs of a stack's projections. Its
# stacks are [expert, input, output], or in MXFP4 blocks [expert, output, group of inputs, byte].
INTERLEAVED_SIGN = ".experts.gate_up_proj_bias"
INTERLEAVED = re.compile(r"(experts\.(?:gate_up|down)_proj)(|_bias|_blocks|_scales)")
INTERLEAVED_AXES = {"": 3, "_bias": 2, "_blocks": 4, "_scales": 3}


class ExpertTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    place: tuple[int | slice, slice] | None = None  # in the saved tensor, unless it is all of it
    form: Literal["plain", "transposed", "mxfp4"] = "plain"  # of that expert's part


def text_prefix(tensor: str) -> str | None:
    """What stands for `model.` in its name, if it is of a vision model's text part."""
    return match[1] if (match := WRAPPED.match(tensor)) else None


def parts(
    tensor: str, shape: tuple[int, ...], interleaves: bool = False, table_columns: int = 0
) -> Iterator[ExpertTensor]:
    """What a saved tensor holds. One that is not understood keeps its name."""
    if UNSERVED.match(tensor):
        return
    tensor = WRAPPED.sub("model.", tensor).removeprefix("language_model.")
    tensor += ".weight" if tensor.endswith(BARE) else ""
    block = BLOCK.fullmatch(tensor)
    mlp, rest = (f"{block[1]}.mlp", block[2]) if block else ("", "")
    if tensor == LAYER_TABLES and table_columns and len(shape) == 2 and shape[1]:
        for index, start in enumerate(range(0, shape[1], table_columns)):
            width = min(table_columns, shape[1] - start)
            place = slice(None), slice(start, start + width)
            yield ExpertTensor(
                f"model.layers.{index}.{LAYER_EMBED}.weight", (shape[0], width), place
            )
    elif rest in ROUTERS:
        yield ExpertTensor(f"{mlp}.gate.weight", shape)
    elif rest == "router.bias":
        yield ExpertTensor(f"{mlp}.gate.bias", shape)
    elif interleaves and (stack := INTERLEAVED.fullmatch(rest)):
        if len(shape) == INTERLEAVED_AXES[stack[2]] and shape[0]:
            yield from _interleaved(mlp, STACKS[stack[1]], stack[2], shape)
        else:
            yield ExpertTensor(tensor, shape)
    elif expert := EXPERT.fullmatch(rest):
        projection = MIXTRAL_PROJECTIONS.get(expert[2], expert[2])
        yield ExpertTensor(f"{mlp}.{expert[1]}.{projection}.weight", shape)
    elif rest in STACKS and len(shape) == 3 and shape[0] and shape[1] % len(STACKS[rest]) == 0:
        rows = shape[1] // len(STACKS[rest])
        for number in range(shape[0]):
            for at, projection in enumerate(STACKS[rest]):
                name = f"{mlp}.experts.{number}.{projection}.weight"
                yield ExpertTensor(
                    name, (rows, shape[2]), (number, slice(at * rows, (at + 1) * rows))
                )
    else:
        yield ExpertTensor(tensor, shape)


def _interleaved(
    mlp: str, projections: tuple[str, ...], suffix: str, shape: tuple[int, ...]
) -> Iterator[ExpertTensor]:
    if suffix == "_scales":  # they are read with their blocks
        return
    outputs, *inputs = shape[1:] if suffix else shape[:0:-1]
    if suffix == "_blocks":
        inputs = [2 * inputs[0] * inputs[1]]
    for number in range(shape[0]):
        for at, projection in enumerate(projections):
            rows = slice(at, None, len(projections))
            yield ExpertTensor(
                f"{mlp}.experts.{number}.{projection}.{'bias' if suffix == '_bias' else 'weight'}",
                (len(range(outputs)[rows]), *inputs),
                (number, rows),
                "mxfp4" if suffix == "_blocks" else "plain" if suffix else "transposed",
            )


def bare(tensor: str) -> str:
    """The name under which it is saved, if it is one of BARE."""
    name = tensor.removesuffix(".weight")
    return name if name.endswith(BARE) else tensor
