"""The time and the peak memory of each step with a model in the shapes of Qwen3-4B.

add    `backbone add` from a local folder, with its upload and its profile
lora   a LoRA of rank 16 deployed on it, and then called on a server that has loaded nothing
delta  a full fine-tune compressed into a delta

A build's memory is what its processes have resident, mapped files included. That of a call is the
whole server's. Each may be 3 GB more than the packed model. With fewer --layers a step is quicker,
and holds as much beside the model, since it works a layer at a time.
"""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator

from load.deltas import job_memory_mb
from load.rig import report, resources, servers
from load.rig.client import Endpoint
from load.rig.real_size import LAYERS, Qwen4B, Qwen4BCodes
from load.rig.rows import Row
from testbed.server import Server

CASES = ("lora", "delta")
SPARE_MB = 3000
FINE_TUNE_CHANGE = 0.02


def step(server: Server, label: str, work: Callable[[], object]) -> Iterator[Row]:
    jobs, memory, started = server.child("jobs"), [(0.0, 0.0)], time.perf_counter()
    with resources.every(0.1, lambda: memory.append(job_memory_mb(jobs))):
        work()
    yield Row(f"{label} (s)", time.perf_counter() - started)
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


def precision_rows(options: argparse.Namespace, precision: str) -> Iterator[Row]:
    inputs = (Qwen4BCodes if options.codes else Qwen4B)(options.work, options.layers)
    label = f"{options.layers} layers, {precision}{' from W4A16' * options.codes}"
    cases, name = options.case or CASES, servers.BACKBONE_NAME
    folder, adapter = inputs.backbone, inputs.adapter(0)
    with contextlib.ExitStack() as stack:
        data = stack.enter_context(tempfile.TemporaryDirectory(prefix="server-", dir=options.work))
        server = stack.enter_context(Server(data, SUBLET_SPECULATION="off"))
        tenant = server.tenant(credit="1000")
        yield from step(
            server, f"{label}: add", lambda: server.add_backbone(name, folder, precision=precision)
        )
        if "delta" in cases:
            tuned = Qwen4B(options.work, options.layers, FINE_TUNE_CHANGE).backbone
            yield from step(
                server,
                f"{label}: a delta",
                lambda: tenant.deploy(tuned, "delta", backbone=name, max_kl=1),
            )
        if "lora" in cases:
            yield from step(
                server, f"{label}: a LoRA", lambda: tenant.deploy(adapter, "lora", backbone=name)
            )
            yield from cold_start(server, tenant.key, label)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    for precision in options.precision or ("int8", "int4"):
        yield from precision_rows(options, precision)


def main() -> None:
    parser = report.parser(__doc__, CASES)
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--codes", action="store_true", help="add a checkpoint that has 4 bits")
    parser.add_argument("--precision", action="append", choices=["int8", "int4"])
    report.run(rows, parser.parse_args())


if __name__ == "__main__":
    main()
