"""A packed model, with a variant merged into it, as the checkpoint that transformers would save."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives numpy the name bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from sublet.loader.matrix import Floats, unpack
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model, Patch, Term, Variant
from sublet.models.families import FAMILIES
from sublet.models.family import Tensors
from sublet.models.spec import EMBED, HEAD
from sublet.vllm_backend.config import MergedConfig
from sublet_client.folders import MODEL_CONFIG, MODEL_INDEX

DTYPES = {"f32": "float32", "f16": "float16"}  # by format; the others become bfloat16


class Merger:
    def __init__(self, model: PackedFile, variant: PackedFile | None) -> None:
        self._file, self._model, self._variant = model, model.index(Model), variant
        self._patches = variant.index(Variant).patches if variant else {}
        self.dtype = DTYPES.get(self._model.matrices[EMBED].format, "bfloat16")
        shape, patches = self._model.architecture, self._patches
        self._config = MergedConfig(
            self._model,
            variant.index(Variant).vocab_size if variant else shape.vocab_size,
            is_tied=shape.tied_head and EMBED not in patches and HEAD not in patches,
            biased={param for param, patch in patches.items() if patch.bias},
        )
        self.shape = self._config.architecture

    @property
    def size_bytes(self) -> int:
        return self.shape.parameters() * np.dtype(self.dtype).itemsize

    def write(self, folder: Path) -> None:
        """A file for each layer, so that no more than one is in memory."""
        (folder / MODEL_CONFIG).write_bytes(self._config.json(self.dtype))
        shards: dict[str, str] = {}
        layers = itertools.groupby(self._tensors(), lambda named: named[0].split(".")[:3])
        for number, (_, layer) in enumerate(layers):
            tensors = FAMILIES[self.shape.family].as_published(dict(layer))
            save(tensors, folder / shard_name(number))
            shards |= dict.fromkeys(tensors, shard_name(number))
        (folder / MODEL_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}))

    def _tensors(self) -> Iterator[tuple[str, NDArray[Any]]]:
        modules = self.shape.modules().items()
        for param, named in itertools.groupby(modules, lambda named: named[1].param):
            if param == HEAD and self.shape.tied_head:
                continue
            parts = dict(named)
            weights, bias = self._merged(param, sum(one.shape[0] for one in parts.values()))
            for name, module in parts.items():
                rows = slice(module.start, module.start + module.shape[0])
                yield f"{name}.weight", weights[rows].reshape(module.shape).astype(self.dtype)
                if module.has_bias:
                    yield f"{name}.bias", bias[rows].astype(self.dtype)

    def _merged(self, param: str, rows: int) -> tuple[Floats, Floats]:
        """The mathematics is that of `loader.weights`."""
        model, variant, patch = self._model, self._variant, self._patches.get(param, Patch())
        scale = variant.array(patch.scale) if variant and patch.scale else None
        if param in model.vectors:
            weights = self._file.array(model.vectors[param]) if scale is None else scale
            weights = weights.reshape(rows, -1)
        else:
            weights = unpack(self._file.matrix(model.matrices[param]))
            if len(weights) < rows:  # the vocabulary has grown
                weights = np.pad(weights, ((0, rows - len(weights)), (0, 0)))
            for term in sorted(patch.terms, key=lambda term: not term.replaces):
                assert variant
                part = weights[term.start : term.start + term.matrix.rows]
                part[:] = product(variant, term) + (0 if term.replaces else part)
            if scale is not None:
                weights *= scale[:, None]
        bias = np.zeros(len(weights), np.float32)
        if param in model.biases:
            bias += self._file.array(model.biases[param])
        if variant and patch.bias:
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
