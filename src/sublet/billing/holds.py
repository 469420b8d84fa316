"""The ledger's rules for a call's money: held first, then posted, voided or expired, once.

A group of operations locks its accounts, is decided in memory, and is written in a fixed number
of statements. Refusals are returned, not raised, since others share the transaction.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy import Connection, String, bindparam, func, select, union

from sublet.billing import accounts, caps, usage
from sublet.billing.accounts import Account
from sublet.billing.budgets import IS_OPEN as IS_OPEN
from sublet.billing.usage import Charge, Usage
from sublet.errors import Conflict, CreditHeld, NotFound, SubletError
from sublet.store.prepared import Prepared
from sublet.store.tables import ledger as tables
from sublet.store.tables.ledger import holds

# Built once: building a statement costs more than running it.
_TENANT = tables.accounts.c.tenant_id
_NAMED = holds.c.id.in_(bindparam("holds", expanding=True))
_LOCK = accounts.locking(
    _TENANT.in_(
        union(
            select(_TENANT).where(_TENANT.in_(bindparam("tenants", expanding=True))),
            select(holds.c.tenant_id).where(_NAMED),
        )
    )
)
_KNOWN = select(*holds.c["id", "tenant_id", "key_id", "amount_picousd", "state"])
_FIND = _KNOWN.where(_NAMED)
# A lone call waits for these, and a list of values has its SQL rewritten at each use.
_ONE = holds.c.id == bindparam("hold")
_OWNER = select(holds.c.tenant_id).where(_ONE).scalar_subquery()
_PAYER = func.coalesce(bindparam("tenant", type_=String), _OWNER)
_LOCK_ONE = Prepared(accounts.locking(_PAYER == _TENANT))
_FIND_ONE = Prepared(_KNOWN.where(_ONE))
_OPEN = Prepared(holds.insert())
_END = Prepared(holds.update().where(_ONE))


class Hold(msgspec.Struct, frozen=True, kw_only=True):
    id: str  # the request's
    tenant_id: str
    key_id: str = ""
    target_id: str  # its artifacts are kept while the hold is open
    amount_picousd: int
    at_least_picousd: int | None = None  # take a smaller balance whole, down to this much
    can_wait: bool = False  # so it leaves half of what may be spent to the calls that cannot


class Ending(msgspec.Struct, frozen=True):
    id: str
    state: str  # posted, voided or expired
    usage: Usage | None = None  # when posted
    delivered: Usage | None = None  # what the client has had, and pays for if this is refused
    ended_at: float | None = None  # if that was before now


class _Known(msgspec.Struct):
    id: str
    tenant_id: str
    key_id: str
    amount_picousd: int
    state: str


Operation = Hold | Ending
Outcome = int | SubletError | None  # the amount held, a refusal, or nothing for an ending


def apply(
    connection: Connection, operations: Sequence[Operation], gateway_id: str, now: float
) -> list[Outcome]:
    """Holds go first, so that one can be ended in the group that makes it."""
    group = _Group(connection, operations, gateway_id, now)
    held = iter([group.reserve(each) for each in operations if isinstance(each, Hold)])
    outcomes = [next(held) if isinstance(each, Hold) else group.end(each) for each in operations]
    group.write()
    return outcomes


def end(connection: Connection, endings: list[Ending], now: float) -> list[Outcome]:
    return apply(connection, endings, "", now)


class _Group:
    def __init__(
        self, connection: Connection, operations: Sequence[Operation], gateway_id: str, now: float
    ) -> None:
        self._connection, self._gateway_id, self._now = connection, gateway_id, now
        ids = [each.id for each in operations]
        tenant_ids = list({each.tenant_id for each in operations if isinstance(each, Hold)})
        # The holds are read after the lock, which whoever ends one of them has to take.
        if len(ids) == 1:
            one = {"tenant": next(iter(tenant_ids), None), "hold": ids[0]}
            locked, known = _LOCK_ONE.all(connection, one), _FIND_ONE.all(connection, one)
        else:
            names = {"tenants": tenant_ids, "holds": ids}
            locked, known = (connection.execute(query, names).all() for query in (_LOCK, _FIND))
        self._accounts = {row[0]: Account(*row) for row in locked}
        self._holds = {row.id: _Known(*row) for row in known}
        self._caps = caps.Caps(connection)
        self._opened: list[dict[str, Any]] = []
        self._ended: dict[str, Ending] = {}
        self._charges: list[Charge] = []

    def reserve(self, hold: Hold) -> Outcome:
        most = hold.amount_picousd
        least = most if hold.at_least_picousd is None else hold.at_least_picousd
        if earlier := self._holds.get(hold.id):
            same = (earlier.tenant_id, earlier.key_id) == (hold.tenant_id, hold.key_id)
            if same and earlier.state == "open" and least <= earlier.amount_picousd <= most:
                return earlier.amount_picousd
            return Conflict(f"The hold {hold.id} was already made. It ended, or has other terms.")
        account = self._accounts[hold.tenant_id]
        limits = self._caps.of(account, hold.key_id, account.month(self._now))
        amount = min(most, *(cap.free_picousd for cap in limits))
        if amount < least:
            return caps.refusal(limits, least)
        if hold.can_wait and any(cap.is_crowded_by(amount) for cap in limits):
            return CreditHeld("Running calls hold as much credit as a batch may take.")
        self._caps.hold(account, hold.key_id, amount)
        made = self._holds[hold.id] = _Known(hold.id, hold.tenant_id, hold.key_id, amount, "open")
        terms = {"gateway_id": self._gateway_id, "target_id": hold.target_id}
        self._opened.append(msgspec.structs.asdict(made) | terms | {"created_at": self._now})
        return amount

    def end(self, ending: Ending) -> Outcome:
        hold, used = self._holds.get(ending.id), ending.usage
        if hold is None or hold.tenant_id not in self._accounts:  # made since the lock
            return NotFound(f"There is no hold {ending.id}.")
        # Its gateway was taken for dead, but had done the work: it was cut off, or kept a journal.
        is_late = hold.state == "expired" and used is not None
        if hold.state != "open" and not is_late:
            repeats = self._repeats(hold, used)
            return None if repeats else Conflict(f"The hold {hold.id} was already {hold.state}.")
        if used and used.cost_picousd > hold.amount_picousd:
            return Conflict(f"The charge for {hold.id} is more than its hold.")
        account = self._accounts[hold.tenant_id]
        hold.state, self._ended[hold.id] = ending.state, ending
        account.held_picousd -= 0 if is_late else hold.amount_picousd
        if used:
            account.balance_picousd -= used.cost_picousd
            if is_late:  # others may have spent what it released
                account.overdraft_picousd = max(0, account.held_picousd - account.balance_picousd)
            account.records += 1
            at = self._now if ending.ended_at is None else ending.ended_at
            stamp = (hold.id, hold.tenant_id, account.records, account.day(at), at)
            self._charges.append(Charge(*stamp, used))
        return None

    def write(self) -> None:
        connection = self._connection
        if self._opened:
            _OPEN.run(connection, self._opened)
        if self._ended:
            states = [{"hold": id, "state": each.state} for id, each in self._ended.items()]
            _END.run(connection, states)
        if self._opened or self._ended:
            accounts.save(connection, *self._accounts.values())
        if self._charges:
            usage.record(connection, self._charges)

    def _repeats(self, hold: _Known, used: Usage | None) -> bool:
        """Whether this very ending has already happened."""
        if used is None or hold.state != "posted":
            return used is None and hold.state != "posted"
        if hold.id in self._ended:
            return self._ended[hold.id].usage == used
        stored = usage.find(self._connection, hold.tenant_id, hold.id).usage
        return stored.untagged() == used.untagged()  # its tags may have been deleted
