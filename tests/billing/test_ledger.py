import asyncio
import contextlib
import errno
import re
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from sqlalchemy import select
from sqlalchemy.exc import IntegrityError

from sublet.billing import (
    accounts,
    holds,
    invoices,
    journal,
    leases,
    prices,
    reports,
    transfers,
    usage,
)
from sublet.billing.holds import Ending
from sublet.billing.money import MAX_BALANCE_PICOUSD, Prices, format_usd
from sublet.billing.reports import Selection
from sublet.billing.tiers import Tariff
from sublet.billing.verify import verify
from sublet.errors import (
    CreditHeld,
    InsufficientQuota,
    InvalidInput,
    NotFound,
    Unavailable,
)
from sublet.store.tables import ledger as tables
from tests.billing.books import at, charge, hold, new_tenant, outcome, read, started, used, write


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_many_one_token_charges_add_up_exactly(database):
    tenant = new_tenant(database, 10**12)
    cost = Tariff(Prices.parse(output="0.07"), 100).cost(0, 0, 1)
    ids = [str(i) for i in range(100_000)]
    terms = {"gateway_id": "g", "key_id": "k", "target_id": "t", "state": "open", "created_at": 0}
    with database.writing() as connection:  # the holds in bulk, since they are not the subject
        opening = tables.holds.insert().values(tenant_id=tenant, amount_picousd=cost, **terms)
        connection.execute(opening, [{"id": id} for id in ids])
        connection.execute(tables.accounts.update().values(held_picousd=cost * len(ids)))
        for first in range(0, len(ids), 10_000):
            posts = [Ending(id, "posted", used(cost)) for id in ids[first : first + 10_000]]
            holds.end(connection, posts, 0)
    assert format_usd(read(database, reports.totals, Selection(tenant)).cost_picousd) == "0.007"
    assert format_usd(read(database, accounts.balance, tenant).balance_picousd) == "0.993"


def test_totals_pass_64_bits_and_a_balance_that_would_is_refused(database):
    tenant = new_tenant(database, 0)
    for day in range(5):
        with database.writing() as connection:
            transfers.credit(connection, tenant, str(day), MAX_BALANCE_PICOUSD)
        with pytest.raises(InvalidInput, match="at most"), database.writing() as connection:
            transfers.credit(connection, tenant, "more", 1)
        charge(database, str(day), tenant, MAX_BALANCE_PICOUSD, now=(day + 1) * 86_400.0)
    report = read(database, verify)
    assert (report.ok, report.credited, report.charged) == (True, "45000000.00", "45000000.00")
    assert (
        format_usd(read(database, reports.totals, Selection(tenant)).cost_picousd) == "45000000.00"
    )
    with database.writing() as connection:
        [refusal] = holds.apply(connection, [hold("huge", tenant, 1 << 70)], "g", 0)
    assert isinstance(refusal, InsufficientQuota)


def test_a_cancelled_caller_leaves_no_hold_and_loses_no_charge(database):
    tenant = new_tenant(database, 100)

    async def run():
        ledger = await started(database)
        await ledger.hold(hold("charged", tenant, 10))
        tasks = [
            asyncio.create_task(ledger.hold(hold("dropped", tenant, 50))),
            asyncio.create_task(ledger.post("charged", used(7))),
        ]
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await outcome(ledger.void("queued behind them"))
        assert read(database, accounts.balance, tenant) == (93, 0)

    asyncio.run(run())


def test_a_broken_operation_fails_alone_in_its_group_and_frees_its_hold(database):
    tenant = new_tenant(database, 100)

    async def run():
        ledger = await started(database)
        await asyncio.gather(*(ledger.hold(hold(id, tenant, 10)) for id in "ab"))
        posts = ledger.post("a", used(1, cached=99)), ledger.post("b", used(2))
        outcomes = await asyncio.gather(*posts, return_exceptions=True)
        await ledger.refresh()
        return outcomes

    broken, fine = asyncio.run(run())
    assert isinstance(broken, IntegrityError) and fine is None
    assert read(database, accounts.balance, tenant) == (98, 0)


def test_a_charge_that_could_not_be_written_is_made_once_later(database, monkeypatch):
    tenant = new_tenant(database, 100)

    def broken(**_):
        raise Unavailable("The disk is full.")

    async def run():
        ledger = await started(database)
        await ledger.hold(hold("a", tenant, 10))
        with monkeypatch.context() as patch:
            patch.setattr(database, "writing", broken)
            for _ in range(2):
                with pytest.raises(Unavailable):
                    await ledger.post("a", used(9), delivered=used(4))
        await ledger.stop()

    asyncio.run(run())
    assert read(database, accounts.balance, tenant) == (96, 0)
    assert read(database, reports.totals, Selection(tenant)).requests == 1


