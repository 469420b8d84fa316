"""What a checkpoint's settings say of how it was quantised, and whether its codes can be read."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from sublet.loader.files import parse, read_json
from sublet.models.family import BeyondEngine
from sublet_client.folders import CONVERT_QUANTISED, QUANTISER_FILES, quoted

QUANTISATION_KEYS = ("quantization_config", "quantization", "compression_config")
# For each method, the ways of laying out codes that are read. The first is its default.
LAYOUTS = {
    "gptq": ("gptq", "gptq_v2"),
    "awq": ("gemm",),
    "fp8": ("e4m3", "float8_e4m3fn"),
    "fbgemm_fp8": ("e4m3",),
    "compressed-tensors": (
        *("dense", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
        "mixed-precision",  # each group then has its own
    ),
}
CONVERT_BITSANDBYTES = (
    "If there is only this one, load it in transformers, call dequantize(), and save that "
    "without its quantization_config."
)

Size = Annotated[int, Meta(ge=-1, le=1 << 24)]  # of a group; 0 and -1 stand for a whole row


class Weights(msgspec.Struct):
    num_bits: Annotated[int, Meta(ge=1, le=16)] = 8
    group_size: Size | None = None
    block_structure: list[Size] | None = None


class Group(msgspec.Struct):
    weights: Weights | None = None
    format: str | None = None


class Sparsity(msgspec.Struct):
    format: str = "dense"


class Settings(msgspec.Struct):
    """Of every method. The rest are about activations, or about how the codes were chosen."""

    bits: int | None = None
    w_bit: int | None = None
    group_size: Size | None = None
    q_group_size: Size | None = None
    weight_block_size: list[Size] | None = None
    checkpoint_format: str | None = None
    format: str | None = None
    version: Any = None  # AWQ's layout, and any other library's release
    fmt: str | None = None
    is_marlin_format: bool = False
    config_groups: dict[str, Group] | None = None
    sparsity_config: Sparsity | None = None
    transform_config: Any = None
    rotation: Any = None
    adapter: Any = None


class Scheme(NamedTuple):
    method: str = ""  # none, for plain weights
    layout: str = ""
    bits: frozenset[int] = frozenset()  # that some matrix may have
    spans: frozenset[int] = frozenset()  # the rows or columns that may share a scale


PLAIN = Scheme()


def quantisation_of(folder: Path, raw: dict[str, Any]) -> dict[str, Any]:
    """The quantiser's settings, with their `quant_method`. Empty for plain weights."""
    text = raw.get("text_config")
    for config in (raw, text) if isinstance(text, dict) else (raw,):
        for key in QUANTISATION_KEYS:
            if settings := config.get(key):
                settings = settings if isinstance(settings, dict) else {}
                implied = "bitsandbytes" if "load_in_8bit" in settings else key
                method = str(settings.get("quant_method") or implied).lower()
                return settings | {"quant_method": method}
    for name, method in QUANTISER_FILES.items():
        if (folder / name).exists():
            return read_json(folder / name) | {"quant_method": method}
    return {}


def read_scheme(folder: Path, raw: dict[str, Any], family_methods: tuple[str, ...]) -> Scheme:
    """`raw` is config.json. The family's own methods are known by the names of their tensors."""
    given = quantisation_of(folder, raw)
    if (method := given.get("quant_method", "")) in ("", *family_methods):
        return PLAIN
    if method not in LAYOUTS:
        other_way = f" {CONVERT_BITSANDBYTES}" if method == "bitsandbytes" else ""
        raise BeyondEngine(
            f"Checkpoints quantised with {quoted([method])} are not supported. Sublet reads "
            f"{', '.join(LAYOUTS)}. {CONVERT_QUANTISED}{other_way}"
        )
    settings = parse("quantization_config", given, Settings)
    groups = list((settings.config_groups or {}).values())
    weights = [group.weights for group in groups if group.weights]
    named = [
        "marlin" if settings.is_marlin_format else None,
        settings.version if method == "awq" else settings.checkpoint_format,
        *(settings.format, settings.fmt, *(group.format for group in groups)),
        settings.sparsity_config and settings.sparsity_config.format,
    ]
    layouts = [str(name).lower() for name in named if name] or [LAYOUTS[method][0]]
    bits = {settings.bits or settings.w_bit, *(one.num_bits for one in weights)}
    unread = [name for name in layouts if name not in LAYOUTS[method]]
    unread += [key for key in ("transform_config", "rotation", "adapter") if given.get(key)]
    if method in ("gptq", "awq"):
        known = {None, 4} if method == "awq" else {None, 2, 3, 4, 8}
        unread += [f"{count} bits" for count in bits - known]
    if unread:
        raise BeyondEngine(
            f"Checkpoints quantised with {quoted([method])} are not supported with "
            f"{quoted(unread)}. {CONVERT_QUANTISED}"
        )
    spans = {settings.group_size, settings.q_group_size, *(settings.weight_block_size or ())}
    spans |= {size for one in weights for size in (one.group_size, *(one.block_structure or ()))}
    return Scheme(method, layouts[0], _positive(bits), _positive(spans))


def _positive(sizes: set[int | None]) -> frozenset[int]:
    return frozenset(size for size in sizes if size and size > 0)
