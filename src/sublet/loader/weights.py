"""What the packed file of a model or of a variant holds.

A model has weights at every site. A variant has a patch at the sites that it changes. For the
rows of a batch that use the variant, a matrix site computes

    y = W x
    y[start:start + rows]  = M x                  for each term that replaces
    y[start:start + rows] += factor * M x         for each dense term
    y[start:start + rows] += factor * M (down x)  for each low-rank term
    y = y * scale + the model's bias + the patch's bias

The embedding is a matrix like the head, a row for each token, and looks up rows of the patched
matrix. Terms may reach past the model's vocabulary there, where W counts as zero. There and at
the head, a site is as wide as the larger of the two vocabularies. Terms of one sort (replacing or
dense, and low-rank) must not overlap. At a norm, `scale` replaces the weight.
"""

from typing import Annotated, Literal

import msgspec

from sublet.loader.packed import MOST_DIMENSION, ArrayRef, Dimension, MatrixRef
from sublet.models.spec import Architecture
from sublet.store.artifacts import damaged

# "auto" has the weights of "exact", and leaves it to each worker whether to round activations.
Precision = Literal["auto", "exact", "bf16", "int8"]


class Model(msgspec.Struct, frozen=True, tag="model"):
    architecture: Architecture
    precision: Precision
    matrices: dict[str, MatrixRef]  # by site; a tied head refers to the embedding's bytes
    biases: dict[str, ArrayRef]  # float32, as wide as the site
    norms: dict[str, ArrayRef]  # float32

    def check(self) -> None:
        """Refuse an index whose sites are not those of its architecture."""
        shape, experts = self.architecture, self.architecture.experts
        sizes = (shape.layers, shape.heads, shape.kv_heads, shape.head_size)
        # These first, as listing the modules takes as long as the counts say.
        is_sound = (
            min(sizes) > 0
            and shape.layers == len(shape.windows)
            and shape.head_size == 2 * len(shape.rope_frequencies)
            and all(0 <= window < 1 << 63 for window in shape.windows)
            and (not experts or 0 < experts.per_token <= experts.count <= len(self.matrices))
            and (not experts or all(0 <= layer < shape.layers for layer in experts.layers))
        )
        if not is_sound or self._shapes() != {
            module.site: (module.start + module.shape[0], *module.shape[1:])
            for module in shape.modules().values()
        }:
            raise damaged("does not match its own architecture")

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        matrices = {site: (ref.rows, ref.columns) for site, ref in self.matrices.items()}
        return matrices | {site: (ref.length,) for site, ref in self.norms.items()}


class Term(msgspec.Struct, frozen=True, array_like=True):
    start: Annotated[int, msgspec.Meta(ge=0, le=MOST_DIMENSION)]
    matrix: MatrixRef
    down: MatrixRef | None = None
    factor: float = 1.0
    replaces: bool = False


class Patch(msgspec.Struct, frozen=True, array_like=True):
    terms: tuple[Term, ...] = ()
    scale: ArrayRef | None = None  # float32, as wide as the site
    bias: ArrayRef | None = None  # float32, as wide as the site


class Variant(msgspec.Struct, frozen=True, tag="variant"):
    backbone: str  # the digest of the model that it patches
    vocab_size: Dimension
    patches: dict[str, Patch]  # by site
