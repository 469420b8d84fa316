"""Faults for a running `sublet serve`, and their random order. Linux only."""

import contextlib
import math
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from load.services import Service
from sublet.errors import SubletError
from testbed.hub import MockHub
from testbed.server import Server, is_gone, wait_until

PRIVATE_VARIABLE = "SUBLET_PRIVATE_MOUNTS"
DISK_BYTES = 4 << 30  # more than the reserve. Only what is written takes memory
FULL_S = (0.1, 2.0)
LONG_SHARE = 0.03  # of hangs: those that outlast the deadlines
RECOVERY_S = 120
VICTIM_S = 10  # how long a fault waits for work to harm
POLL_S = 0.05


class Fault(NamedTuple):
    name: str
    weight: float
    # Returns once the part is back, so that the next finds it at work. False if it found nothing.
    strike: Callable[[random.Random], bool]


class HangingHub(MockHub):
    def __init__(self) -> None:
        super().__init__()
        self._answers, self._is_asked = threading.Event(), threading.Event()
        self._answers.set()

    @contextlib.contextmanager
    def hung(self) -> Iterator[None]:
        """The block begins once a request is caught, as they are few."""
        self._answers.clear()
        self._is_asked.clear()
        try:
            self._is_asked.wait(VICTIM_S)
            yield
        finally:
            self._answers.set()

    def finish_request(self, *arguments) -> None:
        self._is_asked.set()
        self._answers.wait()
        with contextlib.suppress(ConnectionError):  # the client gave up meanwhile
            super().finish_request(*arguments)


def inject(faults: Sequence[Fault], count: int, gap_s: float, seed: int) -> Counter[str]:
    """They come `gap_s` apart on average. They overlap, but none does with one of its own kind."""
    draw, struck = random.Random(seed), Counter[str]()
    running: dict[Fault, Future[bool]] = {}
    with ThreadPoolExecutor(len(faults)) as threads:
        while struck.total() < count:
            time.sleep(draw.uniform(0, 2 * gap_s))
            for fault in [fault for fault, future in running.items() if future.done()]:
                struck[fault.name] += running.pop(fault).result()
            free = [fault for fault in faults if fault not in running]
            if free and struck.total() + len(running) < count:
                [fault] = draw.choices(free, [fault.weight for fault in free])
                print(f"  fault {struck.total() + len(running) + 1}: {fault.name}", file=sys.stderr)
                running[fault] = threads.submit(fault.strike, random.Random(draw.random()))
    return struck


def kill(server: Server, role: str, draw: random.Random) -> bool:
    """Gateways and workers die with calls running.

    Every other gateway does so just after a write to the ledger, when a reply may be due.
    """
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: role == "jobs" or _worker_status(server).get("running"), VICTIM_S)
    victim = server.child(role)
    if role == "gateway" and draw.random() < 0.5:
        _await_change(server.data / "sublet.db-wal")
    with contextlib.suppress(psutil.NoSuchProcess):
        victim.kill()
    wait_until(lambda: is_gone(victim))
    wait_until(lambda: _is_at_work(server, role), RECOVERY_S)
    return True


def kill_attempt(server: Server, draw: random.Random) -> bool:
    """The process of one build or batch."""
    for _ in range(2 * VICTIM_S):
        with contextlib.suppress(psutil.NoSuchProcess):
            if attempts := _descendants(server.child("jobs"), depth=3):
                draw.choice(attempts).kill()
                time.sleep(2)  # until it is tried again
                return True
        time.sleep(0.5)
    return False


def hang(
    service: Service | HangingHub, usual_s: float, deadline_s: float, draw: random.Random
) -> bool:
    """It takes connections and answers none: up to `usual_s`, or at times past its deadline."""
    is_long = draw.random() < LONG_SHARE
    with service.hung():
        time.sleep(1.1 * deadline_s if is_long else _spread(draw, 0.1, usual_s))
    return True


def fill(disk: Path, draw: random.Random) -> bool:
    """Something else takes every byte, and goes on taking whatever comes free."""
    until_s = time.monotonic() + _spread(draw, *FULL_S)
    try:
        _mount(disk, f"remount,size={shutil.disk_usage(disk).used + (16 << 20)}")
        with (disk / "ballast").open("wb", buffering=0) as ballast:
            while time.monotonic() < until_s:
                try:
                    ballast.write(bytes(1 << 20))
                except OSError:
                    time.sleep(POLL_S)
    finally:
        (disk / "ballast").unlink(missing_ok=True)
        _mount(disk, f"remount,size={DISK_BYTES}")
    return True


def enter_private_mounts() -> None:
    """Start this program again where what it mounts is its own, which needs no root."""
    if not os.environ.get(PRIVATE_VARIABLE):
        os.environ[PRIVATE_VARIABLE] = "1"
        command = ["unshare", "--map-root-user", "--mount", sys.executable, *sys.orig_argv[1:]]
        os.execvp(command[0], command)


@contextlib.contextmanager
def small_disk(folder: Path, size_bytes: int = DISK_BYTES) -> Iterator[None]:
    """A tmpfs, which `fill` can fill at once."""
    folder.mkdir()
    _mount(folder, f"size={size_bytes}")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def _mount(folder: Path, options: str) -> None:
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", folder], check=True)


def _spread(draw: random.Random, least: float, most: float) -> float:
    return math.exp(draw.uniform(math.log(least), math.log(most)))


def _await_change(path: Path, timeout_s: float = 0.2) -> None:
    deadline, before = time.monotonic() + timeout_s, path.stat().st_mtime_ns
    while path.stat().st_mtime_ns == before and time.monotonic() < deadline:
        time.sleep(0.0002)


def _descendants(process: psutil.Process, depth: int) -> list[psutil.Process]:
    """Below the job process are Celery's worker, then its pool, and then the attempts."""
    family, generation = process.children(recursive=True), [process]
    for _ in range(depth):
        parents = {each.pid for each in generation}
        generation = [each for each in family if each.ppid() in parents]
    return generation


def _worker_status(server: Server) -> dict:
    time.sleep(POLL_S)
    try:
        return server.worker_status() or {}
    except (SubletError, IndexError):
        return {}


def _is_at_work(server: Server, role: str) -> bool:
    if role != "jobs":
        return bool(_worker_status(server))
    time.sleep(4 * POLL_S)
    try:
        return bool(_descendants(server.child("jobs"), depth=2))
    except psutil.NoSuchProcess:
        return False
