"""Usage, invoices, refunds, terms and budgets over REST."""

import csv
import io
import time
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from sublet.billing import invoices, transfers
from sublet.cli.main import app
from sublet.platform.tenants import tenants
from sublet_client.credentials import Credentials
from sublet_client.rest import RestClient
from tests.billing.books import at, charge
from tests.support.control import Account, plane

__all__ = ["plane"]  # a fixture

CENT = 10**10
HOSTILE = '=HYPERLINK("März"),<script>'


@pytest.fixture
def acme(plane):
    """Postpaid, with six calls of 0.4 cents in January 2020."""
    account = plane.tenant("acme")
    account.id = plane.read(tenants.get, "acme").id
    plane.admin.ok("PUT", "tenants/acme/terms", json={"monthly_limit": "1"})
    for i in range(6):
        fields = {"model": "fgh"[i % 3], "key_id": f"k{i % 2}", "tier": "flex"}
        charge(
            plane.database,
            f"r{i}",
            account.id,
            4 * CENT // 10,
            at(f"2020-01-0{9 - i // 3}"),
            **fields,
        )
    return account


def follow(account, path, **query):
    items, more = [], True
    while more:
        page = account.ok("GET", path, params=query | {"limit": 2})
        items, more = items + page["data"], page["has_more"]
        query["after"] = items[-1]["cursor"]
    return items


def test_usage_comes_in_groups_and_as_a_feed(plane, acme):
    other = plane.tenant("other", credit="1")
    charge(plane.database, "theirs", plane.read(tenants.get, "other").id, 1)
    groups = follow(acme, "usage/groups", group_by="day,key")
    assert [(g["day"][-1], g["key_id"], g["requests"], g["cost"]) for g in groups] == [
        ("8", "k0", 1, "0.004"),
        ("8", "k1", 2, "0.008"),
        ("9", "k0", 2, "0.008"),
        ("9", "k1", 1, "0.004"),
    ]
    by_model = follow(acme, "usage/groups", group_by="tier,model", key="k0", end="2020-01-08")
    assert [(g["tier"], g["model"], g["output_tokens"]) for g in by_model] == [("flex", "g", 2)]
    assert [r["request_id"] for r in follow(acme, "usage/records")] == [f"r{i}" for i in range(6)]
    assert [r["cursor"] for r in follow(other, "usage/records")] == [1]
    last = follow(plane.admin, "usage/records")[-1]
    assert (last["cursor"], last["tenant"]) == (7, "other")
    assert plane.admin.ok("GET", "tenants/acme/usage") == acme.ok("GET", "usage")
    assert other.send("GET", "usage/r0").status_code == 404
    for query in ("group_by=colour", "after=monday", "group_by=key&after=a,b", "tier=gold"):
        assert acme.send("GET", f"usage/groups?{query}").status_code == 400


