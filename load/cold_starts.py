"""Cold starts and scale to zero, on SmolLM2-135M-Instruct with LoRAs of rank 16.

adapter    a cold adapter on a warm backbone, against the same adapter warm
nothing    a call that finds nothing loaded, against starting llama-server (needs --llama-cpp)
isolated   the memory of each further isolated instance
trace      bursty traffic, against one transformers + PEFT process per function. With
           --trace-1b, on noise in the shapes of Llama 3.2 1B

A time to first token (TTFT) runs from sending the request. Linux only.
"""

import argparse
import itertools
import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from load.rig import bursts, report, resources, seeded, servers
from load.rig.client import random_prompt
from load.rig.inputs import Inputs, adapter_name
from load.rig.rows import Row, compare, median
from testbed.server import wait_until

FURTHER_INSTANCES = 8
TRACE_TARGETS = {"key": "ttft", "at_most": 0.14}, {"key": "memory", "at_most": 0.11}
PAGE_CACHE = {False: "files cached", True: "cache dropped"}

_numbers = itertools.count()


class Start(NamedTuple):
    ttft_ms: float
    read_mb: float


def set_page_cache(files: list[Path], dropped: bool) -> None:
    if dropped:
        resources.drop_from_page_cache(files)
    else:
        resources.read_into_page_cache(files)


def first_call(
    ours: servers.Sublet, inputs: Inputs, prompt_tokens: int, dropped: bool, isolated: bool = False
) -> tuple[str, Start]:
    """Call a new function. It has no history, so nothing has been pre-loaded for it."""
    number = next(_numbers)
    name = f"new{number}"
    ours.deploy(
        inputs.adapter(1 + number % 15),
        name,
        keep_alive_s=servers.BRIEF_KEEP_ALIVE_S,
        isolated=isolated,
    )
    set_page_cache(ours.artifacts(), dropped)
    read_before_mb = resources.disk_read_mb(ours.server.pid)
    took_ms = ours.endpoint.ttft_ms(name, prompt_tokens)
    return name, Start(took_ms, resources.disk_read_mb(ours.server.pid) - read_before_mb)


def adapter_rows(options: argparse.Namespace) -> Iterator[Row]:
    inputs = Inputs(options.work)
    with servers.sublet(inputs) as ours:
        ours.deploy(inputs.adapter(0), "keeps-the-backbone")
        ours.endpoint.ttft_ms("keeps-the-backbone", 128)
        for dropped, label in PAGE_CACHE.items():
            cold, warm = [], []
            for _ in range(options.repeats or 5):
                name, start = first_call(ours, inputs, 128, dropped)
                cold.append(start)
                warm.append(ours.endpoint.ttft_ms(name, 128))
                ours.wait_for_instances(1)
            yield compare(
                f"cold adapter against warm, {label}: TTFT (ms)",
                [start.ttft_ms for start in cold],
                warm,
                at_most=None if dropped else 1.25,
                notes=f"{median(start.read_mb for start in cold)} MB read from disk",
            )


def nothing_rows(options: argparse.Namespace) -> Iterator[Row]:
    inputs = Inputs(options.work)
    llama_cpp = servers.require_llama_cpp(options.llama_cpp)
    files = [inputs.gguf_f16(), inputs.gguf_adapter(0)]
    os.sync()  # a page that is still to be written cannot be dropped

    def is_empty() -> bool:
        status = ours.server.worker_status()
        # What may stay is the template of isolated processes, far smaller than the backbone.
        return not status["instances"] and status["resident_bytes"] < inputs.projection_weights

    def start_sublet(dropped: bool, isolated: bool, _: int) -> Start:
        wait_until(is_empty)
        return first_call(ours, inputs, 16, dropped, isolated)[1]

    def start_llama(dropped: bool, repeat: int) -> Start:
        set_page_cache(files, dropped)
        started = time.perf_counter()
        # One slot is its quickest start, as it clears every slot's KV first.
        with servers.llama_server(llama_cpp, files[0], files[1:], "-np 1 -c 1024") as theirs:
            start_ms = 1000 * (time.perf_counter() - started)
            timing = theirs.endpoint.complete(adapter_name(0), random_prompt(16, str(repeat)), 1)
            return Start(start_ms + timing.ttft_ms, resources.disk_read_mb(theirs.pid))

    with servers.sublet(inputs) as ours:
        for dropped, label in PAGE_CACHE.items():
            *kinds, llama = report.alternate(
                options.repeats or 3,
                partial(start_sublet, dropped, False),
                partial(start_sublet, dropped, True),
                partial(start_llama, dropped),
            )
            for kind, starts in zip(("shared", "isolated"), kinds, strict=True):
                read_mb = [median(each.read_mb for each in side) for side in (starts, llama)]
                yield compare(
                    f"nothing loaded, {kind}, against llama-server's start, {label}: TTFT (ms)",
                    [start.ttft_ms for start in starts],
                    [start.ttft_ms for start in llama],
                    at_most=None if dropped else 0.5,
                    notes=f"{' and '.join(read_mb)} MB read from disk",
                    key="" if dropped else kind,
                )


