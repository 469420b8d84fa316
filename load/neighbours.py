"""One tenant sends requests at the corners of the limits, on every route, while another chats.

beside  the quiet tenant's calls, against those that it makes beside an ordinary busy tenant. The
        noisy one also fills the disk as far as it may, and empties it again
alone   what each corner costs the gateway by itself

The worker has a memory budget. The data folder is a small tmpfs, so `unshare` must be allowed.
"""

import argparse
import contextlib
import itertools
import math
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from load.rig import calls, injection, report, resources
from load.rig.client import OUTPUT_TOKENS, PROMPT_TOKENS, Endpoint
from load.rig.inputs import Inputs, tiny_inputs
from load.rig.rows import Row, compare, none
from load.rig.servers import BACKBONE_NAME, PROFILE_TIMEOUT_S
from sublet import limits
from sublet.errors import SubletError
from testbed import corners, models
from testbed.server import Server, Tenant, wait_until

MEMORY_MIB = 1024
DISK_BYTES = limits.DISK_RESERVE_BYTES + limits.GIB
BUSY_CLIENTS, NOISY_CLIENTS, QUIET_CLIENTS = 16, 4, 2
QUIET_WORDS, QUIET_TOKENS, QUIET_PAUSE_S = 32, 8, 0.2  # a pause is up to that long
WARM_UP_S = 3
HOARD_S = 8  # for which the disk stays full, and then empty
MAX_TTFT_RATIO = 2
WORDS = " ".join(models.CORPUS).split()


class Run(NamedTuple):
    ttft_ms: float  # p95
    calls: int
    failures: int
    corners: int  # that were answered as they should be
    free_mib: float  # the least, on the disk


@contextlib.contextmanager
def capped_server(work: Path, backbone: Path) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(prefix="server-", dir=work) as folder:
        server = Server(folder, "--memory", f"{MEMORY_MIB}MiB", SUBLET_SPECULATION="on")
        with injection.small_disk(server.data, DISK_BYTES), server:
            server.add_backbone(BACKBONE_NAME, backbone)
            wait_until(lambda: any(server.data.glob("profiles/*.json")), PROFILE_TIMEOUT_S)
            yield server


def new_neighbour(server: Server, work: Path) -> corners.Neighbour:
    folder = work / "corners"
    if not (folder / "narrow").exists():
        corners.save_models(folder)
    neighbour = corners.Neighbour(server.tenant(credit="1000"), BACKBONE_NAME, folder)
    neighbour.deploy()
    return neighbour


def be_busy(neighbour: corners.Neighbour, _seed: int, _count: Callable[[], None]) -> None:
    endpoint = Endpoint(neighbour.tenant.url, neighbour.tenant.key)
    call = calls.fixed(BACKBONE_NAME, PROMPT_TOKENS, OUTPUT_TOKENS)
    with calls.flood(endpoint, call, BUSY_CLIENTS, math.inf):
        pass


def be_noisy(neighbour: corners.Neighbour, seed: int, count: Callable[[], None]) -> None:
    def send(client: int) -> None:
        for round in itertools.count():
            for corner in corners.draw(hash((seed, client, round))):
                # The noisy tenant may be refused, as it is while the disk is full.
                with contextlib.suppress(corners.Unexpected, TimeoutError):
                    corner(neighbour)
                    count()

    clients = [threading.Thread(target=send, args=[n], daemon=True) for n in range(NOISY_CLIENTS)]
    for client in clients:
        client.start()
    while all(client.is_alive() for client in clients):
        hoard(neighbour)
        time.sleep(HOARD_S)


def hoard(neighbour: corners.Neighbour) -> None:
    ids = []
    for size_bytes in (limits.MAX_FILE_BYTES, 8 * limits.MIB):
        with contextlib.suppress(corners.Unexpected):
            while True:
                ids.append(neighbour.upload_zeros(size_bytes))
    time.sleep(HOARD_S)
    for id in ids:
        neighbour.send("DELETE", "/v1/files/{id}", path={"id": id})


def chat(tenant: Tenant, until_s: float, seed: str) -> list[float | None]:
    """Each call's time to its first token, in ms, or None if it failed."""
    draw, times_ms = random.Random(seed), []
    body = {"model": BACKBONE_NAME, "max_tokens": QUIET_TOKENS, "ignore_eos": True, "stream": True}
    while (sent_s := time.perf_counter()) < until_s:
        messages = [{"role": "user", "content": " ".join(draw.choices(WORDS, k=QUIET_WORDS))}]
        try:
            with tenant.stream(corners.CHAT, body | {"messages": messages}) as (_, events):
                next(events)
                ttft_ms = 1000 * (time.perf_counter() - sent_s)
                *_, last = events
            times_ms.append(ttft_ms if last["choices"][0]["finish_reason"] == "length" else None)
        except SubletError as error:
            print(f"  a quiet call failed: {error}", file=sys.stderr)
            times_ms.append(None)
        time.sleep(draw.uniform(0, QUIET_PAUSE_S))
    return times_ms


