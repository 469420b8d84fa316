"""PostgreSQL, made to behave as the code above expects of SQLite."""

import math
import time
from decimal import Decimal
from typing import Any, cast

import psycopg
from psycopg.abc import RV, Buffer, PQGen
from psycopg.adapt import Loader
from psycopg.types.string import StrDumperUnknown
from sqlalchemy import Column, Connection, Engine, String, Text, create_engine, event, make_url
from sqlalchemy.dialects.sqlite.dml import OnConflictClause
from sqlalchemy.exc import ArgumentError
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import GenericTypeCompiler

from sublet.errors import InvalidInput

POOL_SIZE, POOL_OVERFLOW, POOL_TIMEOUT_S = 6, 10, 10.0
# A server that has vanished is noticed within ten seconds. The URL may say otherwise.
CONNECTION = {
    "application_name": "sublet",
    "client_encoding": "utf8",
    "connect_timeout": "3",
    "keepalives_idle": "4",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}
WRITERS_LOCK = int.from_bytes(b"sublet")

# How long a silent server is waited for: at a transaction's start, and in a write.
BEGIN_PATIENCE_S, WRITE_PATIENCE_S = 4.0, 35.0

# All that PostgreSQL's compiler misses in SQLite's ON CONFLICT, so one `upsert` serves both.
OnConflictClause.constraint_target = None  # type: ignore[attr-defined]


def engine(url: str) -> Engine:
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        parsed = None
    if parsed is None or parsed.get_backend_name() not in ("postgres", "postgresql"):
        raise InvalidInput(
            "SUBLET_DATABASE_URL must look like postgresql://user:password@host/name."
        )
    made = create_engine(
        parsed.set(drivername="postgresql+psycopg", query=CONNECTION | dict(parsed.query)),
        pool_size=POOL_SIZE,
        max_overflow=POOL_OVERFLOW,
        pool_timeout=POOL_TIMEOUT_S,
        hide_parameters=True,
        execution_options={"preserve_rowcount": True},  # or an insert's would be -1
        use_native_hstore=False,
    )
    event.listen(made, "do_connect", lambda _, __, args, options: _Driver.connect(*args, **options))
    event.listen(made, "connect", _configure)
    return made


def begin_reading(connection: Connection, most_s: float | None) -> None:
    limit = f"statement_timeout = {round(1000 * most_s)}" if most_s else "lock_timeout = '30s'"
    patience_s = (most_s or math.inf) + BEGIN_PATIENCE_S
    _begin(connection, f"REPEATABLE READ READ ONLY; SET LOCAL {limit}", patience_s)


def begin_concurrent(connection: Connection) -> None:
    """The server ends the session of a writer that has frozen, which frees its locks."""
    limits = "SET LOCAL statement_timeout = '30s'; SET LOCAL idle_in_transaction_session_timeout"
    _begin(connection, f"READ COMMITTED; {limits} = '20s'", WRITE_PATIENCE_S)


def begin_serial(connection: Connection) -> None:
    begin_concurrent(connection)
    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({WRITERS_LOCK})")


def take_long(connection: Connection) -> None:
    """Let this write's statements run for any time, but not wait: calls would queue behind them."""
    connection.exec_driver_sql("SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = '5s'")
    _driver(connection).patience_s = math.inf


def _begin(connection: Connection, mode: str, patience_s: float) -> None:
    _driver(connection).patience_s = BEGIN_PATIENCE_S
    connection.exec_driver_sql(f"BEGIN ISOLATION LEVEL {mode}")
    _driver(connection).patience_s = patience_s


def _driver(connection: Connection) -> "_Driver":
    return cast(_Driver, connection.connection.driver_connection)


class _Driver(psycopg.Connection[Any]):
    """Gives up on a server that hangs while its host still answers, which libpq never does."""

    patience_s = BEGIN_PATIENCE_S

    def wait(self, gen: PQGen[RV], *args: Any, **options: Any) -> RV:
        return super().wait(self._impatient(gen), *args, **options)

    def _impatient(self, exchange: PQGen[RV]) -> PQGen[RV]:
        """psycopg resumes an exchange several times a second, whether or not anything came."""
        deadline = time.monotonic() + self.patience_s
        try:
            wanted = next(exchange)
            while (ready := (yield wanted)) or time.monotonic() < deadline:
                wanted = exchange.send(ready)
        except StopIteration as end:
            return cast(RV, end.value)
        self.pgconn.finish()
        raise psycopg.OperationalError("the server does not answer")


@compiles(String, "postgresql")
@compiles(Text, "postgresql")
def _ordered_by_bytes(type: String, compiler: GenericTypeCompiler, **options: Any) -> str:
    """Columns sort as SQLite's do, whatever the database's locale."""
    is_column = isinstance(options.get("type_expression"), Column)
    return compiler.visit_VARCHAR(type) + (' COLLATE "C"' if is_column else "")


class _WithoutNul(StrDumperUnknown):
    """PostgreSQL's text cannot hold NUL, so it becomes the replacement character."""

    def dump(self, obj: str) -> Buffer | None:
        return super().dump(obj.replace("\0", "\ufffd"))


class _WholeSums(Loader):
    """A sum of 64-bit integers is a NUMERIC, which would arrive as a Decimal."""

    def load(self, data: Buffer) -> int | Decimal:
        text = bytes(data).decode()
        return int(text) if text.removeprefix("-").isdigit() else Decimal(text)


def _configure(connection: psycopg.Connection[Any], _: Any) -> None:
    connection.rollback()
    connection.autocommit = True  # we send BEGIN ourselves, with its settings, in one trip
    connection.adapters.register_dumper(str, _WithoutNul)
    connection.adapters.register_loader("numeric", _WholeSums)
