"""What the packed file of a model or of a variant holds.

A variant has a patch for each of the model's params that it changes. For the rows of a batch that
use the variant, a linear layer computes

    y = W x
    y[start:start + rows]  = M x                  for each term that replaces
    y[start:start + rows] += factor * M x         for each dense term
    y[start:start + rows] += factor * M (down x)  for each low-rank term
    y = y * scale + the model's bias + the patch's bias

The embedding is a matrix like the head, a row for each token, and looks up rows of the patched
matrix. Terms may reach past the model's vocabulary there, where W counts as zero. There and at
the head, a param is as wide as the larger of the two vocabularies. Terms of one sort (replacing or
dense, and low-rank) must not overlap. At a norm or a filter, `scale` replaces the weight.
"""

import math
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec

from sublet.loader.heads import PackedHead
from sublet.loader.packed import MOST_DIMENSION, ArrayRef, Dimension, MatrixRef
from sublet.models.spec import Architecture
from sublet.models.version1 import Uniform
from sublet.store.artifacts import damaged

# "auto" has the weights of "exact", and leaves it to each worker whether to round activations.
Precision = Literal["auto", "exact", "bf16", "int8", "int4"]


class Model(msgspec.Struct, frozen=True, dict=True, tag="model", omit_defaults=True):
    stored: Architecture | Uniform = msgspec.field(name="architecture")
    precision: Precision
    matrices: dict[str, MatrixRef]  # by param; a tied head refers to the embedding's bytes
    biases: dict[str, ArrayRef]  # float32, as wide as the param
    vectors: dict[str, ArrayRef] = msgspec.field(name="norms")  # and filters; flat float32
    config: dict[str, Any] = {}  # the keys of config.json that gave the architecture
    head: PackedHead | None = None  # if it gives scores or an embedding, and no text

    @cached_property
    def architecture(self) -> Architecture:
        return self.stored.architecture() if isinstance(self.stored, Uniform) else self.stored

    def settings(self) -> dict[str, Any]:
        return self.stored.config() if isinstance(self.stored, Uniform) else self.config

    def check(self) -> None:
        """Refuse an index whose params are not those of its architecture."""
        shape = self.architecture
        # This first, as listing the modules takes as long as the count says.
        is_sound = sum(experts.count for experts in shape.experts) <= len(self.matrices)
        if not is_sound or self._shapes() != {
            module.param: (module.start + module.shape[0], module.shape[1])
            if module.is_matrix
            else (math.prod(module.shape),)
            for module in shape.modules().values()
        }:
            raise damaged("does not match its own architecture")

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        matrices = {param: (ref.rows, ref.columns) for param, ref in self.matrices.items()}
        return matrices | {param: (ref.length,) for param, ref in self.vectors.items()}


class Term(msgspec.Struct, frozen=True, array_like=True):
    start: Annotated[int, msgspec.Meta(ge=0, le=MOST_DIMENSION)]
    matrix: MatrixRef
    down: MatrixRef | None = None
    factor: float = 1.0
    replaces: bool = False


class Patch(msgspec.Struct, frozen=True, array_like=True):
    terms: tuple[Term, ...] = ()
    scale: ArrayRef | None = None  # float32, as wide as the param
    bias: ArrayRef | None = None  # float32, as wide as the param


class Variant(msgspec.Struct, frozen=True, tag="variant", omit_defaults=True):
    backbone: str  # the digest of the model that it patches
    vocab_size: Dimension
    patches: dict[str, Patch]  # by param
    head: PackedHead | None = None  # as a model's
