"""The record of calls on each database: what a flood can do to it, its bounds, and its figures."""

import logging
import time

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from sublet import limits
from sublet.errors import Unavailable
from sublet.platform.calls import history
from sublet.platform.calls.records import CallRecord
from sublet.platform.observability import call_metrics
from sublet.platform.tenants import tenants
from sublet.store import rows
from sublet.store.database import new_id
from tests.billing import books
from tests.support.control import Account

BODY = {"model": "absent", "prompt": "a secret prompt", "user": "a\0nn"}


def samples(plane, name):
    page = plane.admin.send("GET", "/metrics").text
    found = (s for family in text_string_to_metric_families(page) for s in family.samples)
    return {tuple(s.labels.values()): s.value for s in found if s.name == name}


def add(plane, **fields):
    fields = {"tenant_id": plane.read(tenants.get, "acme").id, "tenant": "acme"} | fields
    record = CallRecord(new_id("req"), "/v1/completions", **fields)
    plane.client.portal.call(plane.services.recorder.add, record)
    return record


def test_metadata_is_kept_by_the_room_that_it_takes():
    record = CallRecord("req_1", "/v1/completions")
    record.read({"metadata": {"wide": "😀" * 500, "long": "x" * 500, "team": "équipe"}})
    assert record.metadata == {"long": "x" * 500, "team": "équipe"}


def test_every_refusal_is_counted_logged_and_found(plane, caplog):
    tenant, other = plane.tenant(max_requests_per_minute=2), plane.tenant("other")
    replies = [tenant.send("POST", "completions", json=body) for body in [BODY, {"model": 5}] * 3]
    stranger = Account(plane, "sk-wrong", "/v1").send("POST", "embeddings")
    plane.admin.ok("POST", "tenants/other/suspend")
    suspended = other.send("POST", "chat/completions")
    plane.admin.ok("POST", "tenants/other/resume")

    listed = tenant.ok("GET", "calls")["data"]
    expected = {
        (r.headers["x-request-id"], r.status_code, r.json()["error"]["code"]) for r in replies
    }
    assert {(call["id"], call["status"], call["error_code"]) for call in listed} == expected
    assert [call["id"] for call in listed] == sorted((call["id"] for call in listed), reverse=True)
    first = tenant.ok("GET", f"calls/{replies[0].headers['x-request-id']}")
    assert (first["model"], first["user"], first["outcome"]) == (None, "a\ufffdnn", "refused")
    assert len(tenant.ok("GET", "calls?status=429")["data"]) == 4
    assert tenant.ok("GET", f"calls?limit=2&after={listed[1]['id']}")["data"] == listed[2:4]
    assert [call["id"] for call in other.ok("GET", "calls")["data"]] == [
        suspended.headers["x-request-id"]
    ]
    assert other.send("GET", f"calls/{first['id']}").status_code == 404
    nobodys = plane.admin.ok("GET", f"calls/{stranger.headers['x-request-id']}")
    assert (nobodys["tenant"], nobodys["status"]) == (None, 401)

    assert samples(plane, "sublet_calls_total") == {("", "refused"): 8}
    assert samples(plane, "sublet_call_errors_total")["rate_limit_exceeded",] == 4
    assert samples(plane, "sublet_function_calls_total")["", "refused", "acme"] == 6
    assert all(id in caplog.text for id, _, _ in expected) and "secret" not in caplog.text
    plane.admin.ok("DELETE", "tenants/acme")
    assert plane.read(rows.counts)["calls"] == 2


def test_a_flood_is_counted_whole_and_kept_in_bounds(plane, monkeypatch, caplog):
    tenant = plane.tenant()
    monkeypatch.setattr(limits, "MAX_RECORDED_ERRORS_PER_MINUTE", 20)
    monkeypatch.setattr(limits, "MAX_LOGGED_ERRORS_PER_MINUTE", 3)
    monkeypatch.setattr(limits, "MAX_RECORDED_ERRORS", 5)
    answered, failed = add(plane), add(plane, outcome="failed")
    flood = [add(plane, outcome="refused").id for _ in range(50)]
    assert len(tenant.ok("GET", "calls")["data"]) == 22
    assert samples(plane, "sublet_calls_total")["", "refused"] == 50
    assert samples(plane, "sublet_calls_unrecorded_total") == {(): 30}
    assert [line.levelno for line in caplog.records] == [logging.WARNING, *3 * [logging.INFO]]

    history.sweep(plane.database, time.time())
    left = {call["id"] for call in tenant.ok("GET", "calls")["data"]}
    assert left == {answered.id, failed.id, *sorted(flood[:20])[-5:]}
    history.sweep(plane.database, time.time() + (limits.CALL_RETENTION_DAYS + 1) * 86_400)
    assert tenant.ok("GET", "calls")["data"] == []


