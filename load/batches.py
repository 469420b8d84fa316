"""Batches, on SmolLM2-135M-Instruct.

throughput  The yardstick's workload of 16 LoRAs, with 128 tokens in and 64 out: as one batch on
            an idle server, against its 16 streaming clients on the same server. The batch is timed
            from the start of its upload to the end of its output's download.
accepting   Files of 5,000 and 50,000 lines of 4 kB, from the start of the upload until the batch
            has been checked and is in progress. Their lines name no model that exists, so none is
            run. Memory is the peak of the gateway and the job processes together. Meanwhile one
            client makes one-token calls, and does the same on the idle server.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from load import yardstick
from load.rig import report, resources, servers
from load.rig.client import OUTPUT_TOKENS, PROMPT_TOKENS, random_prompt
from load.rig.inputs import Inputs
from load.rig.rows import Row, compare
from testbed import batches

THROUGHPUT_TARGET = 0.9
LINE_CHARS = 4000
POLL_S = 0.1


class Accepted(NamedTuple):
    seconds: float
    peak_mb: float
    median_call_ms: float
    slowest_call_ms: float


def run_batch(ours: servers.Sublet, lines: int, repeat: int) -> float:
    """Output tokens a second."""
    bodies = (
        {
            "model": yardstick.ADAPTERS[index % len(yardstick.ADAPTERS)],
            "prompt": random_prompt(PROMPT_TOKENS, f"batch/{repeat}/{index}"),
            "max_tokens": OUTPUT_TOKENS,
            "ignore_eos": True,
            "temperature": 0,
        }
        for index in range(lines)
    )
    client, content = ours.tenant.openai, batches.jsonl(bodies)
    client.files.list()  # the client's own imports
    started = time.perf_counter()
    batch = batches.submit(client, content)
    while (batch := client.batches.retrieve(batch.id)).status not in batches.ENDINGS:
        time.sleep(POLL_S)
    if len(batches.rows(client, batch.output_file_id)) != lines:
        raise SystemExit(f"The batch did not answer every line: {batch}")
    return batch.usage.output_tokens / (time.perf_counter() - started)


def throughput_rows(options: argparse.Namespace, ours: servers.Sublet) -> Iterator[Row]:
    for index, name in enumerate(yardstick.ADAPTERS):
        ours.deploy(Inputs(options.work).adapter(index), name)
    yardstick.drive(ours.endpoint, "adapters", "warm-up")
    results = report.alternate(
        options.repeats,
        partial(run_batch, ours, options.lines),
        lambda repeat: yardstick.drive(ours.endpoint, "adapters", repeat).tokens_per_s,
    )
    label = f"a batch of {options.lines} lines, against 16 clients (tokens/s)"
    yield compare(label, *results, at_least=THROUGHPUT_TARGET)


def call_ms(ours: servers.Sublet) -> float:
    return ours.endpoint.ttft_ms(servers.BACKBONE_NAME, 8)


def accept(ours: servers.Sublet, path: Path, _: int) -> Accepted:
    client, calls_ms, sizes_mb = ours.tenant.openai, [], []
    pids = [ours.server.child(role).pid for role in ("gateway", "jobs")]
    with (
        resources.every(0.02, lambda: calls_ms.append(call_ms(ours))),
        resources.every(POLL_S, lambda: sizes_mb.append(sum(map(resources.pss_mb, pids)))),
        path.open("rb") as content,
    ):
        started = time.perf_counter()
        batch = batches.submit(client, content)
        while (batch := client.batches.retrieve(batch.id)).status == "validating":
            time.sleep(POLL_S)
        seconds = time.perf_counter() - started
    if batch.status == "failed":
        raise SystemExit(f"The file was refused: {batch.errors}")
    ours.tenant.http.post(f"/v1/batches/{batch.id}/cancel")
    batches.wait_for(client, batch)
    for file in client.files.list():
        client.files.delete(file.id)
    return Accepted(seconds, max(sizes_mb), statistics.median(calls_ms), max(calls_ms))


def accepting_rows(options: argparse.Namespace, ours: servers.Sublet) -> Iterator[Row]:
    counts = (options.file_lines, options.file_lines // 10)
    idle_ms = [call_ms(ours) for _ in range(100)][10:]
    ours.tenant.openai.files.list()
    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        paths = [Path(folder) / f"{count}.jsonl" for count in counts]
        for count, path in zip(counts, paths, strict=True):
            with path.open("wb") as file:
                body = {"model": "none", "prompt": "x" * LINE_CHARS}
                file.writelines(batches.line(index, body) + b"\n" for index in range(count))
        runs = report.alternate(options.repeats, *(partial(accept, ours, path) for path in paths))
    large, small = map(report.by_field, runs)
    label = f"accepting {counts[0]:,} lines, against {counts[1]:,}"
    yield compare(f"{label} (s)", large.seconds, small.seconds, at_most=10)
    yield compare(f"{label} (peak MB PSS)", large.peak_mb, small.peak_mb, at_most=1.1)
    for name, summary in (("median", statistics.median), ("slowest", max)):
        busy_ms = getattr(large, f"{name}_call_ms")
        label = f"{name} call meanwhile, against idle (ms)"
        yield compare(label, busy_ms, [summary(idle_ms)] * len(busy_ms))


CASES = {"accepting": accepting_rows, "throughput": throughput_rows}


def rows(options: argparse.Namespace) -> Iterator[Row]:
    with servers.sublet(Inputs(options.work)) as ours:
        for case in options.case or CASES:
            yield from CASES[case](options, ours)


def main() -> None:
    parser = report.parser(__doc__, CASES, repeats=2)
    parser.add_argument("--lines", type=int, default=128, help="of the batch that is run")
    parser.add_argument("--file-lines", type=int, default=50_000, help="of the larger file")
    report.run(rows, parser.parse_args())


if __name__ == "__main__":
    main()
