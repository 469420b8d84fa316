"""PostgreSQL, Redis, MinIO and nginx as plain processes on loopback.

    with Postgres() as postgres:
        url = postgres.create_database()
        postgres.kill()
        postgres.start()  # on the same port, with the same data

Each keeps its data in a temporary folder. Both go at the end of the block, or when this process
dies, however it dies.
"""

import itertools
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import psutil

from load.programs import find

HOST = "127.0.0.1"
PATIENCE_S = 60
POLL_S = 0.02
# Below those that the kernel hands out, and apart from those of processes started beside this one.
PORT_COUNT = 320
PORTS = itertools.cycle(range(first := 10_240 + os.getpid() % 64 * PORT_COUNT, first + PORT_COUNT))
# Its input ends when the process that started it does.
WATCHDOG = 'read _; kill -s "$0" -- "-$1"; sleep 1; rm -rf "$2"'


class Service:
    program: str
    stop_signal, abort_signal = signal.SIGTERM, signal.SIGKILL

    def __init__(self, port: int | None = None) -> None:
        self.path = self._find()
        self.port = port or free_port()
        self.password = secrets.token_hex(16)
        self.folder = Path(tempfile.mkdtemp(prefix=f"sublet-{self.program}-"))
        self.process: subprocess.Popen | None = None
        self._options: dict = {"cwd": self.folder}

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._end(self.abort_signal)
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self) -> Self:
        """Returns when it answers. Does nothing if it is running."""
        if self.process is None:
            with (self.folder / "log").open("a") as log:
                self.process = subprocess.Popen(
                    self._command(), stdout=log, stderr=log, start_new_session=True, **self._options
                )
            name = self.abort_signal.name.removeprefix("SIG")
            self._watchdog = subprocess.Popen(
                ["sh", "-c", WATCHDOG, name, str(self.process.pid), self.folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        deadline = time.monotonic() + PATIENCE_S
        while not self._answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{self.program} did not start:\n{self.log}")
            time.sleep(POLL_S)
        return self

    def stop(self) -> int | None:
        """Gives the exit status."""
        process = self.process
        self._end(self.stop_signal)
        return process and process.returncode

    def kill(self) -> None:
        self._end(signal.SIGKILL)

    def restart(self) -> None:
        self.stop()
        self.start()

    @contextmanager
    def hung(self) -> Iterator[None]:
        """It takes connections and answers none."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()

    def _end(self, how: signal.Signals) -> None:
        if self.process is None:
            return
        self._watchdog.kill()
        self._watchdog.communicate()
        if self.process.poll() is None:
            children = psutil.Process(self.process.pid).children(recursive=True)
            self.process.send_signal(how)
            self.process.wait(PATIENCE_S)
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
                    while child.status() != psutil.STATUS_ZOMBIE:
                        time.sleep(POLL_S)
        self.process = None

    def _find(self) -> Path:
        return find(self.program)

    def _command(self) -> list:
        raise NotImplementedError

    def _answers(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0


class Postgres(Service):
    program = "postgres"
    stop_signal, abort_signal = signal.SIGINT, signal.SIGQUIT

    def __init__(self, port: int | None = None, fsync: bool = True) -> None:
        super().__init__(port)
        self._fsync = fsync
        self.url = f"postgresql://sublet:{self.password}@{HOST}:{self.port}/postgres"
        if os.geteuid() == 0:  # which PostgreSQL refuses to be
            user = pwd.getpwnam("nobody")
            os.chown(self.folder, user.pw_uid, user.pw_gid)
            self._options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        (self.folder / "password").write_text(self.password)
        (self.folder / "password").chmod(0o644)
        flags = "-D data -U sublet -A scram-sha-256 --pwfile password -E UTF8 --locale C --no-sync"
        initdb = [self.path.with_name("initdb"), *flags.split()]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **self._options)

    def create_database(self, options: str = "") -> str:
        """A new database's URL. `options` are those of CREATE DATABASE."""
        name = f"sublet_{secrets.token_hex(6)}"
        self.execute(f"CREATE DATABASE {name} {options}")
        return f"{self.url.rpartition('/')[0]}/{name}"

    def execute(self, statement: str) -> None:
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(statement)

    def _command(self) -> list:
        flags = f"-D data -h {HOST} -p {self.port} -N 300 -c unix_socket_directories="
        return [self.path, *flags.split(), "-c", f"fsync={self._fsync}"]

    def _answers(self) -> bool:
        from psycopg import pq

        return pq.PGconn.ping(self.url.encode()) == pq.Ping.OK


class Redis(Service):
    """It saves nothing, so a restart empties it."""

    program = "redis-server"

    @property
    def url(self) -> str:
        return f"redis://:{self.password}@{HOST}:{self.port}/0"

    def _command(self) -> list:
        lines = (f"bind {HOST}", f"port {self.port}", f"requirepass {self.password}", 'save ""')
        (self.folder / "redis.conf").write_text("\n".join(lines))
        return [self.path, "redis.conf"]


class Minio(Service):
    program = "minio"

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    @property
    def environment(self) -> dict[str, str]:
        """What boto3 needs, in any process that uses it."""
        return {
            "AWS_ACCESS_KEY_ID": "sublet",
            "AWS_SECRET_ACCESS_KEY": self.password,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def client(self):
        import boto3

        return boto3.Session("sublet", self.password).client(
            "s3", "us-east-1", endpoint_url=self.url
        )

    def create_bucket(self) -> str:
        """A new bucket's `s3://` URL."""
        name = f"sublet-{secrets.token_hex(6)}"
        self.client().create_bucket(Bucket=name)
        return f"s3://{name}"

    def _command(self) -> list:
        self._options["env"] = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "MINIO_ROOT_USER": "sublet",
            "MINIO_ROOT_PASSWORD": self.password,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        return [self.path, "server", "--quiet", "--address", f"{HOST}:{self.port}", "data"]

    def _answers(self) -> bool:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), direct.open(f"{self.url}/minio/health/cluster", timeout=5):
            return True
        return False


class Nginx(Service):
    program = "nginx"

    def __init__(self, http: str, port: int | None = None) -> None:
        """`http` is the inside of its http block, where LISTEN stands for its address."""
        super().__init__(port)
        self.url = f"http://{HOST}:{self.port}"
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (self.folder / "nginx.conf").write_text(
            f"{'user root;' if os.geteuid() == 0 else ''} daemon off; pid pid; error_log stderr;\n"
            "events { worker_connections 8192; }\n"
            f"http {{ access_log off; {''.join(f'{k}_temp_path {k}; ' for k in kinds)}\n"
            f"{http.replace('LISTEN', f'{HOST}:{self.port}')}\n}}\n"
        )

    def _command(self) -> list:
        return [self.path, "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"]


def free_port() -> int:
    """It stays free until it is used, and between a kill and a start."""
    for port in itertools.islice(PORTS, PORT_COUNT):
        with suppress(OSError), socket.create_server((HOST, port)):
            return port
    raise OSError("No port is free.")
