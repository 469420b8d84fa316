import asyncio
import stat

import pytest

from sublet import limits
from sublet.billing import holds
from sublet.billing.holds import Ending, Hold
from sublet.billing.usage import Usage
from sublet.platform.tenants import admin_key, tenants
from tests.support.control import Account, open_plane


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.headers["x-request-id"]
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]


@pytest.mark.parametrize("path", ["/v1/functions", "/v1/completions", "/admin/backbones"])
def test_a_key_is_checked_before_the_body_is_read(plane, path):
    sent = []

    async def receive():
        raise AssertionError("the body was read")

    async def send(message):
        sent.append(message)

    headers = [(b"authorization", b"Bearer sk-wrong")]
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    asyncio.run(plane.client.app(scope | {"headers": headers}, receive, send))
    assert sent[0]["status"] == 401


def test_every_failure_is_an_openai_error(plane, monkeypatch):
    admin = plane.admin
    error_of(admin.send("GET", "/nowhere"), 404)
    error_of(admin.send("PUT", "tenants"), 405)
    assert error_of(admin.send("GET", "tenants?limit=0"), 400)["param"] == "limit"
    for body, param in [
        (b"{", None),
        (b'{"name": "\xff"}', None),
        (b"[" * 100_000, None),
        (b"{}", "name"),
        (b'{"name": "a/b"}', "name"),
        (b'{"name": "a", "weight": 0}', "weight"),
        (b'{"name": "a", "wait": 1}', "wait"),
        (b'{"name": "a", "credit": "50000000"}', "credit"),
    ]:
        assert error_of(admin.send("POST", "tenants", content=body), 400)["param"] == param
    error_of(admin.send("POST", "tenants", content=b" " * (limits.MAX_BODY_BYTES + 1)), 413)
    monkeypatch.setattr(tenants, "page", None)
    assert "NoneType" not in error_of(admin.send("GET", "tenants"), 500)["message"]


def test_tenants_and_their_credit(plane):
    admin, form = plane.admin, {"content-type": "application/x-www-form-urlencoded"}
    created = admin.ok("POST", "tenants", headers=form, content='{"name": "a", "credit": 0.1}')
    assert created["base_url"].endswith("/t/a/v1") and created["balance"] == "0.10"
    error_of(admin.send("POST", "tenants", json={"name": "a"}), 409)
    once = {"headers": {"idempotency-key": "invoice-7"}}
    for _ in range(2):
        topped = admin.ok("POST", "tenants/a/credits", json={"amount": "0.2"}, **once)
        assert topped["balance"] == "0.30"
    error_of(admin.send("POST", "tenants/a/credits", json={"amount": "5"}, **once), 409)
    admin.ok("PATCH", "tenants/a", json={"weight": 3, "max_isolated": None})
    changed = admin.ok("PATCH", "tenants/a", json={"max_tier": "flex"})
    assert (changed["weight"], changed["max_isolated"], changed["max_tier"]) == (3, None, "flex")
    assert admin.ok("GET", "tenants")["data"] == [changed]
    assert admin.ok("GET", "ledger")["credited"] == "0.30"


def test_keys_are_hashed_and_revoked_at_once(plane):
    acme, other = plane.tenant(), plane.tenant("other")
    [first] = acme.ok("GET", "keys")["data"]
    error_of(acme.send("DELETE", f"keys/{first['id']}"), 409)
    error_of(other.send("DELETE", f"keys/{first['id']}"), 404)
    error_of(acme.send("POST", "keys", json={"name": "ci\n"}), 400)
    second = Account(plane, acme.ok("POST", "keys", json={"name": "ci"})["api_key"], "/v1")
    second.ok("DELETE", f"keys/{first['id']}")
    error_of(acme.send("GET", "usage"), 401)
    assert [key["name"] for key in second.ok("GET", "keys")["data"]] == ["ci"]
    assert Account(plane, plane.admin.ok("POST", "tenants/acme/keys")["api_key"], "/v1").ok(
        "GET", "usage"
    )
    for path in plane.settings.database_path.parent.glob("sublet.db*"):
        assert second.key.encode() not in path.read_bytes()


def test_the_admin_key_is_private_and_changes_without_a_restart(plane, monkeypatch):
    fresh = Account(plane, admin_key.reset(plane.settings), "/admin")
    assert stat.S_IMODE(admin_key.path(plane.settings).stat().st_mode) == 0o600
    error_of(plane.admin.send("GET", "tenants"), 401)
    fresh.ok("GET", "tenants")
    monkeypatch.setenv(admin_key.VARIABLE, "chosen")
    error_of(fresh.send("GET", "tenants"), 401)
    Account(plane, "chosen", "/admin").ok("GET", "tenants")


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_usage_adds_up_and_a_restart_releases_what_a_killed_gateway_held(plane):
    acme, other = plane.tenant(credit="1"), plane.tenant("other")
    tenant_id, lease_id = plane.read(tenants.get, "acme").id, plane.services.ledger._lease.id
    tokens = {"input_tokens": 9, "cached_tokens": 4, "output_tokens": 2}
    for day, id in enumerate(["a", "b", "open"]):
        hold = Hold(id=id, tenant_id=tenant_id, target_id="t", amount_picousd=10**11)
        plane.write(holds.apply, [hold], lease_id, 0)
        if id != "open":
            usage = Usage(key_id="k", model=id, cost_picousd=70_000, **tokens)
            plane.write(holds.end, [Ending(id, "posted", usage)], day * 86_400)
    money = {"cost": "0.00000014", "balance": "0.99999986", "held": "0.10", "refunded": "0.00"}
    assert acme.ok("GET", "usage") == {"requests": 2, **{k: 2 * tokens[k] for k in tokens}, **money}
    for query in ("start=1970-01-02", "end=1970-01-01", "model=a"):
        assert acme.ok("GET", f"usage?{query}")["requests"] == 1
    assert error_of(acme.send("GET", "usage?model=a@two"), 400)["param"] == "model"
    for who, path in ((acme, "usage"), (plane.admin, "tenants/acme/usage/groups")):
        assert error_of(who.send("GET", f"{path}?key_id=k"), 400)["param"] == "key_id"
        who.ok("GET", f"{path}?key=k")
    assert acme.ok("GET", "usage/a")["cost"] == "0.00000007"
    error_of(other.send("GET", "usage/a"), 404)
    with open_plane(plane.settings.data) as restarted:
        assert Account(restarted, acme.key, "/v1").ok("GET", "usage")["held"] == "0.00"
        assert restarted.admin.ok("GET", "ledger")["ok"]
