"""Starts a machine's worker processes. As a program, it is what `sublet worker` runs."""

import os
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from sublet import system
from sublet.cli.processes import topology
from sublet.cli.processes.children import CORES_VARIABLE, Child, Signals, log
from sublet.cli.processes.topology import Slot
from sublet.errors import InvalidInput, SubletError, Unavailable
from sublet.platform.observability import log_format
from sublet.settings import Settings
from sublet_client.sizes import parse_size

# A worker runs tenants' weights, so it inherits only these variables, and no credential of ours.
WORKER_VARIABLES = (
    *("PATH", "HOME", "TMPDIR", "LANG", "LC_", "TZ", "PYTHON", "LD_", "MALLOC_"),
    *("CUDA_", "TRITON_", "NCCL_", "GLOO_", "VLLM_", "OTEL_", "PYTORCH_"),
    *("CC", "CXX", "CPATH", "LIBRARY_PATH"),  # for Triton's launcher
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
)
# The threads that numpy would start spin on the cores.
NO_BLAS_THREADS = {"OPENBLAS_NUM_THREADS": "1"}


def slots(settings: Settings) -> list[Slot]:
    planned = topology.plan(settings)
    if warning := topology.idle_gpus(planned, settings):
        log(warning)
    for variable in settings.baselines():
        log(f"{variable} is for benchmarks only. Any release may change it or drop it.")
    if _share_bytes(settings, planned) <= 0:
        raise InvalidInput(
            f"--memory is too small: each worker's own code and activations take "
            f"{settings.overhead} of it (SUBLET_OVERHEAD)."
        )
    return planned


def start(
    settings: Settings, places: dict[Slot, tuple[str, str]], files: Sequence[int] = ()
) -> list[Child]:
    """`places` has each worker's name and address."""
    kept = (*WORKER_VARIABLES, *(["AWS_"] if settings.s3_url else []))
    inherited = {name: value for name, value in os.environ.items() if name.startswith(kept)}
    memory, children = str(_share_bytes(settings, list(places))), []
    for slot, (name, address) in places.items():
        own = replace(settings, device=slot.device, memory=memory, database_url=None)
        environment = inherited | NO_BLAS_THREADS
        environment |= replace(own, worker_name=name, worker_address=address).environment()
        environment[CORES_VARIABLE] = ",".join(map(str, slot.cores))
        if slot.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(slot.gpus)
        folder = Path(settings.data)
        children.append(Child("worker", environment, files, folder, settings.stall_seconds))
    return children


def run(settings: Settings) -> None:
    """A cluster's node. Its workers listen on the given port and those after it."""
    Path(settings.data).mkdir(mode=0o700, parents=True, exist_ok=True)
    host, _, port = settings.worker_address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16):
        raise InvalidInput("SUBLET_WORKER_ADDRESS must be a host and a port, like 0.0.0.0:9000.")
    node = settings.worker_name or f"{socket.gethostname()}-{os.getpid()}"
    if "=" in node:
        raise InvalidInput("SUBLET_WORKER_NAME cannot have '=' in it.")
    places = {
        slot: (f"{node}-{slot.name}", f"{host}:{int(port) and int(port) + index}")
        for index, slot in enumerate(slots(settings))
    }
    system.raise_open_file_limit()
    signals, children = Signals(), start(settings.resolved(), places)
    try:
        while not all(child.hear_beats() for child in children) and signals.tick():
            if dead := [child for child in children if not child.alive]:
                raise Unavailable(f"{dead[0].ending} while it was starting.")
        while signals.tick():
            for child in children:
                child.revive()
    finally:
        signals.end(children, settings.drain_seconds)


def _share_bytes(settings: Settings, planned: list[Slot]) -> int:
    """For one CPU worker's weights and KV."""
    workers = max(1, sum(slot.uses_host_memory for slot in planned))
    return settings.memory_bytes // workers - parse_size(settings.overhead)


if __name__ == "__main__":
    log_format.start("supervisor")
    try:
        run(Settings.from_environment())
    except (SubletError, OSError) as failure:
        sys.exit(log_format.line(f"Error: {failure}", "error"))
