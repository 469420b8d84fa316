"""Walks the application's real routes, so a new one is tested without being named here."""

import re

import pytest
from fastapi.routing import iter_route_contexts

from sublet.platform.tenants.keys import SCOPES
from tests.support.control import Account

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)

PUBLIC = {"/healthz", "/readyz", "/docs", "/openapi.json", "/console", "/console/{name:path}"}
PUBLIC |= {"/health", "/t/{tenant}/health"}
OPERATORS = ("/admin/", "/metrics")
TENANTS = re.compile(r"(?:/t/\{tenant\})?/v[12]/(\w+)")
EITHER = "deploy billing"
# By the first part of a tenant's path. None is for any scope.
SCOPE_OF = {
    **dict.fromkeys(["chat", "completions", "responses", "embeddings", "models"], "infer"),
    **dict.fromkeys(["messages", "tokenize", "detokenize", "files", "batches"], "infer"),
    **dict.fromkeys(["classify", "rerank", "score"], "infer"),
    **dict.fromkeys(["functions", "builds", "keys", "audit", "manifests"], "deploy"),
    **dict.fromkeys(["usage", "invoices", "budgets", "prices", "terms", "transfers"], "billing"),
    "calls": EITHER,
    "account": None,
}


def routes(app):
    found = [(m, r.path) for r in iter_route_contexts(app.routes) for m in r.methods or ["GET"]]
    assert {("POST", "/t/{tenant}/v1/completions"), ("GET", "/metrics")} <= set(found)
    return [(method, path) for method, path in found if path not in PUBLIC]


def url_of(path, tenant="acme"):
    return re.sub(r"{[^}]+}", "1", path.replace("{tenant}", tenant))


def code_of(response):
    return response.status_code, response.json().get("error", {}).get("code")


def walk(plane):
    acme, other, nobody = plane.tenant(), plane.tenant("other"), Account(plane, "sk-wrong", "")
    lacking = {}
    for scope in (*SCOPES, EITHER):
        made = acme.ok("POST", "keys", json={"scopes": list(set(SCOPES) - {*scope.split()})})
        lacking[scope] = Account(plane, made["api_key"], "")
    for method, path in routes(plane.client.app):
        url, tenants = url_of(path), TENANTS.match(path)
        assert tenants or path.startswith(OPERATORS), f"Whose route is {path}?"
        for send in (plane.client.request, nobody.send, (plane.admin if tenants else acme).send):
            assert code_of(send(method, url)) == (401, "invalid_api_key"), path
        if tenants and (scope := EITHER if path.endswith("/stats") else SCOPE_OF[tenants[1]]):
            assert code_of(lacking[scope].send(method, url)) == (403, "insufficient_scope"), path
        if path.startswith("/t/"):
            real, unreal = (other.send(method, url_of(path, name)) for name in ("acme", "nobody"))
            assert code_of(real) == (403, "permission_denied"), path
            assert real.json()["error"] == unreal.json()["error"], path


def test_every_route_refuses_no_key_another_tenants_and_the_wrong_scope(plane):
    walk(plane)


@pytest.mark.parametrize("path", ["/v1/functions/x/y/z", "/admin/new", "/new"])
def test_the_walk_finds_a_route_with_no_guard(plane, path):
    app = plane.client.app
    app.get(path, include_in_schema=False)(lambda: {"open": True})
    app.router.routes.insert(0, app.router.routes.pop())
    with pytest.raises(AssertionError, match=path):
        walk(plane)


def test_the_metrics_key_reads_the_metrics_and_nothing_else(plane, monkeypatch):
    scraper = Account(plane, "for-prometheus", "")
    assert scraper.send("GET", "/metrics").status_code == 401
    monkeypatch.setenv("SUBLET_METRICS_KEY", scraper.key)
    statuses = {
        (m, path): scraper.send(m, url_of(path)).status_code for m, path in routes(plane.client.app)
    }
    allowed = {route: status for route, status in statuses.items() if status != 401}
    assert allowed == {("GET", "/metrics"): 200, ("GET", "/metrics/cluster"): 200}


def test_every_management_action_is_audited(plane):
    acme, expected = plane.tenant(), []
    for method, path in routes(plane.client.app):
        tenants = TENANTS.match(path)
        is_read = method == "GET" or path.endswith("/check")
        if not is_read and not (tenants and SCOPE_OF[tenants[1]] == "infer"):
            reply = (acme if tenants else plane.admin).send(method, url_of(path))
            outcome = "ok" if reply.is_success else reply.json()["error"]["code"]
            expected.insert(0, (reply.headers["x-request-id"], method, url_of(path), outcome))
    log = plane.admin.ok("GET", "audit?limit=1000")["data"]
    assert [(e["id"], e["method"], e["path"], e["outcome"]) for e in log[:-1]] == expected
