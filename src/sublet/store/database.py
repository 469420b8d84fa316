"""Connections and transactions. Code above this takes a `Connection` and never commits."""

import contextlib
import logging
import math
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast

from sqlalchemy import URL, Connection, Engine, create_engine, event, exc
from sqlalchemy.dialects import sqlite

from sublet import limits
from sublet.errors import InvalidInput, SubletError, Unavailable
from sublet.settings import Settings
from sublet.store import disk
from sublet.store.pools import Pool
from sublet.store.prepared import run_on_sqlite

BUSY_TIMEOUT_S = 30.0
LOOK_UP_S = 5.0
STEPS_PER_LOOK = 100_000  # of SQLite's, between two looks at the clock
# Some builds of SQLite zero what is deleted, for which the log would need as much room again.
PRAGMAS = ("foreign_keys = ON", "journal_size_limit = 16777216", "secure_delete = FAST")
DISK_FULL, TOO_LONG_TO_INDEX, STANDBY = ("SQLITE_FULL", "53100"), "54000", "25006"
TOO_SLOW = ("SQLITE_INTERRUPT", "57014")
OUTAGE = "database_unavailable"
UNFIT = "A number in the request is out of range, or a text is too long or is not valid Unicode."

# An insert that can say what to do on a conflict, on either database.
upsert = sqlite.insert

Place = Path | str  # SQLite's file, or PostgreSQL's URL
Begin = Callable[[Connection], object]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Whose share of the threads a request uses. The operator and the chores have the empty one.
tenant_id: ContextVar[str] = ContextVar("tenant_id", default="")

log = logging.getLogger(__name__)


def new_id(prefix: str) -> str:
    """A unique id. It starts with the time, so that an index of them grows at its end."""
    return f"{prefix}_{time.time_ns() // 1_000_000:012x}{secrets.token_hex(10)}"


def first_id(prefix: str, at: float) -> str:
    """It sorts before the ids that were made from then on, and after the earlier ones."""
    return f"{prefix}_{max(0, int(at * 1000)):012x}"


def locate(settings: Settings) -> Place:
    return settings.database_url or settings.database_path


def disk_room_bytes(connection: Connection) -> float:
    """What the database may grow by before its disk is down to the reserve, if that can be seen."""
    url = connection.engine.url
    is_local = connection.dialect.name == "sqlite"
    return disk.room_bytes(Path(str(url.database)).parent) if is_local else math.inf


