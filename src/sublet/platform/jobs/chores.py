"""Periodic work. Every job process has these lists, and the database says which of them does what.

A chore must bear being cut short, and being done again.
"""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection

from sublet.billing import invoices
from sublet.errors import Unavailable
from sublet.functions import collection
from sublet.platform import clock
from sublet.platform.batch import batches, files, old_results, parts
from sublet.platform.calls import history, responses
from sublet.platform.jobs import jobs, staging
from sublet.platform.tenants import storage
from sublet.settings import Settings
from sublet.store import disk, sqlite_file
from sublet.store.database import Database, upsert
from sublet.store.opening import open_artifacts, open_blobs
from sublet.store.tables.jobs import chores

CLAIM_S = 120.0  # how long a chore waits for a process that died in it

log = logging.getLogger(__name__)


class Chore(NamedTuple):
    name: str
    every_s: float
    run: Callable[[Database, float], object]  # with the time
    is_local: bool = False  # for each machine to do


def of_the_store(settings: Settings) -> list[Chore]:
    """Those that may wait for S3."""
    artifacts, blobs = open_artifacts(settings), open_blobs(settings)
    return [
        Chore("artifacts", 2, lambda database, now: collection.collect(database, artifacts, now)),
        Chore("cache", 600, lambda database, now: artifacts.trim(), is_local=True),
        Chore("uploads", 4, lambda database, now: staging.collect(database, blobs, now)),
        Chore("files", 4, lambda database, now: files.collect(database, blobs, now)),
        Chore("parts", 2, lambda database, now: parts.collect(database, blobs, now)),
    ]


def of_the_database(settings: Settings) -> list[Chore]:
    return [
        Chore("old results", 4, old_results.sweep),
        Chore("records", storage.MEASURE_EVERY_S, storage.measure_active),
        Chore("large records", 3600, storage.measure_large),
        Chore("disk", 2, lambda database, now: _tend_disk(settings, now), is_local=True),
        Chore("invoices", 300, invoices.close_months),
        Chore("responses", 600, responses.sweep),
        Chore("calls", history.SWEEP_EVERY_S, history.sweep),
        Chore("batches", 3600, batches.forget_old),
        Chore("jobs", 3600, jobs.forget_old),
    ]


def _tend_disk(settings: Settings, now: float) -> None:
    if not settings.database_url:
        sqlite_file.shrink(settings.database_path)
        sqlite_file.expire_snapshot(settings.database_path, now)
        disk.keep_spare(Path(settings.data))


class Chores:
    def __init__(self, listed: list[Chore], database: Database) -> None:
        self._listed, self._database = listed, database
        self._look_at_s: dict[str, float] = {}

    def run_due(self) -> None:
        for chore in self._listed:
            if time.monotonic() >= self._look_at_s.get(chore.name, 0.0):
                wait_s = chore.every_s if chore.is_local else min(chore.every_s, CLAIM_S)
                self._look_at_s[chore.name] = time.monotonic() + wait_s
                try:
                    run_if_due(self._database, chore, clock.now())
                except (Unavailable, OSError) as error:
                    log.error("The chore %r must wait: %s", chore.name, error)
                except Exception:
                    log.exception("The chore %r failed", chore.name)


def run_if_due(database: Database, chore: Chore, now: float) -> None:
    if chore.is_local:
        chore.run(database, now)
        return
    with database.writing(serial=False, durable=False) as connection:
        if not _claim(connection, chore, now):
            return
    wait_s = min(chore.every_s, CLAIM_S)
    try:
        chore.run(database, now)
        wait_s = chore.every_s
    finally:
        with database.writing(serial=False, durable=False) as connection:
            connection.execute(chores.update().filter_by(name=chore.name), {"due_at": now + wait_s})


def _claim(connection: Connection, chore: Chore, now: float) -> bool:
    # A time too far ahead was written by a clock that was wrong.
    is_due = ~chores.c.due_at.between(now + 0.001, now + chore.every_s + 2 * CLAIM_S)
    claim = upsert(chores).values(name=chore.name, due_at=now + CLAIM_S)
    claim = claim.on_conflict_do_update(["name"], set_={"due_at": now + CLAIM_S}, where=is_due)
    return bool(connection.execute(claim).rowcount)
