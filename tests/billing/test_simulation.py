"""Seeded runs of two gateways beside a model, with retries, outages, crashes and clock jumps."""

import asyncio
import contextlib
import random
import time
from collections import Counter
from datetime import date
from types import SimpleNamespace

import pytest

from sublet.billing import accounts, budgets, invoices, leases, transfers, usage
from sublet.billing.money import format_usd
from sublet.billing.verify import verify
from sublet.errors import (
    Conflict,
    CreditHeld,
    InsufficientQuota,
    InvalidInput,
    NotFound,
    Unavailable,
)
from sublet.platform.tenants import keys
from tests.billing.books import at, hold, new_tenant, outcome, read, started, used, write

STEPS = 120


class Model:
    """The rules once more, with nothing stored that can be added up. A month is a number."""

    def __init__(self):
        self.month, self.closed_in = 1, {}
        self.holds, self.transfers, self.limits, self.budgets, self.invoices = {}, {}, {}, {}, {}

    def booking_month(self, tenant):
        return max([self.month, *(month + 1 for owner, month in self.invoices if owner == tenant)])

    def total(self, field, **match):
        rows = [*self.holds.values(), *self.transfers.values()]
        return sum(row.get(field, 0) for row in rows if match.items() <= row.items())

    def balance(self, tenant):
        came, went = (self.total(field, tenant=tenant) for field in ("added", "cost"))
        return came - went, self.total("amount", tenant=tenant, state="open")

    def credit(self, tenant, id, amount):
        row = {"tenant": tenant, "added": amount, "month": self.booking_month(tenant)}
        return None if self.transfers.setdefault((tenant, id), row)["added"] == amount else Conflict

    def refund(self, tenant, id, request, amount):
        if earlier := self.transfers.get((tenant, id)):
            is_whole = self.holds[earlier["of"]]["cost"] == self.total("added", of=earlier["of"])
            same = earlier["of"] == request and (amount == earlier["added"] if amount else is_whole)
            return earlier["added"] if same else Conflict
        charged = self.holds.get(request, {})
        if (charged.get("tenant"), charged.get("state")) != (tenant, "posted"):
            return NotFound
        left = charged["cost"] - self.total("added", of=request)
        if not 0 < (amount := amount or left) <= left:
            return InvalidInput
        row = {"tenant": tenant, "of": request, "month": self.booking_month(tenant)}
        self.transfers[tenant, id] = row | {"added": amount, "refunded": amount}
        return amount

    def hold(self, seat, id, tenant, key, amount, least):
        if earlier := self.holds.get(id):
            same = earlier["key"] == key and least <= earlier["amount"] <= amount
            return earlier["amount"] if same and earlier["state"] == "open" else Conflict
        (left, held), month = self.balance(tenant), self.booking_month(tenant)
        if self.limits.get(tenant) is not None:
            left = self.limits[tenant] - self.total("cost", tenant=tenant, month=month)
        caps = [(left, held)]
        if key in self.budgets:
            budget, period = self.budgets[key]
            spent = self.total("cost", key=key, **({"month": month} if period == "month" else {}))
            caps.append((budget - spent, self.total("amount", key=key, state="open")))
        amount = max(0, min(amount, *(left - held for left, held in caps)))
        if amount < least:
            return InsufficientQuota if any(left < least for left, _ in caps) else CreditHeld
        terms = {"seat": seat, "tenant": tenant, "key": key, "amount": amount}
        self.holds[id] = terms | {"state": "open"}
        return amount

    def end(self, id, cost):
        """A cost of None voids."""
        if (row := self.holds.get(id)) is None:
            return NotFound
        if cost is None and row["state"] == "open":
            row["state"] = "voided"
        if cost is not None and row["state"] in ("open", "expired") and cost <= row["amount"]:
            row |= {"state": "posted", "cost": cost, "month": self.booking_month(row["tenant"])}
        return None if row.get("cost") == cost else Conflict

    def crash(self, seat):
        for row in self.holds.values():
            if (row["seat"], row["state"]) == (seat, "open"):
                row["state"] = "expired"

    def close(self):
        rows = [*self.holds.values(), *self.transfers.values()]
        due = {(r["tenant"], r["month"]) for r in rows if r.get("month", 99) < self.month}
        due = {
            who for who in due - self.invoices.keys() if self.closed_in.get(who[0]) != self.month
        }
        self.closed_in |= {tenant: self.month for tenant, _ in due}
        self.invoices |= {who: self.sums(*who) for who in due}
        return len(due)

    def sums(self, tenant, month):
        return [self.total(field, tenant=tenant, month=month) for field in ("cost", "refunded")]


