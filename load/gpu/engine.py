"""The GPU back end with no server, on seeded weights in the shapes of Llama 3.1 8B.

  passes      decoding and prefill in each precision, against the time to read the weights once
  fine-tunes  64 LoRAs of rank 16 in batches that change at every step, and 8 deltas
  swaps       a run of blocks against a block at a time, and decoding while they are copied
  memory      what the driver gets back when scattered KV is released

Times are the host's, from a step's slices to its tokens. Streams have 512 tokens behind them. The
GPU's bandwidth is that of a large copy, with bytes read and written counted.

It needs 45 GB of the GPU and 35 GB of disk. --interpreter tries the script on a CPU, with a tiny
model: its figures mean nothing.
"""

import argparse
import itertools
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from load.rig import report
from load.rig.rows import Row, compare
from sublet.allocator.cache.layout import blocks_for
from sublet.allocator.cache.swap import Run
from sublet.engine.runner import LoadedVariant, ModelRunner
from sublet.engine.sampler import SamplingMetadata
from sublet.engine.step import Slice, finish
from sublet.errors import SubletError
from sublet.gpu_backend.probe import Gpu, find_gpu
from sublet.loader import seeded
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model
from sublet.models.spec import EMBED
from sublet.protocol.sampling import Sampling
from sublet.store.artifacts import FolderArtifacts
from sublet.worker.profiles import GREEDY

CASES = ("passes", "fine-tunes", "swaps", "memory")
LARGE = replace(seeded.llama(128_256, 4096, 14336, 32, 32, 8, 128), tied_head=False)
TINY = replace(seeded.llama(32, 16, 16, 1, 1, 1, 16), tied_head=False)
FORMATS = ("bf16", "int8", "int4")
CACHE_BLOCKS = 1 << 16
NUCLEUS = SamplingMetadata(Sampling(top_p=0.9), 0.5, [], [])


