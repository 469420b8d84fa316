"""A tenant's month, in UTC, written down once and never changed."""

from collections.abc import Iterator
from datetime import date, timedelta
from typing import Any

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection, ScalarSelect, func, or_, select

from sublet.billing import accounts, reports
from sublet.billing.accounts import IS_TRANSFER, utc_day
from sublet.billing.money import format_multiplier, format_price, format_usd, round_to_cents
from sublet.billing.transfers import signed_picousd
from sublet.errors import NotFound
from sublet.store.database import Database
from sublet.store.tables import ledger as tables
from sublet.store.tables.ledger import daily_usage, entries, invoices
from sublet.store.tables.tenancy import tenants

FORMAT = 1
GRACE_S = 3600.0  # for gateways whose clocks lag, and for journals


class Rate(msgspec.Struct, frozen=True, kw_only=True):
    """The part of a line that was charged at one set of prices."""

    requests: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    amount: str
    price_input: str
    price_cached: str
    price_output: str
    price_multiplier: str


class Line(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    tier: str
    requests: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    amount: str
    rates: list[Rate] = []  # the first release stored none


class Transfer(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    day: date
    request_id: str | None  # of a refund
    amount: str
    credit_id: str | None = None  # of a reversal, whose amount is negative


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """Amounts are exact, but for `total`."""

    format: int
    number: str
    tenant: str
    month: str
    issued_at: int
    currency: str
    opening_balance: str
    credited: str
    charged: str
    refunded: str
    closing_balance: str
    total: str  # charges less refunds, rounded to cents
    final: bool = True  # false for a month that is not closed yet


class Invoice(Summary, frozen=True, kw_only=True):
    lines: list[Line]
    refunds: list[Transfer]
    credits: list[Transfer]


Rates = dict[tuple[str, str], list[Rate]]  # by model and tier


def close_months(database: Database, now: float) -> int:
    """Invoice every month that is over and had any entry. Gives how many this call made.

    Any number may run at once: each decides under the lock of the tenant's account.
    """
    before = _open_month(now)
    due = select(tables.accounts.c.tenant_id).where(or_(*(day < before for day in _first_days())))
    with database.reading() as connection:
        tenant_ids = connection.scalars(due).all()
    made = 0
    for tenant_id in tenant_ids:
        with database.reading() as connection:  # as no call of the tenant's must wait for this
            month = (before - timedelta(1)).replace(day=1)
            rates = {month: _rates(connection, tenant_id, month)}
        with database.writing(serial=False) as connection:
            made += _close(connection, tenant_id, before, now, rates)
    return made


def get(connection: Connection, tenant_id: str, month: date) -> Invoice:
    stored = select(invoices.c.document).filter_by(tenant_id=tenant_id, month=month)
    if document := connection.scalar(stored):
        return msgspec.json.decode(document, type=Invoice)
    raise NotFound(
        f"There is no invoice for {month:%Y-%m}. A month that had any charge, credit or refund is "
        "invoiced about an hour after its end, in UTC. Ask for `current` to see this one so far."
    )


def so_far(connection: Connection, tenant_id: str, now: float) -> Invoice:
    """This month as it stands."""
    month = accounts.get(connection, tenant_id).month(now)
    name = connection.execute(select(tenants.c.name).filter_by(id=tenant_id)).scalar_one()
    return replace(_draw_up(connection, tenant_id, name, month, now), final=False)


def page(connection: Connection, tenant_id: str, after: date, limit: int) -> list[Summary]:
    own = select(invoices.c.document).filter_by(tenant_id=tenant_id)
    found = connection.scalars(own.where(invoices.c.month > after).order_by("month").limit(limit))
    return [msgspec.json.decode(document, type=Summary) for document in found]


def differences(connection: Connection) -> Iterator[str]:
    """Draws each invoice up again, and names those that come out otherwise."""
    for row in connection.execute(select(invoices)).all():
        stored = msgspec.json.decode(row.document, type=Invoice)
        again = _draw_up(connection, row.tenant_id, stored.tenant, row.month, stored.issued_at)
        if not any(line.rates for line in stored.lines):
            again = replace(again, lines=[replace(line, rates=[]) for line in again.lines])
        if stored != again:
            yield f"The invoice {stored.number} differs from the ledger."


def _open_month(now: float) -> date:
    return utc_day(now - GRACE_S).replace(day=1)


def _first_days() -> list[ScalarSelect[date]]:
    """An account's first day that is not invoiced: of usage, and of credits and refunds."""
    account = tables.accounts.c
    return [
        select(func.min(table.c.day))
        .where(table.c.tenant_id == account.tenant_id, table.c.day >= account.open_day, *which)
        .scalar_subquery()
        for table, which in ((daily_usage, []), (entries, [IS_TRANSFER]))
    ]


def _close(
    connection: Connection, tenant_id: str, before: date, now: float, rates: dict[date, Rates]
) -> int:
    account, made = accounts.lock(connection, tenant_id), 0
    own = select(invoices.c.document).filter_by(tenant_id=tenant_id)
    last = connection.scalar(own.order_by(invoices.c.month.desc()).limit(1))
    # Once a month, or a clock far ahead of the gateways' would close another month at each look.
    if last and _open_month(msgspec.json.decode(last, type=Summary).issued_at) == before:
        return 0
    name = connection.execute(select(tenants.c.name).filter_by(id=tenant_id)).scalar_one()
    firsts = select(*_first_days()).where(tables.accounts.c.tenant_id == tenant_id)
    while (first := min(filter(None, connection.execute(firsts).one()), default=before)) < before:
        month = first.replace(day=1)
        invoice = _draw_up(connection, tenant_id, name, month, now, rates.get(month))
        document = msgspec.json.encode(invoice).decode()
        row = {"tenant_id": tenant_id, "month": month, "document": document}
        connection.execute(invoices.insert(), row)
        account.open_day = _next(month)
        accounts.save(connection, account)
        made += 1
    return made


def _draw_up(
    connection: Connection,
    tenant_id: str,
    name: str,
    month: date,
    now: float,
    rates: Rates | None = None,
) -> Invoice:
    """`rates` were read earlier, and are read again if a charge has come since."""
    last_day = _next(month) - timedelta(1)
    used = reports.groups(
        connection, reports.Selection(tenant_id, month, last_day), ("model", "tier")
    )
    rated = sum(rate.requests for some in (rates or {}).values() for rate in some)
    if rates is None or rated != sum(totals.requests for totals in used.values()):
        rates = _rates(connection, tenant_id, month)
    earlier = reports.Selection(tenant_id, last_day=month - timedelta(1))
    opening = -reports.totals(connection, earlier).cost_picousd
    sums = {"credit": 0, "refund": 0}
    transfers: dict[str, list[Transfer]] = {"credit": [], "refund": []}
    own = select(entries).filter_by(tenant_id=tenant_id).where(IS_TRANSFER)
    for entry in connection.execute(
        own.where(entries.c.day <= last_day).order_by("day", "sequence")
    ):
        if entry.day < month:
            opening += signed_picousd(entry)
            continue
        kind = "refund" if entry.kind == "refund" else "credit"
        sums[kind] += signed_picousd(entry)
        undone = {"request_id": entry.request_id, "credit_id": entry.credit_id}
        amount = format_usd(signed_picousd(entry))
        transfers[kind].append(Transfer(id=entry.id, day=entry.day, amount=amount, **undone))
    charged = sum(totals.cost_picousd for totals in used.values())
    return Invoice(
        format=FORMAT,
        number=f"{name}-{month:%Y-%m}",
        tenant=name,
        month=f"{month:%Y-%m}",
        issued_at=int(now),
        currency="USD",
        opening_balance=format_usd(opening),
        credited=format_usd(sums["credit"]),
        charged=format_usd(charged),
        refunded=format_usd(sums["refund"]),
        closing_balance=format_usd(opening + sums["credit"] + sums["refund"] - charged),
        total=format_usd(round_to_cents(charged - sums["refund"])),
        lines=[
            Line(model=model, tier=tier, **_counts(totals), rates=rates.get((model, tier), []))
            for (model, tier), totals in used.items()
        ],
        refunds=transfers["refund"],
        credits=transfers["credit"],
    )


def _rates(connection: Connection, tenant_id: str, month: date) -> Rates:
    """This reads every record of the month."""
    selection = reports.Selection(tenant_id, month, _next(month) - timedelta(1))
    by = (
        "model",
        "tier",
        "input_picousd",
        "cached_picousd",
        "output_picousd",
        "multiplier_percent",
    )
    rates: Rates = {}
    for (model, tier, *prices, percent), totals in reports.groups(
        connection, selection, by
    ).items():
        input, cached, output = map(format_price, prices)
        rate = Rate(
            **_counts(totals),
            price_input=input,
            price_cached=cached,
            price_output=output,
            price_multiplier=format_multiplier(percent),
        )
        rates.setdefault((model, tier), []).append(rate)
    return rates


def _counts(totals: reports.Totals) -> dict[str, Any]:
    counts = msgspec.structs.asdict(totals)
    amount = format_usd(counts.pop("cost_picousd"))
    return counts | {"amount": amount}


def _next(month: date) -> date:
    return (month + timedelta(31)).replace(day=1)
