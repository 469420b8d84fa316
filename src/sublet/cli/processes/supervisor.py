"""The process behind `sublet serve`: it starts the others, restarts them and stops them in order.

It lives as long as the server does, so it imports next to nothing.
"""

import os
import socket
import sys
from pathlib import Path

from msgspec.structs import replace

from sublet import system
from sublet.cli import lock
from sublet.cli.processes import workforce
from sublet.cli.processes.children import LISTENER_VARIABLE, Child, Signals, log
from sublet.errors import InvalidInput, SubletError, Unavailable
from sublet.platform.observability import log_format
from sublet.settings import Settings

BACKLOG = 2048
PROBE_TIMEOUT_S = 1.0
# Relative to the data folder, as a socket's path may have only about a hundred characters.
SOCKETS = Path("run")


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._data = Path(settings.data).resolve()
        slots = workforce.slots(settings)
        self._places = {slot: (slot.name, f"unix:{SOCKETS / slot.name}.sock") for slot in slots}
        self._lock = lock.Lock(self._data)
        self._listener = listen(settings.host, settings.port)
        addresses = " ".join(map("=".join, self._places.values()))
        self._settings = replace(settings.resolved(), worker_addresses=addresses)
        self._children: list[Child] = []
        self._signals = Signals()

    def run(self, demo: bool) -> None:
        system.raise_open_file_limit()
        try:
            self._serve(demo)
        finally:
            self._stop()

    def _serve(self, demo: bool) -> None:
        prepare = self._start("prepare", dict(os.environ))
        while prepare.alive:
            if not self._signals.tick():
                return
        if prepare.process.returncode:
            raise Unavailable(f"{prepare.ending}, so the server was not started.")
        services = self._start_services()
        workers = [child for child in services if child.role == "worker"]
        while not (all(worker.hear_beats() for worker in workers) and self._is_ready()):
            if dead := [child for child in services if not child.alive]:
                raise Unavailable(f"{dead[0].ending} while the server was starting.")
            if not self._signals.tick():
                return
        url = self._url
        self._lock.announce(url)
        serving = f"Sublet is serving on {url} with its data in {self._data}"
        print(log_format.line(serving), flush=True)
        console = f"{(self._settings.public_url or url).rstrip('/')}/console"
        print(log_format.line(f"Its console is at {console}"), flush=True)
        demo_child = self._start("demo", dict(os.environ)) if demo else None
        while self._signals.tick():
            self._lock.announce(url)
            for child in services:
                child.revive()
            if demo_child and not demo_child.alive:  # asking also reaps it
                if demo_child.process.returncode:
                    log("The demo could not be set up. The server runs without it.")
                demo_child = None

    def _start_services(self) -> list[Child]:
        private = self._data / SOCKETS
        private.mkdir(exist_ok=True)
        private.chmod(0o700)
        listener = self._listener.fileno()
        gateway = os.environ | {LISTENER_VARIABLE: str(listener)}
        workers = workforce.start(self._settings, self._places, [self._lock.descriptor])
        self._children += workers
        return [
            self._start("gateway", gateway, listener, folder=self._data),
            self._start("jobs", dict(os.environ), folder=self._data),
            *workers,
        ]

    def _start(
        self, role: str, inherited: dict[str, str], *files: int, folder: Path | None = None
    ) -> Child:
        environment = inherited | workforce.NO_BLAS_THREADS | self._settings.environment()
        self._children.append(Child(role, environment, [self._lock.descriptor, *files], folder))
        return self._children[-1]

    def _stop(self) -> None:
        """The gateway goes first, as the answers that it is finishing need the worker."""
        self._lock.withdraw()
        self._listener.close()
        if self._signals.stop_requests:
            log("Finishing the running requests. Press Ctrl-C again to stop at once.")
        gateways = [child for child in self._children if child.role == "gateway"]
        self._signals.end(gateways, self._settings.drain_seconds)
        self._signals.end([child for child in self._children if child.role != "worker"])
        self._signals.end(self._children)

    def _is_ready(self) -> bool:
        """One whose disk is full has started too: deleting needs it."""
        try:
            with socket.create_connection(self._address, PROBE_TIMEOUT_S) as connection:
                connection.sendall(b"GET /readyz HTTP/1.0\r\n\r\n")
                reply = b"".join(iter(lambda: connection.recv(4096), b""))
                return b" 200 " in reply[:16] or b'"disk_full"' in reply
        except OSError:
            return False

    @property
    def _address(self) -> tuple[str, int]:
        """Where this machine reaches the listener."""
        host, port, *_ = self._listener.getsockname()
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port

    @property
    def _url(self) -> str:
        host, port = self._address
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def listen(host: str, port: int) -> socket.socket:
    """`sublet serve` owns the socket, so that callers queue on it while a gateway restarts."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError) as error:
        raise InvalidInput(
            f"Cannot listen on {host} port {port}: {error}. Choose another --host or --port."
        ) from None


if __name__ == "__main__":
    log_format.start("supervisor")
    try:
        Supervisor(Settings.from_environment()).run(demo="--demo" in sys.argv)
    except (SubletError, OSError) as failure:
        sys.exit(log_format.line(f"Error: {failure}", "error"))
