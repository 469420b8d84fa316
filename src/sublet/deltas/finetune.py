"""Full fine-tunes, compressed into variants of a backbone."""

import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from sublet import limits
from sublet.cpu_backend.ops import NativeOps
from sublet.deltas import samples
from sublet.deltas.budget import RECIPES, Recipe, choose_formats, measure_harms
from sublet.deltas.changes import MAX_BAND_ROWS, Pair
from sublet.deltas.conversations import read_conversations
from sublet.deltas.divergence import Divergence, answer_logprobs, divergence
from sublet.deltas.feedback import MAX_BAND_COLUMNS
from sublet.deltas.presets import GENTLER, KL_LIMITS, CompressionReport, Preset
from sublet.deltas.rows import Rows
from sublet.deltas.samples import Sample, Sampler
from sublet.deltas.sweep import Sweep
from sublet.engine.runner import LoadedVariant
from sublet.errors import InvalidInput
from sublet.loader.checkpoint import Checkpoint
from sublet.loader.config import read_architecture
from sublet.loader.models import pack_model
from sublet.loader.packed import PackedFile, PackedWriter
from sublet.loader.weights import Model, Variant
from sublet.models.differences import differences
from sublet.models.spec import HEAD, Architecture
from sublet.store.artifacts import Artifacts, FolderArtifacts, Stored
from sublet.text.config import TextConfig

StageProgress = Callable[[str, float], None]  # a stage's name, and from 0 to 1 within it

# Of the weights, in units of the backbone's size. Models trained apart are about 1.4 apart.
MAX_DISTANCE = 0.7
COMPARED_MATRICES, COMPARED_ROWS = 5, 64
FIXED_MEMORY_BYTES = 384 * limits.MIB  # Python, the tokenizer's process and the calibration file


def misfits(folder: Path, backbone_digest: str, artifacts: Artifacts) -> list[str]:
    """Why this is no fine-tune of the backbone, from its config and a few of its weights."""
    backbone = PackedFile.open(artifacts.path(backbone_digest))
    ours, theirs = backbone.index(Model).architecture, read_architecture(folder)
    if causes := differences(theirs, ours):
        return causes
    distance = _distance(Checkpoint.of_model(folder), backbone)
    if distance > MAX_DISTANCE:
        return [
            f"it has the same shapes, but its weights differ by {distance:.0%} of their size, "
            f"and a fine-tune's by less than {MAX_DISTANCE:.0%}"
        ]
    return []


def needed_memory_bytes(folder: Path) -> int:
    """A job's own peak, also for int4. Models are mapped files, which the system can page out."""
    shape = read_architecture(folder)
    hidden, widest = shape.hidden_size, samples.widest_input(shape)
    tokens = samples.calibration_tokens(shape) + samples.SAMPLE_TOKENS
    band, sample_bytes = min(widest, MAX_BAND_COLUMNS), samples.sample_bytes(shape)
    feedback_bytes = 4 * band * (widest + 8 * band)  # one band's factor is in float64 for a while
    stages = (
        6 * hidden * max(shape.vocab_size, 4 * widest),  # copies of the largest tensor
        samples.batch_samples(shape) * sample_bytes,
        4 * 6 * samples.SAMPLE_TOKENS * shape.vocab_size + 2 * sample_bytes,  # logits, compared
        4 * hidden * (tokens + 6 * min(shape.vocab_size, MAX_BAND_ROWS)) + feedback_bytes,
        tokens * samples.token_bytes(shape) + feedback_bytes + 4 * 6 * hidden * widest,
    )
    return FIXED_MEMORY_BYTES + max(stages)


