"""Releases on each database: promotion, splits, old versions, repeats, and limited keys."""

import hashlib
import shutil
from collections import Counter

import pytest

from sublet.errors import NotFound
from sublet.functions import releases, routing
from sublet.platform.tenants import tenants
from testbed.classifiers import tiny_encoder
from tests.support.control import Account

USERS = [f"user-{number}" for number in range(500)]


def reached(acme, users=USERS):
    """The version of `f` for each user."""
    plane = acme.plane
    with plane.database.reading() as connection:
        call = tenants.get(connection, "acme").id, "f", 60, plane.services.whole_prices
        return {user: routing.resolve(connection, *call, user).version for user in users}


def shares(acme):
    return {v["version"]: v["traffic_percent"] for v in acme.ok("GET", "functions/f")["versions"]}


def refusal(account, method, path, **body):
    response = account.send(method, path, json=body)
    return response.status_code, response.json()["error"]["message"]


def test_a_candidate_is_tried_on_a_share_of_users_and_then_promoted(
    acme, two_adapters, monkeypatch
):
    monkeypatch.setattr(releases, "new_id", lambda kind: f"{kind}_1")  # it seeds the users' places
    first = acme.deploy(two_adapters[0], "f", promote=False)
    assert (first["version"], first["live"], acme.plane.resolve("f@1").version) == (1, False, 1)
    with pytest.raises(NotFound):
        acme.plane.resolve("f")
    assert [(f["name"], f["live"]) for f in acme.ok("GET", "functions")["data"]] == [("f", False)]
    assert refusal(acme, "POST", "functions/f/rollback")[0] == 409
    acme.ok("POST", "functions/f/promote", json={"version": 1})
    acme.deploy(two_adapters[1], "f", promote=False)
    assert shares(acme) == {1: 100, 2: 0} and {*reached(acme, USERS[:20]).values()} == {1}

    acme.ok("POST", "functions/f/split", json={"split": {1: 80, 2: 20}})
    few = reached(acme)
    assert 70 < Counter(few.values())[2] < 130 and reached(acme, USERS[:50]).items() <= few.items()
    acme.ok("POST", "functions/f/split", json={"split": {2: 60, 1: 40}})
    assert {*reached(acme, [user for user in USERS if few[user] == 2]).values()} == {2}
    assert acme.plane.resolve("f@1").version == 1
    assert refusal(acme, "DELETE", "functions/f/versions/2")[0] == 409
    for wrong, status in (({1: 80, 2: 30}, 400), ({1: 80, 3: 20}, 404), ({1: 120, 2: -20}, 400)):
        assert refusal(acme, "POST", "functions/f/split", split=wrong)[0] == status
    assert shares(acme) == {1: 40, 2: 60}

    for action, body, expected in (
        ("rollback", {}, {1: 100, 2: 0}),  # the candidate goes, and the live version stays
        ("split", {"split": {1: 50, 2: 50}}, {1: 50, 2: 50}),
        ("promote", {"version": 2}, {1: 0, 2: 100}),
        ("split", {"split": {1: 90, 2: 10}}, {1: 90, 2: 10}),
        ("rollback", {}, {1: 100, 2: 0}),  # the live version was the newer one
        ("split", {"split": {1: 0, 2: 100}}, {1: 0, 2: 100}),
    ):
        acme.ok("POST", f"functions/f/{action}", json=body)
        assert shares(acme) == expected, action
    assert acme.ok("GET", "functions/f")["split"] is None


def test_a_rollback_ends_an_older_candidates_trial_and_keeps_a_later_fix(acme, two_adapters):
    acme.deploy(two_adapters[0], "f")
    acme.deploy(two_adapters[1], "f", promote=False)
    acme.deploy(two_adapters[0], "f", keep_alive_s=7)
    acme.ok("POST", "functions/f/split", json={"split": {3: 90, 2: 10}})
    acme.ok("POST", "functions/f/rollback", json={})
    assert shares(acme) == {1: 0, 2: 0, 3: 100}


def test_classes_in_another_order_need_force_and_share_no_traffic(acme, tmp_path):
    first, second = (
        tiny_encoder(tmp_path / order[0], id2label=dict(enumerate(order)))
        for order in (["bad", "good"], ["good", "bad"])
    )
    acme.deploy(first, "f", promote=False)
    assert acme.deploy(second, "f", promote=False)["error"]["code"] == "task_changed"
    acme.deploy(second, "f", promote=False, force=True)
    assert "classes differ" in refusal(acme, "POST", "functions/f/split", split={1: 50, 2: 50})[1]
    acme.deploy(second, "f", promote=False)
    acme.ok("POST", "functions/f/split", json={"split": {2: 50, 3: 50}})
    assert shares(acme) == {1: 0, 2: 50, 3: 50}


def test_labels_change_on_the_live_version_and_nothing_else_does(acme, two_adapters):
    acme.deploy(two_adapters[0], "f", labels={"team": "care", "old": "x"}, keep_versions=2)
    acme.deploy(two_adapters[1], "f", labels={"team": "trial"}, promote=False)
    shown = acme.ok("PATCH", "functions/f", json={"labels": {"team": "sales"}})
    assert [one["labels"] for one in shown["versions"]] == [{"team": "sales"}, {"team": "trial"}]
    assert shown["keep_versions"] == 2


