"""vLLM's build for CPUs, as a peer: its own server, on loopback."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from load.rig.client import Endpoint
from load.rig.inputs import RANK, adapter_name
from load.rig.report import VLLM_PROGRAM
from load.rig.servers import BACKBONE_NAME, is_healthy
from load.services import HOST, free_port
from sublet import system
from sublet.cpu_backend import machine

ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo"}


def dtype() -> str:
    """The faster on this CPU."""
    return "bfloat16" if "avx512_bf16" in machine.cpu_fact("flags").split() else "float32"


@contextlib.contextmanager
def server(program: Path, model: Path, adapters: Sequence[Path]) -> Iterator[Endpoint]:
    """With no adapters it compiles the model, which it does not do on a CPU otherwise."""
    if not program.exists():
        raise SystemExit(f"It needs --vllm PROGRAM. `make {VLLM_PROGRAM}` installs one.")
    port, cores = free_port(), sorted(os.sched_getaffinity(0))[: system.usable_cores()]
    command = [program, "serve", model, "--served-model-name", BACKBONE_NAME, "--dtype", dtype()]
    command += f"--host {HOST} --port {port} --max-model-len 1024 --max-num-seqs 16".split()
    if adapters:
        command += f"--enable-lora --max-loras {len(adapters)} --max-lora-rank {RANK}".split()
        command += ["--lora-modules", *(f"{adapter_name(i)}={p}" for i, p in enumerate(adapters))]
    # Left to itself, it keeps a core free of arithmetic.
    environment = (
        os.environ | ENVIRONMENT | {"VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores))}
    )
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, process_group=0
        ) as process,
    ):
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"vLLM failed:\n{log.read().decode()}")
                time.sleep(0.2)
            yield Endpoint(f"http://{HOST}:{port}", "none")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
