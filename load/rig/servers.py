"""Sublet and llama.cpp's server, each as real processes on loopback."""

import contextlib
import http.client
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from load.rig.client import Endpoint
from load.rig.inputs import Inputs, adapter_name
from load.services import HOST, free_port
from sublet import system
from testbed.server import Server, Tenant, wait_until

BACKBONE_NAME, TENANT_NAME = "base", "bench"
TUNING_VARIABLES = ("SUBLET_ISA", "SUBLET_THREADS", "SUBLET_PRELOAD")  # passed on to Sublet
LONG_KEEP_ALIVE_S, BRIEF_KEEP_ALIVE_S = 3600, 1
PROFILE_TIMEOUT_S = 120
START_POLL_S = 0.005


class Sublet(NamedTuple):
    server: Server
    tenant: Tenant
    endpoint: Endpoint

    def deploy(self, adapter: Path, name: str, **options: object) -> dict:
        options.setdefault("keep_alive_s", LONG_KEEP_ALIVE_S)
        return self.tenant.deploy(adapter, name, backbone=BACKBONE_NAME, **options)

    def new_tenant(self, name: str, **allowance: object) -> tuple[Tenant, Endpoint]:
        tenant = self.server.tenant(name, credit="1000", **allowance)
        return tenant, Endpoint(self.server.url, tenant.key)

    def wait_for_instances(self, count: int) -> None:
        wait_until(lambda: len(self.server.worker_status()["instances"]) == count)

    def profile(self) -> Path | None:
        """The file with the backbone's measured costs."""
        return next((self.server.data / "profiles").glob("*.json"), None)

    def artifacts(self) -> list[Path]:
        return [path for path in (self.server.data / "artifacts").iterdir() if path.is_file()]


Serve = Callable[..., contextlib.AbstractContextManager[Sublet]]


class LlamaServer(NamedTuple):
    pid: int
    endpoint: Endpoint


def tuning() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name in TUNING_VARIABLES}


def kept_name(precision: str) -> str:
    return f"{precision}-server"


@contextlib.contextmanager
def sublet(
    inputs: Inputs, precision: str = "exact", kept_as: str | None = None, **environment: str
) -> Iterator[Sublet]:
    """A server with the backbone and one tenant. Its data goes at the end, unless it is kept."""
    environment = tuning() | environment
    with (
        tempfile.TemporaryDirectory(prefix="server-", dir=inputs.work) as temporary,
        Server(inputs.work / kept_as if kept_as else temporary, **environment) as server,
    ):
        if not server.admin.get("/admin/backbones")["data"]:
            server.add_backbone(BACKBONE_NAME, inputs.backbone, precision=precision)
        if not server.admin.get("/admin/tenants")["data"]:
            server.tenant(TENANT_NAME, credit="1000")
        key = server.admin.call("POST", f"/admin/tenants/{TENANT_NAME}/keys")["api_key"]
        yield Sublet(server, Tenant(server.url, TENANT_NAME, key), Endpoint(server.url, key))


@contextlib.contextmanager
def deployment(inputs: Inputs, functions: Sequence[str] = ()) -> Iterator[Serve]:
    """One deployment, with a LoRA for each function, to serve under each setting in turn.

    `serve(SUBLET_POLICY="fcfs")` starts a fresh server on it.
    """

    @contextlib.contextmanager
    def serve(**environment: str) -> Iterator[Sublet]:
        with sublet(inputs, kept_as=Path(folder).name, **environment) as ours:
            wait_until(ours.profile, PROFILE_TIMEOUT_S)
            yield ours

    with tempfile.TemporaryDirectory(prefix="server-", dir=inputs.work) as folder:
        with serve() as ours:
            for index, name in enumerate(functions):
                ours.deploy(inputs.adapter(index), name)
        yield serve


@contextlib.contextmanager
def llama_server(
    folder: Path, model: Path, adapters: Sequence[Path], flags: str, threads: int | None = None
) -> Iterator[LlamaServer]:
    """Adapter i of the list answers to `adapter_name(i)`."""
    port, threads = free_port(), threads or system.usable_cores()
    command = [folder / "llama-server", "-m", model]
    command += f"{flags} -t {threads} --cache-ram 0 --host {HOST} --port {port}".split()
    if adapters:
        command += ["--lora", ",".join(map(os.fspath, adapters)), "--lora-init-without-apply"]
    choices = {adapter_name(index): (index, 1.0) for index in range(len(adapters))}
    # With no list it would apply all its adapters, so the backbone is one of them, scaled to zero.
    choices[BACKBONE_NAME] = (0, 0.0)

    def choose(name: str) -> dict:
        index, scale = choices[name]
        return {"model": name} | ({"lora": [{"id": index, "scale": scale}]} if adapters else {})

    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"llama-server failed:\n{log.read().decode()}")
                time.sleep(START_POLL_S)
            yield LlamaServer(process.pid, Endpoint(f"http://{HOST}:{port}", "none", choose))
        finally:
            process.kill()


def require_llama_cpp(folder: Path | None) -> Path:
    if folder is None or not (folder / "llama-server").exists():
        raise SystemExit(
            "It needs --llama-cpp DIR, a folder with llama-server and llama-quantize. "
            "`python -m load.yardstick --help` says how to build them."
        )
    return folder


def is_healthy(port: int) -> bool:
    try:
        with contextlib.closing(http.client.HTTPConnection(HOST, port)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except OSError:
        return False