def test_a_version_says_where_it_came_from_and_is_not_made_twice(acme, two_adapters, tmp_path):
    folder = shutil.copytree(two_adapters[0], tmp_path / "copy")
    (folder / "optimizer.pt").write_bytes(b"not served")
    acme.deploy(folder, "f", labels={"commit": "4f1c", "note": "é" * 256})
    shown = acme.ok("GET", "functions/f")
    served = sorted(folder.glob("adapter_*"))
    listing = "".join(f"{hashlib.sha256(p.read_bytes()).hexdigest()}  {p.name}\n" for p in served)
    assert shown["files_digest"] == hashlib.sha256(listing.encode()).hexdigest()
    stored = acme.plane.settings.artifacts_folder / shown["digest"]
    assert hashlib.sha256(stored.read_bytes()).hexdigest() == shown["digest"]
    assert shown["deployed_by"] == acme.ok("GET", "account")["key"]["id"]

    again = acme.deploy(two_adapters[0], "f")
    assert (again["version"], again["unchanged"]) == (1, True)
    assert acme.ok("GET", "functions/f") == shown
    assert shown["digest"] in acme.plane.collect()
    assert acme.deploy(folder, "f", keep_alive_s=5)["version"] == 2
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.5}')
    assert acme.deploy(folder, "f")["version"] == 3


def test_old_versions_go_unless_they_take_traffic(acme, two_adapters):
    def push(number, **fields):
        return acme.deploy(two_adapters[0], "f", keep_alive_s=number, **fields)["removed"]

    assert (push(1, keep_versions=2), push(2, promote=False)) == ([], [])
    acme.ok("POST", "functions/f/split", json={"split": {1: 50, 2: 50}})
    assert [push(number, promote=False) for number in (3, 4, 5)] == [[], [], [3]]
    acme.ok("PATCH", "functions/f", json={"keep_versions": 1})
    assert shares(acme) == {1: 50, 2: 50, 5: 0}
    assert push(6) == [1, 2, 5]
    assert (push(7, keep_versions=""), shares(acme)) == ([], {6: 0, 7: 100})


def test_builds_are_listed_with_their_causes_and_can_be_cancelled(acme, two_adapters, tmp_path):
    broken = shutil.copytree(two_adapters[0], tmp_path / "broken")
    (broken / "adapter_config.json").write_text("{")
    failed, waiting = acme.deploy(broken, "f"), acme.upload(two_adapters[0], "f").json()
    assert acme.ok("GET", "builds")["data"] == [waiting, failed]
    assert acme.ok("GET", f"builds?after={waiting['id']}")["data"] == [failed]
    assert acme.plane.tenant("other").ok("GET", "builds")["data"] == []
    for _ in range(2):
        assert acme.ok("POST", f"{waiting['status_url']}/cancel")["error"]["code"] == "cancelled"
    assert refusal(acme, "POST", f"{failed['status_url']}/cancel")[0] == 409
    acme.plane.run_builds()
    assert acme.ok("GET", "functions")["data"] == []
    assert [build["name"] for build in acme.plane.admin.ok("GET", "builds")["data"]] == ["base"]


def test_a_key_for_one_function_reaches_no_other(acme, two_adapters):
    acme.deploy(two_adapters[0], "secret")
    made = acme.ok("POST", "keys", json={"functions": ["f"]})
    assert (made["functions"], made["scopes"]) == (["f"], ["infer", "deploy"])
    limited = Account(acme.plane, made["api_key"], acme.prefix)
    assert limited.deploy(two_adapters[0], "f")["version"] == 1
    assert limited.upload(two_adapters[0], "secret").status_code == 403
    assert limited.ok("GET", "models/f@1")["version"] == 1
    for path, field in (("functions", "name"), ("builds", "name"), ("models", "id")):
        assert [item[field] for item in limited.ok("GET", path)["data"]] == ["f"]
    theirs = acme.send("POST", "completions", json={"model": "secret"}).headers["x-request-id"]
    for method, path, body in (
        *(("POST", "completions", {"model": m, "prompt": "a"}) for m in ("secret@1", "base", "no")),
        *(("GET", path, {}) for path in ("functions/secret", "functions/secret/stats", "audit")),
        *(("GET", path, {}) for path in ("files", "batches", f"calls/{theirs}")),
        *(("POST", f"functions/secret/{verb}", {}) for verb in ("promote", "split", "rollback")),
        ("DELETE", "functions/secret", {}),
    ):
        assert refusal(limited, method, path, **body) == (403, "This key is limited to: f."), path
    own = [(call["key_id"], call["status"]) for call in limited.ok("GET", "calls")["data"]]
    assert own == [(made["id"], 403)] * 3

    assert limited.ok("POST", "keys")["functions"] == ["f"]
    assert refusal(limited, "POST", "keys", functions=["f", "secret"])[0] == 403
    wide = acme.ok("POST", "keys", json={"scopes": ["infer"]})["id"]
    assert refusal(limited, "POST", f"keys/{wide}/rotate")[0] == 403
    assert [key["functions"] for key in limited.ok("GET", "keys")["data"]] == [["f"]] * 2
    assert refusal(acme, "POST", "keys", functions=["f"], scopes=["billing"])[0] == 400
    assert "acme/f, acme/secret" in refusal(acme.plane.admin, "DELETE", "backbones/base")[1]
