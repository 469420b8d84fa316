"""Packed models and variants of any size with seeded weights, and no checkpoint. Gives digests."""

from collections.abc import Callable
from typing import cast

import numpy as np

from sublet.loader.matrix import (
    PANEL_ROWS,
    CodedFormat,
    Floats,
    Format,
    Matrix,
    pack_bf16,
    pack_codes,
    pack_exact,
    pack_int4,
    pack_int8,
    size_bytes,
)
from sublet.loader.packed import PackedWriter
from sublet.loader.weights import Model, Patch, Precision, Term, Variant
from sublet.models.rope import Rope
from sublet.models.spec import EMBED, HEAD, Architecture, Attention, Layer, Mlp
from sublet.store.artifacts import Store

DRAWN_WEIGHTS = 1 << 19  # a larger matrix repeats its rows, as drawing billions takes minutes


PACKERS: dict[Format, Callable[[Floats], Matrix]] = {
    "f32": pack_exact,
    "f16": lambda weights: pack_exact(weights.astype(np.float16)),
    "bf16": pack_bf16,
    "int8": pack_int8,
    "int4": pack_int4,
}


def llama(
    vocab_size: int,
    hidden_size: int,
    mlp_size: int,
    layers: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    window: int | None = None,
) -> Architecture:
    """A shape with a tied head."""
    mixer = Attention(
        heads=heads, kv_heads=kv_heads, head_size=head_size, rope=Rope(1e4), window=window
    )
    return Architecture(
        family="llama",
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        max_positions=8192,
        tied_head=True,
        layers=(Layer(mixer, Mlp(size=mlp_size)),) * layers,
        norm_epsilon=1e-5,
    )


def model(
    artifacts: Store, shape: Architecture, precision: Precision, format: Format = "bf16"
) -> str:
    random, index = np.random.default_rng(0), Model(shape, precision, {}, {}, {})
    sizes = {
        one.param: (one.start + one.shape[0], *one.shape[1:]) for one in shape.modules().values()
    }
    has_bias = {one.param: one.has_bias for one in shape.modules().values()}
    with PackedWriter(artifacts) as writer:
        for param, size in sizes.items():
            if len(size) != 2:
                index.vectors[param] = writer.array(np.ones(size, np.float32))
            elif param == HEAD and shape.tied_head:
                index.matrices[param] = index.matrices[EMBED]
            else:
                index.matrices[param] = writer.matrix(_matrix(random, format, *size))
            if has_bias[param]:
                index.biases[param] = writer.array(random.standard_normal(size[0], np.float32) / 10)
        return writer.finish(index).digest


def variant(
    artifacts: Store, shape: Architecture, format: Format, rank: int | None = None, seed: int = 1
) -> str:
    """A delta of every matrix, or with `rank` a LoRA of those in the layers."""
    random, terms = np.random.default_rng(seed), dict[str, list[Term]]()
    with PackedWriter(artifacts) as writer:
        for param, start, size, _ in shape.modules().values():
            if len(size) == 2 and not (rank and param in (EMBED, HEAD)):
                sizes = [(size[0], rank), (rank, size[1])] if rank else [size]
                up, *down = (writer.matrix(_matrix(random, format, *one)) for one in sizes)
                terms.setdefault(param, []).append(Term(start, up, down[0] if down else None, 0.2))
        patches = {param: Patch(tuple(own)) for param, own in terms.items()}
        return writer.finish(Variant("", shape.vocab_size, patches)).digest


def _matrix(random: np.random.Generator, format: Format, rows: int, columns: int) -> Matrix:
    if rows * columns > DRAWN_WEIGHTS and rows > PANEL_ROWS and format in PACKERS:
        some = _matrix(
            random, format, max(1, DRAWN_WEIGHTS // columns // PANEL_ROWS) * PANEL_ROWS, columns
        )
        return Matrix(
            format, rows, columns, np.resize(some.data, size_bytes(format, rows, columns))
        )
    spread = np.float32(columns**-0.5)
    if format in PACKERS:
        return PACKERS[format](random.standard_normal((rows, columns), np.float32) * spread)
    levels, kept = np.linspace(-1, 1, 1 << int(format[-1]), dtype=np.float32), None
    if format.startswith("sparse"):
        pairs = np.array([[1, 1, 0, 0], [0, 1, 1, 0], [1, 0, 0, 1], [0, 0, 1, 1]], bool)
        kept = pairs[random.integers(0, 4, (rows, columns // 4), np.uint8)].reshape(rows, columns)
    codes = random.integers(0, len(levels), (rows, columns), np.uint8)
    return pack_codes(cast(CodedFormat, format), codes, levels, np.full(rows, spread), kept)
