"""A tenant's balance and terms.

Whoever changes a tenant's money locks its account first, and several in order of id. So writers
take turns for each tenant, and cannot deadlock.
"""

from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, Select, bindparam, literal_column, select

from sublet.store.prepared import Prepared
from sublet.store.tables.ledger import accounts, entries

# A literal, because SQLite does not match a bound value against a partial index's condition.
IS_TRANSFER = entries.c.kind != literal_column("'charge'")
SIDES = {
    kind: {"kind": kind, "debit_account": debited, "credit_account": credited}
    for kind, debited, credited in (
        ("credit", "funding", "wallet"),
        ("charge", "wallet", "revenue"),
        ("refund", "revenue", "wallet"),
        ("reversal", "wallet", "funding"),
    )
}

_GET = Prepared(select(accounts).where(accounts.c.tenant_id == bindparam("tenant")))
_SAVE = Prepared(accounts.update().where(accounts.c.tenant_id == bindparam("tenant")))


class Balance(NamedTuple):
    balance_picousd: int  # below 0, the tenant owes it
    held_picousd: int  # what running calls may still spend


class Account(msgspec.Struct):
    tenant_id: str
    balance_picousd: int = 0
    held_picousd: int = 0
    monthly_limit_picousd: int | None = None
    overdraft_picousd: int = 0
    open_day: date = date(1970, 1, 1)
    records: int = 0
    low_credit_picousd: int | None = None

    def day(self, now: float) -> date:
        """The day to book on. It is never in an invoiced month, whatever the clock says."""
        return max(utc_day(now), self.open_day)

    def month(self, now: float) -> date:
        return self.day(now).replace(day=1)


def utc_day(now: float) -> date:
    return datetime.fromtimestamp(now, UTC).date()


def open_account(connection: Connection, tenant_id: str) -> None:
    connection.execute(accounts.insert(), msgspec.structs.asdict(Account(tenant_id)))


def get(connection: Connection, tenant_id: str) -> Account:
    return Account(*_GET.all(connection, {"tenant": tenant_id})[0])


def balance(connection: Connection, tenant_id: str) -> Balance:
    account = get(connection, tenant_id)
    return Balance(account.balance_picousd, account.held_picousd)


def locking(which: ColumnElement[bool]) -> Select[*tuple[Any, ...]]:
    query = select(accounts).where(which).order_by(accounts.c.tenant_id)
    return query.with_for_update(key_share=True)  # which lets rows that refer to it be added


def lock(connection: Connection, tenant_id: str) -> Account:
    return Account(*connection.execute(locking(accounts.c.tenant_id == tenant_id)).one())


def save(connection: Connection, *locked: Account) -> None:
    rows = []
    for account in locked:
        lacking = max(0, account.held_picousd - account.balance_picousd)
        account.overdraft_picousd = min(account.overdraft_picousd, lacking)
        row = msgspec.structs.asdict(account)
        row["tenant"] = row.pop("tenant_id")
        rows.append(row)
    _SAVE.run(connection, rows)


def set_terms(connection: Connection, tenant_id: str, monthly_limit_picousd: int | None) -> None:
    """Postpaid up to a limit, or else prepaid. A debt stays owed, and running calls go on."""
    account = lock(connection, tenant_id)
    account.monthly_limit_picousd = monthly_limit_picousd
    account.overdraft_picousd = max(0, account.held_picousd - account.balance_picousd)
    save(connection, account)


def set_low_credit(connection: Connection, tenant_id: str, low_picousd: int | None) -> None:
    account = lock(connection, tenant_id)
    account.low_credit_picousd = low_picousd
    save(connection, account)
