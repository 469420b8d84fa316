"""What the parts of a local cluster can do. The clients and the services share its cores.

scaling  Two workers, each pinned to a core, against the same with one of them drained. Locust's
         users call SmolLM2-135M, and the tokens that arrive within a window are counted.
streams  One gateway with many streams that have all begun and none ended, from enough workers
         with a tiny model, first come first served. Its CPU time is divided by the tokens received,
         with those and with few streams, and by one-token calls.
soak     Locust's traffic on a tiny model, while new adapters are deployed, called and deleted.
         Each role's anonymous memory and open files in the last quarter, against the second.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import math
import os
import shutil
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import uvloop
from safetensors.numpy import load_file, save_file

from load import receipts
from load.cluster import BACKBONE_NAME, Gateway, Node, serving
from load.receipts import Plan
from load.rig import report, resources
from load.rig.inputs import tiny_inputs
from load.rig.rows import Row, compare, none
from load.services import HOST
from sublet import system
from sublet.allocator.cache.manager import MAX_RUNNING
from testbed import models

STREAM_TOKENS, STREAMS_PER_TENANT, FEW_STREAMS = 2000, 250, 16
LETTER = {"70": 100}  # so that each token is whole text, and so an event of its own
OPENING_S = 180
SURPLUS = 1.05  # of calls, as some are always ending, and their successors yet to begin
FLAT = 1.05
SAMPLES = 120


def scaling(options: argparse.Namespace) -> Iterator[Row]:
    devices = [f"cpu:{core}" for core in sorted(os.sched_getaffinity(0))[:2]]
    with serving(options.work, models.smol_instruct_folder(), devices=devices) as cluster:
        urls, key = [gateway.url for gateway in cluster.gateways], cluster.tenant().key
        plan, failures = Plan(urls=urls, keys=[key], models=[BACKBONE_NAME], tokens=(16, 48)), []

        def tokens_per_s(workers: int) -> float:
            path = f"/admin/workers/{cluster.workers[1].name}/drain"
            cluster.admin.call("POST" if workers == 1 else "DELETE", path)
            with receipts.locust(plan, options.users) as received:
                begin_s = time.monotonic()
                time.sleep(options.window)
                end_s = time.monotonic()
            failures.extend(receipt for receipt in received if receipt.error)
            return sum(
                each.usage["completion_tokens"] / len(each.times_s)
                for each in received
                for at_s in each.times_s
                if each.usage and begin_s < at_s < end_s
            ) / (end_s - begin_s)

        two, one = report.alternate(
            options.repeats, lambda _: tokens_per_s(2), lambda _: tokens_per_s(1)
        )
    measure = f"two one-core workers against one, {options.users} users (tokens/s)"
    yield compare(measure, two, one, at_least=1.7)
    yield none("failed requests", len(failures), receipts.errors(failures))


class Reader(asyncio.Protocol):
    """Counts a stream's events without parsing them, so that one process can read thousands."""

    def __init__(self, key: str, tokens: int) -> None:
        self.events, self.ended = 0, asyncio.Event()
        fields = {"max_tokens": tokens, "ignore_eos": True, "stream": True, "logit_bias": LETTER}
        body = json.dumps({"model": BACKBONE_NAME, "prompt": "Hello there"} | fields)
        self._request = (
            f"POST /v1/completions HTTP/1.1\r\nHost: {HOST}\r\nAuthorization: Bearer {key}\r\n"
            f"Connection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        )

    def connection_made(self, transport) -> None:
        self.transport = transport
        transport.write(self._request.encode())

    def data_received(self, data: bytes) -> None:
        self.events += data.count(b'data: {"id"')

    def connection_lost(self, _: object) -> None:
        self.ended.set()

    async def open(self, gateway: Gateway) -> "Reader":
        await asyncio.get_running_loop().create_connection(lambda: self, HOST, gateway.port)
        return self


def streams(options: argparse.Namespace) -> Iterator[Row]:
    system.raise_open_file_limit()
    count, model = options.streams, tiny_inputs(options.work)[0]
    devices = [" ".join(["cpu"] * math.ceil(1.25 * count / MAX_RUNNING))]
    # The default policy keeps new calls waiting on workers that are as far behind as these.
    settings = {"SUBLET_WORKER_ADDRESS": f"{HOST}:0", "SUBLET_POLICY": "fcfs"}
    with serving(options.work, model, devices=devices, **settings) as cluster:
        gateway = cluster.gateways[0]
        process = psutil.Process(gateway.process.pid)
        keys = [cluster.tenant().key for _ in range(math.ceil(count / STREAMS_PER_TENANT))]

        def cpu_s() -> float:
            return sum(process.cpu_times()[:2])

        async def hold() -> list[Row]:
            idle_mb, deadline = _anonymous_mb(process), time.monotonic() + OPENING_S
            readers: list[Reader] = []

            async def top_up() -> int:
                """Replace the streams that have ended, and count those that have begun."""
                living = [reader for reader in readers if not reader.ended.is_set()]
                for _ in range(round(SURPLUS * count) - len(living)):
                    key = keys[len(readers) % len(keys)]
                    readers.append(await Reader(key, STREAM_TOKENS).open(gateway))
                await asyncio.sleep(0.2)
                return sum(r.events > 0 and not r.ended.is_set() for r in readers)

            while await top_up() < count and time.monotonic() < deadline:
                pass
            before, before_s = sum(reader.events for reader in readers), cpu_s()
            held, end_s = await top_up(), time.monotonic() + options.window
            while time.monotonic() < end_s:
                held = min(held, await top_up())
            used_s, full_mb = cpu_s() - before_s, _anonymous_mb(process)
            events = sum(reader.events for reader in readers) - before
            refused = sum(reader.ended.is_set() and not reader.events for reader in readers)
            waiting = sum(status["waiting"] for status in cluster.statuses().values())
            for reader in readers:
                reader.transport.abort()
            return [
                Row(
                    "streams open on one gateway, each past its first token",
                    held,
                    at_least=count,
                    notes=f"{waiting} more queued on workers, {refused} refused; "
                    f"{1000 * (full_mb - idle_mb) / count:.0f} kB each, on {idle_mb:.0f} MB",
                ),
                Row(
                    f"a gateway's CPU per token, {count:,} streams (µs)",
                    1e6 * used_s / max(1, events),
                    notes=f"{events / options.window:.0f} tokens/s",
                ),
            ]

        async def cpu_per_event_s(tokens: int, calls: int) -> float:
            async def client() -> int:
                events = 0
                for _ in range(calls):
                    reader = await Reader(keys[0], tokens).open(gateway)
                    await reader.ended.wait()
                    events += min(reader.events, tokens)
                return events

            before_s = cpu_s()
            events = sum(await asyncio.gather(*(client() for _ in range(FEW_STREAMS))))
            return (cpu_s() - before_s) / events

        uvloop.run(cpu_per_event_s(1, 2))  # to warm up
        request_s = uvloop.run(cpu_per_event_s(1, 50))
        token_s = uvloop.run(cpu_per_event_s(1000, 1))
        yield Row(f"a gateway's CPU per request, {FEW_STREAMS} at once (ms)", 1e3 * request_s)
        yield Row(f"a gateway's CPU per token, {FEW_STREAMS} streams (µs)", 1e6 * token_s)
        yield from uvloop.run(hold())
        yield from receipts.settled(cluster.admin)


def soak(options: argparse.Namespace) -> Iterator[Row]:
    model, adapter = tiny_inputs(options.work)
    # The prefix cache takes whatever memory it is given, and the tier below it likewise.
    with serving(options.work, model, SUBLET_MEMORY="32MiB", SUBLET_SWAP="32MiB") as cluster:
        urls, tenant = [gateway.url for gateway in cluster.gateways], cluster.tenant(credit="1000")
        changed = Path(shutil.copytree(adapter, cluster.folder / "adapter"))
        tensors, numbers = load_file(adapter / "adapter_model.safetensors"), itertools.count(1)
        roles = {"gateways": cluster.gateways, "workers": cluster.workers, "jobs": [cluster.jobs]}
        samples, called = {role: [] for role in roles}, []

        def sample() -> None:
            for role, nodes in roles.items():
                samples[role].append(_footprint(nodes))

        plan = Plan(
            urls=urls,
            keys=[tenant.key],
            models=[BACKBONE_NAME],
            tokens=(1, 200),
            streamed_share=0.5,
        )
        with (
            receipts.locust(plan, options.users) as received,
            resources.every(options.seconds / SAMPLES, sample),
        ):
            deadline = time.monotonic() + options.seconds
            while time.monotonic() < deadline:
                name = f"f{(number := next(numbers))}"
                scaled = {key: tensor * (1 + number / 10_000) for key, tensor in tensors.items()}
                save_file(scaled, changed / "adapter_model.safetensors")
                tenant.deploy(changed, name)
                called += [receipts.call(url, tenant.key, name, number, 16) for url in urls]
                tenant.call("DELETE", f"/v1/functions/{name}")
        failed = sum(receipt.usage is None for receipt in received + called)
        yield none(
            "failed requests", failed, f"{number} deploys and deletes in {options.seconds} s"
        )
        for role, taken in samples.items():
            quarter = len(taken) // 4
            for index, measure in enumerate(("memory (MB)", "open files")):
                late, early = (
                    [each[index] for each in part]
                    for part in (taken[-quarter:], taken[quarter : 2 * quarter])
                )
                medians = [statistics.median(late)], [statistics.median(early)]
                yield compare(f"{role}: {measure}, late against early", *medians, at_most=FLAT)
        yield from receipts.audit(cluster.admin, received + called)


def _footprint(nodes: list[Node]) -> tuple[float, int]:
    """Of the processes that last: a build's own comes and goes."""
    memory_mb = files = 0
    for root in (psutil.Process(node.process.pid) for node in nodes):
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                if process.nice() <= root.nice():
                    memory_mb, files = memory_mb + _anonymous_mb(process), files + process.num_fds()
    return memory_mb, files


def _anonymous_mb(process: psutil.Process) -> float:
    """A page that forked processes share is divided between them."""
    rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return 1024 * int(rollup.partition("Pss_Anon:")[2].split()[0]) / resources.MB


CASES = {case.__name__: case for case in (scaling, streams, soak)}


def main() -> None:
    parser = report.parser(__doc__, CASES, repeats=2)
    add = parser.add_argument
    add("--users", type=int, default=32, help="enough to fill two workers")
    add("--window", type=float, default=8, help="seconds in which tokens are counted")
    add("--streams", type=int, default=2000)
    add("--seconds", type=int, default=600, help="of the soak")
    report.run(report.each(CASES), parser.parse_args())


if __name__ == "__main__":
    main()
