"""The OpenVINO back end against the native one, and against bare OpenVINO.

adapters, backbone, single: the yardstick's workloads on SmolLM2-135M-Instruct, through one server
with --device openvino and another with --device cpu. They take turns. After `adapters`, both
servers' PSS is read.

prefill: one prompt in this process. Bare OpenVINO is given the matrix products that the pass
needs, with the same weights, precision and threads, as one graph of static shape that reads and
writes its own buffers. It does nothing else. Against it stand the time that our pass spends in
those products, with all its copies and calls, and the whole pass, which also has attention, norms
and activations. Each figure is the best of five passes.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from load import yardstick
from load.rig import report, resources, servers
from load.rig.client import PROMPT_TOKENS, random_prompt
from load.rig.inputs import BACKBONE, Inputs
from load.rig.rows import Row, compare
from sublet.allocator.cache.layout import blocks_for
from sublet.cpu_backend.openvino import products, runtime
from sublet.cpu_backend.openvino.device import OpenVinoDevice, multiplied
from sublet.engine.runner import ModelRunner
from sublet.engine.step import Slice, finish
from sublet.loader.matrix import INT8_GROUP
from sublet.loader.models import pack_model
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Model
from sublet.settings import Settings
from sublet.store.artifacts import FolderArtifacts

CASES = (*yardstick.WORKLOADS, "prefill")
PRECISIONS = ("bf16", "int8", "exact")
PREFILL_TARGET = 1.2
PASSES = 5


class Ours:
    """A pass of the engine, with a stopwatch on its products."""

    def __init__(self, device: OpenVinoDevice, file: PackedFile, tokens: int) -> None:
        ops, blocks = device.ops_for(file), blocks_for(tokens)
        self._engine = ModelRunner(ops, file, blocks, {})
        prompt = random_prompt(tokens, "prefill")
        self._slices = [Slice(prompt, 0, list(range(blocks)), scored=prompt[:1])]
        self._linear, ops.linear = ops.linear, self._timed_linear
        self._products_s = 0.0

    def run_ms(self) -> tuple[float, float]:
        """The products, and the whole pass."""
        self._products_s, started_s = 0.0, time.perf_counter()
        finish(self._engine.logits(self._slices))
        return 1000 * self._products_s, 1000 * (time.perf_counter() - started_s)

    def _timed_linear(self, *arguments: object) -> object:
        started_s = time.perf_counter()
        out = self._linear(*arguments)
        self._products_s += time.perf_counter() - started_s
        return out


class Bare:
    def __init__(self, device: OpenVinoDevice, file: PackedFile, tokens: int) -> None:
        ov, model = runtime.library(), file.index(Model)
        rounds, last = device.rounds(model), len(model.architecture.layers) - 1
        type = ov.Type.bf16 if rounds else ov.Type.f32
        inputs, outputs, self._weights = {}, [], []
        for name, ref in multiplied(model).items():
            # As in our pass, only the last row goes on from the last layer's attention.
            is_late = name in ("head", f"{last}.out", f"{last}.gate_up", f"{last}.down")
            shape = (1 if is_late else tokens, ref.columns)
            x = inputs.setdefault(shape, ov.opset13.parameter(shape, type))
            arrays = products.plain_weights(file.matrix(ref), rounds)
            self._weights.append(tuple(map(np.ascontiguousarray, arrays)))
            outputs.append(products.product(x, self._weights[-1]))
        group = INT8_GROUP if model.precision == "int8" else 0
        self._request = runtime.compile_graph(
            [*inputs.values()], outputs, rounds, group, device.threads
        )
        for tensor in self._request.input_tensors:
            tensor.data.view(np.uint8)[:] = 0x3C  # an ordinary number in either type
        # Products that share a buffer keep it in the cache, as the layers of a model would.
        buffers = {}
        for index, tensor in enumerate(self._request.output_tensors):
            self._request.set_output_tensor(index, buffers.setdefault(tuple(tensor.shape), tensor))

    def run_ms(self) -> float:
        started_s = time.perf_counter()
        self._request.infer(share_outputs=True)
        return 1000 * (time.perf_counter() - started_s)


def prefill_rows(options: argparse.Namespace, precision: str) -> Iterator[Row]:
    inputs = Inputs(options.work, options.model)
    with tempfile.TemporaryDirectory(dir=inputs.work) as folder:
        artifacts, settings = FolderArtifacts(Path(folder)), Settings.from_environment()
        device = OpenVinoDevice(settings.isa, settings.threads, Path(folder))
        stored, _ = pack_model(inputs.backbone, precision, artifacts, lambda _: None)
        file = PackedFile.open(artifacts.path(stored.digest))
        ours, bare = Ours(device, file, options.tokens), Bare(device, file, options.tokens)
        mine, theirs = report.alternate(
            options.repeats or 3,
            lambda _: min(ours.run_ms() for _ in range(PASSES)),
            lambda _: min(bare.run_ms() for _ in range(PASSES)),
        )
    label, kernels = f"{precision}: a prefill of {options.tokens}", ", ".join(device.kernels())
    products_ms, passes_ms = zip(*mine, strict=True)
    measure = f"{label}, our products against bare OpenVINO's (ms)"
    yield compare(measure, products_ms, theirs, at_most=PREFILL_TARGET, notes=kernels)
    measure = f"{label}, our whole pass against those products (ms)"
    yield compare(measure, passes_ms, theirs)


def served_rows(options: argparse.Namespace, precision: str, cases: list[str]) -> Iterator[Row]:
    inputs = Inputs(options.work)
    with (
        servers.sublet(inputs, precision, SUBLET_DEVICE="openvino") as ours,
        servers.sublet(inputs, precision, SUBLET_DEVICE="cpu") as native,
    ):
        sides, label = (ours, native), f"{precision}, against the native kernels"
        for index, name in enumerate(yardstick.ADAPTERS[: None if "adapters" in cases else 1]):
            for side in sides:
                side.deploy(inputs.adapter(index), name)
        for case in cases:
            drives = (partial(yardstick.drive, side.endpoint, case) for side in sides)
            mine, theirs = map(report.by_field, report.alternate(options.repeats or 1, *drives))
            measure = f"{label}: {yardstick.LABELS[case]}"
            if case == "single":
                yield compare(f"{measure}, TTFT (ms)", mine.ttft_ms, theirs.ttft_ms)
                yield compare(f"{measure}, TPOT (ms)", mine.tpot_ms, theirs.tpot_ms)
            else:
                yield compare(f"{measure} (tokens/s)", mine.tokens_per_s, theirs.tokens_per_s)
            if case == "adapters":
                sizes_mb = ([resources.pss_mb(side.server.pid)] for side in sides)
                yield compare(f"{label}: 16 adapters loaded (MB PSS)", *sizes_mb)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    cases = options.case or CASES
    if served := [case for case in yardstick.WORKLOADS if case in cases]:
        for precision in options.precision or ["bf16"]:
            yield from served_rows(options, precision, served)
    if "prefill" in cases:
        for precision in options.precision or ["bf16", "int8"]:
            yield from prefill_rows(options, precision)


def main() -> None:
    parser = report.parser(__doc__, CASES)
    parser.add_argument("--precision", action="append", choices=PRECISIONS)
    parser.add_argument("--tokens", type=int, default=PROMPT_TOKENS, help="of a prefill")
    parser.add_argument("--model", default=BACKBONE, help="of a prefill: a dense model's hub id")
    report.run(rows, parser.parse_args())


if __name__ == "__main__":
    main()
