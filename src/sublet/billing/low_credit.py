"""The tenants that will soon be unable to pay for a call."""

from typing import NamedTuple

from sqlalchemy import Connection, case, func, select

from sublet.billing.accounts import utc_day
from sublet.billing.money import parse_usd
from sublet.settings import Settings
from sublet.store.tables.ledger import accounts, monthly_spending
from sublet.store.tables.tenancy import tenants


class Low(NamedTuple):
    tenant_id: str
    tenant: str
    left_picousd: int  # of its balance, or of its monthly limit
    threshold_picousd: int
    monthly_limit_picousd: int | None


def default_picousd(settings: Settings) -> int:
    return parse_usd(settings.low_credit.strip(), "SUBLET_LOW_CREDIT")


def find(connection: Connection, default_picousd: int, now: float) -> list[Low]:
    """The lowest first. A tenant that never had credit has not run low."""
    account, months = accounts.c, monthly_spending.c
    spent = select(func.coalesce(func.sum(months.spent_picousd), 0)).where(
        months.tenant_id == account.tenant_id, months.month == utc_day(now).replace(day=1)
    )
    limit = account.monthly_limit_picousd
    left = case((limit.is_(None), account.balance_picousd), else_=limit - spent.scalar_subquery())
    threshold = func.coalesce(account.low_credit_picousd, default_picousd)
    query = select(account.tenant_id, tenants.c.name, left.label("left"), threshold, limit).where(
        tenants.c.id == account.tenant_id,
        tenants.c.status == "active",
        (account.records > 0) | (account.balance_picousd != 0),
        left < threshold,
    )
    rows = connection.execute(query.order_by("left"))
    return [Low(id, name, int(left), *terms) for id, name, left, *terms in rows]
