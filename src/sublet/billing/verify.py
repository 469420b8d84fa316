"""Recomputes what is stored for speed from what is append-only, and reports any difference."""

import itertools
from collections import Counter
from collections.abc import Iterator

import msgspec
from sqlalchemy import Connection, and_, func, or_, select

from sublet.billing import invoices
from sublet.billing.holds import IS_OPEN
from sublet.billing.money import MAX_BALANCE_PICOUSD, format_usd, join_halves, sum_halves
from sublet.billing.usage import GROUP, SUMMED
from sublet.store.tables.ledger import (
    accounts,
    daily_usage,
    entries,
    holds,
    monthly_spending,
    usage_records,
)
from sublet.store.tables.tenancy import tenants

MAX_PROBLEMS = 100


class VerifyReport(msgspec.Struct, frozen=True, kw_only=True):
    ok: bool
    problems: list[str]
    entries: int
    open_holds: int
    credited: str  # USD, over all tenants; it equals the next two together
    charged: str  # less refunds
    balance: str


def verify(connection: Connection) -> VerifyReport:
    net: Counter[tuple[str, str]] = Counter()
    sides = entries.c["tenant_id", "debit_account", "credit_account"]
    flows = select(*sides, *sum_halves(entries.c.amount_picousd)).group_by(*sides)
    for tenant_id, debited, credited, *halves in connection.execute(flows):
        net[tenant_id, debited] -= join_halves(*halves)
        net[tenant_id, credited] += join_halves(*halves)
    totals: Counter[str] = Counter()
    for (_, account), amount in net.items():
        totals[account] += amount
    found = itertools.chain(
        _balances(connection, net),
        _charges(connection),
        _roll_ups(connection),
        _spending(connection),
        _feeds(connection),
        invoices.differences(connection),
    )
    problems = list(itertools.islice(found, MAX_PROBLEMS))
    return VerifyReport(
        ok=not problems,
        problems=problems,
        entries=connection.execute(select(func.count()).select_from(entries)).scalar_one(),
        open_holds=open_holds(connection),
        credited=format_usd(-totals["funding"]),
        charged=format_usd(totals["revenue"]),
        balance=format_usd(totals["wallet"]),
    )


def open_holds(connection: Connection) -> int:
    return connection.execute(select(func.count()).select_from(holds).where(IS_OPEN)).scalar_one()


def _balances(connection: Connection, net: Counter[tuple[str, str]]) -> Iterator[str]:
    held: Counter[str] = Counter()
    for hold in connection.execute(select(holds).where(IS_OPEN)):
        held[hold.tenant_id] += hold.amount_picousd
    for row in connection.execute(select(accounts, tenants.c.name).join(tenants)):
        for what, stored, recomputed in (
            ("balance", row.balance_picousd, net[row.tenant_id, "wallet"]),
            ("held amount", row.held_picousd, held[row.tenant_id]),
        ):
            if stored != recomputed:
                yield (
                    f"The stored {what} of {row.name} is {format_usd(stored)} USD, and the "
                    f"ledger gives {format_usd(recomputed)}."
                )


def _charges(connection: Connection) -> Iterator[str]:
    """Posted holds, charges and usage records must match one to one."""
    charge = and_(entries.c.id == holds.c.id, entries.c.kind == "charge")
    matches = and_(
        entries.c.amount_picousd == usage_records.c.cost_picousd,
        entries.c.amount_picousd <= holds.c.amount_picousd,
        entries.c.day == usage_records.c.day,
        entries.c.tenant_id == holds.c.tenant_id,
        usage_records.c.tenant_id == holds.c.tenant_id,
    )
    is_posted = holds.c.state == "posted"
    has_trace = or_(entries.c.id.is_not(None), usage_records.c.request_id.is_not(None))
    mismatched = (
        select(holds.c.id)
        .select_from(holds.outerjoin(entries, charge).outerjoin(usage_records))
        .where(or_(is_posted & matches.is_not(True), ~is_posted & has_trace))
    )
    for id in connection.scalars(mismatched):
        yield f"The hold, charge and usage record of {id} do not agree."
    unheld = select(entries.c.id).filter_by(kind="charge").except_(select(holds.c.id))
    for id in connection.scalars(unheld):
        yield f"The charge {id} has no hold."


def _roll_ups(connection: Connection) -> Iterator[str]:
    group = usage_records.c[GROUP]
    sums = (func.sum(usage_records.c[name]) for name in SUMMED)
    recomputed = select(*group, func.count(), *sums).group_by(*group)
    stored = select(*daily_usage.c[(*GROUP, "requests", *SUMMED)])
    differing = {
        (row.tenant_id, row.day, row.model)
        for query in (recomputed.except_(stored), stored.except_(recomputed))
        for row in connection.execute(query)
    }
    for tenant_id, day, model in sorted(differing):
        name = connection.scalar(select(tenants.c.name).filter_by(id=tenant_id))
        yield f"The roll-up of {name} for {model} on {day} differs from its usage records."


def _spending(connection: Connection) -> Iterator[str]:
    summed: Counter[tuple[object, ...]] = Counter()
    days = select(*daily_usage.c["tenant_id", "day", "key_id", "cost_picousd"])
    for tenant_id, day, key_id, cost in connection.execute(days):
        summed[tenant_id, day.replace(day=1), key_id] += cost
    stored = {tuple(row[:-1]): row[-1] for row in connection.execute(select(monthly_spending))}
    for who in summed.keys() | stored.keys():
        if stored.get(who) != min(summed[who], MAX_BALANCE_PICOUSD):
            yield f"The spending of the key {who[2]} in {who[1]:%Y-%m} differs from its usage."


def _feeds(connection: Connection) -> Iterator[str]:
    count, last = connection.execute(select(func.count(), func.max(usage_records.c.position))).one()
    if count != (last or 0):
        yield f"The feed has {count} usage records, and ends at {last}."
    own = select(func.count()).where(usage_records.c.tenant_id == accounts.c.tenant_id)
    named = select(tenants.c.name).join_from(accounts, tenants)
    for name in connection.scalars(named.where(accounts.c.records != own.scalar_subquery())):
        yield f"The feed of {name} has a gap."
