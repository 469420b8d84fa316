"""Quantises a backbone to 4 bits, on text that it samples itself.

The model is first packed at 8 bits. That copy writes the text, is the measure of the result, and
gives what stays as it is: tables, the head, routers and vectors. Every other matrix is then read
from the checkpoint and rounded just before its product, in one pass over all the text. So one
matrix is held at a time, and each sees the inputs that it will really get.
"""

import tempfile
from functools import partial
from pathlib import Path

from sublet.cpu_backend.ops import NativeOps
from sublet.deltas.divergence import answer_logprobs, divergence
from sublet.deltas.feedback import feedback_for, no_inputs
from sublet.deltas.finetune import StageProgress, bfloat16_bytes
from sublet.deltas.int4 import round_int4
from sublet.deltas.large import as_int4
from sublet.deltas.presets import CompressionReport
from sublet.deltas.samples import Sample, Sampler
from sublet.deltas.watch import watched_pass
from sublet.engine.step import finish
from sublet.loader.checkpoint import Checkpoint
from sublet.loader.matrix import Floats, Matrix
from sublet.loader.models import modules_by_param, pack_model, stacked
from sublet.loader.packed import FORMAT_VERSION, MatrixRef, PackedFile, PackedWriter
from sublet.loader.weights import Model
from sublet.models.spec import HEAD, ROUTER, TABLES, KvBits
from sublet.store.artifacts import Artifacts, FolderArtifacts, Progress, Stored
from sublet.text.config import TextConfig


def quantize(
    folder: Path,
    artifacts: Artifacts,
    text: TextConfig,
    progress: StageProgress,
    kv_bits: KvBits = 16,
) -> tuple[Stored, CompressionReport]:
    ops = NativeOps(rounds=True)
    with tempfile.TemporaryDirectory(dir=artifacts.scratch) as name:
        scratch = FolderArtifacts(Path(name))
        copy, shape = pack_model(folder, "int8", scratch, partial(progress, "reading"), kv_bits)
        int8 = PackedFile.open(scratch.path(copy.digest))
        texts = Sampler(ops, int8, text, artifacts).collect([], partial(progress, "sampling"))
        with PackedWriter(artifacts, FORMAT_VERSION) as writer:
            quantising = partial(progress, "quantising")
            stored = writer.finish(
                Rounding(int8, folder, writer, quantising).run(texts.calibration)
            )
        progress("checking", 0.0)
        int4 = PackedFile.open(artifacts.path(stored.digest))
        loss = divergence(
            answer_logprobs(ops, int8, None, texts.held_out),
            answer_logprobs(ops, int4, None, texts.held_out),
        )
    return stored, CompressionReport(
        preset=None,
        size_bytes=stored.size_bytes,
        original_bytes=bfloat16_bytes(shape),
        ratio=bfloat16_bytes(shape) / stored.size_bytes,
        kl=loss.kl,
        top1_agreement=loss.top1_agreement,
        held_out_tokens=loss.tokens,
        calibration="generated",
        calibration_tokens=sum(len(sample.tokens) for sample in texts.calibration),
    )


class Rounding:
    def __init__(
        self, int8: PackedFile, folder: Path, writer: PackedWriter, progress: Progress
    ) -> None:
        self._int8, self._writer, self._progress = int8, writer, progress
        self._model = int8.index(Model)
        self._checkpoint = Checkpoint.of_model(folder)
        self._modules = modules_by_param(self._model.architecture)
        self._wanted = [p for p in self._model.matrices if not p.endswith((*TABLES, HEAD, ROUTER))]
        self._written: dict[MatrixRef, MatrixRef] = {}  # by the copy's, so a tied head is one

    def run(self, samples: list[Sample]) -> Model:
        model, int8, writer = self._model, self._int8, self._writer
        finish(watched_pass(self._round, int8, samples, {}, rounds=True))
        for param, ref in model.matrices.items():
            if ref not in self._written and not self._round(param, no_inputs(ref.columns)):
                self._written[ref] = writer.matrix(int8.matrix(ref))
        return as_int4(int8, self._written, writer)

    def _round(self, param: str, x: Floats, _: object = None) -> Matrix | None:
        """An expert that no token chose has no inputs."""
        if param.endswith((*TABLES, HEAD, ROUTER)):
            return None
        weights = stacked(self._checkpoint, [f"{name}.weight" for name in self._modules[param]])
        matrix = round_int4(weights, feedback_for(x))
        self._written[self._model.matrices[param]] = self._writer.matrix(matrix)
        self._progress(min(len(self._written) / len(self._wanted), 1))
        return matrix
