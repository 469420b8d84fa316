"""Explaining a bill, on each database: finer usage, this month's invoice, reversals, low credit."""

import csv
import io
import time
from datetime import UTC, date, datetime

import pytest
from sqlalchemy.exc import IntegrityError

from sublet import limits
from sublet.billing import invoices, reports
from sublet.billing.accounts import SIDES
from sublet.errors import InvalidInput
from sublet.platform.calls import history
from sublet.platform.tenants import tenants
from sublet.platform.tenants.webhook import Webhook
from sublet.store.database import new_id
from sublet.store.tables.ledger import entries
from tests.billing import books
from tests.support.webhooks import Receiver

CENT = 10**10


def charge(plane, cents, at=None, **fields):
    id = new_id("req")
    books.charge(plane.database, id, plane.read(tenants.get, "acme").id, cents * CENT, at, **fields)
    return id


def test_usage_is_grouped_by_version_user_metadata_and_hour(plane):
    acme, nine = plane.tenant(credit="5"), books.at("2031-03-04T09:00")
    refunded = charge(plane, 1, nine + 3599.9, version=1, user="a,b%", metadata={"team.x": "é"})
    charge(plane, 2, nine + 3600, version=2, user="a,b%", metadata={"other": "1"})
    charge(plane, 4, nine + 1800, version=2)
    charge(plane, 8, nine, model="base", user="ann")
    plane.admin.ok("POST", "tenants/acme/refunds", json={"request_id": refunded, "amount": "0.004"})

    def groups(by, *fields):
        found, query = [], {"group_by": by, "limit": 1}  # which follows every cursor
        while (page := acme.ok("GET", "usage/groups", params=query))["data"]:
            found += page["data"]
            query["after"] = found[-1]["cursor"]
        return [(*(row[name] for name in fields), row["cost"], row["refunded"]) for row in found]

    assert groups("version", "model", "version") == [
        ("base", None, "0.08", "0.00"),
        ("m", 1, "0.01", "0.004"),
        ("m", 2, "0.06", "0.00"),
    ]
    assert {*groups("user", "user")} == {
        (None, "0.04", "0.00"),
        ("a,b%", "0.03", "0.004"),
        ("ann", "0.08", "0.00"),
    }
    assert groups("metadata.team.x", "metadata") == [
        ({"team.x": None}, "0.14", "0.00"),
        ({"team.x": "é"}, "0.01", "0.004"),
    ]
    assert groups("hour", "hour") == [(nine, "0.13", "0.004"), (nine + 3600, "0.02", "0.00")]
    assert groups("day", "day") == [("2031-03-04", "0.15", "0.004")]
    assert acme.ok("GET", "usage", params={"model": "m@2", "user": "a,b%"})["cost"] == "0.02"
    assert (
        acme.ok("GET", "usage")["refunded"]
        == acme.ok("GET", f"usage/{refunded}")["refunded"]
        == "0.004"
    )
    assert acme.send("GET", "usage/groups", params={"group_by": 'metadata."'}).status_code == 400

    history.sweep(plane.database, time.time() + (limits.TAG_RETENTION_DAYS + 1) * 86_400)
    assert groups("user", "user") == [(None, "0.15", "0.004")]


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_totals_and_one_call_are_found_without_reading_the_other_records(plane):
    plane.tenant(credit="5")
    tenant_id, steps = plane.read(tenants.get, "acme").id, []
    first = charge(plane, 1)
    plane.admin.ok("POST", "tenants/acme/refunds", json={"request_id": first})
    selection = reports.Selection(tenant_id, date(2020, 1, 1), date(2999, 1, 1), "m")

    def count_steps(connection):
        steps.clear()
        connection.connection.driver_connection.set_progress_handler(lambda: steps.append(1), 1)
        assert reports.refunds(connection, selection, ["model"]) == {("m",): CENT}
        assert reports.totals(connection, selection).requests
        assert history.find(connection, tenant_id, first)["outcome"] == "charged"
        return len(steps)

    few = plane.read(count_steps)
    for _ in range(30):
        charge(plane, 1)
    assert plane.read(count_steps) < few + 30


