"""Whether a packed variant changes its backbone's answers at all."""

import numpy as np

from sublet.deltas.rows import Rows
from sublet.loader.matrix import unpack
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model, Patch, Term, Variant
from sublet.models.spec import Module

ROUNDING = 2**-7  # relative: what saving in bfloat16 does to an untrained copy of a weight
LEAST_CHANGE = 1e-8  # root mean square. A first step of training changes weights by more


def why_none(variant: PackedFile, backbone: PackedFile) -> str | None:
    patches = variant.index(Variant).patches
    factors = [term.factor for patch in patches.values() for term in patch.terms if term.down]
    if factors and not any(factors):  # whatever else it saved was trained beside the LoRA
        return "its lora_alpha is 0. Set the value that it was trained with in adapter_config.json"
    if any(_changes(param, patch, variant, backbone) for param, patch in patches.items()):
        return None
    if factors:
        return "each lora_B times its lora_A is zero, as before training. Deploy a later checkpoint"
    return "its weights are the backbone's. Deploy those that were saved after training"


def _changes(param: str, patch: Patch, variant: PackedFile, backbone: PackedFile) -> bool:
    if patch.scale:
        norm = backbone.index(Model).vectors.get(param)
        if not np.allclose(
            variant.array(patch.scale), backbone.array(norm) if norm else 1, ROUNDING
        ):
            return True
    return bool(patch.bias) or any(_adds(param, term, variant, backbone) for term in patch.terms)


def _adds(param: str, term: Term, variant: PackedFile, backbone: PackedFile) -> bool:
    if term.down:
        up, down = (unpack(variant.matrix(m)).astype(np.float64) for m in (term.matrix, term.down))
        squares = term.factor**2 * np.sum((up.T @ up) * (down @ down.T))  # without the product
        return bool(squares > LEAST_CHANGE**2 * len(up) * down.shape[1])
    if not term.replaces:
        return True
    shape, whole = (term.matrix.rows, term.matrix.columns), backbone.index(Model).matrices[param]
    new = Rows(Module(param, 0, shape), variant.matrix(term.matrix), None, {})
    old = Rows(Module(param, term.start, shape), backbone.matrix(whole), None, {})
    return not all(np.allclose(new.read(span), old.read(span), ROUNDING) for span in new.chunks())
