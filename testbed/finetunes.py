"""Full fine-tunes of a checkpoint, and what a stored delta makes of its backbone."""

import functools
import re
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from sublet.loader.matrix import unpack
from sublet.loader.weights import Model, Variant
from testbed import models
from testbed.folders import edit_json

TABLES = ("model.embed_tokens.weight", "lm_head.weight")


def perturbed(folder, backbone, *, seed=0, spread=0.1, only="", vocab_size=None) -> Path:
    """Add noise to the tensors that have `only` in their names, and resize the vocabulary."""
    shutil.copytree(backbone, folder, copy_function=shutil.copyfile)
    random, tensors = np.random.default_rng(seed), load_file(Path(backbone) / "model.safetensors")
    for name, saved in sorted(tensors.items()):
        values = saved.astype(np.float32)
        size = values.std()
        if only in name:
            values += spread * size * random.standard_normal(values.shape, np.float32)
        if vocab_size and name in TABLES:
            added = random.normal(0, size, (vocab_size, values.shape[1]))
            values = np.concatenate([values, added])[:vocab_size]
        tensors[name] = values.astype(saved.dtype)
    save_file(tensors, Path(folder) / "model.safetensors", metadata={"format": "pt"})
    if vocab_size:
        edit_json(Path(folder) / "config.json", vocab_size=vocab_size)
    return Path(folder)


def decompressed_model(folder, backbone, variant):
    """transformers' model of the fine-tune in `folder`, every weight rebuilt from two files."""
    import torch

    model, patches = backbone.index(Model), variant.index(Variant).patches
    rebuilt = models.reference_model(folder)
    vocab_size = rebuilt.config.vocab_size

    @functools.lru_cache(1)  # the modules of a param are neighbours
    def matrix(param):
        weights = unpack(backbone.matrix(model.matrices[param]))
        if param in ("embed", "head"):
            weights = np.pad(weights, ((0, vocab_size), (0, 0)))[:vocab_size]
        for term in patches[param].terms if param in patches else ():
            rows = weights[term.start : term.start + term.matrix.rows]
            rows[:] = unpack(variant.matrix(term.matrix)) + (0 if term.replaces else rows)
        return weights

    def vector(param, own, field):
        change = getattr(patches.get(param), field, None)
        if change is None:
            return backbone.array(own)
        return variant.array(change) + (backbone.array(own) if field == "bias" else 0)

    for name, (param, start, shape, has_bias) in model.architecture.modules().items():
        if model.architecture.family == "granitemoe":
            name = name.replace("mlp.gate", "mlp.router").replace("mlp.", "block_sparse_moe.")
        if expert := re.fullmatch(r"(.+\.experts)\.(\d+)\.(\w+)", name):  # a part of a stack
            stack = "down_proj" if expert[3] == "down_proj" else "gate_up_proj"
            rows, stacked = slice(start, start + shape[0]), rebuilt.get_submodule(expert[1])
            getattr(stacked, stack).data[int(expert[2]), rows] = torch.tensor(matrix(param)[rows])
            continue
        module = rebuilt.get_submodule(name)
        rows = slice(start, start + len(module.weight))
        weights = matrix(param) if len(shape) == 2 else vector(param, model.vectors[param], "scale")
        weights = weights.reshape(-1, *shape[1:])
        module.weight = torch.nn.Parameter(torch.tensor(weights[rows]))
        if has_bias:
            module.bias.data = torch.tensor(vector(param, model.biases[param], "bias")[rows])
    return rebuilt


def logprobs(model, tokens) -> np.ndarray:
    import torch

    with torch.no_grad():
        return model(torch.tensor([list(tokens)])).logits[0].log_softmax(-1).numpy()


def reference_divergence(tuned, other, samples) -> tuple[float, float]:
    """KL and top-1 agreement of two models of transformers, over (tokens, prompt length)."""
    kls, agreements = [], []
    for tokens, prompt_tokens in samples:
        p, q = (logprobs(model, tokens)[prompt_tokens - 1 : -1] for model in (tuned, other))
        kls += (np.exp(p) * (p - q)).sum(axis=1).tolist()
        agreements += (p.argmax(axis=1) == q.argmax(axis=1)).tolist()
    return float(np.mean(kls)), float(np.mean(agreements))
