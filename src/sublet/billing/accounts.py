"""A tenant's balance and terms, and the credits and refunds that fill it.

Whoever changes a tenant's money locks its account first, and several in order of id. So writers
take turns for each tenant, and cannot deadlock.
"""

import time
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, Select, bindparam, literal_column, select

from sublet import limits
from sublet.billing.money import MAX_BALANCE_PICOUSD, format_usd
from sublet.errors import Conflict, InvalidInput, NotFound
from sublet.store.prepared import Prepared
from sublet.store.tables.ledger import accounts, entries

# A literal, because SQLite does not match a bound value against a partial index's condition.
IS_CREDIT_OR_REFUND = entries.c.kind != literal_column("'charge'")
SIDES = {
    kind: {"kind": kind, "debit_account": debited, "credit_account": credited}
    for kind, debited, credited in (
        ("credit", "funding", "wallet"),
        ("charge", "wallet", "revenue"),
        ("refund", "revenue", "wallet"),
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


def credit(connection: Connection, tenant_id: str, id: str, amount_picousd: int) -> None:
    """Add to a balance, once for each `id`."""
    account = lock(connection, tenant_id)
    if _earlier(connection, tenant_id, "credit", id, amount_picousd) is None:
        _add(connection, account, "credit", id, amount_picousd)


def refund(
    connection: Connection, tenant_id: str, id: str, request_id: str, amount_picousd: int | None
) -> int:
    """Return part of a charge, or else all that is left of it, once for each `id`."""
    account = lock(connection, tenant_id)
    earlier = _earlier(connection, tenant_id, "refund", id, amount_picousd, request_id)
    if earlier is not None and amount_picousd is not None:
        return earlier
    amounts = select(entries.c.amount_picousd).filter_by(tenant_id=tenant_id)
    charged = connection.scalar(amounts.filter_by(kind="charge", id=request_id))
    if charged is None:
        raise NotFound(f"No request {request_id!r} was charged.", param="request_id")
    returned = amounts.filter_by(request_id=request_id).where(IS_CREDIT_OR_REFUND)
    left = charged - sum(connection.scalars(returned))
    if earlier is not None:
        if left:  # so the earlier one was not for all that was left
            raise Conflict(
                f"The refund {id!r} was already made, for {format_usd(earlier)} USD. Give the "
                f"refund of the other {format_usd(left)} a new id."
            )
        return earlier
    amount_picousd = left if amount_picousd is None else amount_picousd
    if not 0 < amount_picousd <= left:
        raise InvalidInput(
            f"A refund must be more than 0, and {format_usd(left)} USD is left of this charge.",
            param="amount",
        )
    _add(connection, account, "refund", id, amount_picousd, request_id)
    return amount_picousd


def _earlier(
    connection: Connection,
    tenant_id: str,
    kind: str,
    id: str,
    amount_picousd: int | None,
    request_id: str | None = None,
) -> int | None:
    """The amount of the entry that this one repeats, if there is one."""
    query = select(entries).filter_by(tenant_id=tenant_id, kind=kind, id=id)
    entry = connection.execute(query).first()
    if entry is None:
        return None
    if amount_picousd not in (None, entry.amount_picousd) or request_id != entry.request_id:
        of = f" of {entry.request_id}" if entry.request_id else ""
        raise Conflict(
            f"The {kind} {id!r} was already made, for {format_usd(entry.amount_picousd)} USD{of}. "
            f"Give a new {kind} a new id."
        )
    return int(entry.amount_picousd)


def _add(
    connection: Connection,
    account: Account,
    kind: str,
    id: str,
    amount_picousd: int,
    request_id: str | None = None,
) -> None:
    account.balance_picousd += amount_picousd
    if account.balance_picousd > MAX_BALANCE_PICOUSD:
        raise InvalidInput(
            f"A balance can be at most {limits.MAX_BALANCE_USD:,} USD. Add the rest once some "
            "of it has been spent."
        )
    now = time.time()
    entry = entries.insert().values(
        **SIDES[kind],
        id=id,
        tenant_id=account.tenant_id,
        amount_picousd=amount_picousd,
        request_id=request_id,
        day=account.day(now),
        created_at=now,
    )
    connection.execute(entry)
    save(connection, account)