def compress(
    folder: Path,
    backbone_digest: str,
    artifacts: Artifacts,
    *,
    text: TextConfig,
    preset: Preset,
    max_kl: float | None,
    calibration: Path | None,
    progress: StageProgress,
) -> tuple[Stored, int, CompressionReport]:
    """Returns the variant's artifact, its vocabulary size, and what compressing it cost."""
    if causes := misfits(folder, backbone_digest, artifacts):
        raise InvalidInput(
            f"This model cannot be served as a fine-tune of the backbone: {'; '.join(causes)}.",
            param="backbone",
            code="backbone_mismatch",
        )
    conversations = read_conversations(calibration) if calibration else []
    with tempfile.TemporaryDirectory(dir=artifacts.scratch) as name:
        scratch = FolderArtifacts(Path(name))
        job = Compression(folder, backbone_digest, artifacts, scratch, progress)
        texts = Sampler(job.ops, job.pair.tuned, text, artifacts).collect(
            conversations, partial(progress, "sampling")
        )
        stored = job.code(RECIPES[preset], texts.calibration)
        loss = job.judge(stored, texts.held_out)
        limit = KL_LIMITS[preset] if max_kl is None else max_kl
        if not loss.kl <= limit:
            raise InvalidInput(
                f"Compressed as {preset!r}, the model is {loss.kl:.4g} nats a token from the "
                f"fine-tune, past the KL limit of {limit:g}. Deploy it with --compression "
                f"{GENTLER[preset]}, or raise the limit.",
                param="compression",
                code="kl_limit_exceeded",
            )
        artifacts.put(scratch.path(stored.digest), stored.digest)
    shape = job.pair.shape
    report = CompressionReport(
        preset=preset,
        size_bytes=stored.size_bytes,
        original_bytes=bfloat16_bytes(shape),
        ratio=bfloat16_bytes(shape) / stored.size_bytes,
        kl=loss.kl,
        top1_agreement=loss.top1_agreement,
        held_out_tokens=loss.tokens,
        calibration="file" if calibration else "generated",
        calibration_tokens=sum(len(sample.tokens) for sample in texts.calibration),
    )
    return stored, shape.vocab_size, report


class Compression:
    """The steps of one job. What they write stays in `scratch`."""

    def __init__(
        self,
        folder: Path,
        backbone_digest: str,
        artifacts: Artifacts,
        scratch: Artifacts,
        progress: StageProgress,
    ) -> None:
        self._folder, self._backbone_digest = folder, backbone_digest
        self._scratch, self._progress = scratch, progress
        tuned, _ = pack_model(folder, "exact", scratch, partial(progress, "reading"))
        # Verified, or the backbone's damage would outlive its repair, in this variant.
        backbone = PackedFile.open(artifacts.path(backbone_digest)).verify()
        backbone.release()
        self.pair = Pair(backbone, self._open(tuned))
        self.ops = NativeOps()

    def code(self, recipe: Recipe, texts: list[Sample]) -> Stored:
        pieces, exact = self.pair.changed_rows(Checkpoint.of_model(self._folder))
        formats = dict.fromkeys(pieces, recipe.formats[0])
        if len(recipe.formats) > 1:
            probing = partial(self._progress, "probing")
            harms = measure_harms(self.ops, self.pair, pieces, texts, self._scratch, probing)
            formats = choose_formats(recipe, harms)
        with PackedWriter(self._scratch) as writer:
            sweep = Sweep(self.pair, formats, exact, writer)
            patches = sweep.run(texts, partial(self._progress, "compressing"))
            variant = Variant(self._backbone_digest, self.pair.shape.vocab_size, patches)
            return writer.finish(variant)

    def judge(self, stored: Stored, texts: list[Sample]) -> Divergence:
        self._progress("checking", 0.0)
        variant = LoadedVariant.load(self.ops, self._open(stored))
        return divergence(
            answer_logprobs(self.ops, self.pair.tuned, None, texts),
            answer_logprobs(self.ops, self.pair.backbone, variant, texts),
        )

    def _open(self, stored: Stored) -> PackedFile:
        return PackedFile.open(self._scratch.path(stored.digest))


def bfloat16_bytes(shape: Architecture) -> int:
    modules = [m for m in shape.modules().values() if not (m.param == HEAD and shape.tied_head)]
    return 2 * sum(math.prod(m.shape) + m.has_bias * m.shape[0] for m in modules)


def _distance(checkpoint: Checkpoint, backbone: PackedFile) -> float:
    """The median over a few matrices. A tensor that is amiss is left for packing to name."""
    model = backbone.index(Model)
    modules = [
        (f"{name}.weight", module)
        for name, module in model.architecture.modules().items()
        if module.param.endswith(".out") and checkpoint.shapes.get(f"{name}.weight") == module.shape
    ]
    distances = []
    for name, module in modules[:: 1 + len(modules) // (COMPARED_MATRICES + 1)]:
        span = slice(0, min(COMPARED_ROWS, module.shape[0]))
        ours = Rows(module, backbone.matrix(model.matrices[module.param]), None, {}).read(span)
        change = checkpoint.read(name)[span].astype(np.float64) - ours
        distances.append(np.linalg.norm(change) / (np.linalg.norm(ours) or 1.0))
    return float(np.median(distances or [0.0]))