def run(server: Server, options: argparse.Namespace, behave: Callable, seed: int) -> Run:
    """The neighbour is a process of its own, at the least priority: in life it is elsewhere."""
    neighbour, quiet = new_neighbour(server, options.work), server.tenant()
    context, free_bytes = multiprocessing.get_context("fork"), []
    answered = context.Value("i", 0)

    def count() -> None:
        with answered.get_lock():
            answered.value += 1

    def start() -> None:
        os.nice(19)
        behave(neighbour, seed, count)

    process = context.Process(target=start)
    process.start()
    try:
        time.sleep(WARM_UP_S)
        client = partial(chat, quiet, time.perf_counter() + options.seconds)
        with (
            resources.every(0.2, lambda: free_bytes.append(shutil.disk_usage(server.data).free)),
            ThreadPoolExecutor(QUIET_CLIENTS) as pool,
        ):
            seeds = [f"{seed}/{number}" for number in range(QUIET_CLIENTS)]
            outcomes = [each for own in pool.map(client, seeds) for each in own]
        if not process.is_alive():
            raise SystemExit("The neighbour ended early.")
        answered_corners = answered.value
    finally:
        process.kill()
        process.join()
    server.admin.call("DELETE", f"/admin/tenants/{neighbour.tenant.name}")
    wait_until(lambda: not any(map(server.worker_status().get, ("waiting", "running"))))
    ttft_ms = calls.percentile((each for each in outcomes if each is not None), 95)
    free_mib = min(free_bytes) / limits.MIB
    return Run(ttft_ms, len(outcomes), outcomes.count(None), answered_corners, free_mib)


def beside(options: argparse.Namespace) -> Iterator[Row]:
    with capped_server(options.work, Inputs(options.work).backbone) as server:
        gateway, worker = server.child("gateway"), server.child("worker")
        sides = (partial(run, server, options, behave) for behave in (be_busy, be_noisy))
        busy, noisy = map(report.by_field, report.alternate(options.repeats, *sides))
        notes = f"of {sum(noisy.calls)}, beside {sum(noisy.corners)} corners"
        yield none("the quiet tenant's failed calls", sum(noisy.failures), notes)
        measure = f"its p95 TTFT, against that beside {BUSY_CLIENTS} ordinary clients (ms)"
        yield compare(measure, noisy.ttft_ms, busy.ttft_ms, at_most=MAX_TTFT_RATIO)
        notes = f"{NOISY_CLIENTS} corners at once"
        yield Row("the gateway's peak memory (MiB)", corners.peak_mib(gateway.pid), notes)
        yield Row(
            "the worker's peak memory (MiB)", corners.peak_mib(worker.pid), at_most=MEMORY_MIB
        )
        notes = f"the reserve is {limits.DISK_RESERVE_BYTES // limits.MIB:,}"
        yield Row("the least free disk (MiB)", min(noisy.free_mib), notes)


def alone(options: argparse.Namespace) -> Iterator[Row]:
    """On a tiny backbone, which changes nothing for the gateway. A corner may be several calls."""
    with capped_server(options.work, tiny_inputs(options.work)[0]) as server:
        neighbour, gateway = new_neighbour(server, options.work), server.child("gateway")
        peaks_mib, times_s = {}, {}
        for corner in corners.draw(seed=0):
            name = corner.func.__name__.replace("_", " ")
            corners.peak_mib(gateway.pid)
            before_s = sum(gateway.cpu_times()[:2])
            corner(neighbour)
            times_s[name] = sum(gateway.cpu_times()[:2]) - before_s
            peaks_mib[name] = corners.peak_mib(gateway.pid)
            print(f"  {name}: {peaks_mib[name]:.0f} MiB, {times_s[name]:.1f} s", file=sys.stderr)
    for measure, figures, most in (
        ("the gateway's peak memory (MiB)", peaks_mib, corners.MAX_GATEWAY_MIB),
        ("its processor time (s)", times_s, corners.MAX_GATEWAY_CPU_S),
    ):
        worst = max(figures, key=figures.get)
        yield Row(measure, figures[worst], f"the worst of {len(figures)}: {worst}", at_most=most)


CASES = {"beside": beside, "alone": alone}


def main() -> None:
    parser = report.parser(__doc__, CASES, repeats=1)
    parser.add_argument("--seconds", type=float, default=60, help="of each side")
    options = parser.parse_args()
    injection.enter_private_mounts()
    report.run(report.each(CASES), options)


if __name__ == "__main__":
    main()
