"""Full fine-tunes as compressed deltas, on SmolLM2-135M and its Instruct model.

presets    deploy the real fine-tune: the job's time and memory, and the delta's size and KL
many       16 clients on 16 fine-tunes with memory for 4 whole models, against swapping them
           (needs --llama-cpp, and 9 GB of disk)
cold       a cold delta on a warm backbone, against the same delta warm
single     one client on one delta, against the bare backbone
formats    every matrix in one format, dense or 2:4 sparse; in this process, on a third of the text

KL is measured by transformers, on answers that it sampled to questions that compression never sees.
Requests have 128 tokens in and 64 out. In load/rig, fine_tunes.py says how the 16 fine-tunes are
made, and whole_models.py how the baselines swap. Linux only.
"""

import argparse
import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import get_args

import psutil

from load.rig import report, resources, servers, whole_models
from load.rig.client import Result
from load.rig.fine_tunes import FineTunes
from load.rig.rows import Row, compare, median
from sublet import system
from sublet.deltas import finetune
from sublet.deltas.budget import Recipe
from sublet.deltas.samples import Sampler
from sublet.loader.matrix import CodedFormat
from sublet.loader.models import pack_model
from sublet.loader.packed import PackedFile
from sublet.store.artifacts import FolderArtifacts
from sublet.text.config_build import pack_text
from testbed import finetunes, models

TARGETS = {"quality": (3.5, 0.004), "balanced": (6, 0.016), "smallest": (8, 0.03)}  # ratio, KL
JOB_TARGET_S, JOB_TARGET_MB = 240, 2000
FINE_TUNES, WHOLE_MODELS_IN_MEMORY = 16, 4
COMPARED_FORMATS = ("sparse2", "dense2", "sparse4", "dense3")  # two pairs of equal size


def quality_rows(
    label: str, tunes: FineTunes, backbone: PackedFile, delta: PackedFile, notes: str = ""
) -> Iterator[Row]:
    least_ratio, most_kl = TARGETS.get(label, (None, None))
    ratio = (tunes.tuned / "model.safetensors").stat().st_size / delta.size_bytes
    yield Row(
        f"{label}: times smaller",
        ratio,
        f"{delta.size_bytes:,} bytes",
        key="ratio",
        at_least=least_ratio,
    )
    rebuilt = finetunes.decompressed_model(tunes.tuned, backbone, delta)
    tuned = models.reference_model(tunes.tuned)
    kl, agreement = finetunes.reference_divergence(tuned, rebuilt, tunes.answers)
    notes = f"top-1 agreement {agreement:.3f}{notes}"
    yield Row(f"{label}: KL (nats a token)", kl, notes, key="kl", at_most=most_kl)


def deploy(ours: servers.Sublet, tunes: FineTunes, preset: str) -> dict:
    """Compress the real fine-tune, and keep its delta."""
    built = ours.deploy(tunes.tuned, preset, compression=preset)
    [path] = [path for path in ours.artifacts() if path.stat().st_size == built["size_bytes"]]
    shutil.copyfile(path, tunes.delta(preset))
    return built


def job_memory_mb(jobs: psutil.Process) -> tuple[float, float]:
    """What the builds' processes have resident, and the part of it that is no mapped file."""
    resident = mapped = 0
    for process in jobs.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            resident, mapped = resident + memory.rss, mapped + memory.shared
    return resident / resources.MB, (resident - mapped) / resources.MB


def preset_rows(options: argparse.Namespace) -> Iterator[Row]:
    tunes = FineTunes(options.work)
    bound_mb = finetune.needed_memory_bytes(tunes.tuned) / resources.MB
    memory = []
    with servers.sublet(tunes.base) as ours:
        backbone = PackedFile.open(max(ours.artifacts(), key=lambda path: path.stat().st_size))
        jobs = ours.server.child("jobs")
        for preset in options.preset or TARGETS:
            memory.clear()
            started = time.perf_counter()
            with resources.every(0.1, lambda: memory.append(job_memory_mb(jobs))):
                own = deploy(ours, tunes, preset)["report"]
            took_s = time.perf_counter() - started
            peak_mb, own_mb = map(max, zip(*memory, strict=True))
            yield Row(f"{preset}: upload to ready (s)", took_s, at_most=JOB_TARGET_S)
            notes = f"{own_mb:,.0f} without mapped files, of {bound_mb:,.0f} reserved"
            yield Row(f"{preset}: the job's peak (MB RSS)", peak_mb, notes, at_most=JOB_TARGET_MB)
            notes = f"; its own report has {own['kl']:.4f} and {own['top1_agreement']:.3f}"
            yield from quality_rows(
                preset, tunes, backbone, PackedFile.open(tunes.delta(preset)), notes
            )


