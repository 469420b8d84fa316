"""A head: the small layers that turn a text's pooled state into its scores or its embedding."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, Self

import msgspec
import numpy as np

from sublet import limits
from sublet.errors import InvalidInput
from sublet.loader.matrix import Floats
from sublet.loader.packed import FORMAT_VERSION, ArrayRef, Dimension, PackedFile, PackedWriter

Activation = Literal["identity", "tanh", "relu", "gelu", "sigmoid"]

_erf = np.vectorize(math.erf, [np.float32])
ACTIVATIONS: dict[Activation, Callable[[Floats], Floats]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}


class Layer(NamedTuple):
    """A linear layer, or with an `epsilon` a LayerNorm, whose weight is a vector."""

    weight: Floats
    bias: Floats | None = None
    activation: Activation = "identity"
    epsilon: float | None = None

    def apply(self, x: Floats) -> Floats:
        if self.epsilon is None:
            # Not BLAS, whose sums depend on the batch, and whose threads a confined process lacks.
            x = np.einsum("ti,oi->to", x, self.weight)
        else:
            deviations = np.sqrt(x.var(1, keepdims=True) + self.epsilon)
            x = (x - x.mean(1, keepdims=True)) / deviations * self.weight
        return ACTIVATIONS[self.activation](x if self.bias is None else x + self.bias)


class PackedLayer(msgspec.Struct, frozen=True):
    weight: ArrayRef
    shape: tuple[Dimension, ...]
    bias: ArrayRef | None
    activation: Activation
    epsilon: float | None


class PackedHead(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    normalizes: bool
    layers: tuple[PackedLayer, ...] = ()
    kept: Dimension | None = None


class Head(NamedTuple):
    layers: tuple[Layer, ...] = ()
    normalizes: bool = False
    kept: int | None = None  # of its first dimensions, once it is normalised

    @classmethod
    def load(cls, file: PackedFile, packed: PackedHead) -> Self:
        layers = tuple(
            Layer(
                file.array(one.weight).reshape(one.shape),
                file.array(one.bias) if one.bias else None,
                one.activation,
                one.epsilon,
            )
            for one in packed.layers
        )
        return cls(layers, packed.normalizes, packed.kept)

    @property
    def format(self) -> int:
        """The first version of the packed file that can hold it."""
        return FORMAT_VERSION if self.layers or self.kept else 1

    def width(self, pooled_size: int) -> int:
        """Of what it gives for a state of this size, which each layer must fit."""
        for layer in self.layers:
            if layer.weight.shape[-1] != pooled_size:
                raise InvalidInput(
                    f"A layer of the head takes {layer.weight.shape[-1]:,} inputs, and what comes "
                    f"before it gives {pooled_size:,}. Are the files from one model?"
                )
            if (pooled_size := len(layer.weight)) > limits.MAX_EMBEDDING_DIMENSIONS:
                most = limits.MAX_EMBEDDING_DIMENSIONS
                raise InvalidInput(f"The head has {pooled_size:,} outputs. The limit is {most:,}.")
        return min(pooled_size, self.kept or pooled_size)

    def pack(self, writer: PackedWriter) -> PackedHead:
        layers = tuple(
            PackedLayer(
                writer.array(one.weight),
                one.weight.shape,
                None if one.bias is None else writer.array(one.bias),
                one.activation,
                one.epsilon,
            )
            for one in self.layers
        )
        return PackedHead(normalizes=self.normalizes, layers=layers, kept=self.kept)

    def apply(self, pooled: Floats) -> Floats:
        """A row for each text. Values that overflow are passed on, for the caller to find."""
        with np.errstate(all="ignore"):
            for layer in self.layers:
                pooled = layer.apply(pooled)
            return (normalized(pooled) if self.normalizes else pooled)[:, : self.kept]


def normalized(vectors: Floats) -> Floats:
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    unit: Floats = (vectors / np.maximum(lengths, 1e-12)).astype(np.float32)
    return unit
