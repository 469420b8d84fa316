"""What the host spends on a GPU's decoding step of 32 layers. It needs no GPU.

Everything from a step's slices to its tokens is timed, on CPU tensors, but the graph's replay: that
is one call to the driver, and is left out. Widths are tiny, as the host's work does not depend on
them. Each stream has 512 tokens behind it and its own LoRA, and draws at a temperature of 1.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from load.rig import report
from load.rig.rows import Row
from sublet.allocator.cache.layout import blocks_for
from sublet.engine.sampler import sampling_metadata
from sublet.engine.step import Slice, finish
from sublet.loader import seeded
from sublet.protocol.sampling import Sampling
from sublet.store.artifacts import FolderArtifacts
from testbed.backends import Backend

SHAPE = seeded.llama(256, 16, 16, 32, 1, 1, 16)
STREAMS, CONTEXT_TOKENS, STEPS = 64, 512, 300


def rows(options: argparse.Namespace) -> Iterator[Row]:
    os.environ["TRITON_INTERPRET"] = "1"  # so that nothing is compiled
    import torch

    from sublet.gpu_backend.device import CudaDevice

    torch.set_num_threads(1)
    device, logits = CudaDevice(None, 1), torch.randn(STREAMS, SHAPE.vocab_size)
    device.runtime.capture = lambda launch: logits.clone
    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        artifacts = FolderArtifacts(Path(folder))
        loras = [seeded.variant(artifacts, SHAPE, "f32", 16, seed) for seed in range(STREAMS)]
        each, draw = blocks_for(CONTEXT_TOKENS + 1), sampling_metadata(Sampling(), 0, [], [])
        model = seeded.model(artifacts, SHAPE, "auto")
        engine = Backend(device, artifacts).engine(model, loras, STREAMS * each)

    def step_ms(slices: list[Slice]) -> float:
        started_s = time.perf_counter()
        finish(engine.run(slices))
        return 1e3 * (time.perf_counter() - started_s)

    for count in (0, 16, STREAMS):
        steps = [
            Slice([1], CONTEXT_TOKENS, [*range(n * each, (n + 1) * each)], lora, draw)
            for n, lora in enumerate(loras[:count] + [None] * (STREAMS - count))
        ]
        choose = random.Random(0).sample
        changing = [choose(steps, STREAMS - step % 2) for step in range(STEPS)]
        for title, batches in [("the same batch", [steps] * STEPS), ("a new batch", changing)]:
            measure = f"{STREAMS} streams, {count} with a LoRA: {title} each step (ms)"
            yield Row(measure, statistics.median(map(step_ms, batches)), at_most=2)


if __name__ == "__main__":
    report.run(rows, report.parser(__doc__).parse_args())
