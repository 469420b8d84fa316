"""Who uses each artifact, and the removal of those that nobody does.

A build claims a digest before it stores the file, and no claim is made between the collector's
last look and its deleting the file: PostgreSQL locks the row, and for SQLite they take turns. The
row goes last, so no crash leaves a file without one.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import Connection, exists, select

from sublet.billing.holds import IS_OPEN
from sublet.store.artifacts import Artifacts, Store
from sublet.store.database import Database, upsert
from sublet.store.tables.functions import artifact_uses as uses
from sublet.store.tables.functions import artifacts, backbones, versions
from sublet.store.tables.jobs import jobs
from sublet.store.tables.ledger import holds

# Covers a call that has looked its model up and has no hold yet.
GRACE_S = 5.0
MAX_BATCH = 256


class ClaimingArtifacts:
    """The artifact store as one build sees it."""

    def __init__(self, store: Artifacts, database: Database, owner_id: str, scratch: Path) -> None:
        self._store, self._database, self._owner_id = store, database, owner_id
        self.scratch = scratch

    def put(self, source: Path, digest: str) -> None:
        with _turn(self._store), self._database.writing() as connection:
            claim(connection, self._owner_id, digest)
        self._store.put(source, digest)

    def path(self, digest: str) -> Path:
        return self._store.path(digest)


def claim(connection: Connection, owner_id: str, digest: str) -> None:
    stamp = {"claimed_at": time.time()}
    known = upsert(artifacts).values(digest=digest, **stamp)
    connection.execute(known.on_conflict_do_update(["digest"], set_=stamp))  # locks the row
    use = upsert(uses).values(owner_id=owner_id, digest=digest)
    connection.execute(use.on_conflict_do_nothing())


def collect(database: Database, store: Store, now: float) -> None:
    """Look first and write only if need be, as the ledger waits for every writer."""
    abandoned = select(uses.c.owner_id).where(
        uses.c.released_at.is_(None),
        ~exists().where(versions.c.id == uses.c.owner_id),
        ~exists().where(backbones.c.id == uses.c.owner_id),
        ~exists().where(jobs.c.id == uses.c.owner_id, jobs.c.finished_at.is_(None)),
    )
    is_spent = (uses.c.released_at <= now - GRACE_S) & uses.c.owner_id.not_in(
        select(holds.c.target_id).where(IS_OPEN)
    )
    with database.reading() as connection:
        is_sqlite = connection.dialect.name == "sqlite"
        owners = connection.scalars(abandoned.distinct().limit(MAX_BATCH)).all()
        digests = connection.scalars(
            select(uses.c.digest).where(is_spent).distinct().limit(MAX_BATCH)
        ).all()
    if owners:
        with database.writing() as connection:
            connection.execute(
                uses.update().where(uses.c.owner_id.in_(owners)), {"released_at": now}
            )
    for digest in digests:
        own, row = uses.c.digest == digest, select(artifacts).filter_by(digest=digest)
        # S3 may hang, so this holds no more than the row. A writer would hold all of SQLite.
        deciding = database.reading() if is_sqlite else database.writing(serial=False)
        with _turn(store), _held_open(store, digest), deciding as connection:
            connection.execute(row.with_for_update())
            spent = connection.scalars(select(uses.c.owner_id).where(own, is_spent)).all()
            is_used = exists().where(own, uses.c.owner_id.not_in(spent))
            if not (is_kept := connection.scalar(select(is_used))):
                store.delete(digest)
        with database.writing(serial=False) as connection:
            connection.execute(row.with_for_update())
            connection.execute(uses.delete().where(own, uses.c.owner_id.in_(spent)))
            if not is_kept:
                connection.execute(artifacts.delete().filter_by(digest=digest).where(~is_used))


@contextlib.contextmanager
def _turn(store: Artifacts) -> Iterator[None]:
    """Among this machine's processes, which are all that share an SQLite database."""
    descriptor = os.open(store.scratch, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _held_open(store: Store, digest: str) -> Iterator[None]:
    """Deleting an open file only drops its name. Its blocks are freed, slowly, at the close."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a build may have died before it stored the file
            if store.has(digest):
                stack.enter_context(store.path(digest).open("rb"))
        yield
