"""A packed file with a right checksum and a crafted index either runs or raises a SubletError."""

import copy
import random
from collections import Counter

import msgspec
import pytest
import xxhash

from sublet.cpu_backend import _native
from sublet.cpu_backend.ops import NativeOps
from sublet.engine.runner import LoadedVariant, ModelRunner
from sublet.engine.sampler import SamplingMetadata
from sublet.engine.step import Slice, finish
from sublet.errors import SubletError
from sublet.loader.matrix import STEPS, pack_exact
from sublet.loader.models import pack_model
from sublet.loader.packed import TRAILER, PackedFile, PackedWriter
from sublet.loader.weights import Model, Patch, Term, Variant
from sublet.protocol.sampling import Sampling
from sublet.store.artifacts import FolderArtifacts
from testbed import models
from testbed.backends import DELTA_FORMATS, normal, random_delta

ROUNDS = 600
NUMBERS = [0, 1, -1, -64, 63, 64, 1 << 16, (1 << 24) + 1, 1 << 32, (1 << 63) - 1, (1 << 64) - 1]
WORDS = [*STEPS, "uint8", "uint32", "float32", "model", "variant", ""]
OTHERS = [None, True, False, [], {}, float("nan"), float("inf"), 1e300, "x", 1]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The paths of a model with experts, and of a variant with every kind of patch."""
    root = tmp_path_factory.mktemp("fuzz")
    artifacts = FolderArtifacts(root / "artifacts")
    options = {"num_experts": 4, "mlp_only_layers": [0], "attention_bias": True}
    folder = models.tiny_model(root / "model", "qwen3_moe", **options)
    model = artifacts.path(pack_model(folder, "int8", artifacts, lambda _: None)[0].digest)
    index = PackedFile.open(model).index(Model)
    with PackedWriter(artifacts) as writer:

        def dense(*shape):
            return writer.matrix(pack_exact(normal(*shape) / 9))

        patches = {"norm": Patch(scale=writer.array(normal(72)))}
        params = ["embed", "0.qkv", "0.out", "0.gate_up", "1.2.gate_up", "head"]
        for param, format in zip(params, DELTA_FORMATS, strict=True):
            rows, columns = index.matrices[param].rows, index.matrices[param].columns
            terms = (
                Term(0, writer.matrix(random_delta(format, rows - 3, columns)), factor=0.1),
                Term(rows - 3, dense(3, columns), replaces=True),
                Term(5, dense(20, 3), dense(3, columns)),
            )
            patches[param] = Patch(terms, writer.array(normal(rows)), writer.array(normal(rows)))
        variant = writer.finish(Variant("", models.VOCAB_SIZE, patches))
    return {"model": model, "variant": artifacts.path(variant.digest)}


def places(node):
    """Every (container, key) under a decoded index."""
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def mutate(index, chance):
    everywhere = list(places(index))
    node, key = chance.choice(everywhere)
    value, kind = node[key], chance.random()
    if kind < 0.05:
        del node[key]
    elif kind < 0.1:
        node[key] = copy.deepcopy(chance.choice(OTHERS))
    elif isinstance(value, int) and kind < 0.8:
        near = [value + step for step in (-64, -16, -1, 1, 16, 64) if abs(value) < 1 << 62]
        node[key] = chance.choice(NUMBERS + near * 2)
    elif isinstance(value, str):
        node[key] = chance.choice(WORDS)
    else:  # a value that is right somewhere else
        alike = [other[at] for other, at in everywhere if type(other[at]) is type(value)]
        node[key] = copy.deepcopy(chance.choice(alike))


def crafted(whole, chance):
    offset, _ = TRAILER.unpack(whole[-TRAILER.size :])
    encoded = bytearray(whole[offset : -TRAILER.size])
    if chance.random() < 0.15:
        encoded[chance.randrange(len(encoded))] = chance.randrange(256)
    else:
        index = msgspec.msgpack.decode(encoded)
        mutate(index, chance)
        encoded = msgspec.msgpack.encode(index)
    body = whole[:offset] + encoded
    if chance.random() < 0.02:
        offset = chance.choice([0, offset - 1, len(body) + 99, (1 << 64) - 1])
    return body + TRAILER.pack(offset, xxhash.xxh3_64_intdigest(body))


def serve(ops, model, variant):
    variants = {"tuned": LoadedVariant.load(ops, PackedFile.open(variant).verify())}
    engine = ModelRunner(ops, PackedFile.open(model).verify(), 2, variants)
    draw = SamplingMetadata(Sampling(), 0.5, [], [])
    tuned = Slice([0, 7, models.VOCAB_SIZE - 1], 0, [0], "tuned", draw, top_logprobs=2)
    return finish(engine.run([tuned, Slice([4], 0, [1], draw=draw)]))


@pytest.mark.parametrize("kind", ["model", "variant"])
def test_a_crafted_index_runs_or_is_refused(files, tmp_path, kind):
    every_ops = [NativeOps(isa, 1) for isa in _native.instruction_sets()]
    assert all(result.finite for result in serve(every_ops[0], **files))
    whole, outcomes = files[kind].read_bytes(), Counter()
    for seed in range(ROUNDS):
        path = tmp_path / str(seed)
        path.write_bytes(crafted(whole, random.Random(seed)))
        try:
            serve(every_ops[seed % len(every_ops)], **files | {kind: path})
            outcomes["ran"] += 1
        except SubletError as error:
            outcomes[type(error).__name__] += 1
        path.unlink()
    assert outcomes["ran"] > 10
    assert outcomes["DamagedArtifact"] > 10
    assert outcomes["Misfit"] > 0
