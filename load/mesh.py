"""Many models on few devices (LLM-Mesh). `load/rig/mesh_workload.py` has the workloads.

real: SmolLM2-135M, its Instruct model and the 360M one on one worker, whose memory holds the
largest, one other and their KV. Against the same server with SUBLET_SHARING=none, where a model
keeps the device while it has requests, and idle weights stay in memory. A request is inside its
SLO if every token is, with cold starts counted. The worker's PSS is read every 50 ms.

long: the same with answers of the trace's own length.

simulated: 4 AMX nodes and 4 A100s on the paper's latencies, with 128 models. The baseline gives a
device to one model, batches by the same validation, and drops what can only be late.

paper: the same in the paper's own setting. All models have one size, 7B, and the busiest tenth of
them gets 73% of the calls.

placement: the time of a decision and its bookkeeping, among 1,000 workers and 100,000 functions.
"""

import argparse
import itertools
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from load.rig import calls, mesh_workload, report, resources
from load.rig.client import Endpoint
from load.rig.mesh_workload import LATENCIES_MS, Arrival
from load.rig.rows import Row, compare, median
from sublet.allocator.cache.layout import BLOCK_TOKENS
from sublet.allocator.placement.router import Need, Placement
from sublet.allocator.prediction.latency import Costs
from sublet.limits import MAX_STOP_CHARS
from sublet.protocol.events import LoadReport
from sublet.settings import Settings
from sublet.simulation.mesh_simulator import (
    Mesh,
    ModelOnDevice,
    Node,
    OneModelEach,
    SimulatedRequest,
)
from sublet.simulation.workload import WorkloadCall, is_inside_slo
from sublet_client.sizes import parse_size
from testbed.server import Server

BACKBONES = ("SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct", "SmolLM2-135M")
BUDGET_BYTES = 724_000_000 + 269_000_000 + 150_000_000 + parse_size(Settings().overhead)
MODELS, MAX_TOKENS = 128, 2048
TABLE_TOKENS = 1024
DRAIN_S = 240.0  # the longest answers' SLOs end this long after the last arrival
WORKERS, FUNCTIONS, DECISIONS = 1000, 100_000, 200_000


class Served(NamedTuple):
    inside_slo: int
    requests: int
    peak_pss_mb: float
    loads: int


def served(
    label: str, workload: Callable, repeats: int, target: float | None, options: argparse.Namespace
) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        with Server(folder) as server:
            for name in BACKBONES:
                server.add_backbone(name.lower(), f"HuggingFaceTB/{name}")
            key = server.tenant(credit="1000").key
        sides = (
            partial(_serve, folder, key, partial(workload, options.seconds), s)
            for s in ("tokens", "none")
        )
        ours, theirs = map(report.by_field, report.alternate(options.repeats or repeats, *sides))
    notes = f"of {median(ours.requests)}; {median(ours.loads)} loads of a model"
    measure = f"{label}: requests inside SLO, against one model at a time"
    yield compare(measure, ours.inside_slo, theirs.inside_slo, at_least=target, notes=notes)
    peak_mb, budget_mb = max(ours.peak_pss_mb), BUDGET_BYTES / resources.MB
    yield compare(
        f"{label}: the worker's peak PSS, against --memory (MB)", [peak_mb], [budget_mb], at_most=1
    )


def _serve(folder: str, key: str, arrivals: Callable, sharing: str, seed: int) -> Served:
    names = [name.lower() for name in BACKBONES]
    sent = [_call(each, names[each.model]) for each in arrivals(seed)]
    # A stop string hides an answer's length from the scheduler, but cannot be that long.
    sent = [
        replace(c, max_tokens=c.output_tokens) if c.output_tokens > MAX_STOP_CHARS else c
        for c in sent
    ]
    settings = {"SUBLET_SHARING": sharing, "SUBLET_OVERHEAD": Settings().overhead}
    with Server(folder, "--memory", str(BUDGET_BYTES), **settings) as server:
        endpoint, worker, sizes_mb = Endpoint(server.url, key), server.child("worker"), []
        with resources.every(0.05, lambda: sizes_mb.append(resources.pss_mb(worker.pid))):
            outcomes = calls.replay(endpoint, sent, f"{sharing}/{seed}")
        loads = server.worker_status()["counters"]["model_loads"]
    inside = sum(map(is_inside_slo, outcomes))
    return Served(inside, len(sent), max(sizes_mb), loads)


def simulate(
    size_of: Callable[[int], str],
    exponent: float,
    seconds: float,
    kind: type[Mesh],
    devices: tuple[str, ...],
    seed: int,
) -> list[SimulatedRequest]:
    arrivals = mesh_workload.published(MODELS, seconds, seed, exponent)
    nodes = [_node(device, size_of) for device in devices for _ in range(4)]
    return kind(nodes).run([_call(a, str(a.model)) for a in arrivals], seconds + DRAIN_S)


