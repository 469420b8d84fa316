"""A whole cluster as plain processes on loopback: PostgreSQL, Redis, MinIO, two gateways, two
workers and a job worker, with a cluster token and TLS. Ctrl-C ends it, and removes all its data.
"""

import argparse
import contextlib
import json
import secrets
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from load.programs import Missing
from load.services import HOST, Minio, Postgres, Redis, Service
from sublet.worker.rpc.security import CERTIFICATE_NAME
from sublet_client.credentials import Credentials
from sublet_client.rest import RestClient
from testbed.server import SUBLET, Server, wait_until

START_S = 120
BACKBONE_NAME = "base"


class Node(Service):
    """A machine that runs one `sublet` command, with its own data folder. `kill` ends all of it."""

    def __init__(self, environment: dict, *flags: str, port: int | None = None) -> None:
        super().__init__(port)
        self.flags = flags
        self.environment = environment | {"SUBLET_DATA": str(self.folder / "data")}
        self._options = {"env": self.environment}

    def _find(self) -> Path:
        return Path(SUBLET)

    def _command(self) -> list:
        return [self.path, self.program, *self.flags]


class Gateway(Node):
    program = "gateway"

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def client(self, key: str) -> RestClient:
        return RestClient(Credentials(self.url, key))

    def _command(self) -> list:
        return [*super()._command(), "--port", str(self.port)]


class Worker(Node):
    program = "worker"

    def _command(self) -> list:
        self.environment.setdefault("SUBLET_WORKER_ADDRESS", f"{HOST}:{self.port}")
        return super()._command()

    def _answers(self) -> bool:
        """Given port 0, it is known only by its lease."""
        return self.environment["SUBLET_WORKER_ADDRESS"].endswith(":0") or super()._answers()

    @property
    def name(self) -> str:
        """Of its first worker."""
        return f"{self.environment['SUBLET_WORKER_NAME']}-cpu-0"


class Jobs(Node):
    program = "jobs"

    def _answers(self) -> bool:
        return True  # it listens on nothing, and jobs wait for it


class Cluster(Server):
    """A `Server` whose `url`, `admin`, tenants and commands go to the first gateway.

        with Cluster(folder) as cluster:
            tenant = cluster.tenant()
            cluster.workers[0].kill()
            cluster.start()  # whatever is not running

    `devices` has each worker machine's SUBLET_WORKERS. `flags` go to the gateways, and
    `environment` to every process.
    """

    def __init__(
        self, folder, *flags, devices: Sequence[str] = ("cpu", "cpu"), port=0, **environment
    ) -> None:
        super().__init__(folder, *flags, **environment)
        self.port, self._devices = port, devices
        self._ends = contextlib.ExitStack()

    def __enter__(self):
        try:
            self._assemble()
            return self.start()
        except BaseException:
            self.kill()
            raise

    def start(self):
        """Starts whatever is not running, and returns when each gateway reaches every worker."""
        _each(Service.start, [self.postgres, self.redis, self.minio])
        _each(Service.start, self.nodes)
        count = len(" ".join(self._devices).split())
        for gateway in self.gateways:
            wait_until(lambda at=gateway: len(self.statuses(at)) >= count, START_S)
        return self

    def stop(self) -> None:
        """The gateways go first, as the answers that they are finishing need the rest."""
        for nodes in (self.gateways, [self.jobs], self.workers):
            _each(Service.stop, nodes)

    def kill(self) -> None:
        self._ends.close()

    @property
    def nodes(self) -> list[Node]:
        return [*self.gateways, *self.workers, self.jobs]

    @property
    def log(self) -> str:
        return "".join(f"--- {node.program}\n{node.log}" for node in self.nodes)

    def statuses(self, gateway: Gateway | None = None) -> dict[str, dict]:
        """Of the workers that answer a gateway, by name."""
        workers = self._admins[gateway or self.gateways[0]].get("/admin/workers")["data"]
        return {worker["name"]: worker["status"] for worker in workers if worker["up"]}

    def _assemble(self) -> None:
        ports = [self.port, self.port and self.port + 1]
        for port in ports:  # or whatever has the port would be taken for a gateway
            socket.create_server((HOST, port)).close()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.postgres, self.redis, self.minio = (self._own(k()) for k in (Postgres, Redis, Minio))
        _each(Service.start, [self.postgres, self.redis, self.minio])
        self.admin_key = f"sk-admin-{secrets.token_hex(32)}"
        self.environment = {k: v for k, v in self.environment.items() if not k.startswith("AWS_")}
        self.environment |= self.minio.environment | {"SUBLET_CONFIG": str(self._configure())}
        shared = dict(self.environment)
        self.environment["SUBLET_ADMIN_KEY"] = self.admin_key
        self.cli_json("migrate")
        self.gateways = [self._own(Gateway(self.environment, *self.flags, port=p)) for p in ports]
        self.workers = [
            self._own(Worker(shared | {"SUBLET_WORKERS": each, "SUBLET_WORKER_NAME": f"node{i}"}))
            for i, each in enumerate(self._devices)
        ]
        self.jobs = self._own(Jobs(shared))
        self._admins = {gateway: gateway.client(self.admin_key) for gateway in self.gateways}
        self.url = self.environment["SUBLET_URL"] = self.gateways[0].url
        self.admin = self._admins[self.gateways[0]]

    def _configure(self) -> Path:
        self.certificate, key = certify(self.folder)
        self.token = secrets.token_hex(32)
        settings = {
            "database_url": self.postgres.create_database(),
            "redis_url": self.redis.url,
            "s3_url": self.minio.create_bucket(),
            "s3_endpoint": self.minio.url,
            "cluster_token": self.token,
            "tls_certificate": self.certificate,
            "tls_key": key,
            "tls_authority": self.certificate,
            "memory": "2GiB",
        }
        path = self.folder.absolute() / "cluster.toml"
        path.touch(0o600)
        path.write_text("".join(f"{k} = {json.dumps(str(v))}\n" for k, v in settings.items()))
        return path

    def _own(self, service):
        return self._ends.push(service)


