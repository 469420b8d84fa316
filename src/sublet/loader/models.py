"""Packs a checkpoint's folder into a model artifact, one param at a time."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from sublet.errors import InvalidInput
from sublet.loader import files
from sublet.loader.checkpoint import Checkpoint
from sublet.loader.config import read_config
from sublet.loader.matrix import pack_bf16, pack_exact, pack_int8
from sublet.loader.packed import FORMAT_VERSION, PackedWriter
from sublet.loader.weights import Model, Precision
from sublet.models.spec import EMBED, HEAD, ROUTER, Architecture, has_cache
from sublet.store.artifacts import Artifacts, Progress, Stored

PACKERS = {"auto": pack_exact, "exact": pack_exact, "bf16": pack_bf16, "int8": pack_int8}
EMBED_TENSOR, HEAD_TENSOR = "model.embed_tokens.weight", "lm_head.weight"
# Older transformers saved these tables, and the present one computes them from config.json.
INERT_BUFFERS = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


def pack_model(
    folder: Path, precision: Precision, artifacts: Artifacts, progress: Progress
) -> tuple[Stored, Architecture]:
    """Equal weights give equal bytes, however they were sharded."""
    files.check_listing(path.name for path in folder.iterdir())
    if (folder / files.ADAPTER_WEIGHTS).exists() and not (folder / files.MODEL_CONFIG).exists():
        raise InvalidInput("This is an adapter, not a whole model. Deploy it on its backbone.")
    architecture, settings = read_config(folder)
    checkpoint = Checkpoint.of_model(folder)
    _check_tensors(checkpoint, architecture)
    architecture = _settle_tying(checkpoint, architecture)
    model = Model(architecture, precision, matrices={}, biases={}, vectors={}, config=settings)
    params = _params(architecture)
    total, done = sum(math.prod(shape) for shape in checkpoint.shapes.values()), 0
    with PackedWriter(artifacts, FORMAT_VERSION) as writer:
        for param, modules in params.items():
            if param == HEAD and architecture.tied_head:
                model.matrices[HEAD] = model.matrices[EMBED]
            else:
                done += _write_param(writer, model, param, modules, checkpoint)
                progress(done / total)
        stored = writer.finish(model)
    progress(1.0)
    return stored, architecture


def _write_param(
    writer: PackedWriter, model: Model, param: str, modules: list[str], checkpoint: Checkpoint
) -> int:
    """Returns the number of weights written."""
    names = [f"{module}.weight" for module in modules]
    if param == EMBED and EMBED_TENSOR not in checkpoint.shapes:
        names = [HEAD_TENSOR]
    weights = _stack(checkpoint, names)
    if weights.ndim != 2:
        model.vectors[param] = writer.array(weights.astype(np.float32))
    else:
        # A router is small, and its rounding would send tokens to other experts.
        pack = PACKERS["exact" if param.endswith(ROUTER) else model.precision]
        model.matrices[param] = writer.matrix(pack(weights))
    biases = [f"{module}.bias" for module in modules]
    if biases[0] in checkpoint.shapes:
        model.biases[param] = writer.array(_stack(checkpoint, biases).astype(np.float32))
    return weights.size


def _stack(checkpoint: Checkpoint, names: list[str]) -> NDArray[Any]:
    parts = [checkpoint.read(name) for name in names]
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _params(architecture: Architecture) -> dict[str, list[str]]:
    """Each param's modules. A forward pass reads the params in this order."""
    params = defaultdict(list)
    for name, module in architecture.modules().items():
        params[module.param].append(name)
    return params


def _check_tensors(checkpoint: Checkpoint, architecture: Architecture) -> None:
    found, expected = checkpoint.shapes, {}
    for name, module in architecture.modules().items():
        expected[f"{name}.weight"] = module.shape
        if module.has_bias:
            expected[f"{name}.bias"] = module.shape[:1]
    if architecture.tied_head:  # either of the pair will do
        unsaved = [name for name in (HEAD_TENSOR, EMBED_TENSOR) if name not in found]
        for name in unsaved[:1]:
            del expected[name]
    inert = INERT_BUFFERS + _unread_kv(architecture)
    unused = [name for name in found if name not in expected and not name.endswith(inert)]
    faults = {
        "Missing": [name for name in expected if name not in found],
        "Not part of the model": unused,
        "Of another shape": [
            f"{name} is {list(found[name])}, not {list(shape)}"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ],
    }
    if causes := [f"{fault}: {files.examples(names)}." for fault, names in faults.items() if names]:
        raise InvalidInput(f"The tensors do not match {files.MODEL_CONFIG}. {' '.join(causes)}")


def _unread_kv(architecture: Architecture) -> tuple[str, ...]:
    """Published checkpoints have these even in layers that read another's KV."""
    names = architecture.names
    return tuple(
        f"model.layers.{index}.{module}.weight"
        for index, layer in enumerate(architecture.layers)
        if not has_cache(layer.mixer)
        for module in (names.k, names.v, names.k_norm)
    )


def _settle_tying(checkpoint: Checkpoint, architecture: Architecture) -> Architecture:
    """Like transformers, believe a saved head that differs over a config that says it is tied."""
    if not architecture.tied_head or not {EMBED_TENSOR, HEAD_TENSOR} <= checkpoint.shapes.keys():
        return architecture
    embedding, head = checkpoint.read(EMBED_TENSOR), checkpoint.read(HEAD_TENSOR)
    return msgspec.structs.replace(architecture, tied_head=np.array_equal(embedding, head))