def simulated(
    size_of: Callable[[int], str], exponent: float, options: argparse.Namespace
) -> Iterator[Row]:
    run = partial(simulate, size_of, exponent, 60 * options.minutes)
    seeds, both = range(options.repeats or 1), ("cpu", "cuda")
    ours = [run(Mesh, both, seed) for seed in seeds]
    for name, devices, target in (("CPUs and GPUs", both, 1.47), ("GPUs alone", ("cuda",), 1.86)):
        theirs = [run(OneModelEach, devices, seed) for seed in seeds]
        for forgives, how in ((False, "counted"), (True, "forgiven")):
            counts = [
                [sum(answer.is_within_slo(forgives) for answer in answers) for answers in side]
                for side in (ours, theirs)
            ]
            measure = f"simulated: requests inside SLO against {name}, cold starts {how}"
            notes, key = f"of {len(ours[0]):,}", f"{'+'.join(devices)}/{how}"
            yield compare(measure, *counts, at_least=target, notes=notes, key=key)


def _call(arrival: Arrival, function: str) -> WorkloadCall:
    return WorkloadCall(
        arrival_s=arrival.at_s,
        tenant="",
        function=function,
        prompt_tokens=arrival.prompt_tokens,
        output_tokens=min(arrival.output_tokens, MAX_TOKENS - 1),
        max_tokens=MAX_TOKENS,
    )


def _node(device: str, size_of: Callable[[int], str]) -> Node:
    models = {str(model): _model(size_of(model), device) for model in range(MODELS)}
    return Node(device, int(mesh_workload.MEMORY_BYTES[device]), models)


def _model(size: str, device: str) -> ModelOnDevice:
    """Costs that give the table's prefill and its decodes of 1 and 32, and 8 within 10%."""
    prefill_s, one_s, _, many_s = (ms / 1000 for ms in LATENCIES_MS[size, device])
    stream_s = (many_s - one_s) / 31
    pass_s = one_s - stream_s
    row_s = (prefill_s - one_s) / (TABLE_TOKENS - 1)
    costs = Costs(pass_s, 0.0, row_s, 0.0, 0.0, (stream_s - row_s) / TABLE_TOKENS, 0.0, 0.0)
    size_bytes = mesh_workload.WEIGHT_BYTES[size]
    block_bytes = BLOCK_TOKENS * mesh_workload.TOKEN_BYTES[size]
    load_s = size_bytes / mesh_workload.LOAD_BYTES_PER_S
    return ModelOnDevice(costs, int(size_bytes), int(block_bytes), load_s)


def placement(_: argparse.Namespace) -> Iterator[Row]:
    draw, placing, times_ms = random.Random(0), Placement(), []
    backbones = [f"backbone-{index}" for index in range(20)]

    def refresh(worker: int) -> None:
        models = {name: draw.randrange(12) for name in draw.sample(backbones, 5)}
        sizes = {"requests": sum(models.values()), "spare": draw.randrange(-4, 5)}
        device = "cuda" if worker % 2 else "cpu"
        placing.update(
            str(worker), LoadReport(device=device, load=draw.random(), models=models, **sizes)
        )

    for worker in range(WORKERS):
        refresh(worker)
    for function in itertools.islice(itertools.cycle(range(FUNCTIONS)), DECISIONS):
        refresh(draw.randrange(WORKERS))
        need = Need(backbones[function % len(backbones)], function, draw.getrandbits(60))
        started_s = time.perf_counter()
        placing.search(need).next()
        times_ms.append(1000 * (time.perf_counter() - started_s))
    middle_ms, tail_ms = (calls.percentile(times_ms, percent) for percent in (50, 99))
    measure = f"simulated: a placement among {WORKERS:,} workers, p99 (ms)"
    yield Row(measure, tail_ms, f"median {middle_ms:.3f}", at_most=1)


CASES = {
    "real": partial(served, "three backbones", mesh_workload.three_backbones, 2, 1.6),
    "long": partial(served, "long answers", mesh_workload.long_answers, 1, 1.47),
    "simulated": partial(simulated, mesh_workload.size_of, mesh_workload.POPULARITY_EXPONENT),
    "paper": partial(simulated, lambda _: "7B", mesh_workload.PAPER_EXPONENT),
    "placement": placement,
}


def main() -> None:
    parser = report.parser(__doc__, CASES)
    parser.add_argument("--seconds", type=float, default=45, help="of each real run")
    parser.add_argument("--minutes", type=float, default=10, help="of each simulated run")
    report.run(report.each(CASES), parser.parse_args())


if __name__ == "__main__":
    main()
