"""The engine in the test's own process, with no scheduler."""

from sublet.cpu_backend.ops import NativeOps, rounds_activations
from sublet.engine.cache import cache_layout
from sublet.engine.runner import LoadedVariant, ModelRunner
from sublet.engine.step import Slice, finish
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model


def load_engine(artifacts, model, variants=(), blocks=256, isa=None):
    def opened(digest):
        return PackedFile.open(artifacts.path(digest)).verify()

    ops = NativeOps(isa, rounds=rounds_activations(opened(model)))
    loaded = {digest: LoadedVariant.load(ops, opened(digest)) for digest in variants if digest}
    return ModelRunner(ops, opened(model), blocks, loaded)


def prompt_logits(artifacts, model, prompts, isa=None):
    """The logits at every position of each (variant digest or None, tokens), from one batch."""
    layout = cache_layout(PackedFile.open(artifacts.path(model)).index(Model).architecture)
    slices, used = [], 0
    for variant, tokens in prompts:
        blocks = list(range(used, used := used + layout.blocks_for(len(tokens))))
        slices.append(Slice(list(tokens), 0, blocks, variant, scored=list(tokens)))
    engine = load_engine(artifacts, model, [variant for variant, _ in prompts], used, isa)
    return finish(engine.logits(slices))