def format_rows(options: argparse.Namespace) -> Iterator[Row]:
    tunes = FineTunes(options.work)

    def unseen(*_: object) -> None:
        pass

    with tempfile.TemporaryDirectory(dir=tunes.work) as folder:
        artifacts = FolderArtifacts(Path(folder))
        base, shape = pack_model(tunes.base.backbone, "exact", artifacts, unseen)
        job = finetune.Compression(tunes.tuned, base.digest, artifacts, artifacts, unseen)
        text = pack_text(tunes.tuned, artifacts, shape.vocab_size, None)
        texts = Sampler(job.ops, job.pair.tuned, text, artifacts).collect([], unseen)
        for format in options.format or COMPARED_FORMATS:
            stored = job.code(Recipe((format,)), texts.calibration[::3])
            delta = PackedFile.open(artifacts.path(stored.digest))
            yield from quality_rows(format, tunes, job.pair.backbone, delta)


@contextlib.contextmanager
def serving(
    tunes: FineTunes, count: int, **environment: str
) -> Iterator[tuple[servers.Sublet, list[str]]]:
    """A server with this many of the fine-tunes, each called once."""
    if not tunes.delta("balanced").exists():
        with servers.sublet(tunes.base) as ours:
            deploy(ours, tunes, "balanced")
    with servers.sublet(tunes.base, **environment) as ours:
        names = [tunes.publish(ours, index, servers.LONG_KEEP_ALIVE_S) for index in range(count)]
        ours.endpoint.warm_up(names, "deltas")
        yield ours, names


def drive(ours: servers.Sublet, plans: list[list[str]], repeat: int) -> Result:
    return ours.endpoint.closed_loop(plans, str(repeat))


def many_rows(options: argparse.Namespace) -> Iterator[Row]:
    tunes = FineTunes(options.work)
    llama_cpp = servers.require_llama_cpp(options.llama_cpp)
    wholes = [tunes.whole(index) for index in range(FINE_TUNES)]
    folders, ggufs = [whole.backbone for whole in wholes], [whole.gguf_f16() for whole in wholes]
    resources.read_into_page_cache([*ggufs, *(folder / "model.safetensors" for folder in folders)])
    # Sublet must fit its KV in this too.
    memory_bytes = WHOLE_MODELS_IN_MEMORY * (tunes.tuned / "model.safetensors").stat().st_size
    with (
        serving(tunes, FINE_TUNES, SUBLET_MEMORY=str(memory_bytes)) as (ours, names),
        whole_models.on_transformers(folders, options.lanes, options.dtype) as transformers,
        whole_models.on_llama_cpp(llama_cpp, ggufs, options.lanes) as llama,
    ):
        sublet = partial(drive, ours, [[name] for name in names])
        mine, *others = report.alternate(options.repeats or 2, sublet, transformers, llama)
    baselines = {f"transformers ({options.dtype})": 3, "llama.cpp (F16)": 1.5}
    for (label, target), runs in zip(baselines.items(), others, strict=True):
        loading = median(run.loading_percent for run in runs)
        yield compare(
            f"16 clients, 16 fine-tunes, against {label} (tokens/s)",
            [run.tokens_per_s for run in mine],
            [run.tokens_per_s for run in runs],
            at_least=target,
            key=label.split()[0],
            notes=f"{options.lanes} lanes, which spend {loading}% of their time loading",
        )


def cold_rows(options: argparse.Namespace) -> Iterator[Row]:
    tunes = FineTunes(options.work)
    cold, warm = [], []
    with serving(tunes, 1) as (ours, _):  # that one keeps the backbone warm
        for repeat in range(options.repeats or 5):
            name = tunes.publish(ours, 1 + repeat, servers.BRIEF_KEEP_ALIVE_S)
            cold.append(ours.endpoint.ttft_ms(name))
            warm.append(ours.endpoint.ttft_ms(name))
            ours.wait_for_instances(1)
    yield compare("cold delta against warm, files cached: TTFT (ms)", cold, warm, at_most=1.5)


def single_rows(options: argparse.Namespace) -> Iterator[Row]:
    tunes = FineTunes(options.work)
    with serving(tunes, 1) as (ours, names):
        sides = (partial(drive, ours, [[name] * 2]) for name in (*names, servers.BACKBONE_NAME))
        delta, bare = map(report.by_field, report.alternate(options.repeats or 5, *sides))
    label = "1 client, a delta against the bare backbone"
    yield compare(f"{label}: TPOT (ms)", delta.tpot_ms, bare.tpot_ms, at_most=1.5)
    yield compare(f"{label}: TTFT (ms)", delta.ttft_ms, bare.ttft_ms, at_most=1.5)


CASES = {
    "presets": preset_rows,
    "many": many_rows,
    "cold": cold_rows,
    "single": single_rows,
    "formats": format_rows,
}


def main() -> None:
    parser = report.parser(__doc__, CASES)
    add = parser.add_argument
    add("--preset", action="append", choices=list(TARGETS), help="only this; may be repeated")
    add("--format", action="append", choices=get_args(CodedFormat), help="likewise")
    lanes = min(system.usable_cores(), WHOLE_MODELS_IN_MEMORY)
    add("--lanes", type=int, default=lanes, help="a baseline's models at once (%(default)s)")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="of transformers")
    report.run(report.each(CASES), parser.parse_args())


if __name__ == "__main__":
    main()
