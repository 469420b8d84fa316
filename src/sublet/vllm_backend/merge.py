"""A packed model, with a variant merged into it, as the checkpoint that transformers would save."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives numpy the name bfloat16)
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from safetensors.numpy import save_file

from sublet.loader import files
from sublet.loader.matrix import Floats, unpack
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model, Patch, Term, Variant
from sublet.models.expert_names import MIXTRAL_PROJECTIONS
from sublet.models.spec import EMBED, HEAD, Architecture
from sublet.vllm_backend.config import check_bias, config_of

Tensors = dict[str, NDArray[Any]]

DTYPES = {"f32": "float32", "f16": "float16"}  # by format; the others become bfloat16
EXPERT = re.compile(r"(.+)\.mlp\.experts\.(\d+)\.(\w+)\.weight")
MIXTRAL_NAMES = {ours: theirs for theirs, ours in MIXTRAL_PROJECTIONS.items()}


class Merger:
    def __init__(self, model: PackedFile, variant: PackedFile | None) -> None:
        self._file, self._model, self._variant = model, model.index(Model), variant
        self._patches = variant.index(Variant).patches if variant else {}
        self.dtype = DTYPES.get(self._model.matrices[EMBED].format, "bfloat16")
        self.shape = self._model.architecture
        if variant:
            self.shape = self._widened(variant.index(Variant).vocab_size)

    @property
    def size_bytes(self) -> int:
        return self.shape.parameters() * np.dtype(self.dtype).itemsize

    def write(self, folder: Path) -> None:
        """A file for each layer, so that no more than one is in memory."""
        (folder / files.MODEL_CONFIG).write_text(json.dumps(config_of(self.shape, self.dtype)))
        shards: dict[str, str] = {}
        layers = itertools.groupby(self._tensors(), lambda named: named[0].split(".")[:3])
        for number, (_, layer) in enumerate(layers):
            tensors = _respelled(dict(layer), self.shape.family)
            save(tensors, folder / shard_name(number))
            shards |= dict.fromkeys(tensors, shard_name(number))
        (folder / files.MODEL_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}))

    def _widened(self, vocab_size: int) -> Architecture:
        """With room for all that the variant changes."""
        shape, patches = self.shape, self._patches
        is_tied = shape.tied_head and EMBED not in patches and HEAD not in patches
        shape = replace(shape, vocab_size=vocab_size, tied_head=is_tied)
        biased = {site for site, patch in patches.items() if patch.bias}
        for site in biased - self._model.biases.keys():
            if site.endswith(("qkv", "out")):
                check_bias(shape, "attention_bias")
                shape = replace(shape, qkv_bias=True, out_bias=True)
            else:
                check_bias(shape, "bias in its head" if site == HEAD else "mlp_bias")
                shape = replace(shape, mlp_bias=True)
        return shape

    def _tensors(self) -> Iterator[tuple[str, NDArray[Any]]]:
        modules = self.shape.modules().items()
        for site, named in itertools.groupby(modules, lambda named: named[1].site):
            if site == HEAD and self.shape.tied_head:
                continue
            weights, bias = self._site(site)
            for name, module in named:
                rows = slice(module.start, module.start + module.shape[0])
                yield f"{name}.weight", weights[rows].astype(self.dtype)
                if module.has_bias:
                    yield f"{name}.bias", bias[rows].astype(self.dtype)

    def _site(self, site: str) -> tuple[Floats, Floats]:
        """The mathematics is that of `loader.weights`."""
        model, variant, patch = self._model, self._variant, self._patches.get(site, Patch())
        scale = variant.array(patch.scale) if variant and patch.scale else None
        if site in model.norms:
            weights = self._file.array(model.norms[site]) if scale is None else scale
            return weights, np.zeros_like(weights)
        weights = unpack(self._file.matrix(model.matrices[site]))
        if site in (EMBED, HEAD) and len(weights) < self.shape.vocab_size:
            weights = np.pad(weights, ((0, self.shape.vocab_size - len(weights)), (0, 0)))
        bias = np.zeros(len(weights), np.float32)
        if site in model.biases:
            bias += self._file.array(model.biases[site])
        if variant:
            for term in sorted(patch.terms, key=lambda term: not term.replaces):
                rows = weights[term.start : term.start + term.matrix.rows]
                rows[:] = product(variant, term) + (0 if term.replaces else rows)
            if scale is not None:
                weights *= scale[:, None]
            if patch.bias:
                bias += variant.array(patch.bias)
        return weights, bias


def product(variant: PackedFile, term: Term) -> Floats:
    values = unpack(variant.matrix(term.matrix)) * np.float32(term.factor)
    return values @ unpack(variant.matrix(term.down)) if term.down else values


def save(tensors: Tensors, path: Path) -> None:
    """safetensors writes an array's memory as it lies, whatever its strides."""
    save_file({k: np.ascontiguousarray(v) for k, v in tensors.items()}, path, {"format": "pt"})


def shard_name(number: int) -> str:
    return f"model-{number:05}.safetensors"


def _respelled(tensors: Tensors, family: str) -> Tensors:
    """One layer's router and experts under the names that its family has on the hub."""
    if family not in ("mixtral", "granitemoe"):
        return tensors
    spelled: Tensors = {}
    stacks: dict[str, dict[str, list[NDArray[Any]]]] = {}
    router = "gate" if family == "mixtral" else "router.layer"
    for name, values in tensors.items():
        if not (match := EXPERT.fullmatch(name)):
            spelled[name.replace(".mlp.gate.", f".block_sparse_moe.{router}.")] = values
            continue
        block, expert, projection = f"{match[1]}.block_sparse_moe", match[2], match[3]
        if family == "mixtral":
            spelled[f"{block}.experts.{expert}.{MIXTRAL_NAMES[projection]}.weight"] = values
        else:
            stack = f"{block}.{'output' if projection == 'down_proj' else 'input'}_linear.weight"
            stacks.setdefault(stack, {}).setdefault(expert, []).append(values)
    for name, experts in stacks.items():
        spelled[name] = np.stack([np.concatenate(parts) for parts in experts.values()])
    return spelled