def test_records_wait_for_the_database_and_the_ledger_knows_the_lost_ones(plane, monkeypatch):
    tenant, id = plane.tenant(credit="1"), new_id("req")

    def away(_):
        raise Unavailable("away")

    with monkeypatch.context() as patch:
        patch.setattr(plane.services.recorder, "_write", away)
        waiting = add(plane)
        assert tenant.ok("GET", "calls")["data"] == []
    assert [call["id"] for call in tenant.ok("GET", "calls")["data"]] == [waiting.id]
    books.charge(plane.database, id, waiting.tenant_id, 10**10, user="ann", version=3)
    found = tenant.ok("GET", f"calls/cmpl-{id}")
    shown = [found[name] for name in ("outcome", "cost", "user", "version", "status")]
    assert shown == ["charged", "0.01", "ann", 3, None]


def test_versions_stand_side_by_side(acme, two_adapters):
    for folder in two_adapters:
        acme.deploy(folder, "f")
    plane, times = acme.plane, np.random.default_rng(0).uniform(1, 900, 41).round(3).tolist()
    for index, ms in enumerate(times):
        record = add(plane, model="f", version=1, ttft_ms=ms, slo_met=ms < 500)
        if index < 3:
            books.charge(plane.database, record.id, record.tenant_id, 10**10)
    for outcome in ("refused", "failed", "failed"):
        add(plane, model="f", version=1, outcome=outcome)
    add(plane, model="g", version=2, ttft_ms=1.0)
    p50, p95 = np.quantile(times, [0.5, 0.95], method="inverted_cdf")
    old, new = acme.ok("GET", "functions/f/stats")["data"]
    assert old == {
        "version": 1,
        "traffic_percent": 0,
        "calls": 44,
        "refused": 1,
        "failed": 2,
        "ttft_p50_ms": p50,
        "ttft_p95_ms": p95,
        "cost": "0.03",
        "slo_attainment": sum(ms < 500 for ms in times) / 41,
    }
    assert (new["traffic_percent"], new["calls"], new["ttft_p50_ms"]) == (100, 0, None)
    slow = acme.ok("GET", "calls?model=f@1&min_ttft_ms=800&slo_met=false&failed_over=false")["data"]
    assert sorted(call["ttft_ms"] for call in slow) == sorted(ms for ms in times if ms >= 800)
    dear = [acme.ok("GET", f"calls?min_cost={usd}")["data"] for usd in ("0.01", "0.010001")]
    assert (sorted(call["ttft_ms"] for call in dear[0]), dear[1]) == (sorted(times[:3]), [])
    assert acme.ok("GET", f"calls?since={time.time() + 1}")["data"] == []


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_only_so_many_functions_have_metrics_of_their_own(plane, monkeypatch):
    plane.tenant()
    monkeypatch.setattr(limits, "MAX_METERED_FUNCTIONS", 4)
    monkeypatch.setattr(limits, "MAX_TENANT_METERED_FUNCTIONS", 2)
    for tenant, model in ["a1", "a2", "a3", "a4", "b1", "c1", "a1"]:
        add(plane, tenant=tenant, model=model, backbone="")
    counts = {(t, f): n for (f, _, t), n in samples(plane, "sublet_function_calls_total").items()}
    other = call_metrics.OTHER
    assert counts == {
        ("a", "1"): 2,
        ("a", "2"): 1,
        ("a", other): 2,
        ("b", "1"): 1,
        (other, other): 1,
    }
    monkeypatch.setattr(call_metrics, "IDLE_S", 0)
    add(plane, tenant="c", model="1", backbone="")
    assert {tenant for _, _, tenant in samples(plane, "sublet_function_calls_total")} == {
        other,
        "c",
    }
