"""Packed models and variants of any size with seeded weights, and no checkpoint. Gives digests."""

import numpy as np

from sublet.loader.matrix import pack_bf16, pack_codes, pack_exact, pack_int8
from sublet.loader.packed import PackedWriter
from sublet.loader.weights import Model, Patch, Term, Variant
from sublet.models.rope import Rope
from sublet.models.spec import EMBED, HEAD, Architecture, Attention, Layer, Mlp

PACKERS = {
    "f32": pack_exact,
    "f16": lambda weights: pack_exact(weights.astype(np.float16)),
    "bf16": pack_bf16,
    "int8": pack_int8,
}


def llama(vocab_size, hidden_size, mlp_size, layers, heads, kv_heads, head_size, window=None):
    """A shape with a tied head."""
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size}
    return Architecture(
        family="llama",
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        max_positions=8192,
        tied_head=True,
        layers=(Layer(Attention(**sizes, rope=Rope(1e4), window=window), Mlp(size=mlp_size)),)
        * layers,
        norm_epsilon=1e-5,
    )


def model(artifacts, shape, precision, format="bf16"):
    random, index = np.random.default_rng(0), Model(shape, precision, {}, {}, {})
    sizes = {
        one.param: (one.start + one.shape[0], *one.shape[1:]) for one in shape.modules().values()
    }
    with PackedWriter(artifacts) as writer:
        for param, size in sizes.items():
            if len(size) != 2:
                index.vectors[param] = writer.array(np.ones(size, np.float32))
            elif param == HEAD:
                index.matrices[param] = index.matrices[EMBED]
            else:
                index.matrices[param] = writer.matrix(_matrix(random, format, *size))
        return writer.finish(index).digest


def variant(artifacts, shape, format, rank=None, seed=1):
    """A delta of every matrix, or with `rank` a LoRA of those in the layers."""
    random, terms = np.random.default_rng(seed), {}
    with PackedWriter(artifacts) as writer:
        for param, start, size, _ in shape.modules().values():
            if len(size) == 2 and not (rank and param in (EMBED, HEAD)):
                sizes = [(size[0], rank), (rank, size[1])] if rank else [size]
                halves = [writer.matrix(_matrix(random, format, *one)) for one in sizes]
                terms.setdefault(param, []).append(Term(start, *halves, factor=0.2))
        patches = {param: Patch(tuple(own)) for param, own in terms.items()}
        return writer.finish(Variant("", shape.vocab_size, patches)).digest


def _matrix(random, format, rows, columns):
    spread = np.float32(columns**-0.5)
    if format in PACKERS:
        return PACKERS[format](random.standard_normal((rows, columns), np.float32) * spread)
    levels, kept = np.linspace(-1, 1, 1 << int(format[-1])), None
    if format.startswith("sparse"):
        pairs = np.array([[1, 1, 0, 0], [0, 1, 1, 0], [1, 0, 0, 1], [0, 0, 1, 1]], bool)
        kept = pairs[random.integers(0, 4, (rows, columns // 4), np.uint8)].reshape(rows, columns)
    codes = random.integers(0, len(levels), (rows, columns), np.uint8)
    return pack_codes(format, codes, levels, np.full(rows, spread), kept)
