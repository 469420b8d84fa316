"""Checks the GPU back end on a GPU, then measures it. Weights are seeded: nothing is downloaded.

First the conformance suite and the back end's own tests run on the GPU. Then, on a model of
Llama 3.2 1B's shape and with no server, these are timed from the host:

  products    one layer's four products in bfloat16, against torch's own on the same shapes
  passes      decoding and prefill in each precision
  fine-tunes  a batch in which every stream has its own LoRA or delta, against one at a time
  swaps       a run of blocks against a block at a time, and decoding while they are copied
  memory      what the driver gets back when scattered KV is released

--interpreter runs the same code on the CPU with a tiny model. Its figures mean nothing.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from load.rig import report
from load.rig.rows import Row, compare
from sublet.allocator.cache.layout import blocks_for
from sublet.allocator.cache.swap import Run
from sublet.cpu_backend.ops import NativeOps
from sublet.engine.runner import LoadedVariant, ModelRunner
from sublet.engine.step import Slice, finish
from sublet.errors import SubletError
from sublet.gpu_backend.probe import Gpu, find_gpu
from sublet.loader.matrix import pack_bf16
from sublet.store.artifacts import FolderArtifacts
from sublet.worker.profiles import GREEDY
from testbed import seeded
from testbed.backends import Backend, normal

CASES = ("parity", "products", "passes", "fine-tunes", "swaps", "memory")
PARITY = ["tests/conformance", "tests/gpu_backend", "-k", "cuda or (gpu_backend and not vllm)"]
LARGE = seeded.llama(128_256, 2048, 8192, 16, 32, 8, 64)
TINY = seeded.llama(32, 16, 16, 1, 1, 1, 128)
CACHE_BLOCKS = 1 << 16


class Bench:
    def __init__(self, gpu: Gpu | None, folder: Path, repeats: int) -> None:
        from sublet.gpu_backend.device import CudaDevice

        sampler = NativeOps()
        self.backend = Backend(CudaDevice(gpu, sampler, sampler.threads), FolderArtifacts(folder))
        self.is_real, self.repeats, self.shape = bool(gpu), repeats, LARGE if gpu else TINY
        self.context, self.streams, self.calls = (512, 16, 10) if gpu else (20, 2, 1)
        self.model = seeded.model(self.backend.artifacts, self.shape, "auto")

    def products(self) -> Iterator[Row]:
        import torch

        backend, hidden, first = self.backend, self.shape.hidden_size, self.shape.layers[0]
        attention, mlp = first.mixer, first.mlp.size
        qkv = (attention.heads + 2 * attention.kv_heads) * attention.head_size
        weights = [
            normal(*n) for n in [(qkv, hidden), (hidden,) * 2, (2 * mlp, hidden), (hidden, mlp)]
        ]
        ops = backend.device.ops_for(backend.open(self.model))
        layers = [ops.load_linear(str(n), pack_bf16(one), None) for n, one in enumerate(weights)]
        dense = [backend.rows(one).bfloat16() for one in weights]
        for rows in (1, self.streams, self.context):
            inputs = [backend.rows(normal(rows, one.shape[1])) for one in weights]
            rounded, segments = [x.bfloat16() for x in inputs], ops.segments([(rows, None)])

            def ours(inputs=inputs, segments=segments):
                return list(map(ops.linear, inputs, layers, [segments] * len(layers)))

            def theirs(rounded=rounded):
                return list(map(torch.nn.functional.linear, rounded, dense))

            yield compare(f"a layer's products, {rows} rows (µs)", *self._us(ours, theirs))

    def passes(self) -> Iterator[Row]:
        for precision, format in [("auto", "bf16"), ("exact", "bf16"), ("int8", "int8")]:
            engine = self.backend.engine(
                seeded.model(self.backend.artifacts, self.shape, precision, format),
                blocks=CACHE_BLOCKS,
            )
            batches = {"prefill": self._prompts([None])}
            batches |= {f"decode {n}": self._steps(engine, [None] * n) for n in (1, self.streams)}
            for name, slices in batches.items():
                (times_us,) = self._us(partial(run, engine, slices))
                tokens = sum(len(one.tokens) for one in slices)
                speed = statistics.median(tokens * 1e6 / one for one in times_us)
                yield Row(f"{precision}: {name} (tokens/s)", speed)

    def fine_tunes(self) -> Iterator[Row]:
        backend, names = self.backend, [str(number) for number in range(self.streams)]
        for title, kind in [("LoRAs of rank 16", ("bf16", 16)), ("2-bit deltas", ("dense2",))]:
            file = backend.open(seeded.variant(backend.artifacts, self.shape, *kind))
            copies = {name: LoadedVariant.load(backend.device.ops, file) for name in names}
            model = backend.open(self.model)
            engine = ModelRunner(backend.device.ops_for(model), model, CACHE_BLOCKS, copies)
            steps = self._steps(engine, names)
            sides = partial(run, engine, steps), partial(run, engine, *([one] for one in steps))
            yield compare(
                f"a token each for {len(names)} {title} (µs)", *self._us(*sides), is_inverse=True
            )

    def swaps(self) -> Iterator[Row]:
        engine = self.backend.engine(self.model, blocks=CACHE_BLOCKS)
        cache, decode = (
            engine.cache,
            partial(run, engine, self._steps(engine, [None] * self.streams)),
        )
        first, count, size_bytes = CACHE_BLOCKS - 64, 64, cache.blocks.block_bytes

        def there_and_back(runs):
            for saves in (True, False):
                for one in runs:
                    cache.swap.copy(cache, one, saves)

        whole = partial(there_and_back, [Run(first, count, 0)])
        single = partial(there_and_back, [Run(first + n, 1, n * size_bytes) for n in range(count)])
        speeds = [[2 * count * size_bytes / us for us in side] for side in self._us(whole, single)]
        yield compare("swapping out and in (MB/s)", *speeds)

        def swap_until_stopped():
            while not stopped.is_set():
                whole()

        (alone,), stopped = self._us(decode), threading.Event()
        copier = threading.Thread(target=swap_until_stopped)
        copier.start()
        try:
            (beside,) = self._us(decode)
        finally:
            stopped.set()
            copier.join()
        yield compare("a decoding step beside swaps (µs)", beside, alone)

    def memory(self) -> Iterator[Row]:
        import torch

        cache = self.backend.ops.kv_cache(self.shape, CACHE_BLOCKS)
        blocks = np.arange(0, CACHE_BLOCKS, 8)

        def held_mb():
            return (
                -torch.cuda.mem_get_info()[0] if self.is_real else cache.blocks.size_bytes
            ) / 1e6

        torch.cuda.empty_cache()
        cache.blocks.addresses(blocks)
        before_mb, gone = held_mb(), np.delete(blocks, np.s_[::8]).tolist()
        cache.release(gone)
        released_mb = len(gone) * cache.blocks.block_bytes / 1e6
        yield compare(
            "KV given back, of that released (MB)", [before_mb - held_mb()], [released_mb]
        )

    def _prompts(self, variants: list) -> list[Slice]:
        each = blocks_for(self.context + 1)
        tokens = np.random.default_rng(0).integers(0, self.shape.vocab_size, self.context).tolist()
        return [
            Slice(tokens, 0, [*range(n * each, (n + 1) * each)], variant, GREEDY)
            for n, variant in enumerate(variants)
        ]

    def _steps(self, engine: ModelRunner, variants: list) -> list[Slice]:
        """Prefill a stream for each variant, and give their next step."""
        prompts = self._prompts(variants)
        run(engine, *([one] for one in prompts))
        return [Slice([1], self.context, one.blocks, one.variant, GREEDY) for one in prompts]

    def _us(self, *sides: Callable[[], object]) -> list[list[float]]:
        import torch

        def time_us(side, _):
            started_s = time.perf_counter()
            for _ in range(self.calls):
                side()
            if self.is_real:
                torch.cuda.current_stream().synchronize()
            return (time.perf_counter() - started_s) / self.calls * 1e6

        for side in sides:
            time_us(side, None)
        return report.alternate(self.repeats, *(partial(time_us, side) for side in sides))


def run(engine: ModelRunner, *batches: list[Slice]) -> None:
    for slices in batches:
        if not all(result.finite for result in finish(engine.run(slices))):
            sys.exit("A pass gave logits that are not finite.")


def rows(options: argparse.Namespace) -> Iterator[Row]:
    cases = options.case or CASES
    os.environ["TRITON_INTERPRET"] = str(int(options.interpreter))
    try:
        gpu = None if options.interpreter else find_gpu()
    except SubletError as error:
        sys.exit(error.message)
    parity = [sys.executable, "-m", "pytest", "-q", *PARITY]
    if "parity" in cases and subprocess.call(parity, stdout=sys.stderr):
        sys.exit("The parity tests failed, so nothing was measured.")
    if measured := [case.replace("-", "_") for case in CASES[1:] if case in cases]:
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            bench = Bench(gpu, Path(folder), options.repeats)
            print(f"  on the {bench.backend.device.isa}", file=sys.stderr)
            for case in measured:
                yield from getattr(bench, case)()


def main() -> None:
    parser = report.parser(__doc__, CASES, repeats=3)
    parser.add_argument("--interpreter", action="store_true", help="on the CPU, to try the script")
    report.run(rows, parser.parse_args())


if __name__ == "__main__":
    main()
