"""How much a call may hold: the least that its tenant's terms and its key's budget leave."""

from datetime import date
from typing import NamedTuple

from sqlalchemy import Connection

from sublet.billing import accounts, budgets
from sublet.billing.accounts import Account
from sublet.billing.budgets import Budget
from sublet.billing.money import MAX_BALANCE_PICOUSD, format_usd
from sublet.errors import CreditHeld, InsufficientQuota, SubletError


class Cap(NamedTuple):
    name: str
    cure: str
    left_picousd: int
    held_picousd: int

    @property
    def free_picousd(self) -> int:
        return max(0, self.left_picousd - self.held_picousd)

    def is_crowded_by(self, amount_picousd: int) -> bool:
        """Whether over half would be held. A call that is alone may hold it all."""
        return (
            self.held_picousd > 0 and 2 * (self.held_picousd + amount_picousd) > self.left_picousd
        )


class Caps:
    """For a group of holds whose accounts are locked. It counts those not yet written."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._budgets: dict[str, Budget | None] = {}
        self._spent_picousd: dict[str, int] = {}

    def of(self, account: Account, key_id: str, month: date) -> list[Cap]:
        balance, held, id = account.balance_picousd, account.held_picousd, account.tenant_id
        if account.monthly_limit_picousd is None:
            caps = [Cap("your balance", "Add credit", balance, held)]
        else:
            if id not in self._spent_picousd:
                self._spent_picousd[id] = budgets.spent_by_tenant(self._connection, id, month)
            left = account.monthly_limit_picousd - self._spent_picousd[id]
            caps = [
                Cap("the rest of your monthly limit", "Have it raised", max(0, left), held),
                Cap("the most that you may yet owe", "Pay", balance + MAX_BALANCE_PICOUSD, held),
            ]
        if key_id not in self._budgets:
            self._budgets[key_id] = budgets.find(self._connection, key_id, month)
        if budget := self._budgets[key_id]:
            left = max(0, budget.amount_picousd - budget.spent_picousd)
            caps.append(Cap("the rest of this key's budget", "Raise it", left, budget.held_picousd))
        return caps

    def hold(self, account: Account, key_id: str, amount_picousd: int) -> None:
        account.held_picousd += amount_picousd
        if budget := self._budgets[key_id]:
            budget.held_picousd += amount_picousd


class Funds(NamedTuple):
    """What a key may spend, as a call arrives."""

    caps: list[Cap]
    low_picousd: int | None  # its tenant's own threshold

    @property
    def left_picousd(self) -> int:
        return min(cap.left_picousd for cap in self.caps)

    def is_low(self, worst_picousd: int, default_picousd: int) -> bool:
        """Whether a call that costs this much would leave less than the threshold."""
        low_picousd = default_picousd if self.low_picousd is None else self.low_picousd
        return self.left_picousd - worst_picousd < low_picousd

    def check(self, least_picousd: int) -> None:
        """Refuse a call that could not pay for one token, before any work goes into its cost."""
        for name, cure, left_picousd, _ in self.caps:
            if left_picousd < least_picousd:
                left = format_usd(left_picousd)
                raise InsufficientQuota(f"No token can be paid for: {name} is {left}. {cure}.")


def funds(connection: Connection, tenant_id: str, key_id: str, now: float) -> Funds:
    account = accounts.get(connection, tenant_id)
    caps = Caps(connection).of(account, key_id, account.month(now))
    return Funds(caps, account.low_credit_picousd)


def refusal(caps: list[Cap], needed_picousd: int) -> SubletError:
    """It invites a retry only if nothing but other calls' holds is in the way."""
    tightest = min(caps, key=lambda cap: (cap.left_picousd >= needed_picousd, cap.free_picousd))
    name, cure, left, held = tightest
    cause = f"This call may cost {format_usd(needed_picousd)} USD, and {name} is {format_usd(left)}"
    if needed_picousd > left:
        return InsufficientQuota(f"{cause}. {cure}, or ask for fewer tokens.")
    return CreditHeld(
        f"{cause}, of which running calls hold {format_usd(held)}. Try again when they have "
        f"ended, {cure.lower()}, or ask for fewer tokens."
    )