def test_what_goes_with_a_charge_is_written_with_it_or_undoes_it(database):
    tenant = new_tenant(database, 100)

    def note(connection, id):
        connection.execute(tables.gateways.insert(), {"id": id, "beats": 0})

    async def run():
        ledger = await started(database)
        await asyncio.gather(*(ledger.hold(hold(id, tenant, 10)) for id in "abc"))
        await ledger.post_with(partial(note, id="line"), {"a": used(1), "c": used(11)})
        with pytest.raises(IntegrityError):
            await ledger.post_with(partial(note, id="line"), {"b": used(2)})

    asyncio.run(run())
    assert read(database, accounts.balance, tenant) == (99, 10)  # c's was more than its hold
    notes = select(tables.gateways.c.id).filter_by(seat=None)
    assert read(database, lambda connection: connection.scalars(notes).all()) == ["line"]


def test_calls_that_can_wait_leave_half_the_credit_to_the_others(database):
    tenant = new_tenant(database, 100)

    async def run():
        ledger, held = await started(database), []
        for id in "abcd":
            with ledger.deferring(id), contextlib.suppress(CreditHeld):
                held.append(await ledger.hold(hold(id, tenant, 20)))
        return held, await ledger.hold(hold("online", tenant, 60))

    assert asyncio.run(run()) == ([20, 20], 60)


def test_only_a_lapsed_lease_is_recovered_whatever_the_wall_clock_does(database):
    tenant, busy, watcher = new_tenant(database, 100), leases.Lease(None), leases.Lease(None)
    with database.writing() as connection:
        busy.renew(connection)
        watcher.unseat_predecessor(connection)
        holds.apply(connection, [hold("long", tenant, 10)], busy.id, 0)
        for second in range(0, 200, 10):
            busy.renew(connection)
            watcher.recover(connection, second * 86_400, second)
        # In between, the database was away for an hour. That does not count.
        for second in (3800, 3810, 3820, 3800 + leases.LAPSE_S - 1):
            watcher.recover(connection, 0, second)
        assert accounts.balance(connection, tenant) == (100, 10)
        watcher.recover(connection, 0, 3800 + leases.LAPSE_S)
        assert accounts.balance(connection, tenant) == (100, 0)
        assert connection.scalar(select(tables.holds.c.state)) == "expired"


def test_a_clock_far_ahead_of_the_gateways_closes_one_month_and_no_more(database):
    tenant, made = new_tenant(database, 100), []
    for minute in range(3):
        charge(database, str(minute), tenant, 1)
        made.append(invoices.close_months(database, at("2900-01-15") + 60 * minute))
    assert made == [1, 0, 0]
    assert invoices.close_months(database, time.time() + 70 * 86_400) == 1  # it was put right


def test_a_journal_file_that_cannot_be_charged_is_set_aside_and_stops_no_other(database, tmp_path):
    tenant, folder = new_tenant(database, 100), tmp_path / "journal"
    write(database, holds.apply, [hold(id, tenant, 10) for id in "ab"], "g", 0)
    journal.append(folder, {"a": used(4), "b": used(11), "unknown": used(1)}, 0)
    (folder / "a.json").write_text('{"format": 1}')
    journal.replay(folder, database, 0)
    assert read(database, accounts.balance, tenant) == (96, 0)
    assert [path.suffix for path in folder.iterdir()] == [".refused"] * 2


def test_a_journal_file_waits_if_it_is_newer_or_cannot_be_read_now(database, tmp_path, monkeypatch):
    tenant, folder = new_tenant(database, 100), tmp_path / "journal"
    write(database, holds.apply, [hold("a", tenant, 10)], "g", 0)
    journal.append(folder, {"a": used(4)}, 0)
    (folder / "newer.json").write_text('{"format": 2}')
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", mock.Mock(side_effect=OSError(errno.EMFILE, "Too many")))
        journal.replay(folder, database, 0)
    journal.replay(folder, database, 0)
    assert read(database, accounts.balance, tenant) == (96, 0)
    assert [path.name for path in folder.iterdir()] == ["newer.json"]


