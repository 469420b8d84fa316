"""Suspends a server's processes, without stopping its others."""

import contextlib
import sqlite3
from pathlib import Path

from testbed.server import wait_until


def suspend_between_writes(server, processes):
    """One that is stopped in mid-write would keep SQLite's lock."""
    with contextlib.closing(sqlite3.connect(server.data / "sublet.db", 30)) as plain:
        plain.execute("BEGIN IMMEDIATE")
        for process in processes:
            process.suspend()
        wait_until(lambda: all(map(_has_stopped, processes)))


def _has_stopped(process):
    """Its threads run on until one of them has taken the signal."""
    threads = Path(f"/proc/{process.pid}/task").glob("*/status")
    return all("(stopped)" in (text := one.read_text()) or "(zombie)" in text for one in threads)