class Database:
    def __init__(self, place: Place) -> None:
        self._folder = place.parent if isinstance(place, Path) else None
        if isinstance(place, Path):
            self._engine = _sqlite(place)
            self._reading: Callable[..., object] = _begin_reading
            self._serial: Begin = _begin_writing
            self._concurrent: Begin = _begin_writing
        else:
            from sublet.store import postgres  # here, so that one machine does without psycopg

            self._engine = postgres.engine(place)
            self._reading = postgres.begin_reading
            self._serial, self._concurrent = postgres.begin_serial, postgres.begin_concurrent
        self._write_failure: Unavailable | None = None  # of the last one, if it failed
        # These and the ledger's are no more threads than PostgreSQL's pool has connections.
        pool = partial(Pool, "The database", code=OUTAGE)
        self._look_ups = pool(threads=4, share=3, wait_s=10.0)  # what calls wait for
        self._readers = pool(threads=6, share=2, wait_s=20.0)
        self._scanner = pool(threads=1, share=1, wait_s=600.0)
        self._writers = pool(threads=2, share=1, wait_s=20.0)

    @classmethod
    def open(cls, settings: Settings) -> Self:
        return cls(locate(settings))

    def check_disk(self) -> None:
        """Refuse new work once the disk is down to its floor. PostgreSQL's cannot be seen."""
        if self._folder:
            disk.check_floor(self._folder)

    def check_writable(self) -> None:
        """By the last write. A gateway's ledger makes one every few seconds."""
        self.check_disk()
        if failure := self._write_failure:
            raise Unavailable(failure.message, code=failure.code)

    def reading(self, most_s: float | None = None) -> contextlib.AbstractContextManager[Connection]:
        """A snapshot: every query in it sees the same moment. One is stopped after `most_s`."""
        return _transaction(self._engine, partial(self._reading, most_s=most_s))

    @contextlib.contextmanager
    def writing(self, *, serial: bool = True, durable: bool = True) -> Iterator[Connection]:
        """A transaction that is on disk once the block ends without an error.

        Serial ones run one at a time, across all processes. On PostgreSQL the others run beside
        them, so they must decide by conditional updates, and take rows in one order.
        One that is not `durable` may be lost to a power cut, until the next that is.
        """
        begin = self._serial if serial else self._concurrent
        if self._folder:
            disk.make_room(self._folder)
            begin = begin if durable else partial(_begin_writing, synchronous="NORMAL")
        try:
            with _transaction(self._engine, begin) as connection:
                yield connection
        except Unavailable as error:
            if isinstance(error.__cause__, exc.SQLAlchemyError):  # and not the block's own refusal
                self._write_failure = Unavailable(error.message, code=error.code)
            raise
        self._write_failure = None

    async def read(
        self,
        query: Callable[Concatenate[Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        return await self._read_on(
            self._readers, limits.MAX_READ_S, lambda c: query(c, *args, **kwargs)
        )

    async def scan(self, query: Callable[[Connection], Result]) -> Result:
        """The operator's `read` of whole tables, which may take any time."""
        return await self._read_on(self._scanner, None, query)

    async def look_up(
        self,
        query: Callable[Concatenate[Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """A `read` of a row or two, by key.

        SQLite's readers wait for no writer, and answer that sooner than a thread would wake.
        """
        if self._folder is None:
            return await self._read_on(
                self._look_ups, LOOK_UP_S, lambda c: query(c, *args, **kwargs)
            )
        with self.reading() as connection:
            return query(connection, *args, **kwargs)

    async def write(
        self,
        change: Callable[Concatenate[Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        def run() -> Result:
            with self.writing() as connection:
                return change(connection, *args, **kwargs)

        return await self._writers.run(tenant_id.get(), run)

    def close(self) -> None:
        """Close idle connections, as is needed before a fork. Later use opens new ones."""
        self._engine.dispose()

    async def _read_on(
        self, pool: Pool, most_s: float | None, query: Callable[[Connection], Result]
    ) -> Result:
        def run() -> Result:
            with self.reading(most_s) as connection:
                return query(connection)

        return await pool.run(tenant_id.get(), run)


@contextlib.contextmanager
def _transaction(engine: Engine, begin: Begin) -> Iterator[Connection]:
    try:
        with _begin(engine, begin) as connection:
            yield connection
            connection.commit()
    except exc.TimeoutError as error:
        raise Unavailable(
            "The database is busy: no connection came free in time.", code=OUTAGE
        ) from error
    except exc.StatementError as error:
        if explained := _explain(error):
            raise explained from error
        raise
    except (OverflowError, UnicodeEncodeError) as error:  # from a driver, for a parameter
        raise InvalidInput(UNFIT) from error


def _begin(engine: Engine, begin: Begin, may_retry: bool = True) -> Connection:
    connection = engine.connect()
    try:
        begin(connection)
    except BaseException as error:
        connection.close()
        if may_retry and isinstance(error, exc.DBAPIError) and error.connection_invalidated:
            return _begin(engine, begin, may_retry=False)  # it was from before a restart
        raise
    return connection


def _explain(error: exc.StatementError) -> SubletError | None:
    """The error for users, unless it is a bug or a broken constraint."""
    state = getattr(error.orig, "sqlstate", None) or getattr(error.orig, "sqlite_errorname", "")
    if isinstance(error, exc.DataError) or state == TOO_LONG_TO_INDEX:
        return InvalidInput(UNFIT)
    if state in DISK_FULL:
        return Unavailable("The database's disk is full. Tell its operator.", code=disk.FULL)
    if state in TOO_SLOW:
        return Unavailable("The database took too long. Ask for less, or try later.", code=OUTAGE)
    is_cut_off = isinstance(error, exc.DBAPIError) and error.connection_invalidated
    if not (isinstance(error, exc.OperationalError) or is_cut_off or state == STANDBY):
        return None
    if isinstance(error.orig, sqlite3.Error):
        return Unavailable(f"The database failed: {error.orig}.", code=OUTAGE)
    # PostgreSQL's own words name hosts and users, which are not for tenants to see.
    log.warning("PostgreSQL failed: %s", str(error.orig).partition("\n")[0])
    return Unavailable("The database is not available. Try again shortly.", code=OUTAGE)


def _begin_reading(connection: Connection, most_s: float | None) -> None:
    _begin_on_sqlite(connection, most_s)
    run_on_sqlite(connection, "BEGIN")


def _begin_writing(connection: Connection, synchronous: str = "FULL") -> None:
    _begin_on_sqlite(connection, None)
    run_on_sqlite(connection, f"PRAGMA synchronous = {synchronous}")
    run_on_sqlite(connection, "BEGIN IMMEDIATE")


def _begin_on_sqlite(connection: Connection, most_s: float | None) -> None:
    connection.begin()  # sends nothing, but SQLAlchemy commits only what it has begun
    deadline = time.monotonic() + (most_s or math.inf)
    driver = cast(sqlite3.Connection, connection.connection.driver_connection)
    is_late = (lambda: time.monotonic() > deadline) if most_s else None
    driver.set_progress_handler(is_late, STEPS_PER_LOOK)


def _sqlite(path: Path) -> Engine:
    def configure(connection: sqlite3.Connection, _: Any) -> None:
        connection.isolation_level = None  # the driver would begin late, and never for a read
        for pragma in PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")

    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        connect_args={"timeout": BUSY_TIMEOUT_S},
        max_overflow=-1,
        pool_use_lifo=True,  # a connection loses its cached pages whenever another one writes
        hide_parameters=True,
    )
    event.listen(engine, "connect", configure)
    return engine