def test_a_request_with_no_record_is_explained_to_its_tenant_alone(database):
    tenant, other = new_tenant(database, 100), new_tenant(database, 0, "other")
    made = [hold(id, tenant, 10) for id in ("open", "voided", "expired")]
    write(database, holds.apply, [*made, *(Ending(one.id, one.id) for one in made[1:])], "g", 0)

    def code(tenant_id, id):
        with pytest.raises(NotFound) as refusal:
            read(database, usage.find, tenant_id, id)
        return refusal.value.code

    assert [code(tenant, one.id) for one in made] == ["not_settled", "not_charged", "not_charged"]
    assert {code(other, one.id) for one in made} == {code(tenant, "unknown")} == {"not_found"}


ENTRY = (
    "INSERT INTO entries (tenant_id, kind, id, debit_account, credit_account, amount_picousd, "
    "request_id, day, created_at) SELECT tenant_id, {}, 'paid', '{}-01-01', 0 FROM accounts"
)
BREACHES = [
    "UPDATE entries SET amount_picousd = 1",
    "DELETE FROM entries",
    "UPDATE usage_records SET cost_picousd = 0",
    "DELETE FROM usage_records",
    "UPDATE invoices SET document = ''",
    "DELETE FROM invoices",
    "UPDATE price_rules SET effective_at = 0",
    "DELETE FROM price_rules",
    "DELETE FROM holds WHERE id = 'open'",
    "UPDATE holds SET state = 'open' WHERE id = 'paid'",
    "UPDATE holds SET state = 'lost' WHERE id = 'open'",
    "UPDATE holds SET amount_picousd = 99 WHERE id = 'open'",
    "UPDATE accounts SET held_picousd = balance_picousd + 1",
    "UPDATE accounts SET balance_picousd = -1, held_picousd = -1",
    "UPDATE accounts SET open_day = '2020-01-01'",
    ENTRY.format("'charge', 'paid', 'wallet', 'revenue', 1", 2021),
    ENTRY.format("'charge', 'open', 'wallet', 'revenue', 1", 2021),
    ENTRY.format("'credit', 'new', 'wallet', 'wallet', 1", 2021),
    ENTRY.format("'credit', 'new', 'funding', 'wallet', -1", 2021),
    ENTRY.format("'credit', 'new', 'funding', 'wallet', 1", 2020),
    ENTRY.format("'refund', 'new', 'revenue', 'wallet', 8", 2021),
]
DAMAGES = {
    "UPDATE accounts SET balance_picousd = 91": "stored balance of acme",
    "UPDATE accounts SET held_picousd = 1": "stored held amount of acme",
    "UPDATE accounts SET records = 2": "feed of acme",
    "UPDATE daily_usage SET output_tokens = 3": "roll-up of acme",
    "DELETE FROM daily_usage": "invoice acme-2020-01",
    "UPDATE monthly_spending SET spent_picousd = 1": "spending of the key k",
    "DROP TRIGGER usage_records_stay; DELETE FROM usage_records": "of paid do not agree",
    "DROP TRIGGER holds_end_once; UPDATE holds SET state = 'voided'": "do not agree",
}


@pytest.fixture
def books(database):
    """A charge that is invoiced and partly refunded, an open hold and a price rule."""
    tenant = new_tenant(database, 100)
    charge(database, "paid", tenant, 10, at("2020-01-05"))
    assert invoices.close_months(database, at("2020-02-02")) == 1
    write(database, transfers.refund, tenant, "r", "paid", 3)
    write(database, holds.apply, [hold("open", tenant, 10)], "g", 0)
    write(database, prices.add, prices.Scope(tier="flex"), None, 10, None, 1)
    assert read(database, verify).ok
    return database


def test_the_database_itself_holds_the_rules(books):
    for statement in BREACHES:
        with pytest.raises(IntegrityError), books.writing() as connection:
            connection.exec_driver_sql(statement)
            pytest.fail(statement)
    with books.writing() as connection:
        connection.exec_driver_sql(ENTRY.format("'refund', 'new', 'revenue', 'wallet', 7", 2021))


def test_verify_finds_damage(books):
    for damage, problem in DAMAGES.items():
        with books.writing() as connection, connection.begin_nested() as undone:
            if connection.dialect.name == "postgresql":
                damage = re.sub(r"TRIGGER (\w+)", r"FUNCTION \1 CASCADE", damage)
            for statement in damage.split(";"):
                connection.exec_driver_sql(statement)
            assert problem in " ".join(verify(connection).problems)
            undone.rollback()
