"""Several gateways on one database, at the same time, and a PostgreSQL that is really killed."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sublet.billing import accounts, budgets, holds, invoices, leases, transfers, usage
from sublet.billing.holds import Ending
from sublet.billing.verify import verify
from sublet.errors import CreditHeld, Unavailable
from sublet.platform.tenants import keys
from tests.billing.books import at, charge, hold, new_tenant, outcome, read, started, used, write

on_postgresql = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)


@pytest.mark.parametrize("cap", ["balance", "limit", "budget"])
def test_room_for_one_call_goes_to_one_of_fifty(database, cap):
    tenant = new_tenant(database, {"balance": 150, "limit": 0, "budget": 10**6}[cap])
    key = write(database, keys.create, tenant, "k")[0].id
    if cap == "limit":
        write(database, accounts.set_terms, tenant, 150)
    if cap == "budget":
        write(database, budgets.put, tenant, key, 150, "month")

    async def run():
        ledgers = [await started(database, None) for _ in range(5)]
        calls = (ledgers[i % 5].hold(hold(str(i), tenant, 100, key=key)) for i in range(50))
        return await asyncio.gather(*map(outcome, calls))

    outcomes = asyncio.run(run())
    assert (outcomes.count(100), outcomes.count(CreditHeld)) == (1, 49)


def test_busy_gateways_never_deadlock_and_a_follower_misses_nothing(database, monkeypatch, caplog):
    monkeypatch.setattr(leases, "RENEW_S", 0.05)
    tenants, rng = [new_tenant(database, 10**6, name) for name in "abcde"], random.Random(0)
    followed = []

    async def caller(ledger, number):
        for turn in range(10):
            id, tenant = f"{number}.{turn}", rng.choice(tenants)
            await ledger.hold(hold(id, tenant, 5))
            await ledger.post(id, used(3))
            if turn == 5:
                await database.write(transfers.refund, tenant, id, id, 1)

    async def run():
        ledgers = [await started(database, None) for _ in range(4)]
        traffic = asyncio.gather(*(caller(ledgers[i % 4], i) for i in range(24)))
        while True:
            ended, after = traffic.done(), followed[-1].cursor if followed else 0
            followed.extend(await database.read(usage.feed, None, after, 1000))
            if ended:
                return await traffic

    asyncio.run(run())
    assert [record.cursor for record in followed] == list(range(1, 241))
    assert read(database, verify).ok and not caplog.records


@on_postgresql
def test_a_record_is_not_seen_before_an_earlier_one_that_commits_slowly(database):
    slow, quick = new_tenant(database, 10, "slow"), new_tenant(database, 10, "quick")
    passed = threading.Event()

    def overtake():
        with database.writing(serial=False) as connection:
            holds.apply(connection, [hold("2", quick, 1), Ending("2", "posted", used(1))], "g", 0)
        passed.set()

    with ThreadPoolExecutor(1) as other, database.writing(serial=False) as connection:
        holds.apply(connection, [hold("1", slow, 1), Ending("1", "posted", used(1))], "g", 0)
        other.submit(overtake)
        passed.wait(0.3)
        assert read(database, usage.feed, None, 0, 9) == []
    assert [record.request_id for record in read(database, usage.feed, None, 0, 9)] == ["1", "2"]


def test_a_month_is_invoiced_once_however_many_close_it(database):
    for name in "abc":
        tenant = new_tenant(database, 100, name)
        for month in (1, 3):
            charge(database, f"{name}{month}", tenant, 10, at(f"2020-0{month}-05"))
    with ThreadPoolExecutor(4) as pool:
        made = pool.map(invoices.close_months, [database] * 4, [at("2020-05-01")] * 4)
    assert sum(made) == 6 and read(database, verify).ok


@on_postgresql
def test_a_call_that_ends_in_an_outage_is_charged_once_after_a_restart_and_an_expiry(
    database, postgres, tmp_path
):
    tenant, folder = new_tenant(database, 10), tmp_path / "journal"

    async def run():
        first = await started(database, None, folder)
        await first.hold(hold("running", tenant, 10))
        postgres.kill()
        await first.post("running", used(7))
        await first.stop()
        restarted = await started(database, None, tmp_path / "empty")
        with pytest.raises(Unavailable):
            await restarted.hold(hold("new", tenant, 1))
        postgres.start()
        # Another gateway finds the lease lapsed, and the tenant spends what that released.
        watcher = leases.Lease(None)
        for second in range(0, 40, 10):
            write(database, watcher.recover, 0, second)
        assert await restarted.hold(hold("later", tenant, 10)) == 10
        await restarted.post("later", used(10))
        [page] = folder.iterdir()
        copy = page.read_bytes()
        for _ in range(2):  # as if it was killed between the commit and the file's removal
            page.write_bytes(copy)
            await started(database, None, folder)

    asyncio.run(run())
    assert read(database, accounts.balance, tenant) == (-7, 0)
    assert read(database, verify).ok and not list(folder.iterdir())
