"""Compiles the kernels for real GPUs without having one, as the real launches specialise them."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from sublet.engine.cache import cache_layout
from sublet.engine.step import Slice, finish
from sublet.loader import seeded
from sublet.models.spec import DeltaRule, Experts, Layer, ShortConv
from sublet.store.artifacts import FolderArtifacts
from testbed.backends import Backend

CAPABILITIES = (80, 90)
SHARED_BYTES = 99 << 10  # the least that a block may have on any GPU since Ampere


@pytest.mark.timeout(600)
def test_loading_compiles_every_kernel_that_any_batch_needs(tmp_path):
    pytest.importorskip("triton")
    # Triton either interprets or compiles, from its import on.
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "tests.gpu_backend.test_compiling", tmp_path]
    root = Path(__file__).parents[2]
    output = subprocess.check_output(command, cwd=root, env=os.environ | settings)

    for capability, (loading, running) in zip(CAPABILITIES, json.loads(output), strict=True):
        assert {one["name"] for one in loading} == {
            *("multiply", "patch", "patch_vector", "look_up", "patch_rows", "rms_norm", "gate"),
            *("store", "attend", "merge", "convolve", "delta_rule"),
        }
        assert not running
        for one in loading:
            assert f".target sm_{capability}" in one["ptx"]
            assert one["shared_bytes"] <= SHARED_BYTES
            if one["name"] in ("multiply", "patch", "attend"):
                assert ("mma" in one["ptx"]) != one["is_exact"], "exact means no tensor cores"
            if one["name"] in ("multiply", "attend"):
                assert "cp.async.cg" in one["ptx"], "its loads are no longer vectors"


def compile_for(capability, artifacts):
    """The kernels that loading compiled, and those that passes then did. Nothing is launched."""
    import triton
    from triton.backends.compiler import GPUTarget

    from sublet.gpu_backend.device import CudaDevice

    kernels = {}

    def compile_only(function, grid, *arguments, **options):
        kernel = function.run(*arguments, grid=grid, warmup=True, **options)
        kernels[kernel.hash] = {
            "name": kernel.name,
            "ptx": kernel.asm["ptx"],
            "shared_bytes": kernel.metadata.shared,
            "is_exact": not {"ieee", "fp32"}.isdisjoint(
                map(str, (one for one in arguments if not hasattr(one, "shape")))
            ),
        }

    triton.JITFunction.__getitem__ = lambda function, grid: partial(compile_only, function, grid)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    backend = Backend(CudaDevice(None, 1), artifacts)
    backend.device.runtime.programs = 1000
    shape = seeded.llama(99, 72, 512, 2, 4, 1, 128)
    kinds = [("f32", 1), ("sparse4",)]
    variants = [seeded.variant(artifacts, shape, *kind) for kind in kinds]
    engines = [
        backend.engine(seeded.model(artifacts, shape, *kind), variants)
        for kind in [("auto", "bf16"), ("int8", "int8"), ("exact", "bf16")]
    ]
    wide = seeded.llama(99, 72, 100, 1, 4, 1, 256, window=20)  # Gemma's heads, and a convolution
    convolution = Layer(ShortConv(width=72, taps=3), wide.layers[0].mlp)
    rule = DeltaRule(key_heads=1, heads=2, key_size=128, value_size=128, taps=4)
    sinks = replace(wide.layers[0].mixer, head_size=64, sinks=True)
    layers = (
        convolution,
        Layer(rule, convolution.mlp),
        Layer(sinks, Experts(count=2, per_token=1, size=16, normalised=True, bias=True)),
        *wide.layers,
    )
    hybrid = backend.engine(
        seeded.model(artifacts, replace(wide, layers=layers, kv_bits=8), "auto")
    )
    loaded, state_blocks = (
        len(kernels),
        cache_layout(replace(wide, layers=layers, kv_bits=8)).state_blocks,
    )
    for rows in (1, 80):
        states = {3: [6] * state_blocks, 3 + rows: [7] * state_blocks}
        finish(hybrid.logits([Slice([1] * rows, 3, [*range(6)] * 2, states=states)]))
    for engine in engines:
        for rows in (1, 16, 17, 80):
            slices = [Slice([1] * rows, 3, [*range(6)], one, scored=[1]) for one in variants]
            finish(engine.logits(slices[:1]))
            finish(engine.logits(slices))
    return [*kernels.values()][:loaded], [*kernels.values()][loaded:]


if __name__ == "__main__":
    folder = FolderArtifacts(Path(sys.argv[1]))
    print(json.dumps([compile_for(capability, folder) for capability in CAPABILITIES]))