def test_this_months_invoice_has_prices_and_reversals_and_becomes_the_final_one(plane):
    acme, admin, root = plane.tenant(), plane.admin, "tenants/acme"
    admin.ok("POST", f"{root}/credits", json={"amount": 500}, headers={"idempotency-key": "typo"})
    for price in (100_000, 100_000, 250_000):
        charge(plane, 100, output_picousd=price, multiplier_percent=50)
    for _ in range(2):
        made = admin.ok("POST", f"{root}/reversals", json={"credit_id": "typo", "amount": 450})
        assert made["balance"] == "47.00"
    for fields, status in (({"amount": 51}, 400), ({"credit_id": "none"}, 404)):
        body = {"json": {"credit_id": "typo"} | fields, "headers": {"idempotency-key": "rest"}}
        assert admin.send("POST", f"{root}/reversals", **body).status_code == status
    row = SIDES["reversal"] | {"id": "x", "credit_id": "typo", "amount_picousd": 5001 * CENT}
    row |= {"tenant_id": plane.read(tenants.get, "acme").id, "day": datetime.now(UTC).date()}
    with pytest.raises(IntegrityError, match="a reversal needs"):
        plane.write(
            lambda connection: connection.execute(entries.insert(), row | {"created_at": 0})
        )
    rest = {"json": {"credit_id": "typo"}, "headers": {"idempotency-key": "rest"}}
    assert admin.ok("POST", f"{root}/reversals", **rest)["balance"] == "-3.00"  # it was spent
    listed = acme.ok("GET", "transfers")["data"]
    assert [(t["cursor"], t["amount"]) for t in listed] == [
        (3, "-50.00"),
        (2, "-450.00"),
        (1, "500.00"),
    ]
    assert acme.ok("GET", "transfers?after=2")["data"] == listed[2:]

    so_far = acme.ok("GET", "invoices/current")
    sums = [so_far[name] for name in ("final", "credited", "total", "closing_balance")]
    assert sums == [False, "0.00", "3.00", "-3.00"]
    rows = csv.DictReader(io.StringIO(acme.send("GET", "invoices/current?format=csv").text))
    used = [(r["price_output"], r["price_multiplier"], r["amount"]) for r in rows if r["model"]]
    assert used == [("0.10", "0.50", "2.00"), ("0.25", "0.50", "1.00")]
    assert "Reversal of typo" in acme.send("GET", "invoices/current?format=html").text
    assert acme.ok("GET", "invoices")["data"] == []
    assert admin.ok("GET", root)["spent_this_month"] == "3.00"
    assert invoices.close_months(plane.database, time.time() + 32 * 86_400) == 1
    final = acme.ok("GET", f"invoices/{so_far['month']}")
    assert final == so_far | {"final": True, "issued_at": final["issued_at"]}
    assert admin.ok("GET", "ledger")["ok"]


def test_a_tenant_sees_its_own_prices_and_cannot_lock_itself_out(acme):
    rule = {"tenant": "acme", "backbone": "base", "price_input": 1, "price_output": 2}
    acme.plane.admin.ok("POST", "prices", json=rule)
    for tenant, price in ((acme, "2.00"), (acme.plane.tenant("other"), "0.40")):
        found = {(p["backbone"], p["tier"]): p for p in tenant.ok("GET", "prices")["data"]}
        assert (found["base", "flex"]["price_output"], len(found)) == (price, 6)
    own = f"budgets/{acme.ok('GET', 'account')['key']['id']}"
    acme.ok("POST", "keys", json={"scopes": ["infer"]})
    assert acme.send("PUT", own, json={"amount": 1}).status_code == 409
    acme.ok("POST", "keys")
    acme.ok("PUT", own, json={"amount": 1})


def test_the_webhook_hears_once_of_each_fall_and_is_tried_again(plane, monkeypatch):
    plane.tenant(credit="1.5"), plane.tenant("never-paid")
    terms = "tenants/acme/terms"

    def look(later_s=0):
        plane.client.portal.call(webhook.look, plane.database, 100 * CENT, time.time() + later_s)
        return [(event["data"]["left"], event["data"]["threshold"]) for event in receiver.events]

    with Receiver() as receiver:
        for name, value in receiver.environment.items():
            monkeypatch.setenv(name, value)
        webhook, receiver.statuses = Webhook.from_environment(), [500]
        assert look() == []
        charge(plane, 60)
        assert look() == look(-1) == [("0.90", "1.00")]
        assert look(60) == look(600) == 2 * [("0.90", "1.00")]
        assert (
            receiver.events[0] == receiver.events[1] and receiver.events[0]["type"] == "credit.low"
        )
        assert (
            'sublet_low_credit_usd{tenant="acme"} 0.9'
            in plane.admin.send("GET", "/metrics/cluster").text
        )

        assert not plane.admin.ok("PUT", terms, json={"monthly_limit": 10})["is_low"]
        assert len(look()) == 2
        changed = plane.admin.ok("PUT", terms, json={"low_credit": "9.5"})
        assert (changed["is_low"], changed["monthly_limit"]) == (True, "10.00")
        assert (
            look()[2:] == [("9.40", "9.50")]
            and receiver.events[2]["id"] != receiver.events[0]["id"]
        )
    monkeypatch.setenv("SUBLET_WEBHOOK_SECRET", "short")
    with pytest.raises(InvalidInput, match="openssl rand"):
        Webhook.from_environment()
