"""The cost and the peak memory of each step with a model in the shapes of Qwen3-4B.

add    `backbone add` from a local folder, with its upload and its profile
lora   a LoRA of rank 16 deployed on it
delta  a full fine-tune compressed into a delta
cold   that LoRA called on a server that has loaded nothing

A step's cost is the processor time of the whole server, so the machine may do other work meanwhile.
A build's memory is what its processes have resident, mapped files included. That of a call is the
whole server's. Each may be 3 GB more than the packed model. The server's data stays in the work
folder for later cases. All 36 layers need 30 GB of disk.
"""

import argparse
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from load.deltas import job_memory_mb
from load.rig import report, resources, servers
from load.rig.client import Endpoint
from load.rig.fine_tunes import QUESTIONS
from load.rig.real_size import LAYERS, Qwen4B, Qwen4BCodes
from load.rig.rows import Row
from sublet import limits
from testbed.server import Server

CASES = ("add", "lora", "delta", "cold")
SPARE_MB = 3000
FINE_TUNE_CHANGE = 0.02
SAMPLE_INTERVAL_S = 0.5
SENTENCES_A_LINE = 4  # of a calibration file


def step(server: Server, label: str, work: Callable[[], dict]) -> Iterator[Row]:
    jobs, memory, before_s = server.child("jobs"), [(0.0, 0.0)], resources.cpu_s(server.pid)
    with resources.every(SAMPLE_INTERVAL_S, lambda: memory.append(job_memory_mb(jobs))):
        built = work()
    notes = f"{built['size_bytes'] / resources.MB:,.0f} MB stored"
    if calibrated := built.get("report"):
        notes += f"; calibrated on {calibrated['calibration_tokens']:,} tokens"
    yield Row(f"{label} (CPU s)", resources.cpu_s(server.pid) - before_s, notes)
    peak_mb, own_mb = map(max, zip(*memory, strict=True))
    notes = f"{own_mb:,.0f} without mapped files"
    yield Row(f"{label}, peak (MB RSS)", peak_mb, notes, at_most=most_mb(server))


def most_mb(server: Server) -> float:
    [backbone] = server.admin.get("/admin/backbones")["data"]
    return backbone["size_bytes"] / resources.MB + SPARE_MB


def cold_start(server: Server, key: str, label: str) -> Iterator[Row]:
    server.stop()
    resources.drop_from_page_cache(filter(lambda p: p.is_file(), server.data.glob("artifacts/*")))
    endpoint = Endpoint(server.start().url, key)
    yield Row(f"{label}: nothing loaded, 16 tokens in, TTFT (ms)", endpoint.ttft_ms("lora", 16))
    result = endpoint.closed_loop([["lora"]], label, output_tokens=16)
    yield Row(f"{label}: 1 client, TTFT (ms)", result.ttft_ms)
    yield Row(f"{label}: 1 client, TPOT (ms)", result.tpot_ms)
    yield Row(f"{label}: serving (MB PSS)", resources.pss_mb(server.pid), at_most=most_mb(server))


def calibration_file(path: Path, lines: int) -> Path:
    sentences = QUESTIONS * 2
    texts = (
        " ".join([f"{line}.", *sentences[line % len(QUESTIONS) :][:SENTENCES_A_LINE]])
        for line in range(lines)
    )
    path.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return path


def precision_rows(options: argparse.Namespace, precision: str) -> Iterator[Row]:
    inputs = (Qwen4BCodes if options.codes else Qwen4B)(options.work, options.layers)
    label = f"{options.layers} layers, {precision}{' from W4A16' * options.codes}"
    cases, kept = options.case or CASES, servers.kept_name(precision)
    if "add" in cases:
        shutil.rmtree(inputs.work / kept, ignore_errors=True)
        folder = inputs.backbone
        with Server(inputs.work / kept, **servers.tuning()) as server:
            yield from step(
                server,
                f"{label}: add",
                lambda: server.add_backbone(servers.BACKBONE_NAME, folder, precision=precision),
            )
    with servers.sublet(inputs, precision, kept) as ours:
        adapter = inputs.adapter(0)
        if "lora" in cases:
            yield from step(ours.server, f"{label}: a LoRA", lambda: ours.deploy(adapter, "lora"))
        if "delta" in cases:
            tuned = Qwen4B(options.work, options.layers, FINE_TUNE_CHANGE).backbone
            chosen = {"compression": options.preset, "max_kl": limits.MAX_KL}  # noise has no limit
            if options.lines:
                chosen["calibration"] = calibration_file(inputs.work / "lines.jsonl", options.lines)
            measure = f"{label}: a `{options.preset}` delta"
            yield from step(ours.server, measure, lambda: ours.deploy(tuned, "delta", **chosen))
        if "cold" in cases:
            ours.deploy(adapter, "lora")
            yield from cold_start(ours.server, ours.tenant.key, label)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    for precision in options.precision or ("int8", "int4"):
        yield from precision_rows(options, precision)


def main() -> None:
    parser = report.parser(__doc__, CASES)
    add = parser.add_argument
    add("--layers", type=int, default=LAYERS)
    add("--codes", action="store_true", help="add a checkpoint that has 4 bits")
    add("--precision", action="append", choices=["int8", "int4"])
    add("--preset", default="balanced", help="of the delta (default: %(default)s)")
    add("--lines", type=int, help="calibrate the delta on a file of this many, with no sampling")
    report.run(rows, parser.parse_args())


if __name__ == "__main__":
    main()
