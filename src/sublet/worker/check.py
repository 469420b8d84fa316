"""Proves a device on seeded models, for `sublet doctor --check`: its answers, then its speed."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from sublet.allocator.cache.layout import blocks_for
from sublet.cpu_backend.device import CpuDevice
from sublet.cpu_backend.machine import best_s
from sublet.cpu_backend.openvino.auto import AutoDevice
from sublet.cpu_backend.openvino.device import OpenVinoDevice
from sublet.engine.cache import cache_layout
from sublet.engine.device import Device
from sublet.engine.runner import LoadedVariant, ModelRunner
from sublet.engine.step import Slice, finish
from sublet.loader import seeded
from sublet.loader.matrix import Floats, Format
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Precision
from sublet.models.spec import Architecture, DeltaRule, Experts, Layer
from sublet.store.artifacts import FolderArtifacts
from sublet.worker.profiles import GREEDY

DENSE = seeded.llama(300, 256, 512, 2, 4, 2, 64)
RULE = DeltaRule(key_heads=1, heads=2, key_size=32, value_size=32, taps=4)
EXPERTS = Experts(count=4, per_token=2, size=64, normalised=True)
HYBRID = replace(DENSE, layers=(Layer(RULE, EXPERTS), DENSE.layers[0]))
# With the most that log-probabilities may differ by, in nats: the mean of any slice.
CASES: list[tuple[str, Architecture, Precision, Format, float]] = [
    ("dense", DENSE, "exact", "bf16", 0.002),
    ("recurrent, with experts", HYBRID, "exact", "bf16", 0.002),
    ("dense", DENSE, "auto", "bf16", 0.03),
    ("dense", DENSE, "int8", "int8", 0.06),
    ("dense", DENSE, "int4", "int4", 0.06),
]
PROMPTS_TOKENS, STEPS = (40, 100), 2  # on a GPU, a graph and a long pass with tall tiles
TRIES = 5


class Finding(NamedTuple):
    check: str
    result: str
    passed: bool | None = None  # a speed is only shown


def check(device: Device, folder: Path) -> list[Finding]:
    artifacts = FolderArtifacts(folder)
    findings = [*_parity(device, artifacts)]
    if isinstance(device, AutoDevice):  # which may leave such small matrices to the native kernels
        forced = _parity(OpenVinoDevice(None, device.threads, artifacts.scratch), artifacts)
        findings += [one._replace(check=f"{one.check}, on OpenVINO") for one in forced]
    return [*findings, *_speed(device, artifacts)]


def _parity(device: Device, artifacts: FolderArtifacts) -> Iterator[Finding]:
    for name, shape, precision, format, most_nats in CASES:
        model = seeded.model(artifacts, shape, precision, format)
        kinds = [
            seeded.variant(artifacts, shape, "f32", 8),
            seeded.variant(artifacts, shape, "dense2"),
        ]
        runners = [_runner(d, artifacts, model, kinds) for d in (device, CpuDevice("portable", 1))]
        pairs = (
            pair
            for tokens in PROMPTS_TOKENS
            for pair in zip(
                *(_logprobs(one, shape, [None, *kinds], tokens) for one in runners), strict=True
            )
        )
        nats = float(np.max([np.abs(ours - expected).mean() for ours, expected in pairs]))
        result = f"{nats:.2g} nats from the portable path, of {most_nats} at most"
        yield Finding(f"{name}, {format} weights, {precision}", result, nats <= most_nats)


def _logprobs(
    runner: ModelRunner, shape: Architecture, variants: list[str | None], prompt_tokens: int
) -> list[Floats]:
    """Of a prompt for each variant in one batch, and of some steps after it."""
    random, rows = np.random.default_rng(0), list[Floats]()
    ends = range(prompt_tokens, prompt_tokens + STEPS + 1)
    free, size = iter(range(1 << 10)), cache_layout(shape).state_blocks

    def take(count: int) -> list[int]:
        return [next(free) for _ in range(count)]

    held = [(take(blocks_for(ends[-1])), {end: take(size) for end in ends}) for _ in variants]
    for start, end in zip([0, *ends], ends, strict=False):
        slices = []
        for variant, (blocks, states) in zip(variants, held, strict=True):
            tokens = random.integers(0, shape.vocab_size, end - start).tolist()
            own = {at: states[at] for at in (start, end) if at and size}
            slices.append(Slice(tokens, start, blocks, variant, scored=tokens, states=own))
        rows += finish(runner.logits(slices))
    return [logits - np.logaddexp.reduce(logits, axis=1, keepdims=True) for logits in rows]


def _speed(device: Device, artifacts: FolderArtifacts) -> Iterator[Finding]:
    """On layers of Llama 3.1 8B's shape, enough of them to pass any cache."""
    layers, tokens = (8, 2048) if device.memory_bytes else (1, 64)
    shape = seeded.llama(1024, 4096, 14336, layers, 32, 8, 128)
    model = seeded.model(artifacts, shape, "auto")
    runner, blocks = _runner(device, artifacts, model, []), [*range(blocks_for(tokens + 1))]
    ones = [1] * tokens
    prefill_s, step_s = (
        best_s(lambda one=one: finish(runner.run([one])), TRIES)  # type: ignore[misc]
        for one in (Slice(ones, 0, blocks, scored=ones), Slice([1], tokens, blocks, draw=GREEDY))
    )
    flops_per_s, bytes_per_s = device.measure()
    read = artifacts.path(model).stat().st_size / step_s
    flops = 2 * shape.parameters() * tokens / prefill_s
    yield Finding("decoding", f"{read / 1e9:,.1f} GB/s, {read / bytes_per_s:.0%} of the limit")
    yield Finding("prefill", f"{flops / 1e9:,.0f} GFLOP/s, {flops / flops_per_s:.0%} of the limit")


def _runner(
    device: Device, artifacts: FolderArtifacts, model: str, variants: list[str]
) -> ModelRunner:
    file, *others = (PackedFile.open(artifacts.path(one)) for one in (model, *variants))
    loaded = {
        name: LoadedVariant.load(device.ops, one)
        for name, one in zip(variants, others, strict=True)
    }
    return ModelRunner(device.ops_for(file), file, 1 << 10, loaded)