def test_an_invoice_is_rounded_once_keeps_text_as_text_and_never_changes(plane, acme, monkeypatch):
    def refund(key=None, **fields):
        headers = {"idempotency-key": key.encode()} if key else {}
        return plane.admin.send("POST", "tenants/acme/refunds", headers, json=fields)

    monkeypatch.setattr(transfers, "time", SimpleNamespace(time=lambda: at("2020-01-31T23:59")))
    for _ in range(2):
        assert refund(HOSTILE, request_id="r0", amount="0.001").json()["balance"] == "-0.023"
    assert refund(HOSTILE, request_id="r1", amount="0.001").status_code == 409
    assert refund(HOSTILE, request_id="r0").status_code == 409  # the rest is another refund
    assert refund(request_id="r0", amount="0.004").status_code == 400
    assert refund(request_id="none").status_code == 404
    assert invoices.close_months(plane.database, at("2020-02-01T00:59")) == 0
    assert acme.send("GET", "invoices/2020-01").status_code == 404
    assert invoices.close_months(plane.database, at("2020-02-01T01:00")) == 1

    invoice = acme.ok("GET", "invoices/2020-01")
    assert [line["amount"] for line in invoice["lines"]] == ["0.008"] * 3  # a cent each, rounded
    assert (invoice["total"], invoice["closing_balance"]) == ("0.02", "-0.023")
    rows = list(csv.DictReader(io.StringIO(acme.send("GET", "invoices/2020-01?format=csv").text)))
    assert (rows[3]["id"], rows[-2]["amount"], rows[-1]["amount"]) == (
        f"'{HOSTILE}",
        "-0.023",
        "0.02",
    )
    page = acme.send("GET", "invoices/2020-01?format=html").text
    assert "&lt;script&gt;" in page and "<script" not in page and "<td>0.02</td>" in page

    # The clocks still say January.
    charge(plane.database, "late", acme.id, CENT // 2, at("2020-01-20"))
    assert [refund(request_id="r0").json()["amount"] for _ in range(2)] == ["0.003"] * 2
    details = plane.admin.ok("GET", "audit")["data"][0]["details"]
    assert details == {"id": "r0", "request_id": "r0", "amount": "0.003"}
    invoices.close_months(plane.database, time.time())
    assert plane.admin.ok("GET", "tenants/acme/invoices/2020-01") == invoice
    [february] = acme.ok("GET", "invoices?after=2020-01")["data"]
    sums = [february[name] for name in ("opening_balance", "charged", "refunded", "total")]
    assert sums == ["-0.023", "0.005", "0.003", "0.00"]
    assert plane.tenant("other").send("GET", "invoices/2020-01").status_code == 404
    assert acme.send("GET", "invoices/2020-13").status_code == 400
    assert plane.admin.ok("GET", "ledger")["ok"]


def test_a_budget_is_set_by_another_of_the_tenants_own_keys(plane, acme):
    made = acme.ok("POST", "keys", json={"name": "capped"})
    capped, path = Account(plane, made["api_key"], "/v1"), f"budgets/{made['id']}"
    charge(plane.database, "now", acme.id, CENT, key_id=made["id"])
    assert acme.ok("PUT", path, json={"amount": "5"})["spent"] == "0.01"
    assert [each["amount"] for each in capped.ok("GET", "budgets")["data"]] == ["5.00"]
    for account, status in ((capped, 403), (plane.tenant("other"), 404)):
        assert account.send("PUT", path, json={"amount": "9"}).status_code == status
        assert account.send("DELETE", path).status_code == status
    assert acme.send("PUT", "terms", json={"monthly_limit": "9"}).status_code == 405
    assert acme.ok("GET", "terms")["spent_this_month"] == "0.01"
    acme.ok("DELETE", path)
    assert acme.ok("GET", "budgets")["data"] == []
    acme.ok("PUT", path, json={"amount": "5"})
    acme.ok("DELETE", f"keys/{made['id']}")
    assert acme.send("PUT", path, json={"amount": "5"}).status_code == 404
    assert acme.ok("GET", "budgets")["data"] == []


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_the_operators_commands_print_for_people(plane, acme, monkeypatch):
    operator = RestClient(Credentials("http://testserver", plane.admin.key))
    plane.client.headers.update(operator.http.headers)
    operator.http = plane.client
    for module in ("cli.billing", "rest", "cli.prices"):
        monkeypatch.setattr(f"sublet_client.{module}.as_operator", lambda: operator)
    invoices.close_months(plane.database, time.time())
    for command, expected in {
        "invoice list --tenant acme": "acme-2020-01",
        "invoice show 2020-01 --tenant acme": "-0.024",
        "invoice show 2020-01 --tenant acme --format csv": '"total"',
        "usage --by tier,day --tenant acme": "2020-01-08  flex",
        "billing record r1 --tenant acme": "k1",
        "billing records --all --after 5": '"r5"',
        "billing prepaid acme": "-0.024",
        "budget list --tenant acme": "PERIOD",
        "price set --tier flex --multiplier 0.25 --from 2900-01-01T02:00+02:00": "0.25",
        "price list": "2900-01-01 00:00:00 UTC",
        "price withdraw 1": "Withdrew",
    }.items():
        assert expected in CliRunner().invoke(app, command, catch_exceptions=False).output
    for id in ("", "ticket 7 ", "a\nb"):  # an unset variable must not make a repeat pay twice
        refused = CliRunner().invoke(app, ["billing", "refund", "acme", "r0", "--id", id])
        assert "--id must" in str(refused.exception)