class Run:
    def __init__(self, database, folder, seed):
        self.database, self.folder = database, folder
        self.rng, self.model, self.seen = random.Random(seed), Model(), Counter()
        self.tenants = [new_tenant(database, 0, name) for name in "xyz"]
        self.keys = [
            (tenant, write(database, keys.create, tenant, name)[0].id)
            for tenant in self.tenants
            for name in "ab"
        ]
        self.ledgers, self.fault = {}, None

    def now(self):
        return at(f"2030-{self.model.month:02}-15")

    @contextlib.contextmanager
    def writing(self, **options):
        """The database as the gateways have it: it may be away, or lose a commit's answer."""
        if self.fault == "away":
            raise Unavailable("Away.")
        with self.database.writing(**options) as connection:
            yield connection
        if self.fault == "unanswered":
            raise Unavailable("No answer.")

    async def start(self, seat):
        self.model.crash(seat)
        if seat in self.ledgers:
            self.ledgers[seat]._renewing.cancel()
        gateways_own = SimpleNamespace(writing=self.writing, check_disk=lambda: None)
        self.ledgers[seat] = await started(gateways_own, seat, self.folder / seat)

    def usage(self, id, cost):
        return used(cost, key_id=self.model.holds.get(id, {}).get("key", ""))

    async def manage(self):
        rng, model, (tenant, key) = self.rng, self.model, self.rng.choice(self.keys)
        change, what = self.database.write, rng.random()
        if what < 0.3:
            credit = (tenant, str(rng.randrange(30)), rng.choice([3, 9]))
            assert await outcome(change(transfers.credit, *credit)) == model.credit(*credit)
        elif what < 0.55:
            paid = [id for id, h in model.holds.items() if h["tenant"] == tenant and h.get("cost")]
            request = rng.choice([*paid[-3:], "0"])
            refund = (tenant, f"r{rng.randrange(12)}", request, rng.choice([None, 1, 2]))
            assert await outcome(change(transfers.refund, *refund)) == model.refund(*refund)
        elif what < 0.63:
            model.limits[tenant] = rng.choice([None, 8, 20])
            await change(accounts.set_terms, tenant, model.limits[tenant])
        elif what < 0.7:
            model.budgets[key] = rng.choice([(5, "month"), (15, "total")])
            await change(budgets.put, tenant, key, *model.budgets[key])
        elif what < 0.85:
            model.month = min(11, max(1, model.month + rng.choice([-2, 1, 1, 2])))
        else:
            assert invoices.close_months(self.database, self.now()) == model.close()

    async def call(self, step, seat):
        rng, model, ledger, pairs = self.rng, self.model, self.ledgers[seat], []
        for _ in range(rng.randrange(5)):
            id, (tenant, key) = str(2 * step + rng.randrange(6)), rng.choice(self.keys)
            amount = rng.randrange(6)
            least = rng.choice([amount, amount // 2])
            expected = model.hold(seat, id, tenant, key, amount, least)
            pairs.append((ledger.hold(hold(id, tenant, amount, least, key)), expected))
        for _ in range(rng.randrange(6)):
            id, cost = str(2 * step + rng.randrange(-6, 6)), rng.choice([None, 0, 1, 2, 4])
            self.seen["late"] += bool(cost) and model.holds.get(id, {}).get("state") == "expired"
            operation = ledger.void(id) if cost is None else ledger.post(id, self.usage(id, cost))
            pairs.append((operation, model.end(id, cost)))
        outcomes = await asyncio.gather(*(outcome(operation) for operation, _ in pairs))
        assert outcomes == [expected for _, expected in pairs]
        self.seen.update(outcomes)

    async def outage(self, step, seat):
        """Running calls end and new ones are refused. The gateway may then restart."""
        ledger, self.fault = self.ledgers[seat], self.rng.choice(["away", "unanswered"])
        for id, row in self.model.holds.items():
            if (row["seat"], row["state"]) == (seat, "open") and self.rng.random() < 0.7:
                await ledger.post(id, self.usage(id, row["amount"]))
                self.model.end(id, row["amount"])
                self.seen["journalled"] += 1
        with pytest.raises(Unavailable):
            await ledger.hold(hold(f"refused {step}", self.tenants[0], 1))
        if self.rng.random() < 0.5:
            await self.start(seat)
        self.fault = None
        await self.ledgers[seat].refresh()

    async def run(self):
        for seat in "ab":
            await self.start(seat)
        for step in range(STEPS):
            seat, luck = self.rng.choice("ab"), self.rng.random()
            await self.manage()
            await self.call(step, seat)
            if luck < 0.1:
                await self.start(seat)
            elif luck < 0.2:
                await self.outage(step, seat)
            tenant = self.rng.choice(self.tenants)
            assert read(self.database, accounts.balance, tenant) == self.model.balance(tenant)


@pytest.mark.parametrize("seed", range(2))
def test_the_ledger_agrees_with_an_independent_model(database, tmp_path, monkeypatch, seed):
    run = Run(database, tmp_path, seed)
    clock = SimpleNamespace(time=run.now, monotonic=time.monotonic)
    for module in ("transfers", "budgets", "ledger"):
        monkeypatch.setattr(f"sublet.billing.{module}.time", clock)
    for name in ("RENEW_S", "STALE_S", "LAPSE_S"):
        monkeypatch.setattr(leases, name, 3600)
    asyncio.run(run.run())

    model, report = run.model, read(database, verify)
    assert all(run.seen[each] for each in ("late", "journalled", CreditHeld, InsufficientQuota))
    assert model.total("refunded") and model.invoices and not list(tmp_path.glob("?/*"))
    assert report.problems == []
    assert report.charged == format_usd(model.total("cost") - model.total("refunded"))
    fed = [record.request_id for record in read(database, usage.feed, None, 0, 1000)]
    assert sorted(fed) == sorted(id for id, row in model.holds.items() if "cost" in row)
    for (tenant, month), sums in model.invoices.items():
        invoice = read(database, invoices.get, tenant, date(2030, month, 1))
        assert sums == model.sums(tenant, month)
        assert [invoice.charged, invoice.refunded] == list(map(format_usd, sums))