@contextlib.contextmanager
def serving(work: Path, backbone: Path, **settings) -> Iterator[Cluster]:
    """A benchmark's cluster, with one thread a worker. Only its log stays, in `work`."""
    with (
        tempfile.TemporaryDirectory(dir=work) as folder,
        Cluster(folder, SUBLET_THREADS="1", **settings) as cluster,
    ):
        try:
            cluster.add_backbone(BACKBONE_NAME, backbone)
            yield cluster
        finally:
            (work / "cluster.log").write_text(cluster.log)


def certify(folder: Path) -> tuple[Path, Path]:
    """The workers' certificate, which is its own authority, and its key."""
    certificate, key = folder.absolute() / "worker.pem", folder.absolute() / "worker.key"
    flags = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 365"
    names = f"-subj /CN={CERTIFICATE_NAME} -addext subjectAltName=DNS:{CERTIFICATE_NAME}"
    command = ["openssl", *flags.split(), *names.split(), "-keyout", key, "-out", certificate]
    try:
        subprocess.run(command, check=True, capture_output=True)
    except FileNotFoundError:
        raise Missing("openssl is not on PATH.") from None
    return certificate, key


def _each(action: Callable, services: Iterable[Service]) -> None:
    with ThreadPoolExecutor() as threads:
        list(threads.map(action, services))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="and the next; 0 for any free ones")
    port = parser.parse_args().port
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="sublet-cluster-") as folder,
        Cluster(folder, port=port) as cluster,
    ):
        print("The cluster is up. Ctrl-C ends it, and removes its data.\n")
        for part in (cluster.postgres, cluster.redis, cluster.minio, *cluster.nodes):
            address = "" if part is cluster.jobs else f"{HOST}:{part.port}"
            print(f"  {part.program:13} {address:16} pid {part.process.pid:<8} {part.folder}/log")
        print(
            f"\nIts settings are in {cluster.environment['SUBLET_CONFIG']}. In another shell:\n\n"
            f"  export PATH={Path(SUBLET).parent}:$PATH SUBLET_URL={cluster.url}\n"
            f"  export SUBLET_ADMIN_KEY={cluster.admin_key}\n"
            "  sublet workers\n"
            "  sublet backbone add smol HuggingFaceTB/SmolLM2-135M-Instruct\n"
            "  sublet tenant create acme --credit 10",
            flush=True,
        )
        try:
            signal.pause()
        finally:
            cluster.stop()


if __name__ == "__main__":
    try:
        main()
    except (Missing, OSError, RuntimeError) as failure:
        raise SystemExit(f"Error: {failure}") from None
