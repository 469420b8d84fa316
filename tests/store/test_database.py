import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from sqlalchemy import (
    BigInteger,
    Column,
    Integer,
    MetaData,
    String,
    Table,
    bindparam,
    exc,
    func,
    select,
)

from sublet import limits
from sublet.errors import InvalidInput, Unavailable
from sublet.store import database as module
from sublet.store.database import Database, upsert
from sublet.store.prepared import Prepared

counts = Table(
    "counts",
    MetaData(),
    Column("name", String, primary_key=True),
    Column("small", Integer),
    Column("count", BigInteger),
)
on_postgres = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)


@pytest.fixture
def counting(database):
    with database.writing() as connection:
        counts.create(connection)
        connection.execute(counts.insert(), {"name": "a", "count": 0})
    return database


def count(connection):
    return connection.scalar(select(func.sum(counts.c.count)))


def add_one(database, **how):
    with database.writing(**how) as connection:
        connection.execute(counts.update().values(count=count(connection) + 1))


def test_writers_take_turns(counting):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, [counting] * 40))
    with counting.reading() as connection:
        assert repr(count(connection)) == "40"


def test_a_reader_sees_one_moment_and_a_failure_leaves_nothing(counting):
    with counting.reading() as connection:
        assert count(connection) == 0
        add_one(counting, durable=False)
        assert count(connection) == 0
    with pytest.raises(ZeroDivisionError), counting.writing() as connection:
        connection.execute(counts.delete())
        raise ZeroDivisionError
    with counting.reading() as connection:
        assert count(connection) == 1


def test_an_upsert_says_whether_it_wrote(counting):
    new = upsert(counts)
    more = new.on_conflict_do_update(["name"], set_={"count": counts.c.count + new.excluded.count})
    with counting.writing() as connection:
        rows = [{"name": name, "count": 1 << 40} for name in "ab"]
        made = [connection.execute(new.on_conflict_do_nothing(), row).rowcount for row in rows]
        connection.execute(more, rows)
        assert (made, count(connection)) == ([0, 1], 3 << 40)


def test_a_prepared_statement_answers_and_fails_as_any_other(counting):
    add = Prepared(counts.insert())
    query = select(counts.c.name, (counts.c.count > 1).label("is_many")).filter_by(
        name=bindparam("wanted")
    )
    with counting.writing() as connection:
        add.run(connection, [{"name": "b", "count": 2}, {"name": "c", "count": 3}])
        found = Prepared(query).first(connection, {"wanted": "b"})
        assert found == connection.execute(query, {"wanted": "b"}).one() and found.is_many is True
        assert Prepared(query).first(connection, {"wanted": "z"}) is None
    for row, error in (({"name": "a"}, exc.IntegrityError), ({"name": "\ud800"}, InvalidInput)):
        with pytest.raises(error), counting.writing() as connection:
            add.run(connection, [{"name": "d"}, row])
    with counting.reading() as connection:
        assert connection.scalar(select(func.count()).select_from(counts)) == 3


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_write_is_synced_whatever_its_connection_did_before(counting):
    levels = []
    for durable in (True, False, True):
        with counting.writing(durable=durable) as connection:
            levels.append(connection.exec_driver_sql("PRAGMA synchronous").scalar())
    assert levels == [2, 1, 2]  # FULL, NORMAL, FULL


def test_what_a_database_cannot_hold_is_no_server_error(counting):
    with counting.writing() as connection:
        connection.execute(counts.insert(), {"name": "a\0b", "count": 7})
        assert connection.scalar(select(counts.c.count).filter_by(name="a\0b")) == 7
    for where in ({"count": 1 << 64}, {"small": -(1 << 64)}, {"name": "\ud800"}):
        with pytest.raises(InvalidInput, match="out of range"), counting.reading() as connection:
            connection.execute(select(counts).filter_by(**where))


def test_names_sort_by_their_bytes_whatever_the_locale(postgres):
    names = ["B", "a-b", "a.c", "aa", "é"]
    url = postgres.create_database("TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en-US'")
    with contextlib.closing(Database(url)) as database, database.writing() as connection:
        counts.create(connection)
        connection.execute(counts.insert(), [{"name": name} for name in names])
        assert connection.scalars(select(counts.c.name).order_by("name")).all() == names


@on_postgres
def test_a_concurrent_writer_does_not_wait_for_a_serial_one(counting):
    with counting.writing() as connection:
        other = threading.Thread(target=add_one, args=[counting], kwargs={"serial": False})
        other.start()
        other.join()
        assert count(connection) == 1


@on_postgres
def test_an_outage_is_unavailable_and_ends_by_itself(counting, postgres):
    with pytest.raises(Unavailable), counting.writing() as connection:
        connection.execute(counts.delete())
        postgres.kill()
    with pytest.raises(Unavailable) as refusal:
        add_one(counting)
    assert str(postgres.port) not in refusal.value.message
    with pytest.raises(Unavailable):
        counting.check_writable()
    postgres.start()
    add_one(counting)
    counting.check_writable()
    postgres.restart()  # which leaves dead connections in the pool
    add_one(counting)
    with counting.reading() as connection:
        assert count(connection) == 2


@on_postgres
def test_a_server_that_hangs_is_given_up_on(counting, monkeypatch):
    monkeypatch.setattr("sublet.store.postgres.WRITE_PATIENCE_S", 0.5)
    with pytest.raises(Unavailable), counting.writing() as connection:
        session = psutil.Process(connection.scalar(select(func.pg_backend_pid())))
        session.suspend()
    session.resume()
    monkeypatch.undo()
    add_one(counting)


def test_one_tenants_endless_reads_are_stopped_and_hold_nobody_else_up(counting, monkeypatch):
    monkeypatch.setattr(limits, "MAX_READ_S", 0.2)
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT max(i) FROM n"
    let_go = threading.Event()

    def heavy(connection):
        let_go.wait()
        connection.exec_driver_sql(endless).all()

    async def run():
        asyncio.get_running_loop().set_default_executor(spent := ThreadPoolExecutor())
        spent.shutdown()
        module.tenant_id.set("noisy")
        reads = asyncio.gather(*(counting.read(heavy) for _ in range(8)), return_exceptions=True)
        await asyncio.sleep(0)
        monkeypatch.undo()  # only those eight have so little time
        try:
            found = [await counting.look_up(count)]  # its own calls go on too
            module.tenant_id.set("quiet")
            found += [await counting.read(count), await counting.write(count)]
        finally:
            let_go.set()
        return found, await reads

    found, refusals = asyncio.run(run())
    assert found == [0, 0, 0] and all("too long" in error.message for error in refusals)
    add_one(counting)


@pytest.mark.parametrize("url", ["mysql://a:secret@b/c", "secret", "postgresql://a:secret@b:c/d"])
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(InvalidInput, match="SUBLET_DATABASE_URL") as refusal:
        Database(url)
    assert "secret" not in refusal.value.message
