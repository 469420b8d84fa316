"""Packs a checkpoint's folder into a model artifact, one param at a time."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from sublet.errors import InvalidInput
from sublet.loader.checkpoint import SCORE_TENSOR, Checkpoint
from sublet.loader.codes import pack_as_they_are
from sublet.loader.config import read_config
from sublet.loader.heads import Head
from sublet.loader.matrix import Matrix, pack_bf16, pack_exact, pack_int8
from sublet.loader.packed import FORMAT_VERSION, PackedWriter
from sublet.loader.schemes import Scheme
from sublet.loader.weights import Model, Precision
from sublet.models.spec import EMBED, HEAD, ROUTER, TABLES, Architecture, KvBits, Module, has_cache
from sublet.store.artifacts import Artifacts, Progress, Stored
from sublet_client.folders import ADAPTER_WEIGHTS, MODEL_CONFIG, check_listing, examples

# Of weights that come as floats. 4 bits need calibration, and deltas/backbone.py starts from 8.
PACKERS = {
    "auto": pack_exact,
    "exact": pack_exact,
    "bf16": pack_bf16,
    "int8": pack_int8,
    "int4": pack_int8,
}
EMBED_TENSOR, HEAD_TENSOR = "model.embed_tokens.weight", "lm_head.weight"
# Older transformers saved these tables, and the present one computes them from config.json.
INERT_BUFFERS = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


def pack_model(
    folder: Path,
    precision: Precision,
    artifacts: Artifacts,
    progress: Progress,
    kv_bits: KvBits = 16,
    head: Head | None = None,
) -> tuple[Stored, Architecture]:
    """Equal weights give equal bytes, however they were sharded."""
    check_listing(path.name for path in folder.iterdir())
    if (folder / ADAPTER_WEIGHTS).exists() and not (folder / MODEL_CONFIG).exists():
        raise InvalidInput("This is an adapter, not a whole model. Deploy it on its backbone.")
    architecture, settings, scheme = read_config(folder)
    checkpoint = Checkpoint.of_model(folder)
    if head:  # in place of a language model's, for which the embedding stands in
        checkpoint.shapes.pop(SCORE_TENSOR, None)
        if EMBED_TENSOR in checkpoint.shapes:
            checkpoint.shapes.pop(HEAD_TENSOR, None)
        architecture = msgspec.structs.replace(architecture, tied_head=True)
    _check_tensors(checkpoint, architecture, scheme)
    architecture = _settle_tying(checkpoint, architecture)
    architecture = msgspec.structs.replace(architecture, kv_bits=kv_bits)
    model = Model(architecture, precision, matrices={}, biases={}, vectors={}, config=settings)
    params = modules_by_param(architecture)
    total, done = sum(math.prod(shape) for shape in checkpoint.shapes.values()), 0
    with PackedWriter(artifacts, FORMAT_VERSION) as writer:
        for param, modules in params.items():
            if param == HEAD and architecture.tied_head:
                model.matrices[HEAD] = model.matrices[EMBED]
            else:
                done += _write_param(writer, model, param, modules, checkpoint)
                progress(done / total)
        stored = writer.finish(
            msgspec.structs.replace(model, head=head.pack(writer) if head else None)
        )
    progress(1.0)
    return stored, architecture


def _write_param(
    writer: PackedWriter,
    model: Model,
    param: str,
    modules: dict[str, Module],
    checkpoint: Checkpoint,
) -> int:
    """Returns the number of weights written."""
    names = [f"{module}.weight" for module in modules]
    if param == EMBED and EMBED_TENSOR not in checkpoint.shapes:
        names = [HEAD_TENSOR]
    if len(checkpoint.shapes[names[0]]) == 2:
        model.matrices[param] = writer.matrix(_matrix(checkpoint, names, param, model.precision))
    else:
        model.vectors[param] = writer.array(stacked(checkpoint, names).astype(np.float32))
    if any(module.has_bias for module in modules.values()):
        biases = stacked(checkpoint, [f"{module}.bias" for module in modules])
        model.biases[param] = writer.array(biases.astype(np.float32))
    return sum(math.prod(checkpoint.shapes[name]) for name in names)


def _matrix(checkpoint: Checkpoint, names: list[str], param: str, precision: Precision) -> Matrix:
    quantised = [checkpoint.is_quantised(name) for name in names]
    if param.endswith(ROUTER):  # it is small, and its rounding would send tokens to other experts
        return pack_exact(stacked(checkpoint, names))
    if not any(quantised):
        return PACKERS[precision](stacked(checkpoint, names))
    may_shuffle = not param.endswith((*TABLES, HEAD))
    if all(quantised) and (
        matrix := pack_as_they_are([*map(checkpoint.codes, names)], may_shuffle)
    ):
        return matrix
    weights = stacked(checkpoint, names)  # no format has these codes, so they are widened
    return pack_exact(weights.astype(np.float16) if np.abs(weights).max() < 2**15 else weights)


def stacked(checkpoint: Checkpoint, names: list[str]) -> NDArray[Any]:
    parts = [checkpoint.read(name) for name in names]
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def modules_by_param(architecture: Architecture) -> dict[str, dict[str, Module]]:
    """Each param's modules. A forward pass reads the params in this order."""
    params: dict[str, dict[str, Module]] = defaultdict(dict)
    for name, module in architecture.modules().items():
        params[module.param][name] = module
    return params


def _check_tensors(checkpoint: Checkpoint, architecture: Architecture, scheme: Scheme) -> None:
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
    if scheme.method == "gptq":  # AutoGPTQ gave every matrix a bias, of zeros if it had none
        unused = [
            name for name in unused if not name.endswith(".bias") or checkpoint.read(name).any()
        ]
    faults = {
        "Missing": [name for name in expected if name not in found],
        "Not part of the model": unused,
        "Of another shape": [
            f"{name} is {list(found[name])}, not {list(shape)}"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ],
    }
    if causes := [f"{fault}: {examples(names)}." for fault, names in faults.items() if names]:
        raise InvalidInput(f"The tensors do not match {MODEL_CONFIG}. {' '.join(causes)}")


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
