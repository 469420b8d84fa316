"""The entries that are no charge: credits, refunds of charges, and reversals of credits."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from sqlalchemy import Connection, Row, func, select

from sublet import limits
from sublet.billing import accounts
from sublet.billing.accounts import IS_TRANSFER, SIDES, Account
from sublet.billing.money import MAX_BALANCE_PICOUSD, format_usd
from sublet.errors import Conflict, InvalidInput, NotFound
from sublet.store.tables.ledger import entries

# What each undoes, and the column that names that.
UNDOES = {"refund": ("charge", "request_id"), "reversal": ("credit", "credit_id")}
IS_REFUND = IS_TRANSFER & (entries.c.kind == "refund")
REFUNDED_IDS = select(entries.c.request_id).where(IS_REFUND)

Entry = Row[*tuple[Any, ...]]


def credit(connection: Connection, tenant_id: str, id: str, amount_picousd: int) -> None:
    """Add to a balance, once for each `id`."""
    account = accounts.lock(connection, tenant_id)
    if _earlier(connection, tenant_id, "credit", id, amount_picousd) is None:
        _add(connection, account, "credit", id, amount_picousd)


def refund(
    connection: Connection, tenant_id: str, id: str, request_id: str, amount_picousd: int | None
) -> int:
    """Return part of a charge, or else all that is left of it, once for each `id`."""
    return _undo(connection, tenant_id, "refund", id, request_id, amount_picousd)


def reverse(
    connection: Connection, tenant_id: str, id: str, credit_id: str, amount_picousd: int | None
) -> int:
    """Take back a credit likewise. What was spent of it is then owed."""
    return _undo(connection, tenant_id, "reversal", id, credit_id, amount_picousd)


def signed_picousd(entry: Entry) -> int:
    """What it added to the balance."""
    return int(entry.amount_picousd) * (-1 if entry.kind == "reversal" else 1)


def page(connection: Connection, tenant_id: str, before: int | None, limit: int) -> Sequence[Entry]:
    """Newest first. Each has a `position` among the tenant's own, which tells nothing of others."""
    position = func.row_number().over(order_by=entries.c.sequence).label("position")
    own = select(entries, position).filter_by(tenant_id=tenant_id).where(IS_TRANSFER).subquery()
    query = select(own).order_by(own.c.position.desc()).limit(limit)
    return connection.execute(
        query if before is None else query.where(own.c.position < before)
    ).all()


def refunded(connection: Connection, tenant_ids: Mapping[str, str]) -> Counter[str]:
    """By request id, as are the `tenant_ids`."""
    sums: Counter[str] = Counter()
    query = select(*entries.c["request_id", "amount_picousd"]).where(
        IS_REFUND,
        entries.c.tenant_id.in_({*tenant_ids.values()}),
        entries.c.request_id.in_(list(tenant_ids)),
    )
    for request_id, amount_picousd in connection.execute(query):
        sums[request_id] += amount_picousd
    return sums


def _undo(
    connection: Connection,
    tenant_id: str,
    kind: Literal["refund", "reversal"],
    id: str,
    original_id: str,
    amount_picousd: int | None,
) -> int:
    account, (original, column) = accounts.lock(connection, tenant_id), UNDOES[kind]
    earlier = _earlier(connection, tenant_id, kind, id, amount_picousd, original_id)
    if earlier is not None and amount_picousd is not None:
        return earlier
    amounts = select(entries.c.amount_picousd).filter_by(tenant_id=tenant_id)
    whole = connection.scalar(amounts.filter_by(kind=original, id=original_id))
    if whole is None:
        missing = "No request {!r} was charged." if kind == "refund" else "There is no credit {!r}."
        raise NotFound(missing.format(original_id), param=column)
    undone = amounts.where(IS_TRANSFER, entries.c[column] == original_id)
    left = whole - sum(connection.scalars(undone))
    if earlier is not None:
        if left:  # so the earlier one was not for all that was left
            raise Conflict(
                f"The {kind} {id!r} was already made, for {format_usd(earlier)} USD. Give the "
                f"{kind} of the other {format_usd(left)} a new id."
            )
        return earlier
    amount_picousd = left if amount_picousd is None else amount_picousd
    if not 0 < amount_picousd <= left:
        raise InvalidInput(
            f"A {kind} must be more than 0, and {format_usd(left)} USD is left of this {original}.",
            param="amount",
        )
    _add(connection, account, kind, id, amount_picousd, **{column: original_id})
    return amount_picousd


def _earlier(
    connection: Connection,
    tenant_id: str,
    kind: str,
    id: str,
    amount_picousd: int | None,
    original_id: str | None = None,
) -> int | None:
    """The amount of the entry that this one repeats, if there is one."""
    query = select(entries).filter_by(tenant_id=tenant_id, kind=kind, id=id)
    entry = connection.execute(query).first()
    if entry is None:
        return None
    undone = entry.request_id or entry.credit_id
    if amount_picousd not in (None, entry.amount_picousd) or original_id != undone:
        of = f" of {undone}" if undone else ""
        raise Conflict(
            f"The {kind} {id!r} was already made, for {format_usd(entry.amount_picousd)} USD{of}. "
            f"Give a new {kind} a new id."
        )
    return int(entry.amount_picousd)


def _add(
    connection: Connection, account: Account, kind: str, id: str, amount_picousd: int, **undone: str
) -> None:
    if kind == "reversal":
        account.balance_picousd -= amount_picousd
        account.overdraft_picousd = max(0, account.held_picousd - account.balance_picousd)
    else:
        account.balance_picousd += amount_picousd
    if account.balance_picousd > MAX_BALANCE_PICOUSD:
        raise InvalidInput(
            f"A balance can be at most {limits.MAX_BALANCE_USD:,} USD. Add the rest once some "
            "of it has been spent."
        )
    if account.held_picousd - account.balance_picousd > MAX_BALANCE_PICOUSD and kind == "reversal":
        raise InvalidInput(f"A debt can be at most {limits.MAX_BALANCE_USD:,} USD.", param="amount")
    now = time.time()
    entry = entries.insert().values(
        **SIDES[kind],
        **undone,
        id=id,
        tenant_id=account.tenant_id,
        amount_picousd=amount_picousd,
        day=account.day(now),
        created_at=now,
    )
    connection.execute(entry)
    accounts.save(connection, account)