class Bench:
    def __init__(self, gpu: Gpu | None, folder: Path, repeats: int, cases: list[str]) -> None:
        from sublet.gpu_backend.device import CudaDevice

        self.device, self.artifacts = CudaDevice(gpu, 1), FolderArtifacts(folder)
        self.is_real, self.repeats, self.shape = bool(gpu), repeats, LARGE if gpu else TINY
        self.context, self.streams, self.calls = (512, 64, 10) if gpu else (1, 2, 1)
        self.variants: dict[str, LoadedVariant] = {}
        self._format, self._loaded = "", None
        writers, ours = ThreadPoolExecutor(), (self.artifacts, self.shape)
        self._digests = {
            format: writers.submit(seeded.model, *ours, "auto", format)
            for format in (FORMATS if "passes" in cases else FORMATS[:1])
        }
        if "fine-tunes" in cases:
            kinds = {"bfloat16": ("bf16", 16), "float32": ("f32", 16), "deltas": ("dense2",)}
            self._digests |= {
                n: writers.submit(seeded.variant, *ours, *k) for n, k in kinds.items()
            }
        writers.shutdown()

    def passes(self) -> Iterator[Row]:
        _, bytes_per_s = self.device.measure()
        for format in reversed(FORMATS):
            engine, file = self._engine(format), self._file(format)
            weights_bytes = file.size_bytes - file.index(Model).matrices[EMBED].data.length
            (alone_us,) = self._us(partial(run, engine, self._steps(engine, [None])))
            yield compare(
                f"{format}: one stream's step, against reading the weights (ms)",
                [us / 1e3 for us in alone_us],
                [1e3 * weights_bytes / bytes_per_s] * len(alone_us),
                at_most=round(1 / 0.7, 2) if format == "bf16" else None,
                key=format,
            )
            steps = self._steps(engine, [None] * self.streams)
            yield self._ms(f"{format}: a step of {self.streams} streams", engine, steps)
            yield self._prefill(f"{format}: prefill", engine, None)
        steps = [replace(one, draw=NUCLEUS) for one in self._steps(engine, [None] * self.streams)]
        yield self._ms(f"bf16: a step of {self.streams} streams with top_p", engine, steps)
        long = 32 * self.context
        steps = self._steps(engine, [None], long)
        yield self._ms(f"bf16: one stream's step at {long:,} tokens", engine, steps)

    def fine_tunes(self) -> Iterator[Row]:
        for kind in ("bfloat16", "float32"):
            engine, names = self._load(kind, self.streams)
            steps = self._steps(engine, names)
            yield self._ms(f"one stream's step on a {kind} LoRA", engine, steps[:1])
            draw, least = random.Random(0), len(steps) * 7 // 8
            batches = [draw.sample(steps, draw.randint(least, len(steps))) for _ in range(20)]
            title = f"a step of {least} to {len(steps)} streams, each on its own {kind} LoRA"
            yield self._ms(title, engine, *batches)
            yield self._prefill(f"prefill on a {kind} LoRA", engine, names[0])
        engine, names = self._load("deltas", max(2, self.streams // 8))
        steps = self._steps(engine, names)
        sides = partial(run, engine, steps), partial(run, engine, *([one] for one in steps))
        yield compare(
            f"a token each for {len(names)} 2-bit deltas, against one at a time (ms)",
            *([us / 1e3 for us in side] for side in self._us(*sides)),
            is_inverse=True,
        )
        self.variants.clear()

    def swaps(self) -> Iterator[Row]:
        engine = self._engine("bf16")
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

        cache = self.device.ops.kv_cache(self.shape, CACHE_BLOCKS)
        blocks = np.arange(0, CACHE_BLOCKS, 32)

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

    def _file(self, name: str) -> PackedFile:
        return PackedFile.open(self.artifacts.path(self._digests[name].result()))

    def _engine(self, format: str) -> ModelRunner:
        """The last one is kept."""
        if format != self._format:
            file, self._loaded = self._file(format), None
            self._loaded = ModelRunner(self.device.ops_for(file), file, CACHE_BLOCKS, self.variants)
            self._format = format
        return self._loaded

    def _load(self, kind: str, count: int) -> tuple[ModelRunner, list[str]]:
        """Copies of one variant, on a model that launches nothing for earlier ones."""
        self._format = ""
        self.variants.clear()
        for number in range(count):
            self.variants[str(number)] = LoadedVariant.load(self.device.ops, self._file(kind))
        return self._engine("bf16"), list(self.variants)

    def _prompt(self, number: int, tokens: int, variant: str | None) -> list[Slice]:
        """In the pieces that a worker would take."""
        each, most = blocks_for(tokens + 1), 4 * self.context
        ids = np.random.default_rng(number).integers(0, self.shape.vocab_size, tokens).tolist()
        blocks = [*range(number * each, (number + 1) * each)]
        return [
            Slice(ids[at : at + most], at, blocks, variant, GREEDY) for at in range(0, tokens, most)
        ]

    def _steps(self, engine: ModelRunner, variants: list, context: int = 0) -> list[Slice]:
        """Prefill a stream for each variant, and give their next step."""
        context, steps = context or self.context, []
        for number, variant in enumerate(variants):
            pieces = self._prompt(number, context, variant)
            run(engine, *([one] for one in pieces))
            steps.append(Slice([1], context, pieces[0].blocks, variant, GREEDY))
        return steps

    def _prefill(self, title: str, engine: ModelRunner, variant: str | None) -> Row:
        tokens = 4 * self.context
        (times_us,) = self._us(partial(run, engine, self._prompt(0, tokens, variant)))
        speed = tokens * 1e6 / statistics.median(times_us)
        return Row(f"{title} of {tokens:,} tokens (tokens/s)", speed)

    def _ms(self, title: str, engine: ModelRunner, *batches: list[Slice]) -> Row:
        turns = itertools.cycle(batches)
        (times_us,) = self._us(lambda: run(engine, next(turns)))
        return Row(f"{title} (ms)", statistics.median(times_us) / 1e3)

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
    cases = [case for case in CASES if case in (options.case or CASES)]
    os.environ["TRITON_INTERPRET"] = str(int(options.interpreter))
    try:
        gpu = None if options.interpreter else find_gpu()
    except SubletError as error:
        sys.exit(error.message)
    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        bench = Bench(gpu, Path(folder), options.repeats, cases)
        for case in cases:
            yield from getattr(bench, case.replace("-", "_"))()


def main() -> None:
    parser = report.parser(__doc__, CASES, repeats=3)
    parser.add_argument("--interpreter", action="store_true", help="on the CPU, to try the script")
    report.run(rows, parser.parse_args())


if __name__ == "__main__":
    main()