def isolated_rows(options: argparse.Namespace) -> Iterator[Row]:
    inputs = Inputs(options.work)
    with servers.sublet(inputs) as ours:
        indices = range(1 + FURTHER_INSTANCES)
        versions = [ours.deploy(inputs.adapter(i), adapter_name(i), isolated=True) for i in indices]
        totals_mb = []
        for version in versions:
            ours.endpoint.ttft_ms(version["name"], 16)
            totals_mb.append(resources.pss_mb(ours.server.pid))
    each_mb = (totals_mb[-1] - totals_mb[0]) / FURTHER_INSTANCES
    each_mb -= versions[-1]["size_bytes"] / resources.MB
    yield Row(
        "each further isolated instance, beyond its adapter (MB PSS)",
        each_mb,
        at_most=60,
        notes=f"mean of {FURTHER_INSTANCES}, with whatever KV a 16-token call leaves",
    )


def trace_rows(options: argparse.Namespace) -> Iterator[Row]:
    inputs = seeded.Llama1B(options.work / "1b") if options.trace_1b else Inputs(options.work)
    dtype = "bfloat16" if options.trace_1b else "float32"  # there, 5 GB a process is too much
    adapters = [inputs.adapter(index) for index in range(options.trace_functions)]
    keep_alive_s = options.trace_keep_alive

    def arrivals(repeat: int) -> list[bursts.Arrival]:
        return bursts.bursty(len(adapters), options.trace_seconds, seed=repeat)

    def on_sublet(preload: str, repeat: int) -> bursts.Replay:
        def call(arrival: bursts.Arrival) -> float:
            name = adapter_name(arrival.function)
            return ours.endpoint.complete(name, arrival.prompt, bursts.OUTPUT_TOKENS).ttft_ms

        with servers.sublet(inputs, SUBLET_PRELOAD=preload) as ours:
            for index, adapter in enumerate(adapters):
                ours.deploy(adapter, adapter_name(index), keep_alive_s=keep_alive_s)
            return bursts.replay(arrivals(repeat), call, partial(resources.pss_mb, ours.server.pid))

    def on_peft(repeat: int) -> bursts.Replay:
        model = inputs.backbone
        return bursts.replay_on_peft(arrivals(repeat), model, dtype, adapters, keep_alive_s)

    others = {"against a process per function": (on_peft, TRACE_TARGETS)}
    if not options.trace_1b:
        others["pre-loading on against off"] = partial(on_sublet, "false"), ({}, {})
    sides = (side for side, _ in others.values())
    on, *replays = report.alternate(options.repeats or 1, partial(on_sublet, "true"), *sides)
    ours, requests = report.by_field(on), f"{len(adapters)} functions, {len(arrivals(0))} requests"
    for label, runs in zip(others, replays, strict=True):
        theirs, (ttft_target, memory_target) = report.by_field(runs), others[label][1]
        measure = f"bursts, {label}: mean TTFT (ms)"
        yield compare(
            measure, ours.mean_ttft_ms, theirs.mean_ttft_ms, notes=requests, **ttft_target
        )
        measure = f"bursts, {label}: memory (GB s of PSS)"
        notes = f"over {median(ours.elapsed_s)} s and {median(theirs.elapsed_s)} s"
        yield compare(measure, ours.gb_seconds, theirs.gb_seconds, notes=notes, **memory_target)


CASES = {
    "adapter": adapter_rows,
    "nothing": nothing_rows,
    "isolated": isolated_rows,
    "trace": trace_rows,
}


def main() -> None:
    parser = report.parser(__doc__, CASES)
    with_default = partial(parser.add_argument, type=int, help="(default: %(default)s)")
    with_default("--trace-functions", default=4)  # more restarts would overload the baseline
    with_default("--trace-keep-alive", default=5)  # short, so that a minute has many cold starts
    with_default("--trace-seconds", default=60)
    parser.add_argument("--trace-1b", action="store_true")
    report.run(report.each(CASES), parser.parse_args())


if __name__ == "__main__":
    main()
