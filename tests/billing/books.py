"""Short ways to put money through the ledger."""

import time
from datetime import UTC, datetime

from sublet.billing import holds
from sublet.billing.holds import Ending, Hold
from sublet.billing.ledger import Ledger
from sublet.billing.usage import Usage
from sublet.errors import Conflict, CreditHeld, InsufficientQuota, InvalidInput, NotFound
from sublet.platform.tenants import tenants


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def read(database, query, *args):
    with database.reading() as connection:
        return query(connection, *args)


def write(database, change, *args):
    with database.writing() as connection:
        return change(connection, *args)


def new_tenant(database, credit_picousd, name="acme"):
    return write(database, tenants.create, name, tenants.Allowance(), credit_picousd).id


def hold(id, tenant_id, amount, at_least=None, key="k"):
    amounts = {"amount_picousd": amount, "at_least_picousd": at_least}
    return Hold(id=id, tenant_id=tenant_id, key_id=key, target_id="t", **amounts)


def used(cost, cached=0, **fields):
    tokens = {"input_tokens": 1, "cached_tokens": cached, "output_tokens": 2}
    return Usage(**{"key_id": "k", "model": "m"} | fields, cost_picousd=cost, **tokens)


def charge(database, id, tenant_id, cost, now=None, **fields):
    both = [hold(id, tenant_id, cost), Ending(id, "posted", used(cost, **fields))]
    assert write(database, holds.apply, both, "gone", now or time.time()) == [cost, None]


async def started(database, seat="a", journal_folder=None):
    ledger = Ledger(database, seat, journal_folder)
    await ledger.start()
    return ledger


async def outcome(operation):
    try:
        return await operation
    except (Conflict, CreditHeld, InsufficientQuota, InvalidInput, NotFound) as error:
        return type(error)
