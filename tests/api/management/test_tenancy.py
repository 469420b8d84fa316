"""Keys, suspension, deletion, the limit on functions and the audit log."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from msgspec.structs import replace

from sublet import limits
from sublet.billing import accounts
from sublet.errors import Forbidden, Unauthorized, Unavailable
from sublet.platform import clock
from sublet.platform.batch import files
from sublet.platform.services import Services
from sublet.platform.tenants import keyring, keys, removal, tenants
from sublet.store.tables.base import metadata
from testbed.server import wait_until
from tests.billing.books import hold
from tests.support.control import Account, open_plane

sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def mint(maker, path="keys", **fields):
    made = maker.ok("POST", path, json=fields)
    account = Account(maker.plane, made["api_key"], "/v1")
    account.view, account.path = made, f"keys/{made['id']}"
    return account


def status(account, method="GET", path="account", **fields):
    return account.send(method, path, json=fields or None).status_code


def pass_time(monkeypatch, seconds):
    wall, uptime_s = time.time, clock.uptime_s
    monkeypatch.setattr(time, "time", lambda: wall() + seconds)
    monkeypatch.setattr(clock, "uptime_s", lambda: uptime_s() + seconds)


def tables_with(connection, tenant_id):
    columns = [
        t.c[name]
        for t in metadata.tables.values()
        for name in ("tenant_id", "owner")
        if name in t.c
    ]
    return {
        c.table.name for c in columns if connection.scalar(c.table.select().where(c == tenant_id))
    }


def test_a_key_gives_no_more_rights_or_life_than_it_has(plane, monkeypatch):
    acme, soon = plane.tenant(), int(time.time()) + 1000
    ci = mint(acme, scopes=["deploy", "infer"], expires_at=soon)
    wider, longer = mint(acme, expires_at=soon), mint(acme, scopes=["infer"])
    assert status(ci, "POST", "keys", scopes=["billing"]) == 403
    assert status(ci, "POST", "keys", expires_at=soon + 1) == 403
    for other in (wider, longer):
        assert status(ci, "POST", f"{other.path}/rotate") == status(ci, "DELETE", other.path) == 403
    child = mint(ci, expires_at=None)
    assert (child.view["scopes"], child.view["expires_at"]) == (["infer", "deploy"], soon)
    rotated = mint(ci, f"{child.path}/rotate")
    assert (rotated.view["expires_at"], status(rotated), status(child)) == (soon, 200, 401)
    for bad in ({"scopes": []}, {"scopes": ["x"]}, {"expires_at": 5}, {"expires_at": soon * 1000}):
        assert status(acme, "POST", "keys", **bad) == 400
    pass_time(monkeypatch, 1001)
    assert (status(ci), status(rotated), status(longer)) == (401, 401, 200)
    assert status(acme, "POST", f"{ci.path}/rotate") == 409


def test_a_rotated_secret_lasts_for_its_grace_and_cannot_renew_itself(plane, monkeypatch):
    old = mint(plane.tenant())
    new = mint(old, f"{old.path}/rotate", grace_s=100)
    assert (new.path, status(old), status(new)) == (old.path, 200, 200)
    assert status(old, "POST", f"{old.path}/rotate") == 403
    child = mint(old)
    assert status(plane.tenant("other"), "POST", f"{old.path}/rotate") == 404
    pass_time(monkeypatch, 101)
    assert (status(old), status(child), status(new)) == (401, 401, 200)


@sqlite_only
def test_a_key_with_a_budget_cannot_get_one_without(plane):
    acme = plane.tenant()
    capped, free = mint(acme), mint(acme)
    acme.ok("PUT", f"budgets/{capped.view['id']}", json={"amount": "1"})
    assert status(capped, "POST", "keys") == status(capped, "POST", f"{free.path}/rotate") == 403
    assert mint(capped, f"{capped.path}/rotate").path == capped.path


@sqlite_only
@pytest.mark.parametrize(
    ("change", "refusal"), [((keys.revoke,), 401), ((keys.rotate, 0), 401), ((keys.rotate, 9), 403)]
)
def test_a_body_sent_slowly_does_not_outlast_its_key(plane, monkeypatch, change, refusal):
    acme, tenant_id = plane.tenant(), plane.read(tenants.get, "acme").id
    monkeypatch.setattr(limits, "MAX_KEY_CACHE_S", 0)

    def body(key, text):
        plane.write(change[0], tenant_id, key.view["id"], *change[1:])
        yield text

    maker, rotator = mint(acme), mint(acme)
    made = maker.send("POST", "keys", content=body(maker, b'{"expires_at": 9999999999}'))
    rotated = rotator.send("POST", f"{rotator.path}/rotate", content=body(rotator, b"{}"))
    assert made.status_code == rotated.status_code == refusal


def test_a_change_reaches_another_gateway(plane, monkeypatch, database_url):
    monkeypatch.setattr(keyring, "REFRESH_S", 0.02)
    monkeypatch.setattr(limits, "MAX_KEY_CACHE_S", 1000)  # so only the refresh can bring it
    acme = plane.tenant()
    key = mint(acme)
    with open_plane(plane.settings.data, database_url=database_url) as second:
        there = Account(second, key.key, "/v1")
        assert status(there) == 200
        plane.admin.ok("POST", "tenants/acme/suspend")
        assert acme.send("GET", "models").json()["error"]["code"] == "tenant_suspended"
        wait_until(lambda: status(there) == 403)
        with pytest.raises(Forbidden):
            plane.read(keys.caller_of, key.view["id"])
        plane.admin.ok("POST", "tenants/acme/resume")
        wait_until(lambda: status(there) == 200)
        plane.admin.ok("DELETE", f"tenants/acme/{key.path}")
        wait_until(lambda: status(there) == 401)
        with pytest.raises(Unauthorized):
            plane.read(keys.caller_of, key.view["id"])


@sqlite_only
def test_a_known_key_needs_no_database_until_it_is_stale(plane, monkeypatch):
    acme, other = plane.tenant(), plane.tenant("other")
    monkeypatch.setattr(limits, "MAX_KEY_CACHE_S", 1000)
    assert status(acme) == 200
    mint(other)
    monkeypatch.setattr(keys, "find_callers", mock.Mock(side_effect=Unavailable("It is down.")))
    assert status(acme) == 200
    monkeypatch.setattr(limits, "MAX_KEY_CACHE_S", 0)
    assert status(acme) == 503


def test_deleting_a_tenant_removes_what_it_stored_and_keeps_the_ledger(plane, acme, two_adapters):
    other = plane.tenant("other")
    other.deploy(two_adapters[0], "same")
    before = plane.collect()
    for index, adapter in enumerate(two_adapters):
        acme.deploy(adapter, f"f{index}")
    acme.upload(two_adapters[1], "waiting")
    acme.ok("POST", "files", data={"purpose": "batch"}, files={"file": ("a.jsonl", b"{}")})
    id = plane.read(tenants.get, "acme").id
    assert plane.collect() > before and plane.read(tables_with, id) >= {
        "files",
        "functions",
        "jobs",
    }
    kept = plane.admin.ok("DELETE", "tenants/acme")["ledger_name"]
    plane.run_builds()
    files.collect(plane.database, plane.services.blobs, time.time())
    assert (status(acme), plane.collect()) == (401, before)
    assert [t["name"] for t in plane.admin.ok("GET", "tenants")["data"]] == ["other"]
    [gone] = plane.admin.ok("GET", "tenants?deleted=true")["data"]
    assert (gone["name"], gone["balance"], gone["storage_bytes"]) == (kept, "1.00", 0)
    for action in ("resume", "keys"):
        assert status(plane.admin, "POST", f"tenants/{kept}/{action}") == 409
    later = time.time() + removal.SECOND_PASS_S
    plane.client.portal.call(removal.finish_due, plane.database, plane.services.nodes, later)
    assert plane.read(tables_with, id) == {"accounts", "entries", "keys", "audit_log"}
    successor = plane.tenant("acme")
    assert successor.ok("GET", "functions")["data"] == [] and status(acme) == 401
    assert [entry["action"] for entry in successor.ok("GET", "audit")["data"]] == ["create_tenant"]
    assert plane.admin.ok("GET", "ledger")["ok"]


def test_the_limit_on_functions_counts_names_that_are_still_building(plane, acme, two_adapters):
    plane.admin.ok("PATCH", "tenants/acme", json={"max_functions": 1})
    waiting, refused = (acme.upload(two_adapters[0], name) for name in "ab")
    assert refused.json()["error"]["code"] == "function_limit_exceeded"
    acme.finish(waiting)
    assert acme.deploy(two_adapters[1], "a")["version"] == 2
    acme.ok("DELETE", "functions/a")
    assert acme.upload(two_adapters[0], "b").status_code == 202


def test_the_audit_log_is_paged_private_and_holds_no_secret(plane, monkeypatch):
    acme, other = plane.tenant(), plane.tenant("other")
    key = mint(acme, name="ci")
    key.ok("POST", "functions", json={"name": "f", "source": "a/b", "hf_token": "hf_hidden"})
    plane.admin.ok(
        "POST", "tenants/acme/credits", headers={"idempotency-key": "pay-1"}, json={"amount": "2.5"}
    )
    first = acme.ok("GET", "audit?limit=3")
    rest = acme.ok("GET", f"audit?after={first['data'][-1]['id']}")
    assert (first["has_more"], rest["has_more"]) == (True, False)
    credit, deploy, minted, created = log = first["data"] + rest["data"]
    assert (credit["actor"], credit["details"]) == ("operator", {"amount": "2.5", "id": "pay-1"})
    assert (deploy["actor"], deploy["details"]["source"]) == (minted["details"]["key_id"], "a/b")
    assert (created["action"], created["tenant"]) == ("create_tenant", "acme")
    assert plane.admin.ok("GET", "audit?tenant=acme")["data"] == log
    text = plane.admin.send("GET", "audit").text
    assert "hf_hidden" not in text and "sk-" not in text
    assert status(other, "GET", f"audit?after={credit['id']}") == 400
    pass_time(monkeypatch, limits.AUDIT_RETENTION_DAYS * 86_400 + 1)
    mint(acme)
    assert len(plane.admin.ok("GET", "audit")["data"]) == 1


@sqlite_only
def test_changes_have_a_rate_that_a_leaked_key_cannot_use_to_stay(plane, monkeypatch):
    acme = plane.tenant()
    leaked = mint(plane.admin, "tenants/acme/keys", scopes=["infer"])
    monkeypatch.setattr(limits, "MAX_CHANGES_PER_MINUTE", 1)
    assert [status(leaked, "POST", "keys") for _ in range(2)] == [403, 429]
    assert status(leaked, "DELETE", "responses/none") == 404
    assert status(leaked, "POST", "batches/none/cancel") == 429
    assert status(acme, "DELETE", leaked.path) == 200
    assert [status(acme, method, "keys") for method in ("POST", "GET")] == [429, 200]


@sqlite_only
def test_a_tenants_lists_of_models_take_turns(plane, monkeypatch):
    acme, running, counts = plane.tenant(), [], []

    async def models(caller):
        running.append(caller)
        await asyncio.sleep(0.05)
        counts.append(len(running))
        running.pop()
        return []

    monkeypatch.setattr(plane.services, "models", models)
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(lambda _: status(acme, "GET", "models"), range(6))) == {200}
    assert max(counts) <= limits.MAX_TENANT_READS


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_a_second_server_on_one_database_leaves_the_firsts_holds(plane, tmp_path):
    plane.tenant(credit="1")
    tenant_id = plane.read(tenants.get, "acme").id

    async def held_after_start(folder, id):
        data = tmp_path / folder
        settings = replace(plane.settings, data=str(data), worker_addresses=f"w=unix:{data}/w")
        services = Services(settings)
        await services.ledger.start()
        await services.ledger.hold(hold(id, tenant_id, 1))
        services.database.close()
        return plane.read(accounts.balance, tenant_id).held_picousd

    held = [asyncio.run(held_after_start(folder, str(i))) for i, folder in enumerate("aba")]
    assert held == [1, 2, 2]


def test_urls_begin_with_the_public_url(tmp_path):
    with open_plane(tmp_path, public_url="https://llm.example/") as plane:
        assert plane.tenant().ok("GET", "account")["base_url"] == "https://llm.example/t/acme/v1"
